"""The ONNX format.

Its INT8 is in the QDQ form: each layer reads its input and weights through a QuantizeLinear and a DequantizeLinear.
They are placed here, where ONNX Runtime fuses them into integer kernels. NNCF places them for OpenVINO, and ONNX
Runtime's own quantizer does not smooth outliers.
"""

import copy
import tempfile
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from otx.api.entities.model import ModelFormat, ModelOptimizationType
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.exporting.end_to_end.base import find_end_to_end
from otx.exporting.formats.base import ExportFormat, describe_end_to_end
from otx.exporting.options import QuantizationParameters
from otx.exporting.recipes import FP16, SMOOTHING, Layer, Role, is_like_a_transformer
from otx.runtime.engines import IMAGE, METADATA_KEY, NETWORK_PORT, ExportedGraph, ExportedModel
from otx.runtime.engines.onnx import CHECKSUM_KEY, CHECKSUM_LENGTH, HIDDEN_KEY, OnnxGraph, OnnxModel, rename_values
from otx.runtime.items import Array, Arrays
from otx.runtime.libraries import onnx, onnxruntime
from otx.runtime.model_metadata import ModelSpec
from otx.runtime.novelty import EMBEDDING
from otx.runtime.pipeline import Graph, Pipeline

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from onnx import GraphProto, ModelProto, NodeProto

    from otx.exporting.tracing import Tracer

_ROLES = dict.fromkeys(("Conv", "Gemm", "MatMul"), Role.WEIGHTED) | {"LayerNormalization": Role.NORM}
_LARGEST_WEIGHT = 63  # without VNNI, two products with a byte are added in 16 bits, which larger weights overflow
_FEWEST_FP16_VALUES = 1024  # smaller tensors are norms, anchors and scales, which need their precision


