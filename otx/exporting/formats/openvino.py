"""OpenVINO's format."""

import hashlib
import io
import logging
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from otx.api.entities.model import ModelFormat, ModelOptimizationType
from otx.api.errors import OTXError
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.exporting import recipes
from otx.exporting.end_to_end.base import find_end_to_end
from otx.exporting.formats.base import ExportFormat, describe_end_to_end
from otx.exporting.options import FIRST_DYNAMO_OPSET, QuantizationParameters
from otx.exporting.recipes import FP16, SMOOTHING, Layer, Role, quiet_nncf
from otx.runtime.engines import ADDED, IMAGE, METADATA_KEY, NETWORK_PORT, ExportedGraph, ExportedModel, cast_inputs
from otx.runtime.engines.openvino import CHECKSUM_KEY, OpenVINOGraph, OpenVINOModel, fix_batch_size, read_openvino
from otx.runtime.items import Array, Arrays
from otx.runtime.libraries import openvino, opset13
from otx.runtime.model_metadata import ModelSpec
from otx.runtime.novelty import EMBEDDING
from otx.runtime.pipeline import Graph, Pipeline

if TYPE_CHECKING:
    from onnx import ModelProto
    from openvino import Model, Node, Output

    from otx.exporting.tracing import SourceNode, Tracer

logger = logging.getLogger(__name__)

WEIGHTED = ("Convolution", "GroupConvolution", "MatMul")
_ROLES = {"MVN": Role.NORM, "Softmax": Role.SOFTMAX, "ScaledDotProductAttention": Role.ATTENTION}
_ROLES |= dict.fromkeys(WEIGHTED, Role.WEIGHTED)
_CHECKSUM_PLACEHOLDER = "checksum-to-come-" * 4
_FUSED_INTO_WEIGHTS = {"batch_norm", "mul", "div", "add", "sub", "BatchNormalization", "Mul", "Div", "Add", "Sub"}
# With constants as their other inputs, these follow a convolution into its layout, so that it can absorb them.
_ELEMENTWISE = ("Add", "Multiply", "Gelu", "Relu", "FakeQuantize")


