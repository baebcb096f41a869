"""Writing a small ONNX graph as expressions, and OpenCV's resizing as such a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from otx.runtime.engines import ADDED
from otx.runtime.libraries import onnx
from otx.runtime.pipeline import LARGEST_UNREDUCED, REDUCTIONS

Shape = Sequence[int | str]  # a name stands for a length that varies
Operand: TypeAlias = "Value | ArrayLike | None"  # None leaves an optional input out

_IR_VERSION = 8
_AXES_ARE_INPUTS = 18  # from this opset on
_WEIGHT_STEPS = 2048.0


def _bind(operator: str) -> Callable[["Value", Operand], "Value"]:
    return lambda value, other: value.op.node(operator, [value, other])[0]


@dataclass(frozen=True)
class Value:
    """A tensor of a graph. Types are never promoted: an `int` operand is int64, and a `float` is float32."""

    op: "Builder"
    name: str
    shape: tuple[int, ...] = ()  # known only straight after `reshape`

    def to(self, dtype: DTypeLike) -> "Value":
        return self.op.Cast(self, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *shape: int) -> "Value":
        return Value(self.op, self.op.Reshape(self, shape).name, shape)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op.Unsqueeze(self, axes)

    def take(self, indices: Operand, axis: int = 0) -> "Value":
        return self.op.Gather(self, indices, axis=axis)

    def clip(self, low: Operand, high: Operand) -> "Value":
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

    def __rsub__(self, other: Operand) -> "Value":
        return self.op.Sub(other, self)

    __add__ = _bind("Add")
    __sub__ = _bind("Sub")
    __mul__ = _bind("Mul")
    __truediv__ = _bind("Div")
    __gt__ = _bind("Greater")
    __ge__ = _bind("GreaterOrEqual")
    __lt__ = _bind("Less")
    __and__ = _bind("And")
    __floordiv__ = __truediv__  # of integers that are not negative


class Builder:
    """Each ONNX operator is a method, as in `op.Softmax(logits, axis=0)`. Numbers and arrays become constants.

    Args:
        scope: Sets this graph's names apart from those of others that it is joined with.
        opset: The ONNX opset, 14 or later.
        transposes_quickly: Whether the runtime is quick at transposing and at products of bytes, and slow at picking
            single values, as ONNX Runtime is. OpenVINO is the reverse. Only the speed depends on it.
    """

    def __init__(self, scope: str, opset: int, transposes_quickly: bool = False) -> None:
        self.opset, self.transposes_quickly = opset, transposes_quickly
        self._prefix = f"{ADDED}{scope}/"
        self._graph = onnx.GraphProto(name=scope)

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.node(operator, inputs, **attributes)[0]

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> Value:
        self._graph.input.append(_describe_port(name, dtype, shape))
        return Value(self, name)

    def constant(self, value: ArrayLike) -> Value:
        array = np.asarray(value)
        name = f"{self._prefix}constant_{len(self._graph.initializer)}"
        stored = array.astype(np.float32) if array.dtype == np.float64 else array
        self._graph.initializer.append(onnx.numpy_helper.from_array(stored, name))
        return Value(self, name)

    def node(self, operator: str, inputs: Sequence[Operand], outputs: int = 1, **attributes: Any) -> list[Value]:
        """Add any operator."""
        name = f"{self._prefix}{operator}_{len(self._graph.node)}"
        results = [f"{name}_{number}" for number in range(outputs)]
        values = (each if isinstance(each, Value | None) else self.constant(each) for each in inputs)
        operands = [value.name if value else "" for value in values]
        self._graph.node.append(onnx.helper.make_node(operator, operands, results, name, **attributes))
        return [Value(self, result) for result in results]

    def choose(self, condition: Value, operand: Value, change: Callable[[Value], Value], shape: Shape) -> Value:
        """The changed bytes if the condition holds, and else the operand. Only then is the change computed."""
        branches = {}
        for name, step in {"then_branch": change, "else_branch": lambda same: same}.items():
            inner = Builder(f"{self._graph.name}/{name}", self.opset, self.transposes_quickly)
            result = step(Value(inner, operand.name))
            branches[name] = inner.model({f"{inner._prefix}result": (result, np.uint8, shape)}).graph
        return self.If(condition, **branches)

    def model(self, outputs: Mapping[str, tuple[Value, DTypeLike, Shape]]) -> "onnx.ModelProto":
        """Finish the graph. Each output comes with its type and shape."""
        for name, (value, dtype, shape) in outputs.items():
            self._graph.node.append(onnx.helper.make_node("Identity", [value.name], [name], self._prefix + name))
            self._graph.output.append(_describe_port(name, dtype, shape))
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        return onnx.helper.make_model(self._graph, opset_imports=opsets, ir_version=_IR_VERSION)


def _describe_port(name: str, dtype: DTypeLike, shape: Shape) -> "onnx.ValueInfoProto":
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def antialias(image: Value, size: Sequence[int]) -> Value:
    """An image with its blocks averaged, as `Pipeline.view` does it for an input of this size."""

    def fitting(pixels: Value) -> Value:
        return pixels.op.ReduceMin(pixels.op.Shape(pixels).take([0, 1]) // list(size), keepdims=0)

    def average(pixels: Value) -> Value:
        op = pixels.op
        times = op.Where(fitting(pixels) >= max(REDUCTIONS), [max(REDUCTIONS)], [min(REDUCTIONS)])
        blocks = op.Shape(pixels).take([0, 1]) // times
        bands = op.Reshape(op.Slice(pixels, [0, 0], blocks * times), op.Concat(blocks.take([0]), times, [-1], axis=0))
        if op.transposes_quickly:  # this sums bytes without a copy in floats
            down = op.MatMulInteger(op.Expand(np.uint8(1), op.Concat([1], times, axis=0)), bands).to(np.float32)
        else:
            down = op.ReduceSum(bands.to(np.float32), [1])
        # Both runtimes are slow to sum across interleaved colours, and quick to multiply.
        each_colour = op.Slice(np.tile(np.eye(3), (max(REDUCTIONS), 1)), [0], times * 3)
        sums = op.MatMul(op.Reshape(down, op.Concat([-1], times * 3, axis=0)), each_colour)
        means = op.Round(sums / (times * times).to(np.float32)).to(np.uint8)
        return op.Reshape(means, op.Concat(blocks, [3], axis=0))

    is_large = image.op.ReduceProd(image.op.Shape(image).take([0, 1]), keepdims=0) > LARGEST_UNREDUCED
    is_reduced = is_large & (fitting(image) >= min(REDUCTIONS))
    return image.op.choose(is_reduced, image, average, ["view_height", "view_width", 3])


def resize(image: Value, size: Sequence[int], filled: Value | None = None, padding: int = 0) -> Value:
    """From uint8 of H x W x 3 to a network's input: float32 of 1 x 3 x `size`.

    ONNX's Resize is a grey level off in many pixels, which is enough to move an INT8 model's answers. So this takes the
    steps of OpenCV's bilinear resizing: weights of 11 bits, and the same roundings. With `filled`, the image takes only
    that height and width in the top left corner, and the rest is `padding`.
    """
    op, (height, width) = image.op, size
    sides, target = op.Shape(image), op.constant(list(size)) if filled is None else filled
    above, below, down = _find_neighbours(sides.take([0]), target.take([0]), height)
    left, right, across = _find_neighbours(sides.take([1]), target.take([1]), width)
    transposed = op.transposes_quickly  # then the work is laid out as width x 3 x height, else as height x 3 x width
    each_row, each_column = ((height,), (width, 1, 1)) if transposed else ((height, 1, 1), (width,))
    down, across = down.reshape(*each_row), across.reshape(*each_column)

    def share(rows: Value, weight: Value) -> Value:
        """What these rows add to each pixel, in quarters of a grey level."""
        lines = op.Flatten(image, axis=1).take(rows)
        if transposed:
            columns = op.Transpose(lines).reshape(-1, 3, height)
            picked = [columns.take(own) for own in (left, right)]
        else:
            places = [(own * 3 + np.arange(3)[:, None]).reshape(3 * width) for own in (left, right)]
            picked = [lines.take(own, axis=1).reshape(height, 3, width) for own in places]
        first, second = (own.to(np.float32) for own in picked)
        mixed = op.Floor(first * ((1.0 - across) * 128.0) + second * (across * 128.0))
        # The weight in two parts, since the whole product has 26 bits and a float32 holds 24.
        coarse = op.Floor(weight * 64.0) * (1 / 64)
        return op.Floor(mixed * (coarse * (1 / 32)) + op.Floor(mixed * ((weight - coarse) * 64.0)) * (1 / 2048))

    pixels = op.Floor((share(above, 1.0 - down) + share(below, down) + 2.0) * 0.25)
    if filled is not None:
        in_rows = (op.constant(np.arange(height)) < filled.take([0])).to(np.float32).reshape(*each_row)
        in_columns = (op.constant(np.arange(width)) < filled.take([1])).to(np.float32).reshape(*each_column)
        pixels = (pixels - float(padding)) * in_rows * in_columns + float(padding)
    return op.Transpose(pixels, perm=[1, 2, 0] if transposed else [1, 0, 2]).reshape(1, 3, height, width)


def _find_neighbours(source: Value, target: Value, count: int) -> tuple[Value, Value, Value]:
    """For each of `count` positions along a side: the two pixels that it lies between, and the second's weight."""
    op = source.op
    # In integers, so that a device which computes in half precision still reads the right pixels.
    numerator, denominator = source * (2 * np.arange(count) + 1) + target, target * 2
    second = numerator // denominator
    fraction = (numerator - second * denominator).to(np.float32) / denominator.to(np.float32)
    start = (second - 1).to(np.float32)
    fraction = (start + fraction) - start  # OpenCV holds the position as a float32, which rounds its fraction
    weight = op.Round(fraction.clip(0.0, 1.0) * _WEIGHT_STEPS) * (1 / _WEIGHT_STEPS)
    return (second - 1).clip(0, source - 1), second.clip(0, source - 1), weight
