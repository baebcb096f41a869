"""`otx select`: which images to label first."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.api.parameters import with_values
from otx.api.templates import default_template, find_template
from otx.data.candidates import UNLABELED, find_candidates
from otx.data.checks.near_duplicates import SIDE
from otx.data.discovery import resolve_folders
from otx.data.writers.datasets import image_file
from otx.data.writers.labelling_tools import image_folder
from otx.experiments.labelling import check_format, write_prelabels
from otx.experiments.outputs import PathLike, Paths, output_folder
from otx.experiments.workspace import Workspace
from otx.reports.dataset import report_selection
from otx.runtime.files import write_bytes, write_csv
from otx.runtime.items import Array, Item
from otx.runtime.output import Output
from otx.runtime.runner import PictureNames
from otx.training.events import Listener, Progress, ignore

logger = logging.getLogger(__name__)

SELECTED_FILE = "selected.csv"


def select(
    inputs: Paths,
    *,
    count: int = 50,
    annotation_format: str | None = None,
    template: PathLike | None = None,
    output: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, object] | None = None,
    progress: Listener = ignore,
) -> Path:
    """Pick the images that cover the others best, and write them to images/ and selected.csv.

    Args:
        inputs: Folders, archives, images and videos.
        count: How many to pick.
        annotation_format: Also write a labelling tool's files, without labels: coco, yolo, cvat or label_studio.
        template: Its pretrained backbone compares the images. Default: the default classifier.
        params: The template's parameters, by dotted name. Only those of `model` matter.

    Returns:
        The path of selected.csv.
    """
    from otx.algorithms.common.backbones import Backbone  # `--help` does without torch
    from otx.algorithms.common.coverage import embed_images, pick_covering

    if count < 1:
        raise InputError(f"--count must be at least 1, not {count}.")
    tool = check_format(annotation_format, TaskType.DETECTION) if annotation_format else ""
    roots, folder = resolve_folders(inputs), output_folder(output, Workspace.find(None), "select")
    named = find_template(template) if template else default_template(TaskType.CLASSIFICATION, "CPU")
    settings, features = with_values(named.default_settings(), params or {}, "params"), dict[Item, Array]()
    with Output(folder, "select", force, [SELECTED_FILE], roots) as results:
        results.check_folder("images")
        backbone = Backbone(settings.model, (SIDE, SIDE), pretrained=True)

        def embed(thumbnails: Mapping[Item, Array]) -> None:
            features.update(zip(thumbnails, embed_images(backbone, list(thumbnails.values())), strict=True))
            progress(Progress("Comparing images", len(features), 0))

        data = find_candidates(roots, embed, folder)
        data.raise_or_warn()
        if not (items := data.subsets[UNLABELED]):
            raise InputError("Every image is blank. Give other images.")
        if len(items) < count:
            logger.warning("There are only %d different and usable images, so all are picked.", len(items))
        picks = pick_covering(np.stack([features[item] for item in items]), min(count, len(items)))
        names, rows, records = PictureNames(), [], []
        for item, size in ((items[at], size) for at, size in picks.items()):
            suffix, content = image_file(item)
            rows.append([name := names.new(item, suffix=suffix), item.name, item.frame, size])
            records.append({"image": name, "width": item.width, "height": item.height, "annotations": []})
            write_bytes(results.path(f"{image_folder(tool, None)}/{name}"), content)
        write_csv(results.path(SELECTED_FILE), [["image", "source", "frame", "stands_for"], *rows])
        if tool:
            write_prelabels(tool, TaskType.DETECTION, records, [], results.path)
    report_selection(folder, data, [items[at] for at in picks])
    return folder / SELECTED_FILE
