"""From a torch module to the program and the ONNX graph that the formats convert."""

import ast
import copy
import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.overrides import TorchFunctionMode

from otx.api.errors import OTXError
from otx.exporting.options import FIRST_DYNAMO_OPSET
from otx.exporting.recipes import FLOAT_PREFIX, mute_loggers
from otx.runtime.items import Arrays
from otx.runtime.libraries import onnx
from otx.runtime.novelty import EMBEDDING, find_embedding
from otx.training.optimizer import exclusive_export

DynamicAxes = dict[str, dict[int, str]]  # for each input or output, the axes whose length may vary, with their names

aten = torch.ops.aten

_OLDER_OPSET = f"Try --opset {FIRST_DYNAMO_OPSET - 1}, which uses TorchScript."
_NOISY_LOGGERS = ("torch.fx.experimental.symbolic_shapes", "torch._subclasses.fake_tensor")  # they print their errors
_DEFAULT_FLOAT_LAYERS = ("decode",)
# Each position's result depends on its own channels alone, if those are the last axis.
_POSITION_WISE = (aten.linear.default, aten.gelu.default, aten.dropout.default)
_ROOT_SCOPE = "network"
_TORCHSCRIPT_FLOAT_SCOPE = "otx_float"


class SourceNode(NamedTuple):
    """A node of torch's exported program or of an ONNX graph."""

    scope: str
    operator: str
    first_input: str  # the name of a node


