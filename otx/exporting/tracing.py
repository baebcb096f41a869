"""From a torch module to an ONNX or OpenVINO graph."""

import ast
import copy
import inspect
import io
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from otx.api.errors import OTXError
from otx.exporting.layers import FLOAT_PREFIX, SourceNode, float_modules, name_layers
from otx.exporting.quiet import mute_loggers
from otx.exporting.rewrites import rewrite
from otx.runtime.items import Arrays
from otx.training.optimizer import exclusive_export

if TYPE_CHECKING:
    import onnx

logger = logging.getLogger(__name__)

DynamicAxes = dict[str, dict[int, str]]  # for each input or output, the axes whose length may vary, with their names

FIRST_DYNAMO_OPSET = 18

_NOISY_LOGGERS = (
    "torch.fx.experimental.symbolic_shapes",
    "torch._subclasses.fake_tensor",
)  # they print what they raise
_ROOT_SCOPE = "network"
_TORCHSCRIPT_FLOAT_SCOPE = "otx_float"


class Tracer:
    """Converts one of a learner's graphs, which is left as it was. torch.export runs at most once.

    Args:
        graph: A module that takes named tensors and returns a dict of them.
        inputs: Example inputs. Each dynamic axis must be longer than 1, or torch takes it for fixed.
        outputs: What the graph returns for them.
        dynamic_axes: The axes that may have another length later.
    """

    def __init__(self, graph: nn.Module, inputs: dict[str, Tensor], outputs: Arrays, dynamic_axes: DynamicAxes) -> None:
        # While it traces, torch swaps a module's weights for fake ones, and other threads may be predicting with it.
        shared_weights = {id(weight): weight for weight in (*graph.parameters(), *graph.buffers())}
        self._module = _PositionalGraph(copy.deepcopy(graph, shared_weights), list(inputs), list(outputs)).eval()
        self._float_modules = float_modules(self._module.network)
        self._tensors = tuple(tensor.contiguous() for tensor in inputs.values())
        self._shapes = {name: value.shape for name, value in (inputs | outputs).items()}
        self._dynamic_axes = dynamic_axes

    def to_onnx(self, opset: int) -> "onnx.ModelProto":
        """The ONNX graph, with nodes named `scope/name`.

        Args:
            opset: From 18 on it is written by torch's dynamo exporter, and below that by TorchScript.
        """
        model = self._onnx_by_dynamo(opset) if opset >= FIRST_DYNAMO_OPSET else self._onnx_by_torchscript(opset)
        written = next(entry.version for entry in model.opset_import if not entry.domain)
        if written != opset:
            raise OTXError(f"The model cannot be exported with opset {opset}. Use --opset {written}.")
        for port in (*model.graph.input, *model.graph.output):  # the exporters leave some fixed sizes unknown
            for axis, dimension in enumerate(port.type.tensor_type.shape.dim):
                if name := self._dynamic_axes.get(port.name, {}).get(axis):
                    dimension.dim_param = name
                else:
                    dimension.dim_value = self._shapes[port.name][axis]
        return model

    def to_openvino_through_onnx(self, opset: int) -> Any:
        """The OpenVINO model, converted from the ONNX graph.

        Args:
            opset: As for `to_onnx`.
        """
        model = self.to_onnx(opset)
        nodes: dict[str, SourceNode] = {}
        for node in model.graph.node:
            scope, _, node.name = node.name.rpartition("/")
            source = SourceNode(scope or _ROOT_SCOPE, node.op_type, node.input[0] if node.input else "")
            nodes |= dict.fromkeys([node.name, *node.output], source)  # OpenVINO names a last layer after its output
        network = _convert_with_openvino(io.BytesIO(model.SerializeToString()))
        name_layers(network, nodes)
        return network

    def to_openvino_directly(self) -> Any | None:
        """The OpenVINO model, converted from torch's exported program, which is much faster than through ONNX.

        Returns:
            None if OpenVINO cannot convert the program.
        """
        program, module = self._program, self._module
        shapes = [
            [-1 if axis in self._dynamic_axes.get(name, ()) else size for axis, size in enumerate(self._shapes[name])]
            for name in module.inputs
        ]
        try:
            network = _convert_with_openvino(program, input=shapes)
        except OTXError as error:
            logger.debug("%s", error)
            return None
        name_layers(network, {node.name: self._source_node(node) for node in program.graph.nodes})
        for port, name in zip([*network.inputs, *network.outputs], [*module.inputs, *module.outputs], strict=True):
            port.tensor.set_names({name})
        for parameter, name in zip(network.get_parameters(), module.inputs, strict=True):
            parameter.friendly_name = name
        return network

    @cached_property
    def _program(self) -> torch.export.ExportedProgram:
        dynamic_shapes = tuple(
            dict.fromkeys(self._dynamic_axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in self._module.inputs
        )
        with _converting("torch.export cannot trace the model", _older_opset_hint()):
            program = torch.export.export(self._module, self._tensors, dynamic_shapes=(dynamic_shapes,), strict=False)
        rewrite(program.graph)
        return program

    def _source_node(self, node: torch.fx.Node) -> SourceNode:
        scope = self._scope(path for path, _ in node.meta.get("nn_module_stack", {}).values())
        operator = getattr(node.target, "__name__", "").partition(".")[0]  # `mul.Tensor` is `mul`
        return SourceNode(scope, operator, node.all_input_nodes[0].name if node.all_input_nodes else "")

    def _scope(self, module_stack: Iterable[str]) -> str:
        """A node's scope, from the paths of the modules that were running, the outermost first."""
        modules = self._modules_by_path
        paths = [path for path in module_stack if path in modules]
        is_float = any(modules[path] in self._float_modules for path in paths)
        scope = paths[-1].removeprefix("network.") if paths else ""
        return FLOAT_PREFIX + scope if is_float else scope or _ROOT_SCOPE

    @cached_property
    def _modules_by_path(self) -> dict[str, nn.Module]:
        return dict(self._module.named_modules(remove_duplicate=False))

    def _onnx_by_dynamo(self, opset: int) -> "onnx.ModelProto":
        from onnxscript import optimizer

        program, module = self._program, self._module
        with _converting(f"The model cannot be exported with opset {opset}", _older_opset_hint()):
            exported = torch.onnx.export(
                program,
                input_names=module.inputs,
                output_names=module.outputs,
                opset_version=opset,
                optimize=False,  # its rewrite rules are slow, and remove the `+ 1e-8` that guards a division
                verbose=False,
            )
            assert exported is not None
            for node in exported.model.graph:
                paths = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
                node.name = f"{self._scope(paths[:-1])}/{node.name}"  # the last entry is the node itself
            optimizer.fold_constants(exported.model)
            optimizer.remove_unused_nodes(exported.model)
        return exported.model_proto

    def _onnx_by_torchscript(self, opset: int) -> "onnx.ModelProto":
        import onnx

        if not _has_torchscript_exporter():
            raise OTXError(
                f"Opset {opset} needs the TorchScript exporter, which torch {torch.__version__} no longer has. "
                f"Use --opset {FIRST_DYNAMO_OPSET} or later, or install an older torch."
            )
        for module in self._float_modules:  # TorchScript names each node after the scopes that are open
            module.register_forward_pre_hook(_open_float_scope)
            module.register_forward_hook(_close_float_scope)
        buffer = io.BytesIO()
        with _converting(f"The model cannot be exported with opset {opset}", "Leave out --opset."):
            torch.onnx.export(
                self._module,
                self._tensors,
                buffer,  # type: ignore[arg-type]
                input_names=self._module.inputs,
                output_names=self._module.outputs,
                dynamic_axes=self._dynamic_axes or None,
                opset_version=opset,
                dynamo=False,
            )
        model = onnx.load_from_string(buffer.getvalue())
        for number, node in enumerate(model.graph.node):
            parts = node.name.split("/")[1:-1]
            scope = ".".join(part for part in parts[1:] if not part.startswith(_TORCHSCRIPT_FLOAT_SCOPE)) or _ROOT_SCOPE
            prefix = FLOAT_PREFIX if _TORCHSCRIPT_FLOAT_SCOPE in node.name else ""
            node.name = f"{prefix}{scope}/{node.op_type}_{number}"
        return model


class _PositionalGraph(nn.Module):
    """The exporters pass tensors by position, and a graph takes them by name."""

    def __init__(self, graph: nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.network, self.inputs, self.outputs = graph, inputs, outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        try:
            with _ExampleLength():
                found = self.network(**dict(zip(self.inputs, tensors, strict=True)))
        except RuntimeError as error:  # for some of these, torch.export would print the whole graph so far
            raise OTXError(str(error)) from error
        return tuple(found[name] for name in self.outputs)


class _ExampleLength(TorchFunctionMode):
    """`len(tensor)` would fix the batch size even if the result is never used, as in D-FINE and RT-DETR.

    This gives the example's length and leaves the axis dynamic. If that number does matter, the export's check fails.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__len__ and args[0].ndim and isinstance(length := args[0].shape[0], torch.SymInt):
            return length.node.hint if length.node.has_hint() else len(args[0])
        return function(*args, **kwargs or {})


def _convert_with_openvino(source: Any, **options: Any) -> Any:
    import openvino

    with _converting("OpenVINO cannot convert the model"):
        root = logging.getLogger()  # OpenVINO reconfigures it, and restores it only if the conversion succeeds
        level, filters, handlers = root.level, list(root.filters), list(root.handlers)
        try:
            return openvino.convert_model(source, **options)
        finally:
            root.setLevel(level)
            root.filters, root.handlers = filters, handlers


@contextmanager
def _converting(failure: str, hint: str = "") -> Iterator[None]:
    """Runs one exporter at a time and without warnings, and turns whatever it raises into a one-line error."""
    with exclusive_export(), warnings.catch_warnings(), mute_loggers(*_NOISY_LOGGERS), torch.no_grad():
        warnings.simplefilter("ignore")  # they guess at faults that the check against torch then measures
        try:
            yield
        except Exception as error:
            cause = error.__cause__ or error  # the ONNX exporter wraps it in a page of general advice
            reason = str(cause).strip().partition("\n")[0].rstrip(".")
            raise OTXError(f"{failure}: {reason}. {hint}".strip()) from error


def _has_torchscript_exporter() -> bool:
    return "dynamo" in inspect.signature(torch.onnx.export).parameters


def _older_opset_hint() -> str:
    return f"Try --opset {FIRST_DYNAMO_OPSET - 1}, which uses TorchScript." if _has_torchscript_exporter() else ""


def _open_float_scope(*_: object) -> None:
    torch._C._get_tracing_state().push_scope(f"Module::{_TORCHSCRIPT_FLOAT_SCOPE}")


def _close_float_scope(*_: object) -> None:
    torch._C._get_tracing_state().pop_scope()
