"""The ONNX format."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from otx.api.entities.model import ModelFormat, ModelOptimizationType
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.exporting.formats.base import ExportFormat, describe_end_to_end
from otx.exporting.recipes import FP16
from otx.runtime.engines import IMAGE, METADATA_KEY, NETWORK_PORT, ExportedGraph, ExportedModel
from otx.runtime.engines.onnx import (
    CHECKSUM_KEY,
    CHECKSUM_LENGTH,
    HIDDEN_KEY,
    OnnxGraph,
    OnnxModel,
    compute_checksum,
    rename_values,
)
from otx.runtime.model_metadata import ModelSpec
from otx.runtime.novelty import EMBEDDING
from otx.runtime.pipeline import Pipeline

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from onnx import ModelProto

    from otx.exporting.tracing import Tracer

_FEWEST_FP16_VALUES = 1024  # smaller tensors are norms, anchors and scales, which need their precision


class OnnxFormat(ExportFormat["ModelProto"]):
    name, engine, transposes_quickly = "onnx", OnnxModel, True
    export_type, model_format, optimization_type = ExportType.ONNX, ModelFormat.ONNX, ModelOptimizationType.ONNX

    def convert(self, tracer: "Tracer", opset: int, is_faithful: Callable[[ExportedGraph], bool]) -> "ModelProto":
        return tracer.to_onnx(opset)

    def copy_network(self, model: ExportedModel, graph: str) -> "ModelProto":
        import onnx

        return onnx.load_from_string(model.networks[graph].content)

    def serialize(self, network: "ModelProto", graph: str, spec: ModelSpec) -> Sequence[bytes]:
        import onnx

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
        return [content + compute_checksum(content).encode()]

    def compile_steps(self, steps: "ModelProto") -> ExportedGraph:
        return OnnxGraph(steps.SerializeToString(), "The export")

    def _join(self, model: "ModelProto", pipeline: Pipeline) -> None:
        """Put a pipeline's steps around a network, in place."""
        import onnx

        from otx.exporting.end_to_end.base import find_end_to_end

        steps, graph = find_end_to_end(pipeline), model.graph
        opset = next(entry.version for entry in model.opset_import if not entry.domain)
        ports = {
            port.name: (
                onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type),
                [dimension.dim_value for dimension in port.type.tensor_type.shape.dim],
            )
            for port in graph.output
        }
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


def _store_weights_as_fp16(model: "ModelProto") -> None:
    """Halves the file as OpenVINO does: the weights are FP16, and the runtime decides what to compute in."""
    from onnx import TensorProto, helper, numpy_helper

    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        fits = values.size >= _FEWEST_FP16_VALUES and np.abs(values).max() <= np.finfo(np.float16).max
        if tensor.data_type == TensorProto.FLOAT and fits:
            half_name = f"{tensor.name}.fp16"
            cast = helper.make_node("Cast", [half_name], [tensor.name], f"{half_name}.cast", to=TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), half_name))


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