class OnnxFormat(ExportFormat["ModelProto"]):
    name, runtime, engine, libraries = "onnx", "onnxruntime", OnnxModel, ("onnxruntime",)
    archive, transposes_quickly = "onnx.zip", True
    export_type, model_format, optimization_type = ExportType.ONNX, ModelFormat.ONNX, ModelOptimizationType.ONNX

    def convert(self, tracer: "Tracer", opset: int, is_faithful: Callable[[ExportedGraph], bool]) -> "ModelProto":
        network = tracer.to_onnx(opset)
        # torch writes GELU as x * (0.5 * (erf + 1)), and ONNX Runtime fuses only 0.5 * (x * (erf + 1)).
        for halving, product in pairwise(network.graph.node):
            is_chain = halving.op_type == product.op_type == "Mul" and product.input[1] == halving.output[0]
            if is_chain and "/node_gelu" in product.name:
                halving.input[0], product.input[0] = product.input[0], halving.input[0]
        return network

    def copy_network(self, model: ExportedModel, graph: str) -> "ModelProto":
        return onnx.load_from_string(model.networks[graph].content)

    def serialize(self, network: "ModelProto", graph: str, spec: ModelSpec) -> Sequence[bytes]:
        _strip_metadata(network)
        if spec.metadata.precision == FP16:
            _store_weights_as_fp16(network)
        if spec.metadata.end_to_end:
            self._join(network, spec.pipeline)
            properties = describe_end_to_end(spec)
        else:
            info = spec.pipeline.export_spec().metadata(graph, spec.schema)
            properties = {f"model_info {key}": value for key, value in info.items()}
        onnx.helper.set_model_props(network, properties | {METADATA_KEY: spec.metadata.to_json()})
        ending = onnx.ModelProto()  # protobuf merges concatenated messages, so the checksum can end the file
        hidden = [port for port in network.graph.output if port.name == EMBEDDING]
        for port in hidden:  # Model API refuses a further output
            network.graph.output.remove(port)
            exposing = onnx.ModelProto(graph=onnx.GraphProto(output=[port])).SerializeToString()
            ending.metadata_props.add(key=HIDDEN_KEY, value=exposing.hex())
        ending.metadata_props.add(key=CHECKSUM_KEY, value="0" * CHECKSUM_LENGTH)
        content = network.SerializeToString() + ending.SerializeToString()[:-CHECKSUM_LENGTH]
        network.graph.output.extend(hidden)
        return [content + OnnxModel.compute_checksum(content).encode()]

    def compile_steps(self, steps: "ModelProto") -> ExportedGraph:
        return OnnxGraph(steps.SerializeToString(), "The export")

    def simplify(self, network: "ModelProto") -> "ModelProto":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # which stays portable
        options.log_severity_level = 4
        with tempfile.TemporaryDirectory(prefix="otx-") as folder:
            options.optimized_model_filepath = path = str(Path(folder, "model.onnx"))
            content, providers = network.SerializeToString(), ["CPUExecutionProvider"]
            onnxruntime.InferenceSession(content, options, providers, disabled_optimizers=["MatMulAddFusion"])
            network.graph.CopyFrom(onnx.load(path).graph)
        return network

    def list_layers(self, network: "ModelProto") -> list[Layer]:
        constants, layers = {tensor.name for tensor in network.graph.initializer}, []
        for node in network.graph.node:
            role = _ROLES.get(node.op_type) if constants.issuperset(node.input[1:]) else None
            layers.append(Layer(node.name, role, [*node.input], [*node.output], rounds_output=node.op_type == "Conv"))
        return layers

    def probe(self, network: "ModelProto", tensors: Collection[str]) -> Graph:
        probe = copy.deepcopy(network)
        del probe.graph.output[:]
        for name in sorted(set(tensors)):
            probe.graph.output.add(name=name)
        return OnnxGraph(probe.SerializeToString(), "The export")

    def quantize_layers(
        self, network: "ModelProto", inputs: Sequence[Arrays], in_float: list[str], settings: QuantizationParameters
    ) -> "ModelProto":
        graph, constants = network.graph, _read_constants(network.graph)
        chosen = _choose_layers(graph, self.list_layers(network), in_float)
        chosen = [(node, last) for node, last in chosen if last or constants[node.input[1]].ndim == 2]
        # Each image's lowest and highest values of each channel, by a tensor's name and the axis of its channels.
        ranges = {(node.input[0], 1 if last else -1): list[Array]() for node, last in chosen}
        ranges |= {(last.output[0], 1): [] for _, last in chosen if last}
        for found in map(self.probe(network, {name for name, _ in ranges}), inputs) if chosen else ():
            for (name, axis), seen in ranges.items():
                others = tuple(np.delete(np.arange(found[name].ndim), axis))
                seen.append(np.stack([found[name].min(others), found[name].max(others)]))

        def add_rounding(layer: "NodeProto", source: str, extremes: Array) -> tuple[str, float]:
            """Return the name of the rounded tensor, and its step."""
            lows, highs = extremes[:, 0].min(1).clip(max=0), extremes[:, 1].max(1).clip(0)
            low, high = (lows.mean(), highs.mean()) if settings.clip_activations else (lows.min(), highs.max())
            step = float(max(high - low, 1e-6) / 255)
            grid = np.asarray(step, np.float32), np.asarray(round(-low / step), np.uint8)
            stored = _add_node(graph, layer, "QuantizeLinear", source, *grid)
            return _add_node(graph, layer, "DequantizeLinear", stored, *grid), step

        steps: dict[str, float] = {}  # of the results that are rounded
        for node, last in chosen:
            source, weights = node.input[0], constants[node.input[1]] if last else constants[node.input[1]].T
            if (step := steps.get(source)) is None:
                weights, factors = _smooth(weights, extremes := np.array(ranges[source, 1 if last else -1]))
                scaled = _add_node(graph, node, "Mul", source, 1 / factors.reshape(-1, *[1] * (weights.ndim - 2)))
                node.input[0], step = add_rounding(node, scaled, extremes / factors)
            _round_weights(graph, node, step, weights, constants)
            if last:
                result, last.output[0] = last.output[0], f"{last.output[0]}.float"
                _, steps[result] = add_rounding(node, last.output[0], np.array(ranges[result, 1]))
                graph.node[-1].output[0] = result
        return _clean_up(network)

    def compress_weights(self, network: "ModelProto", in_float: list[str], is_quantized: bool) -> "ModelProto":
        """The runtime unpacks these once, on loading. It would run a DequantizeLinear in every call."""
        graph, constants = network.graph, _read_constants(network.graph)
        weighted = {layer.name for layer in self.list_layers(network) if layer.role is Role.WEIGHTED} - set(in_float)
        for node in [node for node in graph.node if node.name in weighted]:
            weights = constants[node.input[1]]
            is_by_row = node.op_type == "Conv" or any(each.name == "transB" and each.i for each in node.attribute)
            within_an_output = tuple(range(1, weights.ndim)) if is_by_row else 0
            steps = np.abs(weights).max(within_an_output, keepdims=True).clip(1e-12) / 127
            integers = np.round(weights / steps).astype(np.int8)
            stored = _add_node(graph, node, "Cast", integers, to=onnx.TensorProto.FLOAT)
            node.input[1] = _add_node(graph, node, "Mul", stored, steps)
        return _clean_up(network)

    def _join(self, model: "ModelProto", pipeline: Pipeline) -> None:
        """Put a pipeline's steps around a network, in place."""
        steps, graph = find_end_to_end(pipeline), model.graph
        opset = next(entry.version for entry in model.opset_import if not entry.domain)
        to_numpy = onnx.helper.tensor_dtype_to_np_dtype
        types = {port.name: port.type.tensor_type for port in graph.output}
        ports = {name: (to_numpy(own.elem_type), [d.dim_value for d in own.shape.dim]) for name, own in types.items()}
        before = steps.build_before(self.transposes_quickly, opset).graph
        after = steps.build_after(ports, opset).graph
        rename_values(graph, {name: NETWORK_PORT + name for name in (IMAGE, *ports)})
        described = {value.name for value in graph.value_info}  # by which the network is found again
        graph.value_info.extend(port for port in (*graph.input, *graph.output) if port.name not in described)
        del graph.input[:], graph.output[:]
        graph.input.extend(before.input)
        graph.output.extend(after.output)
        graph.initializer.extend([*before.initializer, *after.initializer])
        for position, node in enumerate(before.node):
            graph.node.insert(position, node)
        graph.node.extend(after.node)