class OpenVINOFormat(ExportFormat["Model"]):
    name, runtime, archive, engine, has_cpp_program = "openvino", "openvino", "openvino.zip", OpenVINOModel, True
    libraries = ("openvino", "openvino-telemetry")  # an old one of the second would not obey the switch that otx sets
    export_type, model_format, optimization_type = ExportType.OPENVINO, ModelFormat.OPENVINO, ModelOptimizationType.MO

    def convert(self, tracer: "Tracer", opset: int, is_faithful: Callable[[ExportedGraph], bool]) -> "Model":
        """Directly where that works. OpenVINO lacks some of torch's operators, and converts a few patterns wrongly."""
        if opset >= FIRST_DYNAMO_OPSET and (network := convert_directly(tracer)):
            with suppress(RuntimeError):
                if is_faithful(OpenVINOGraph(network)):
                    return network
            logger.debug("The direct conversion to OpenVINO differs from torch.")
        return convert_through_onnx(tracer, opset)

    def copy_network(self, model: ExportedModel, graph: str) -> "Model":
        return model.networks[graph].clone()

    def serialize(self, network: "Model", graph: str, spec: ModelSpec) -> Sequence[bytes]:
        for port in (*network.inputs, *network.outputs):  # Model API needs exactly one name for each
            port.tensor.set_names({min(port.names, key=lambda name: (not name.isidentifier(), name))})
        half = spec.metadata.precision == FP16
        if spec.metadata.end_to_end:
            # Only the network's weights become FP16: thresholds and coordinates need their precision.
            stored = read_openvino(*_save(network, half), "The export") if half else network
            network, half = self._join(stored, spec.pipeline), False
            for key, value in describe_end_to_end(spec).items():
                network.set_rt_info(value, key)
        else:
            if network.has_rt_info("model_info"):  # a parameter may have made some of it untrue, such as the tiles
                del network.get_rt_info()["model_info"]
            for key, value in spec.pipeline.export_spec().metadata(graph, spec.schema).items():
                network.set_rt_info(value, ["model_info", key])
            network = _hide_embedding(network)
        network.set_rt_info(spec.metadata.to_json(), METADATA_KEY)
        network.set_rt_info(_CHECKSUM_PLACEHOLDER, CHECKSUM_KEY)
        xml, weights = _save(network, half)
        return xml.replace(_CHECKSUM_PLACEHOLDER.encode(), hashlib.sha256(weights).hexdigest().encode()), weights

    def compile_steps(self, steps: "ModelProto") -> ExportedGraph:
        return OpenVINOGraph(_convert_steps(steps))

    def list_layers(self, network: "Model") -> list[Layer]:
        layers = []
        for node in network.get_ordered_ops():
            inputs, outputs = list(map(_name_tensor, node.input_values())), list(map(_name_tensor, node.outputs()))
            layers.append(Layer(node.friendly_name, _ROLES.get(node.get_type_name()), inputs, outputs))
        return layers

    def probe(self, network: "Model", tensors: Collection[str]) -> Graph:
        network = fix_batch_size(network)
        ports = {_name_tensor(port): port for node in network.get_ordered_ops() for port in node.outputs()}
        ports = {name: ports[name] for name in tensors}
        for name, port in ports.items():
            port.tensor.add_names({name})
        network.add_outputs(list(ports.values()))
        graph = OpenVINOGraph(network)

        def run(inputs: Arrays) -> Arrays:
            outputs = graph.run(inputs)
            return {name: outputs[port.any_name] for name, port in ports.items()}

        return run

    def quantize_layers(
        self, network: "Model", inputs: Sequence[Arrays], in_float: list[str], settings: QuantizationParameters
    ) -> "Model":
        layers = self.list_layers(network)
        types = {port.any_name: port.element_type.to_dtype() for port in network.inputs}
        transformer = recipes.is_like_a_transformer(layers)
        # OpenVINO fuses attention in floating point, which without VNNI is faster than its parts in INT8.
        attention = [layer.name for layer in layers if layer.role is Role.ATTENTION]
        with quiet_nncf() as nncf:
            advanced = recipes.build_advanced_parameters(nncf, settings.clip_activations)
            advanced.smooth_quant_alphas.matmul = SMOOTHING
            network = nncf.quantize(
                network,
                nncf.Dataset(inputs, partial(cast_inputs, types=types)),
                preset=nncf.QuantizationPreset("mixed" if transformer else settings.preset.lower()),
                subset_size=len(inputs),
                model_type=nncf.ModelType.TRANSFORMER if transformer else None,
                ignored_scope=nncf.IgnoredScope(names=in_float + attention, validate=False),
                advanced_parameters=advanced,
            )
        convert_linear_layers(network)
        return network

    def compress_weights(self, network: "Model", in_float: list[str], is_quantized: bool) -> "Model":
        if not is_quantized:  # OpenVINO multiplies with these matrices directly, which is faster than FP32 on some CPUs
            others = [node.friendly_name for node in network.get_ordered_ops() if "Convolution" in node.get_type_name()]
            with quiet_nncf() as nncf:
                ignored = nncf.IgnoredScope(names=in_float + others, validate=False)
                network = nncf.compress_weights(network, ignored_scope=ignored)
        for layer in network.get_ordered_ops():
            if layer.get_type_name() in WEIGHTED and layer.friendly_name not in in_float:
                _store_weights_in_8_bits(layer)
        return network

    def _join(self, network: "Model", pipeline: Pipeline) -> "Model":
        """A copy of a network, with a pipeline's steps around it."""
        steps, network = find_end_to_end(pipeline), fix_batch_size(network)
        ports = {port.any_name: (port.element_type.to_dtype(), list(port.shape)) for port in network.outputs}
        before = _convert_steps(steps.build_before(self.transposes_quickly))
        after = _convert_steps(steps.build_after(ports))

        (image,) = before.get_parameters()
        sources = {NETWORK_PORT + port.any_name: port.node.input_value(0) for port in network.outputs}
        resized = before.get_results()[0].input_value(0)
        _redirect(network.input(), resized)
        for parameter in after.get_parameters():
            _redirect(parameter.output(0), sources.get(parameter.friendly_name, image.output(0)))
        for layer in network.get_ordered_ops():  # an inner tensor may have the name of a final output
            for port in layer.outputs():
                port.tensor.set_names(set())
        for name, port in (sources | {NETWORK_PORT + IMAGE: resized}).items():
            port.tensor.set_names({name})
        return openvino.Model(after.get_results(), [image], network.friendly_name)


OPENVINO = OpenVINOFormat()


def convert_directly(tracer: "Tracer") -> "Model | None":
    """From torch's exported program, which is much faster than through ONNX. None if that cannot be done."""
    try:
        program, inputs, outputs = tracer.program, tracer.inputs, tracer.outputs
        with tracer.converting("OpenVINO cannot convert the model"):
            network = openvino.convert_model(program, input=[tracer.shape_of(name) for name in inputs])
    except OTXError as error:
        logger.debug("%s", error)
        return None
    _name_layers(network, tracer.list_program_nodes())
    for port, name in zip([*network.inputs, *network.outputs], [*inputs, *outputs], strict=True):
        port.tensor.set_names({name})
    for parameter, name in zip(network.get_parameters(), inputs, strict=True):
        parameter.friendly_name = name
    return network


