"""`otx eval`: a model's metrics on labelled data."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path

from otx.algorithms.model_files import FileModel
from otx.algorithms.model_task import ModelTask, Scores
from otx.algorithms.self_supervised.pipeline import NO_LABELS
from otx.algorithms.task_adapter import Task, adapt, create_task
from otx.api.entities.datasets import DatasetEntity
from otx.api.errors import InputError
from otx.data.adapter import DatasetAdapter
from otx.data.digests import with_digests
from otx.data.entities.from_entities import items_from_entities
from otx.data.entities.item_dataset import ItemDataset
from otx.data.labelled import LabelledData
from otx.data.loading import has_test_subset, load_test_data, read_training_data
from otx.data.splitting.migration import seen_in_training_data
from otx.data.splitting.splits import ScoredImages, SplitOptions, select_for_scoring, split_data
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, Paths, output_folder
from otx.experiments.workspace import DataPaths, Workspace, data_paths
from otx.reports.scoring import name_dataset, report_scores
from otx.runtime.files import write_json
from otx.runtime.items import Item
from otx.runtime.media.images import FileSource
from otx.runtime.output import Output
from otx.runtime.seen_images import SeenImages
from otx.training.events import Listener, Progress, ignore

logger = logging.getLogger(__name__)

PERFORMANCE_FILE = "performance.json"


def evaluate(
    template: PathLike | None = None,
    *,
    load_weights: PathLike | None = None,
    test_data_roots: Paths | None = None,
    test_ann_files: Paths | None = None,
    data: PathLike | None = None,
    include_training_images: bool = False,
    skip_unknown_classes: bool = False,
    skip_unlabeled_images: bool = False,
    device: str | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, object] | None = None,
    progress: Listener = ignore,
) -> dict[str, float]:
    """Score a model on labelled images, write a report, and return the metrics of performance.json, the main first."""
    space = Workspace.find(workspace)
    paths = data_paths({"test_data_roots": test_data_roots, "test_ann_files": test_ann_files}, data, space)
    roots = find_test_roots(paths)
    results = Output(output_folder(output, space, "eval"), "eval", force, [PERFORMANCE_FILE])
    task = create_task(stored := open_model(load_weights, template, space, params, device))
    check_scorable(stored)

    labelled, subset, seen = held_out_data(paths, stored, skip_unlabeled_images)
    if not skip_unknown_classes:
        labelled.check_known_classes(subset)
    labelled.raise_or_warn()
    items = labelled.subsets[subset]
    if include_training_images and subset == "val":
        items = [*labelled.subsets["train"], *items]
    scored = select_for_scoring(items, seen, include_training_images)
    scores, facts = _score(task, scored, results, progress, labelled.skipped.get(subset, 0))
    report_scores(results, stored.template, scores, stored.path, labelled, facts | {"Data": name_dataset(roots)})
    return scores.metrics


def write_report(
    task: ModelTask,
    dataset: DatasetEntity,
    output: PathLike,
    *,
    include_training_images: bool = False,
    model_name: str = "",
    dataset_name: str = "",
    force: bool = False,
) -> dict[str, float]:
    """Do for a host's task and dataset what `otx eval` does for files, and return the same metrics.

    Args:
        task: A task with a model, whose `task_environment` is the environment that it was built from.
        dataset: The labelled items to score.
        output: Gets performance.json, report.html and mistakes.csv.
        model_name: What the report calls the model.
        dataset_name: What it calls the data.
        force: Replace an earlier performance.json.
    """
    results = Output(Path(output).expanduser(), "eval", force, [PERFORMANCE_FILE])
    adapted = adapt(task, task.task_environment)
    spec = adapted.inference_model().spec
    schema, task_type = spec.schema, spec.template.task_type
    loaded = dataset if isinstance(dataset, ItemDataset) and dataset.task is task_type else None
    items = loaded and loaded.items(schema)
    items = with_digests(items or list(map(_with_folder, items_from_entities(dataset, schema, task_type))))
    data = LabelledData(task_type, "entities", schema, {"test": items})
    if loaded and loaded.problems is not None:
        data = replace(data, format="folders", problems=loaded.problems)
    scored = select_for_scoring(items, spec.metadata.seen_images, include_training_images)
    scores, facts = _score(adapted, scored, results)
    facts |= {"Model": model_name or "The task's own", "Data": dataset_name}
    report_scores(results, adapted.task_environment.model_template, scores, Path(), data, facts)
    return scores.metrics


def _with_folder(item: Item) -> Item:
    """Each class's folder may have a file of the same name."""
    if not isinstance(item.source, FileSource):
        return item
    return replace(item, name=f"{Path(item.source.path).parent.name}/{item.name}")