ONNX = OnnxFormat()


def _choose_layers(
    graph: "GraphProto", layers: Sequence[Layer], in_float: Collection[str]
) -> list[tuple["NodeProto", "NodeProto | None"]]:
    """The matrix products and convolutions that become INT8.

    A convolution has an integer kernel only if its result is rounded too, so it comes with the node that gives that.
    """
    sensitive = [each for each in layers if each.name in in_float and each.role and not each.is_declared_float]
    exact = {port.name for port in graph.output} | {each.inputs[0] for each in sensitive}
    has_outliers, chosen = is_like_a_transformer(layers), list[tuple["NodeProto", "NodeProto | None"]]()
    for node, layer in zip(graph.node, layers, strict=True):
        if layer.role is not Role.WEIGHTED or layer.name in in_float:
            continue
        is_grouped = any(each.name == "group" and each.i > 1 for each in node.attribute)
        last = _find_follower(graph, node, ["Relu", "Clip"])
        if node.op_type == "MatMul":
            chosen.append((node, None))
        elif node.op_type == "Conv" and last.output[0] not in exact and not (is_grouped and has_outliers):
            chosen.append((node, last))
    return chosen


def _smooth(weights: Array, extremes: Array) -> tuple[Array, Array]:
    """SmoothQuant: return the weights times a factor for each input channel, and those factors to divide the input by.

    `weights` is outputs x the inputs of a group x any kernel, and `extremes` is images x 2 x input channels.
    """
    groups = extremes.shape[2] // weights.shape[1]
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    sizes, weight_sizes = np.abs(extremes).max((0, 1)), np.abs(grouped).max((1, 3)).ravel().clip(1e-5)
    factors = sizes.clip(sizes.mean() / 10 + 1e-6) ** SMOOTHING / weight_sizes ** (1 - SMOOTHING)
    return (grouped * factors.reshape(groups, 1, -1, 1)).reshape(weights.shape), factors


