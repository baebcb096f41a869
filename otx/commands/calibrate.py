"""`otx calibrate`: a model's thresholds, chosen again on new images without training."""

import logging
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import count
from pathlib import Path

from otx.algorithms.model_files import WEIGHTS_KEY, FileModel
from otx.algorithms.task_adapter import create_task
from otx.api.errors import InputError
from otx.api.serialization.label_mapper import label_schema_to_bytes
from otx.commands.evaluate import check_scorable, training_data_of
from otx.data.labelled import LabelledData
from otx.data.loading import load_test_data
from otx.experiments.models import MODEL_LIST, is_torch_file, open_model, read_list
from otx.experiments.outputs import PathLike, Paths, Run, output_folder
from otx.experiments.workspace import DataPaths, Workspace, data_paths
from otx.exporting.deployment.package import package
from otx.exporting.formats import format_of
from otx.exporting.formats.base import SCHEMA_FILE, Files
from otx.reports.scoring import name_dataset, report_scores, scores_of
from otx.runtime.engines import ExportedModel
from otx.runtime.evaluator import ENOUGH_EXAMPLES, Calibration, Goal
from otx.runtime.files import write_bytes, write_json
from otx.runtime.items import Item
from otx.runtime.model import Model
from otx.runtime.model_metadata import ModelSpec
from otx.runtime.output import Output
from otx.runtime.ranking_metrics import FALSE_ALARM_RATE
from otx.runtime.seen_images import SeenImages, image_id
from otx.training.events import Listener, Progress, ignore

logger = logging.getLogger(__name__)

CALIBRATION_FILE = "calibration.json"
FORMAT_VERSION = 1


def calibrate(
    template: PathLike | None = None,
    *,
    load_weights: PathLike | None = None,
    val_data_roots: Paths | None = None,
    val_ann_files: Paths | None = None,
    data: PathLike | None = None,
    precision: float | None = None,
    recall: float | None = None,
    false_alarm_rate: float | None = None,
    skip_unknown_classes: bool = False,
    skip_unlabeled_images: bool = False,
    device: str | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, object] | None = None,
    progress: Listener = ignore,
) -> Run:
    """Choose a model's thresholds on labelled images, for the best F1 or a stated rate. The weights stay as they are.

    Args:
        val_data_roots: The images: a whole dataset or one subset's folder; several with commas between them.
        val_ann_files: COCO annotations to use for them.
        precision: Find as much as possible while this share of the answers is right.
        recall: Find this share of what there is, with as few false answers as possible.
        false_alarm_rate: Flag at most this share of the good images, or of those without a label.
        params: Other parameters of inference, by dotted name.

    Returns:
        The model in the format that was given, with the content of calibration.json as its `metrics`.
    """
    goal = _choose_goal({"Precision": precision, "Recall": recall, FALSE_ALARM_RATE: false_alarm_rate})
    space = Workspace.find(workspace)
    paths = data_paths({"val_data_roots": val_data_roots, "val_ann_files": val_ann_files}, data, space)
    if not paths.keys() & {"val_data_roots", "train_data_roots"}:
        raise InputError("There are no images to calibrate on. Give --val-data-roots, or run in a workspace.")
    folder = output_folder(output, space, "calibrate")
    task = create_task(stored := open_model(load_weights, template, space, params, device))
    check_scorable(stored)
    with Output(folder, "calibrate", force, [CALIBRATION_FILE], [stored.path]) as results:
        labelled, seen = _load_validation(paths, stored, skip_unlabeled_images)
        if not skip_unknown_classes:
            labelled.check_known_classes("val")
        labelled.raise_or_warn()
        items, done = _drop_learned(labelled.subsets.get("val", []), seen), count(1)

        def advance(*_: object) -> None:
            progress(Progress("Calibrating", next(done), 2 * len(items)))

        before = task.score(items, advance)
        if (model := before.model) is None:
            raise InputError(
                f"{stored.path}: its task has its own `infer`, whose thresholds otx cannot choose. "
                "Set them with `params`."
            )
        evaluator = model.pipeline.evaluator()
        calibration = evaluator.calibrate(items, before.answers, goal)
        goal, calibrated = calibration.goal, _apply_calibration(model, calibration)
        answers = calibrated.scorable(items, advance)  # anew, since what `condense` keeps may depend on a threshold
        metrics = calibrated.pipeline.evaluator().score(items, answers)
        images = seen.extended(validated=items).to_json() if seen else None
        metadata = replace(calibrated.spec.metadata, validation=metrics, images=images, calibrated_for=str(goal))
        calibrated = _with_spec(calibrated, replace(calibrated.spec, metadata=metadata))

        weights = _write_model(results, calibrated, stored)
        summary = {
            "format_version": FORMAT_VERSION,
            "goal": str(goal),
            "images": len(items),
            "thresholds": _list_thresholds(calibration),
            "before": evaluator.score(items, before.answers),
            "after": metrics,
        }
        write_json(results.path(CALIBRATION_FILE), summary)
    roots = paths.get("val_data_roots") or paths["train_data_roots"]
    facts = {"Data": name_dataset(roots), "Images": f"{len(items):,}, which chose the thresholds for {goal}"}
    report_scores(results, stored.template, scores_of(calibrated, items, answers, metrics), weights, labelled, facts)
    return Run(folder, weights, summary)


