"""`otx export`: a trained model as OpenVINO or ONNX files."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otx.api.errors import InputError
from otx.experiments.models import command_model
from otx.experiments.outputs import PathLike, Run, check_writable, output_folder, write_files
from otx.experiments.workspace import Workspace
from otx.exporting.options import DEFAULT_OPSET, ExportOptions
from otx.exporting.packing import SCHEMA_FILE, Files
from otx.runtime.graphs import onnx_name, openvino_names
from otx.runtime.pipeline import MAIN_GRAPH

logger = logging.getLogger(__name__)


def export(
    template: PathLike | None = None,
    *,
    load_weights: PathLike | None = None,
    export_type: str = "openvino",
    half_precision: bool = False,
    dump_features: bool = False,
    opset: int = DEFAULT_OPSET,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, Any] | None = None,
) -> Run:
    """Export a model. The result is run against torch before anything is written."""
    from otx.algorithms.torch_model import TorchModel

    options = ExportOptions(export_type.lower(), half_precision, dump_features, opset)
    space = Workspace.find(workspace)
    folder = output_folder(output, space.folder if space else None, "export", "openvino")
    check_writable(
        folder, [onnx_name(MAIN_GRAPH)] if options.export_type == "onnx" else openvino_names(MAIN_GRAPH), force
    )
    model, path = command_model(load_weights, template, space, params)
    if not isinstance(model, TorchModel):
        raise InputError(f"{path}: is an export already. Give the weights.pth of a training run.")
    return Run(folder, write_export(folder, model.export(options), force), model.description.card.validation)


def write_export(folder: Path, files: Files, force: bool) -> Path:
    """Write the files and return the one that opens the model. Exports of one model may share a label schema."""
    schema = folder / SCHEMA_FILE
    shared = schema.is_file() and schema.read_bytes() == files[SCHEMA_FILE]
    check_writable(folder, [name for name in files if not (shared and name == SCHEMA_FILE)], force)
    write_files(folder, files)
    main = folder / next(name for name in files if name.endswith((".xml", ".onnx")))
    logger.info("Wrote %s (%.1f MB).", main, sum(map(len, files.values())) / 1e6)
    return main
