"""Graphs as the bytes of self-describing files."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

from otx.api.errors import OTXError
from otx.api.serialization.label_mapper import label_schema_to_bytes
from otx.runtime.card import OpenedCard
from otx.runtime.exported import CHECKSUM_KEY
from otx.runtime.graphs import CARD_KEY, onnx_name, openvino_names
from otx.runtime.model_info import model_info

Files = dict[str, bytes]

SCHEMA_FILE = "label_schema.json"
_CHECKSUM_TO_COME = "checksum-to-come-" * 4


def pack_onnx(models: dict[str, Any], description: OpenedCard) -> Files:
    import onnx

    files = {}
    for graph, model in models.items():
        info = model_info(description.pipeline, graph, description.schema)
        properties = {f"model_info {key}": value for key, value in info.items()}
        onnx.helper.set_model_props(model, properties | {CARD_KEY: description.card.to_json()})
        files[onnx_name(graph)] = model.SerializeToString()
    return files | {SCHEMA_FILE: label_schema_to_bytes(description.schema)}


def pack_openvino(networks: dict[str, Any], description: OpenedCard) -> Files:
    files: Files = {}
    for graph, network in networks.items():
        for key, value in model_info(description.pipeline, graph, description.schema).items():
            network.set_rt_info(value, ["model_info", key])
        network.set_rt_info(description.card.to_json(), CARD_KEY)
        network.set_rt_info(_CHECKSUM_TO_COME, CHECKSUM_KEY)
        for port in (*network.inputs, *network.outputs):  # Model API needs exactly one name for each
            port.tensor.set_names({min(port.names, key=lambda name: (not name.isidentifier(), name))})
        xml, weights = _serialized(network, description.card.precision == "FP16")
        xml = xml.replace(_CHECKSUM_TO_COME.encode(), hashlib.sha256(weights).hexdigest().encode())
        files |= dict(zip(openvino_names(graph), (xml, weights), strict=True))
    return files | {SCHEMA_FILE: label_schema_to_bytes(description.schema)}


def _serialized(network: Any, half: bool) -> tuple[bytes, bytes]:
    import openvino

    try:
        with tempfile.TemporaryDirectory(prefix="otx-") as folder:
            path = Path(folder) / "model.xml"
            openvino.save_model(network, path, compress_to_fp16=half)
            return path.read_bytes(), path.with_suffix(".bin").read_bytes()
    except (OSError, RuntimeError) as error:
        raise OTXError(f"{tempfile.gettempdir()}: cannot hold the model. Free some space or set TMPDIR.") from error
