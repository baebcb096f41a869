"""A loaded model's files again, with other metadata and the same weights. Only a .pth needs torch."""

from collections.abc import Mapping
from copy import copy
from pathlib import Path

from otx.algorithms.model_files import WEIGHTS_KEY
from otx.api.serialization.label_mapper import label_schema_to_bytes
from otx.exporting.deployment.package import ARCHIVE, package
from otx.exporting.packing import SCHEMA_FILE, Files, pack_onnx, pack_openvino
from otx.runtime.engines.exported import OnnxModel, OpenVINOModel
from otx.runtime.engines.graphs import onnx_name
from otx.runtime.model import Model
from otx.runtime.model_metadata import ModelSpec


def with_spec(model: Model, spec: ModelSpec) -> Model:
    """A model that shares the graphs of this one."""
    changed = copy(model)
    changed.spec = spec
    return changed


def repacked(model: Model, path: Path, stored: Mapping[str, bytes]) -> Files:
    """The model with its present metadata, in the format that it was read from. The file that opens it comes first.

    Args:
        model: A torch, OpenVINO or ONNX model.
        path: The file that it was read from.
        stored: The content of that file and of its other graphs, by name.
    """
    spec = model.spec
    if path.suffix.lower() == ".zip":
        return {ARCHIVE: package(model, path)}
    if isinstance(model, OpenVINOModel):
        return pack_openvino({name: network.clone() for name, network in model.networks.items()}, spec)
    if isinstance(model, OnnxModel):
        import onnx

        graphs = spec.metadata.graphs
        names = {graph: onnx_name(graph) if len(graphs) > 1 else path.name for graph in graphs}
        return pack_onnx({graph: onnx.load_model_from_string(stored[name]) for graph, name in names.items()}, spec)

    from otx.algorithms.torch_model import TorchModel

    assert isinstance(model, TorchModel)
    return {WEIGHTS_KEY: model.stored().to_bytes(), SCHEMA_FILE: label_schema_to_bytes(spec.schema)}
