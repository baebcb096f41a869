"""`otx optimize`: an INT8 OpenVINO model that keeps its accuracy."""

import logging
from collections.abc import Mapping
from typing import Any

from otx.api.errors import InputError
from otx.experiments.evaluating import training_data_of
from otx.experiments.exporting import write_export
from otx.experiments.models import command_model, is_torch_file
from otx.experiments.outputs import PathLike, Paths, Run, check_writable, output_folder
from otx.experiments.workspace import Workspace, data_paths
from otx.exporting.options import ExportOptions
from otx.exporting.quantize import check_quantizable, quantize
from otx.runtime.exported import open_files
from otx.runtime.files import write_json
from otx.runtime.graphs import openvino_names
from otx.runtime.model import Model
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.events import Listener, Progress, ignore

logger = logging.getLogger(__name__)

METRICS_FILE, PERFORMANCE_FILE = "metrics.json", "ptq_performance.json"


def optimize(
    template: PathLike | None = None,
    *,
    load_weights: PathLike | None = None,
    train_data_roots: Paths | None = None,
    val_data_roots: Paths | None = None,
    train_ann_files: Paths | None = None,
    val_ann_files: Paths | None = None,
    data: PathLike | None = None,
    max_drop: float | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, Any] | None = None,
    progress: Listener = ignore,
) -> Run:
    """Quantize an OpenVINO export, or a .pth after exporting it. The main metric falls by at most `max_drop`."""
    if max_drop is not None and not 0 <= max_drop <= 1:
        raise InputError(f"--max-drop must be from 0 to 1, where 0.01 is one point; not {max_drop}.")
    space = Workspace.find(workspace)
    given = {
        "train_data_roots": train_data_roots,
        "val_data_roots": val_data_roots,
        "train_ann_files": train_ann_files,
        "val_ann_files": val_ann_files,
    }
    paths = data_paths(given, data, space)
    if "train_data_roots" not in paths:
        raise InputError("INT8 is calibrated on training images. Give --train-data-roots, or run in a workspace.")
    folder = output_folder(output, space.folder if space else None, "optimize", "ptq")
    check_writable(folder, [*openvino_names(MAIN_GRAPH), METRICS_FILE, PERFORMANCE_FILE], force)
    model, path = command_model(load_weights, template, space, params)
    if not is_torch_file(path):
        check_quantizable(model, path)
    description = model.description
    labelled = training_data_of(description, paths)
    labelled.raise_or_warn()
    if max_drop is None:
        max_drop = description.settings.nncf_optimization.maximal_accuracy_degradation / 100
    result = quantize(
        check_quantizable(_exported(model) if is_torch_file(path) else model, path),
        labelled.subsets["train"],
        labelled.subsets["val"],
        max_drop,
        lambda activity, done, total: progress(Progress(activity, done, total)),
    )
    weights = write_export(folder, result.files, force)
    report = result.report | {"skipped_images": labelled.skipped}
    write_json(folder / METRICS_FILE, report)
    write_json(folder / PERFORMANCE_FILE, report["after"]["metrics"])
    return Run(folder, weights, report)


def _exported(model: Model) -> Model:
    from otx.algorithms.torch_model import TorchModel

    assert isinstance(model, TorchModel)
    logger.info("Exporting to OpenVINO first.")
    return open_files(model.export(ExportOptions()), "The export", model.description.template)