class Tracer:
    """Converts a module that takes named tensors and returns a dict of them, and leaves it as it was.

    `outputs` is what it returns for the example `inputs`. In those, each dynamic axis must be longer than 1, or torch
    takes it for fixed. torch.export runs at most once.
    """

    def __init__(self, graph: nn.Module, inputs: dict[str, Tensor], outputs: Arrays, dynamic_axes: DynamicAxes) -> None:
        # While it traces, torch swaps a module's weights for fake ones, and other threads may be predicting with it.
        shared_weights = {id(weight): weight for weight in (*graph.parameters(), *graph.buffers())}
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._module = _PositionalGraph(copy.deepcopy(graph, shared_weights), self.inputs, self.outputs).eval()
        self._float_modules = find_float_modules(self._module.network)
        self._modules_by_path = dict(self._module.named_modules(remove_duplicate=False))
        self._tensors = tuple(tensor.contiguous() for tensor in inputs.values())
        self._shapes = {name: value.shape for name, value in (inputs | outputs).items()}
        self._dynamic_axes = dynamic_axes

    def to_onnx(self, opset: int) -> "onnx.ModelProto":
        """The ONNX graph, with nodes named `scope/name`."""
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

    @cached_property
    def program(self) -> torch.export.ExportedProgram:
        """torch's exported program, with changes that keep its results and make it convert or run better."""
        axes = tuple(dict.fromkeys(self._dynamic_axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in self.inputs)
        with self.converting("torch.export cannot trace the model", _OLDER_OPSET):
            program = torch.export.export(self._module, self._tensors, dynamic_shapes=(axes,), strict=False)
        for rewrite in (_remove_assertions, _remove_needless_reshapes, _generalise_3d_convolutions, _flatten_positions):
            rewrite(program.graph)
        return program

    def shape_of(self, name: str) -> list[int]:
        """An input's shape, with -1 for an axis whose length may vary."""
        free = self._dynamic_axes.get(name, ())
        return [-1 if axis in free else size for axis, size in enumerate(self._shapes[name])]

    def list_program_nodes(self) -> dict[str, SourceNode]:
        nodes = {}
        for node in self.program.graph.nodes:
            scope = self._scope(path for path, _ in node.meta.get("nn_module_stack", {}).values())
            operator = getattr(node.target, "__name__", "").partition(".")[0]  # `mul.Tensor` is `mul`
            nodes[node.name] = SourceNode(scope, operator, node.all_input_nodes[0].name if node.all_input_nodes else "")
        return nodes

    @staticmethod
    def detach_scopes(model: "onnx.ModelProto") -> dict[str, SourceNode]:
        """Take the scopes out of the names that `to_onnx` gave. Return each node by its name and by its outputs'."""
        nodes: dict[str, SourceNode] = {}
        for node in model.graph.node:
            scope, _, node.name = node.name.rpartition("/")
            source = SourceNode(scope or _ROOT_SCOPE, node.op_type, node.input[0] if node.input else "")
            nodes |= dict.fromkeys([node.name, *node.output], source)
        return nodes

    @staticmethod
    @contextmanager
    def converting(failure: str, hint: str = "") -> Iterator[None]:
        """Run one converter at a time and without warnings, and turn whatever it raises into a one-line error."""
        with exclusive_export(), warnings.catch_warnings(), mute_loggers(*_NOISY_LOGGERS), torch.no_grad():
            warnings.simplefilter("ignore")  # they guess at faults that the check against torch then measures
            root = logging.getLogger()  # OpenVINO reconfigures it, and restores it only if the conversion succeeds
            level, filters, handlers = root.level, list(root.filters), list(root.handlers)
            try:
                yield
            except Exception as error:
                root.setLevel(level)
                root.filters, root.handlers = filters, handlers
                cause = error.__cause__ or error  # the ONNX exporter wraps it in a page of general advice
                reason = str(cause).strip().partition("\n")[0].rstrip(".")
                raise OTXError(f"{failure}: {reason}. {hint}".strip()) from error

    def _scope(self, module_stack: Iterable[str]) -> str:
        """A node's scope, from the paths of the modules that were running, the outermost first."""
        modules = self._modules_by_path
        paths = [path for path in module_stack if path in modules]
        is_float = any(modules[path] in self._float_modules for path in paths)
        scope = paths[-1].removeprefix("network.") if paths else ""
        return FLOAT_PREFIX + scope if is_float else scope or _ROOT_SCOPE

    def _onnx_by_dynamo(self, opset: int) -> "onnx.ModelProto":
        from onnxscript import optimizer

        program = self.program
        with self.converting(f"The model cannot be exported with opset {opset}", _OLDER_OPSET):
            exported = torch.onnx.export(
                program,
                input_names=self.inputs,
                output_names=self.outputs,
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
        state = torch._C._get_tracing_state
        for module in self._float_modules:  # TorchScript names each node after the scopes that are open
            module.register_forward_pre_hook(lambda *_: state().push_scope(f"Module::{_TORCHSCRIPT_FLOAT_SCOPE}"))
            module.register_forward_hook(lambda *_: state().pop_scope())
        buffer = io.BytesIO()
        with self.converting(f"The model cannot be exported with opset {opset}", "Leave out --opset."):
            torch.onnx.export(
                self._module,
                self._tensors,
                buffer,  # type: ignore[arg-type]
                input_names=self.inputs,
                output_names=self.outputs,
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
        return tuple(find_embedding(found) if name == EMBEDDING else found[name] for name in self.outputs)


class _ExampleLength(TorchFunctionMode):
    """`len(tensor)` would fix the batch size even if the result is never used, as in D-FINE and RT-DETR.

    This gives the example's length and leaves the axis dynamic. If that number does matter, the export's check fails.
    """

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        if func is Tensor.__len__ and args[0].ndim and isinstance(length := args[0].shape[0], torch.SymInt):
            return length.node.hint if length.node.has_hint() else len(args[0])
        return func(*args, **kwargs or {})


def find_float_modules(graph: nn.Module) -> set[nn.Module]:
    """The modules of a learner's graph that stay in floating point, with all their submodules.

    Its attribute `float_layers` names them. A name matches every submodule whose dotted path ends with it.
    """
    found: set[nn.Module] = set()
    modules = dict(graph.named_modules(remove_duplicate=False))
    for name in getattr(graph, "float_layers", _DEFAULT_FLOAT_LAYERS):
        matches = [module for path, module in modules.items() if f".{path}".endswith(f".{name}")]
        if not matches and name not in _DEFAULT_FLOAT_LAYERS:
            raise OTXError(
                f"{type(graph).__name__}.float_layers: there is no submodule '{name}'. Give a tuple of submodule names."
            )
        found.update(part for module in matches for part in module.modules())
    return found


def _remove_assertions(graph: fx.Graph) -> None:
    """No export runs them, and the ONNX exporter fails on the code that only feeds one, as in D-FINE."""
    for assertion in (aten._assert_scalar.default, aten._assert_tensor_metadata.default):
        for node in graph.find_nodes(op="call_function", target=assertion):
            graph.erase_node(node)
    graph.eliminate_dead_code()


def _remove_needless_reshapes(graph: fx.Graph) -> None:
    """transformers reshapes the result of attention to the shape that it has, and OpenVINO converts that wrongly."""
    for node in graph.find_nodes(op="call_function", target=aten.reshape.default):
        source = node.args[0]
        same_shape = statically_known_true(sym_eq(tuple(node.meta["val"].shape), tuple(source.meta["val"].shape)))
        if same_shape and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _generalise_3d_convolutions(graph: fx.Graph) -> None:
    """The ONNX exporter gives a `conv3d` without a bias one of the wrong shape. It writes `convolution` correctly."""
    # A traced call leaves out the last arguments where they have these values.
    defaults: list[fx.node.Argument] = [None, None, None, [1, 1, 1], [0, 0, 0], [1, 1, 1], 1]
    for node in graph.find_nodes(op="call_function", target=aten.conv3d.default):
        clip, weight, bias, stride, padding, dilation, groups = list(node.args) + defaults[len(node.args) :]
        if bias is None:
            node.target = aten.convolution.default
            node.args = (clip, weight, None, stride, padding, dilation, False, [0, 0, 0], groups)


def _flatten_positions(graph: fx.Graph) -> None:
    """Run each layer norm of a channels-last map, and the MLP after it, on batch x positions x channels.

    With four axes, OpenVINO's CPU plugin changes the memory layout around the norm and fuses nothing into the
    MLP. That takes two fifths of an INT8 ConvNeXt's time.
    """
    for norm in graph.find_nodes(op="call_function", target=aten.layer_norm.default):
        source, normalised_axes = norm.args[:2]
        shape = source.meta["val"].shape
        if len(shape) != 4 or len(normalised_axes) != 1 or not all(isinstance(side, int) for side in shape[1:3]):
            continue
        chain = _find_position_wise_chain(norm)
        if any(user.op == "output" for user in chain[-1].users):  # the program knows its outputs by their names
            continue

        with graph.inserting_before(norm):
            flat = graph.call_function(aten.flatten.using_ints, (source, 1, 2))
        flat.meta = norm.meta | {"val": source.meta["val"]}
        norm.replace_input_with(source, flat)

        last = chain[-1]
        readers = list(last.users)
        with graph.inserting_after(last):
            restored = graph.call_function(aten.unflatten.int, (last, 1, list(shape[1:3])))
        restored.meta = dict(last.meta)
        for reader in readers:
            reader.replace_input_with(last, restored)

        for node in (flat, *chain):
            node.meta["val"] = node.meta["val"].flatten(1, 2)


def _find_position_wise_chain(first: fx.Node) -> list[fx.Node]:
    """The node, and those that follow it one by one without mixing positions."""
    chain = [first]
    while len(chain[-1].users) == 1:
        (user,) = chain[-1].users
        if user.target not in _POSITION_WISE or user.args[0] is not chain[-1]:
            break
        chain.append(user)
    return chain
