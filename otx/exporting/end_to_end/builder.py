"""Writing a small ONNX graph as expressions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from otx.runtime.engines.graphs import ADDED

Shape = Sequence[int | str]  # a name stands for a length that varies

_IR_VERSION = 8
_AXES_ARE_INPUTS = 18  # from this opset on


@dataclass(frozen=True)
class Value:
    """A tensor of a graph. Types are never promoted: an `int` operand is int64, and a `float` is float32."""

    op: "Builder"
    name: str
    shape: tuple[int, ...] = ()  # known only straight after `reshape`

    def to(self, dtype: Any) -> "Value":
        return self.op.Cast(self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *shape: int) -> "Value":
        return Value(self.op, self.op.Reshape(self, shape).name, shape)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op.Unsqueeze(self, axes)

    def take(self, indices: Any, axis: int = 0) -> "Value":
        return self.op.Gather(self, indices, axis=axis)

    def clip(self, low: Any, high: Any) -> "Value":
        return self.op.Min(self.op.Max(self, low), high)

    def max(self, *axes: int) -> "Value":
        if self.op.opset < _AXES_ARE_INPUTS:
            return self.op.ReduceMax(self, axes=axes, keepdims=0)
        return self.op.ReduceMax(self, axes, keepdims=0)

    def nonzero(self) -> "Value":
        """The positions at which a vector is true."""
        return self.op.Squeeze(self.op.NonZero(self), [0])

    def ranked(self, count: int) -> tuple["Value", "Value"]:
        """The largest values of a vector, and their positions. Of equal values, the first comes first."""
        values, positions = self.op.node("TopK", [self, [count]], outputs=2, axis=0)
        return values, positions

    def __add__(self, other: Any) -> "Value":
        return self.op.Add(self, other)

    def __sub__(self, other: Any) -> "Value":
        return self.op.Sub(self, other)

    def __rsub__(self, other: Any) -> "Value":
        return self.op.Sub(other, self)

    def __mul__(self, other: Any) -> "Value":
        return self.op.Mul(self, other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op.Div(self, other)

    __floordiv__ = __truediv__  # of integers that are not negative

    def __gt__(self, other: Any) -> "Value":
        return self.op.Greater(self, other)

    def __ge__(self, other: Any) -> "Value":
        return self.op.GreaterOrEqual(self, other)

    def __lt__(self, other: Any) -> "Value":
        return self.op.Less(self, other)

    def __and__(self, other: Any) -> "Value":
        return self.op.And(self, other)


class Builder:
    """Each ONNX operator is a method, as in `op.Softmax(logits, axis=0)`. Numbers and arrays become constants.

    Args:
        scope: Sets this graph's names apart from those of others that it is joined with.
        opset: The ONNX opset, 14 or later.
        for_onnx_runtime: Or else for OpenVINO. Either runs both graphs, but at another speed.
    """

    def __init__(self, scope: str, opset: int, for_onnx_runtime: bool) -> None:
        self.opset, self.for_onnx_runtime = opset, for_onnx_runtime
        self._prefix = f"{ADDED}{scope}/"
        self._graph = onnx.GraphProto(name=scope)

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return partial(self._single, operator)

    def input(self, name: str, dtype: Any, shape: Shape) -> Value:
        self._graph.input.append(_port(name, dtype, shape))
        return Value(self, name)

    def constant(self, value: Any) -> Value:
        array = np.asarray(value)
        name = f"{self._prefix}constant_{len(self._graph.initializer)}"
        stored = array.astype(np.float32) if array.dtype == np.float64 else array
        self._graph.initializer.append(numpy_helper.from_array(stored, name))
        return Value(self, name)

    def node(self, operator: str, inputs: Sequence[Any], outputs: int = 1, **attributes: Any) -> list[Value]:
        """Add any operator. None leaves an optional input out."""
        name = f"{self._prefix}{operator}_{len(self._graph.node)}"
        results = [f"{name}_{number}" for number in range(outputs)]
        operands = [self._name_of(operand) for operand in inputs]
        self._graph.node.append(helper.make_node(operator, operands, results, name, **attributes))
        return [Value(self, result) for result in results]

    def choose(self, condition: Value, operand: Value, change: Callable[[Value], Value], shape: Shape) -> Value:
        """The changed bytes if the condition holds, and else the operand. Only then is the change computed."""
        branches = {}
        for name, step in {"then_branch": change, "else_branch": lambda same: same}.items():
            inner = Builder(f"{self._graph.name}/{name}", self.opset, self.for_onnx_runtime)
            result = step(Value(inner, operand.name))
            branches[name] = inner.model({f"{inner._prefix}result": (result, np.uint8, shape)}).graph
        return self.If(condition, **branches)

    def model(self, outputs: Mapping[str, tuple[Value, Any, Shape]]) -> onnx.ModelProto:
        """Finish the graph. Each output comes with its type and shape."""
        for name, (value, dtype, shape) in outputs.items():
            self._graph.node.append(helper.make_node("Identity", [value.name], [name], self._prefix + name))
            self._graph.output.append(_port(name, dtype, shape))
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _single(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        return self.node(operator, inputs, **attributes)[0]

    def _name_of(self, operand: Any) -> str:
        if operand is None:
            return ""
        return operand.name if isinstance(operand, Value) else self.constant(operand).name


def _port(name: str, dtype: Any, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
