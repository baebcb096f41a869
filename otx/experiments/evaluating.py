"""`otx eval`: a model's metrics on labelled data."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from otx.api.errors import InputError
from otx.data import load_test_data
from otx.experiments.models import command_model
from otx.experiments.outputs import PathLike, Paths, check_writable, output_folder
from otx.experiments.workspace import Workspace, data_paths
from otx.runtime.files import write_json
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
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, Any] | None = None,
    progress: Listener = ignore,
) -> dict[str, float]:
    """Write and return the content of performance.json: metrics from 0 to 1, the main one first."""
    space = Workspace.find(workspace)
    paths = data_paths({"test_data_roots": test_data_roots, "test_ann_files": test_ann_files}, data, space)
    roots = paths.get("test_data_roots") or paths.get("val_data_roots") or paths.get("train_data_roots")
    if not roots:
        raise InputError("There is no data to score. Give --test-data-roots, or run the command in a workspace.")
    if "test_data_roots" not in paths:
        logger.warning("No test data is named, so %s is used. Give --test-data-roots for a fair figure.", roots[0])
    folder = output_folder(output, space.folder if space else None, "eval")
    check_writable(folder, [PERFORMANCE_FILE], force)
    model, _ = command_model(load_weights, template, space, params)
    description = model.description
    labelled = load_test_data(
        roots, description.template.task_type, description.schema, ann_files=paths.get("test_ann_files")
    )
    labelled.raise_or_warn()
    items, began = labelled.subsets["test"], time.perf_counter()
    metrics = model.score(items, lambda done: progress(Progress("Scoring", done, len(items))))
    logger.info("Scored %d images, at %.1f a second.", len(items), len(items) / (time.perf_counter() - began))
    if skipped := labelled.skipped.get("test"):
        metrics["skipped_images"] = skipped
    write_json(folder / PERFORMANCE_FILE, metrics)
    logger.info("Wrote %s.", folder / PERFORMANCE_FILE)
    return metrics