def _round_weights(graph: "GraphProto", node: "NodeProto", step: float, weights: Array, constants: Arrays) -> None:
    """Give a layer integer weights, with a step for each output. `step` is that of its input."""

    def add_integers(values: Array, steps: Array, dtype: type, axis: int) -> str:
        integers: Array = np.round(values.T / steps).T.astype(dtype).swapaxes(0, axis)
        return _add_node(graph, node, "DequantizeLinear", integers, steps, np.zeros(len(steps), dtype), axis=axis)

    # A product's bias is in the Add after it. With fixed shapes the runtime joins the two, and then needs integers.
    follower = _find_follower(graph, node, ["Add"])
    holder, place = (follower, 1) if node.op_type == "MatMul" and follower is not node else (node, 2)
    bias = constants.get(holder.input[place]) if len(holder.input) > place else None
    steps = np.abs(weights).reshape(len(weights), -1).max(1).clip(1e-10) / _LARGEST_WEIGHT
    if bias is not None and bias.shape == steps.shape:
        steps = steps.clip(np.abs(bias) / (step * 2**30))  # so that the bias fits in 32 bits
        holder.input[place] = add_integers(bias, steps * step, np.int32, axis=0)
    node.input[1] = add_integers(weights, steps, np.int8, axis=int(node.op_type == "MatMul"))


def _find_follower(graph: "GraphProto", node: "NodeProto", operators: Collection[str]) -> "NodeProto":
    """The node's only reader, if that is one of these operators, and else the node itself."""
    readers = [other for other in graph.node if node.output[0] in other.input]
    return readers[0] if len(readers) == 1 and readers[0].op_type in operators else node


def _add_node(graph: "GraphProto", layer: "NodeProto", operator: str, *inputs: str | Array, **attributes: int) -> str:
    """Add a node that serves a layer, with arrays as constants. Return the name of its output."""
    name = f"{layer.name}/{operator}_{len(graph.node)}"
    node = graph.node.add(name=name, op_type=operator, output=[name])
    node.attribute.extend(onnx.helper.make_attribute(key, value) for key, value in attributes.items())
    for number, operand in enumerate(inputs):
        node.input.append(operand if isinstance(operand, str) else f"{name}.{number}")
        if not isinstance(operand, str):
            graph.initializer.append(onnx.numpy_helper.from_array(operand, node.input[-1]))
    return name


def _read_constants(graph: "GraphProto") -> Arrays:
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}


def _clean_up(network: "ModelProto") -> "ModelProto":
    """Put the added nodes in order, and drop the weights that they replace."""
    from onnxscript import ir, optimizer

    model = ir.serde.deserialize_model(network)
    model.graph.sort()
    optimizer.remove_unused_nodes(model)
    return ir.serde.serialize_model(model)


def _store_weights_as_fp16(model: "ModelProto") -> None:
    """Halves the file as OpenVINO does: the weights are FP16, and the runtime decides what to compute in."""
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        fits = values.size >= _FEWEST_FP16_VALUES and np.abs(values).max() <= np.finfo(np.float16).max
        if values.dtype == np.float32 and fits:
            half = f"{tensor.name}.fp16"
            cast = onnx.helper.make_node("Cast", [half], [tensor.name], f"{half}.cast", to=tensor.data_type)
            model.graph.node.insert(0, cast)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float16), half))


def _strip_metadata(message: "Message") -> None:
    """Clears the metadata of every part of an ONNX model, where torch puts stack traces."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            value = getattr(message, field.name)
            if not hasattr(value, "DESCRIPTOR"):
                for part in value:
                    _strip_metadata(part)
            elif message.HasField(field.name):
                _strip_metadata(value)
