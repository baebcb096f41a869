"""Serializes graphs as self-describing ONNX or OpenVINO files that hold no local path."""

import hashlib
import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from otx.api.errors import OTXError
from otx.api.parameters import declared, values_of, with_values
from otx.api.serialization.label_mapper import label_schema_to_bytes
from otx.api.utils.secrets import without_folders
from otx.runtime.engines.exported import CHECKSUM_KEY, ONNX_CHECKSUM_KEY, ONNX_CHECKSUM_LENGTH, onnx_checksum
from otx.runtime.engines.graphs import METADATA_KEY, keep_onnx_network, onnx_name, openvino_names, read_openvino
from otx.runtime.model_metadata import ModelSpec

Files = dict[str, bytes]

SCHEMA_FILE = "label_schema.json"
_FEWEST_FP16_VALUES = 1024  # smaller tensors are norms, anchors and scales, which need their precision
_CHECKSUM_PLACEHOLDER = "checksum-to-come-" * 4
_JSON_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"')


def portable(spec: ModelSpec) -> ModelSpec:
    """The metadata without local paths, and without the architecture, which only torch needs and may hold paths.

    Args:
        spec: The model's metadata. Each path among its parameters is shortened to the file's name.
    """
    texts = {
        name: leaf.value
        for name, leaf in declared(spec.settings).items()
        if isinstance(leaf.value, str) and leaf.affects != "INFERENCE"  # those hold labels, which may start with /
    }
    names = {name: text for name, value in texts.items() if (text := _without_paths(value)) != value}
    settings = with_values(spec.settings, names, "the model's parameters")
    metadata = replace(spec.metadata, parameters=values_of(settings), architecture={})
    return replace(spec, metadata=metadata, settings=settings)


def pack_onnx(models: dict[str, Any], spec: ModelSpec) -> Files:
    """Serialize ONNX graphs with otx's and Model API's metadata, and a checksum.

    Args:
        models: An `onnx.ModelProto` for each graph, by name. They are changed in place.
        spec: The model's metadata. If its precision is FP16, the weights are stored so.

    Returns:
        The content of each file, the label schema included.
    """
    import onnx

    files, spec = {}, portable(spec)
    for graph, model in models.items():
        _strip_metadata(model)
        keep_onnx_network(model)
        if spec.metadata.precision == "FP16":
            _store_weights_as_fp16(model)
        if spec.metadata.end_to_end:
            from otx.exporting.end_to_end.joining import join_onnx

            join_onnx(model, spec.pipeline)
            properties = _end_to_end_metadata(spec)
        else:
            info = spec.pipeline.export_spec().metadata(graph, spec.schema)
            properties = {f"model_info {key}": value for key, value in info.items()}
        onnx.helper.set_model_props(model, properties | {METADATA_KEY: spec.metadata.to_json()})
        files[onnx_name(graph)] = _with_checksum(model.SerializeToString())
    return files | {SCHEMA_FILE: label_schema_to_bytes(spec.schema)}


def pack_openvino(networks: dict[str, Any], spec: ModelSpec) -> Files:
    """Serialize OpenVINO models with otx's and Model API's metadata, and a checksum.

    Args:
        networks: An `openvino.Model` for each graph, by name. They are changed in place.
        spec: The model's metadata. If its precision is FP16, the weights are stored so.

    Returns:
        The content of each file, the label schema included.
    """
    files: Files = {}
    spec = portable(spec)
    for graph, network in networks.items():
        for port in (*network.inputs, *network.outputs):  # Model API needs exactly one name for each
            port.tensor.set_names({min(port.names, key=lambda name: (not name.isidentifier(), name))})
        half = spec.metadata.precision == "FP16"
        if spec.metadata.end_to_end:
            from otx.exporting.end_to_end.joining import join_openvino

            # Only the network's weights become FP16: thresholds and coordinates need their precision.
            stored = read_openvino(*_serialize(network, half), "The export") if half else network
            network, half = join_openvino(stored, spec.pipeline), False
            for key, value in _end_to_end_metadata(spec).items():
                network.set_rt_info(value, key)
        else:
            if network.has_rt_info("model_info"):  # a parameter may have made some of it untrue, such as the tiles
                del network.get_rt_info()["model_info"]
            for key, value in spec.pipeline.export_spec().metadata(graph, spec.schema).items():
                network.set_rt_info(value, ["model_info", key])
        network.set_rt_info(spec.metadata.to_json(), METADATA_KEY)
        network.set_rt_info(_CHECKSUM_PLACEHOLDER, CHECKSUM_KEY)
        xml, weights = _serialize(network, half)
        xml = xml.replace(_CHECKSUM_PLACEHOLDER.encode(), hashlib.sha256(weights).hexdigest().encode())
        files |= dict(zip(openvino_names(graph), (xml, weights), strict=True))
    return files | {SCHEMA_FILE: label_schema_to_bytes(spec.schema)}


def _end_to_end_metadata(spec: ModelSpec) -> dict[str, str]:
    """A name to a line, which any language can read without a JSON parser."""
    names = (name.replace("\n", " ") for name in spec.pipeline.reported_labels())
    return {"end_to_end": "True", "labels": "\n".join(names)}


def _with_checksum(content: bytes) -> bytes:
    """Appends the checksum as a last metadata entry, which works because protobuf merges concatenated messages."""
    import onnx

    ending = onnx.ModelProto()
    ending.metadata_props.add(key=ONNX_CHECKSUM_KEY, value="0" * ONNX_CHECKSUM_LENGTH)
    content += ending.SerializeToString()[:-ONNX_CHECKSUM_LENGTH]
    return content + onnx_checksum(content).encode()


def _without_paths(value: str) -> str:
    if not value.lstrip().startswith(("{", "[")):
        return without_folders(value)

    def shortened(string: re.Match[str]) -> str:
        text = json.loads(string[0])
        return string[0] if without_folders(text) == text else json.dumps(without_folders(text))

    return _JSON_STRING.sub(shortened, value)


def _store_weights_as_fp16(model: Any) -> None:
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


def _strip_metadata(message: Any) -> None:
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


def _serialize(network: Any, half: bool) -> tuple[bytes, bytes]:
    import openvino

    try:
        with tempfile.TemporaryDirectory(prefix="otx-") as folder:
            path = Path(folder) / "model.xml"
            openvino.save_model(network, path, compress_to_fp16=half)
            return path.read_bytes(), path.with_suffix(".bin").read_bytes()
    except (OSError, RuntimeError) as error:
        raise OTXError(f"{tempfile.gettempdir()}: cannot hold the model. Free some space or set TMPDIR.") from error