def _score(
    task: Task, scored: ScoredImages, results: Output, progress: Listener = ignore, skipped: int = 0
) -> tuple[Scores, dict[str, str]]:
    """Write performance.json. Gives its scores, and the report's fact on the images."""
    total, done, began = len(scored.items), count(1), time.perf_counter()
    with results:
        scores = task.score(scored.items, lambda *_: progress(Progress("Scoring", next(done), total)))
        logger.info("Scored %d images, at %.1f a second.", total, total / (time.perf_counter() - began))
        scores = replace(scores, metrics=scores.metrics | ({"skipped_images": skipped} if skipped else {}))
        write_json(results.path(PERFORMANCE_FILE), scores.metrics)
    logger.info("Wrote %s.", results.folder / PERFORMANCE_FILE)
    return scores, {"Images": f"{total:,}. {scored.note}" if scored.note else f"{total:,} for testing"}


def find_test_roots(paths: DataPaths) -> list[str]:
    if not paths.keys() & {"test_data_roots", "train_data_roots"}:
        raise InputError("There is no data to score. Give --test-data-roots, or run the command in a workspace.")
    return paths.get("test_data_roots") or paths["train_data_roots"]


def check_scorable(stored: FileModel) -> None:
    if not stored.configuration.label_schema.get_labels(include_empty=False):
        raise InputError(NO_LABELS)


def held_out_data(
    paths: DataPaths, model: FileModel, skip_unlabeled: bool = False
) -> tuple[LabelledData, str, SeenImages | None]:
    """The test data that was named, else the training dataset's own, else what training held out."""
    roots = find_test_roots(paths)
    if "test_data_roots" in paths or has_test_subset(roots):
        task, schema, files = model.template.task_type, model.configuration.label_schema, paths.get("test_ann_files")
        data = load_test_data(roots, task, schema, ann_files=files, seen=model.seen, skip_unlabeled=skip_unlabeled)
        return data, "test", model.seen_among(data, "test")
    adapter = training_data_of(model, paths, skip_unlabeled)
    if "test" in adapter.data.subsets:
        return adapter.data, "test", adapter.seen
    logger.warning("There is no test data, so the validation images are scored, on which the model was chosen.")
    return adapter.data, "val" if adapter.data.subsets.get("val") else "train", adapter.seen


def training_data_of(model: FileModel, paths: DataPaths, skip_unlabeled: bool = False) -> DatasetAdapter:
    """With the model's labels, and split so that validation holds no image that it learned."""
    data = read_training_data(
        paths["train_data_roots"],
        paths.get("val_data_roots"),
        model.template.task_type,
        train_ann_files=paths.get("train_ann_files"),
        val_ann_files=paths.get("val_ann_files"),
        schema=model.configuration.label_schema,
        skip_unlabeled=skip_unlabeled,
    )
    seen, seed = model.seen, 0
    if model.loaded and not data.has_errors:
        seen, seed = seen_in_training_data(model.loaded, data), model.loaded.spec.metadata.seed
    return DatasetAdapter(split_data(data, SplitOptions(seed, seen)), seen)
