"""`otx optimize`: an INT8 model that keeps its accuracy."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from otx.algorithms.model_files import FileModel
from otx.algorithms.model_task import list_scores
from otx.algorithms.task_adapter import TaskAdapter, create_exported_task, create_optimizing_task
from otx.api.entities.model import ModelEntity
from otx.api.entities.optimization_parameters import OptimizationParameters
from otx.api.errors import InputError
from otx.api.parameters import flatten
from otx.api.usecases.tasks.interfaces.optimization_interface import IOptimizationTask, OptimizationType
from otx.api.utils.values import JsonObject
from otx.commands.evaluate import check_scorable, training_data_of
from otx.commands.export import choose_format, environment_with_export, write_export
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, Paths, Run, output_folder
from otx.experiments.workspace import Workspace, data_paths
from otx.exporting.formats import OPENVINO, find_format
from otx.exporting.options import ExportOptions
from otx.exporting.quantize import Quantized, check_quantizable
from otx.reports.scoring import name_dataset, report_scores, scores_of
from otx.runtime.files import write_json
from otx.runtime.output import Output
from otx.training.events import Listener, ignore
from otx.training.job import Recorder

METRICS_FILE, PERFORMANCE_FILE = "metrics.json", "ptq_performance.json"
TRAINED_PERFORMANCE_FILE, TRAINING_FOLDER = "nncf_performance.json", "quantization-aware-training"
_MAX_DROP = "nncf_optimization.maximal_accuracy_degradation"


def optimize(
    template: PathLike | None = None,
    *,
    load_weights: PathLike | None = None,
    train_data_roots: Paths | None = None,
    val_data_roots: Paths | None = None,
    train_ann_files: Paths | None = None,
    val_ann_files: Paths | None = None,
    data: PathLike | None = None,
    export_type: str | None = None,
    max_drop: float | None = None,
    device: str | None = None,
    gpus: str | Sequence[int] | None = None,
    processes: int | None = None,
    resume: bool = False,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, object] | None = None,
    progress: Listener = ignore,
) -> Run:
    """Quantize a model to INT8: an export as it is, or a .pth by training it.

    Args:
        load_weights: An export or a .pth: the file, a command's output folder, or a URL.
        export_type: For a .pth: openvino, the default, or onnx, which is quantized without training.
        max_drop: How far the main metric may fall, where 0.01 is one point. Default: 0.01, or one validation image.
        device: For an export: the device on which the models are scored and timed.
        gpus: For a .pth: one rank on each of these GPUs.
        processes: For a .pth: this many CPU ranks.
        resume: For a .pth: go on from the checkpoint in the output folder.
        params: Parameters of inference and quantization, by dotted name.
    """
    if max_drop is not None and not 0 <= max_drop <= 1:
        raise InputError(f"--max-drop must be from 0 to 1, where 0.01 is one point; not {max_drop}.")
    if max_drop is not None and _MAX_DROP in flatten(params or {}):
        raise InputError(f"--max-drop is short for {_MAX_DROP}, which is given too. Leave out one of them.")
    space = Workspace.find(workspace)
    roots = {"train_data_roots": train_data_roots, "val_data_roots": val_data_roots}
    paths = data_paths(roots | {"train_ann_files": train_ann_files, "val_ann_files": val_ann_files}, data, space)
    if "train_data_roots" not in paths:
        raise InputError("INT8 is calibrated on training images. Give --train-data-roots, or run in a workspace.")
    folder = output_folder(output, space, "optimize", "ptq")
    if max_drop is not None:
        params = {**(params or {}), _MAX_DROP: 100 * max_drop}
    wanted = None if export_type is None else find_format(export_type)
    stored = open_model(load_weights, template, space, params, device, gpus, processes)
    export_format = choose_format(stored, wanted)
    trains = not stored.is_export and export_format is OPENVINO  # NNCF's trained quantizers convert to that alone
    _check_flags(stored, trains, device, gpus is not None or processes is not None, resume, folder / TRAINING_FOLDER)
    names = [*export_format.engine.file_names(), METRICS_FILE, PERFORMANCE_FILE]
    with Output(folder, "optimize", force, names) as results:
        check_scorable(stored)
        watcher = Recorder[Quantized](progress)
        options = OptimizationParameters(resume, callbacks=[watcher], checkpoint_folder=folder / TRAINING_FOLDER)
        task: IOptimizationTask | TaskAdapter
        if trains:
            task, kind = create_optimizing_task(stored.environment(), gpus, processes), OptimizationType.NNCF
        else:
            environment = environment_with_export(stored, ExportOptions(export_format.name))
            task, kind = create_exported_task(environment), OptimizationType.POT
        adapter = training_data_of(stored, paths)
        adapter.data.raise_or_warn()
        dataset, optimized = adapter.get_otx_dataset(), ModelEntity(None, stored.configuration)
        task.optimize(kind, dataset, optimized, options)

        weights, result = write_export(results, stored, optimized), watcher.result
        own = {"recipe": "by the task's own method", "after": {"metrics": list_scores(optimized.performance)}}
        report: JsonObject = result.report if result else {"format_version": 2} | own
        report, scores = report | {"skipped_images": adapter.data.skipped}, report["after"]["metrics"]
        write_json(results.path(METRICS_FILE), report)
        write_json(results.path(PERFORMANCE_FILE), scores)
        if trains:
            write_json(results.path(TRAINED_PERFORMANCE_FILE), scores)
    if result:
        use = "for validation, which chose the model" if adapter.data.subsets["val"] else "of training"
        name = name_dataset(paths.get("val_data_roots") or paths["train_data_roots"])
        shown, images = scores_of(result.model, result.items, result.answers, scores), f"{len(result.items):,} {use}"
        report_scores(results, stored.template, shown, weights, adapter.data, {"Data": name, "Images": images})
    return Run(folder, weights, report)


def _check_flags(stored: FileModel, trains: bool, device: str | None, has_ranks: bool, resume: bool, run: Path) -> None:
    if device is not None and not stored.is_export:
        raise InputError(f"{stored.path}: is a .pth, and only an export takes --device. Leave it out, or export first.")
    if not trains and (has_ranks or resume):
        raise InputError(f"{stored.path}: is quantized without training. Leave out --gpus, --processes and --resume.")
    if resume and not any(run.glob("checkpoints/*.pth")):
        raise InputError(f"{run}: holds no checkpoint, so there is nothing to resume. Leave out --resume.")
    if stored.loaded:
        check_quantizable(stored.loaded, stored.path)