def convert_through_onnx(tracer: "Tracer", opset: int) -> "Model":
    model = tracer.to_onnx(opset)
    nodes = tracer.detach_scopes(model)
    with tracer.converting("OpenVINO cannot convert the model"):
        network = openvino.convert_model(io.BytesIO(model.SerializeToString()))
    _name_layers(network, nodes)
    return network


def _name_tensor(port: "Output") -> str:
    return f"{port.node.friendly_name}:{port.index}"


def _name_layers(network: "Model", nodes: Mapping[str, "SourceNode"]) -> None:
    """Put each layer's scope before its name, which OpenVINO has just begun with that of the node that it came from."""
    sources: dict[Node, SourceNode] = {}
    for layer in reversed(network.get_ordered_ops()):
        if layer.get_type_name() in ("Parameter", "Constant", "Result"):
            continue
        # A fused layer has a generated name, but its output keeps that of the last node. Failing both, the layer is
        # one of several that stand for one node, so it belongs with its reader.
        outputs = sorted(name.partition(":")[0] for output in layer.outputs() for name in output.names)
        readers = [port.get_node() for output in layer.outputs() for port in output.get_target_inputs()]
        named = [nodes[name] for name in (layer.friendly_name.partition("/")[0], *outputs) if name and name in nodes]
        source = next(iter(named or sorted(sources[reader] for reader in readers if reader in sources)), None)
        if source is None:
            continue
        sources[layer] = source
        scope = _undo_fusion(source, nodes).scope if layer.get_type_name() in WEIGHTED else source.scope
        layer.friendly_name = f"{scope}/{layer.friendly_name}"


def _undo_fusion(source: "SourceNode", nodes: Mapping[str, "SourceNode"]) -> "SourceNode":
    """The node of a weighted layer, which may be known by a BatchNorm or factor that it has absorbed."""
    # An in-place operator, such as `relu_`, takes over the name of its input.
    while (source.operator in _FUSED_INTO_WEIGHTS or source.operator.endswith("_")) and source.first_input in nodes:
        source = nodes[source.first_input]
    return source


def _hide_embedding(network: "Model") -> "Model":
    """Model API refuses a further output, and a file keeps only what its outputs need. So one is cast to its type."""
    if not any(EMBEDDING in port.names for port in network.outputs):
        return network
    network = network.clone()
    vector = (hidden := network.output(EMBEDDING).node).input_value(0)
    network.remove_result(hidden)
    carrier = next(port for port in network.outputs if port.element_type == vector.element_type)
    names, source = carrier.names, carrier.node.input_value(0)
    carrier.node.input(0).replace_source_output(opset13.convert_like(source, vector, name=EMBEDDING).output(0))
    source.tensor.set_names(set())
    carrier.tensor.set_names(names)
    return network


def _save(network: "Model", half: bool) -> tuple[bytes, bytes]:
    try:
        with tempfile.TemporaryDirectory(prefix="otx-") as folder:
            path = Path(folder) / "model.xml"
            openvino.save_model(network, path, compress_to_fp16=half)
            return path.read_bytes(), path.with_suffix(".bin").read_bytes()
    except (OSError, RuntimeError) as error:
        raise OTXError(f"{tempfile.gettempdir()}: cannot hold the model. Free some space or set TMPDIR.") from error


def _convert_steps(model: "ModelProto") -> "Model":
    """The graph of the pre- or post-processing, whose layers have the same names every time."""
    converted = openvino.Core().read_model(model.SerializeToString(), b"")
    layers = converted.get_ordered_ops()
    choices = [layer for layer in layers if layer.get_type_name() == "If"]
    branches = [body for choice in choices for body in (choice.get_then_body(), choice.get_else_body())]
    layers += [layer for body in branches for layer in body.get_ordered_ops()]
    for number, layer in enumerate(layers):
        if layer.get_type_name() != "Parameter":
            layer.friendly_name = f"{ADDED}{model.graph.name}/{layer.get_type_name()}_{number}"
        if layer.get_type_name() == "TopK":  # ONNX keeps equal values in order, which the conversion forgets
            layer.set_attribute("stable", True)
    for port, declared in zip(converted.outputs, model.graph.output, strict=True):
        port.tensor.set_names({declared.name})
    return converted


