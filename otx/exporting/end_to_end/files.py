"""An export's files, made end to end."""

from dataclasses import replace

import onnx

from otx.exporting.end_to_end.checking import check_end_to_end
from otx.exporting.packing import Files, pack_onnx, pack_openvino
from otx.runtime.engines.exported import ExportedModel, OnnxModel, OpenVINOModel


def end_to_end_files(model: ExportedModel) -> Files:
    """Put an export's pre- and post-processing into its graph, and check the result.

    Args:
        model: An OpenVINO or ONNX export of any precision, with its parameters as they are to be stored.

    Returns:
        The content of each file, by name.
    """
    spec = replace(model.spec, metadata=replace(model.spec.metadata, end_to_end=True, has_features=False))
    if isinstance(model, OpenVINOModel):
        files = pack_openvino({name: network.clone() for name, network in model.networks.items()}, spec)
    else:
        assert isinstance(model, OnnxModel)
        files = pack_onnx({name: onnx.load_from_string(model.content_of(name)) for name in spec.metadata.graphs}, spec)
    check_end_to_end(files, model)
    return files