def _choose_goal(rates: Mapping[str, float | None]) -> Goal:
    stated = {name: value for name, value in rates.items() if value is not None}
    if len(stated) > 1:
        raise InputError(
            "A threshold can meet only one goal. Give one of --precision, --recall and --false-alarm-rate."
        )
    for name, value in stated.items():
        most = 0.5 if name == FALSE_ALARM_RATE else 1
        if not 0 < value <= most:
            flag = f"--{name.lower().replace(' ', '-')}"
            raise InputError(f"{flag} must be above 0 and at most {most}, where 0.01 is 1%; not {value:g}.")
        return Goal(name, value)
    return Goal()


def _load_validation(
    paths: DataPaths, stored: FileModel, skip_unlabeled: bool
) -> tuple[LabelledData, SeenImages | None]:
    if "val_data_roots" not in paths:
        adapter = training_data_of(stored, paths, skip_unlabeled)
        return adapter.data, adapter.seen
    task, schema = stored.template.task_type, stored.configuration.label_schema
    roots, files, seen = paths["val_data_roots"], paths.get("val_ann_files"), stored.seen
    data = load_test_data(roots, task, schema, subset="val", ann_files=files, seen=seen, skip_unlabeled=skip_unlabeled)
    return data, stored.seen_among(data, "val")


def _drop_learned(items: Sequence[Item], seen: SeenImages | None) -> list[Item]:
    """A model is too sure of what it learned, and its test part must choose nothing."""
    if seen is None:
        logger.warning("The model does not list its training images, so any that are among these count too.")
        return list(items)
    barred = seen.learned | seen.set_aside
    kept = [item for item in items if image_id(item) not in barred]
    if not kept:
        raise InputError(
            "The model learned these images, or set them aside for testing. Give others with --val-data-roots."
        )
    if len(kept) < len(items):
        logger.warning("Left out %d images that the model learned or set aside for testing.", len(items) - len(kept))
    return kept


def _apply_calibration(model: Model, calibration: Calibration) -> Model:
    spec = model.spec.with_parameters(calibration.params, "the calibration")
    pipeline = replace(spec.pipeline, **calibration.fields)
    return _with_spec(model, replace(spec, metadata=spec.metadata.with_pipeline(pipeline), pipeline=pipeline))


def _list_thresholds(calibration: Calibration) -> list[dict[str, object]]:
    if 0 < (examples := sum(choice.examples for choice in calibration.choices)) < ENOUGH_EXAMPLES:
        logger.warning("%d examples are few to choose a threshold by, so the rates may differ on new images.", examples)
    return [
        choice._asdict() | {"rates": {name: rate for name, rate in choice.rates.items() if rate == rate}}
        for choice in calibration.choices
    ]


def _write_model(results: Output, model: Model, stored: FileModel) -> Path:
    """Gives the file that opens it. What a plugin's task stored beside the model goes along."""
    source, files = stored.path, _repack(model, stored.path)
    if source.name in (listed := read_list(source.parent).get("files", ())):
        files |= {name: source.with_name(name).read_bytes() for name in [*listed, MODEL_LIST] if name not in files}
    inside = "models/" if is_torch_file(source) else ""  # as in a training run
    for name, content in files.items():
        write_bytes(results.path(inside + name), content)
    return results.folder / inside / next(iter(files))


def _with_spec(model: Model, spec: ModelSpec) -> Model:
    """A model that shares the graphs of this one."""
    changed = copy(model)
    changed.spec = spec
    return changed


def _repack(model: Model, path: Path) -> Files:
    """The model with its present metadata, in the format of `path`. The file that opens it comes first."""
    if isinstance(model, ExportedModel):
        own = format_of(model)
        return {own.archive: package(model)} if path.suffix.lower() == ".zip" else own.repack(model, model.spec)

    from otx.algorithms.torch_model import TorchModel

    assert isinstance(model, TorchModel)
    return {WEIGHTS_KEY: model.stored().to_bytes(), SCHEMA_FILE: label_schema_to_bytes(model.spec.schema)}