def _redirect(old: "Output", new: "Output") -> None:
    for reader in old.get_target_inputs():
        reader.replace_source_output(new)


def convert_linear_layers(network: "Model") -> None:
    """Replace each product of quantized tokens and 8-bit weights by a 1x1 convolution. Only the rounding changes.

    Without VNNI, OpenVINO's INT8 `MatMul` is no faster than FP32, while its INT8 convolution is nearly twice as fast.
    The change is made after quantizing, since NNCF smooths the activations of matrix products only.
    """
    factory = openvino.utils.node_factory.NodeFactory("opset13")
    maps: dict[str, Node] = {}  # batch x channels x 1 x tokens, by the name of the node that turns it back into tokens
    for layer in network.get_ordered_ops():
        if not layer.inputs() or layer.input_value(0).partial_shape.rank != 3:
            continue
        source, *others = (port.get_node() for port in layer.input_values())
        is_quantized = maps.get(source.name, source).get_type_name() == "FakeQuantize"
        if is_quantized and (kernel := _build_kernel(layer)):
            image = maps.get(source.name) or opset13.transpose(opset13.unsqueeze(source, 1), np.array([0, 3, 1, 2]))
            if layer.get_attributes()["transpose_a"]:  # the channels come first already
                image = opset13.unsqueeze(source, 2)
            result = opset13.convolution(image, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
        elif source.name in maps and layer.get_type_name() in _ELEMENTWISE and all(map(_is_per_channel, others)):
            inputs = [maps[source.name], *(opset13.constant(other.data.reshape(1, -1, 1, 1)) for other in others)]
            result = factory.create(layer.get_type_name(), inputs, layer.get_attributes())
        else:
            continue
        tokens = opset13.squeeze(opset13.transpose(result, np.array([0, 2, 3, 1])), 1)
        layer.output(0).replace(tokens.output(0))
        result.friendly_name, maps[tokens.name] = layer.friendly_name, result
    network.validate_nodes_and_infer_types()


def _build_kernel(layer: "Node") -> "Node | None":
    """The weights of a linear layer as those of a convolution, if they are 8-bit integers times a step."""
    if layer.get_type_name() != "MatMul":
        return None
    product = layer.input_value(1).get_node()
    if product.get_type_name() != "Multiply" or product.output(0).partial_shape.rank != 2:
        return None
    converted, steps = (port.get_node() for port in product.input_values())
    stored = converted.input_value(0).get_node() if converted.get_type_name() == "Convert" else converted
    if not (stored.get_type_name() == steps.get_type_name() == "Constant" and stored.data.dtype == np.int8):
        return None
    weights: Array = stored.data if layer.get_attributes()["transpose_b"] else stored.data.T
    integers = opset13.constant(np.ascontiguousarray(weights)[..., None, None])
    return opset13.multiply(opset13.convert(integers, "f32"), steps.data.reshape(-1, 1, 1, 1))


def _is_per_channel(node: "Node") -> bool:
    return node.get_type_name() == "Constant" and node.data.size == (node.data.shape or (1,))[-1]


def _store_weights_in_8_bits(layer: "Node") -> None:
    """A layer that computes in floating point needs no more room in the file than the others."""
    source = layer.input_value(1).get_node()
    while source.get_type_name() in ("Convert", "Reshape"):
        source = source.input_value(0).get_node()
    if source.get_type_name() != "Constant" or not source.get_element_type().is_real():
        return  # they are quantized already, or come from other layers
    weights = source.data.astype(np.float32).reshape(list(layer.input_value(1).shape))
    if weights.ndim < 2:
        return
    is_by_column = layer.get_type_name() == "MatMul" and not layer.get_attributes()["transpose_b"]
    within_an_output = {"Convolution": 1, "GroupConvolution": 2}.get(layer.get_type_name(), weights.ndim - 1)
    axes = (weights.ndim - 2,) if is_by_column else tuple(range(within_an_output, weights.ndim))
    steps = np.abs(weights).max(axes, keepdims=True).clip(1e-12) / 127
    stored = opset13.constant(np.round(weights / steps).astype(np.int8).ravel())
    # The reshape makes OpenVINO unpack the weights once, when it compiles. Without it they stay packed, and on
    # several streams OpenVINO 2026.5 at times corrupts such a convolution.
    unpacked = opset13.reshape(opset13.convert(stored, "f32"), np.array(weights.shape), special_zero=False)
    layer.input(1).replace_source_output(opset13.multiply(unpacked, steps).output(0))
