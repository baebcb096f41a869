"""`otx predict`: a model's answers for images without labels."""

import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from otx.api.errors import InputError
from otx.data.records import Kind, annotation_kind
from otx.experiments.annotation_files import Writer, with_shapes, writer_for
from otx.experiments.inputs import InputPass, PictureNames, write_picture
from otx.experiments.label_ranking import RANKING_FILE, LabelRanking
from otx.experiments.models import command_model
from otx.experiments.outputs import PathLike, check_writable, output_folder, write_files
from otx.experiments.workspace import Workspace
from otx.runtime.files import replacing
from otx.runtime.items import Item
from otx.runtime.model import Model, check_threshold
from otx.runtime.prompts import prompted_items
from otx.runtime.records import FORMAT_VERSION
from otx.training.events import Listener, ignore

logger = logging.getLogger(__name__)

PREDICTIONS_FILE, MASKS_FOLDER = "predictions.json", "masks"


def predict(
    template: PathLike | None = None,
    *,
    input: PathLike,
    load_weights: PathLike | None = None,
    threshold: float | None = None,
    prompts: PathLike | None = None,
    rank: bool = False,
    annotation_format: str | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, Any] | None = None,
    progress: Listener = ignore,
) -> Path:
    """Predict on an image, a folder or a video, and return the path of predictions.json."""
    check_threshold(threshold)
    space, source = Workspace.find(workspace), Path(input).expanduser()
    folder = output_folder(output, space.folder if space else None, "predict")
    check_writable(
        folder,
        [PREDICTIONS_FILE, *[RANKING_FILE] * rank, *filter(None, [annotation_format and annotation_format.lower()])],
        force,
    )
    model, _ = command_model(load_weights, template, space, params)
    pipeline, names, labels = model.pipeline, PictureNames(), model.labels
    pipeline.check_prompts(prompts is not None)
    ranking = LabelRanking(pipeline.labeller()) if rank else None
    writer = _annotation_writer(annotation_format, model) if annotation_format else None
    items: Iterable[Item] = pipeline.inputs(source)
    total = pipeline.input_count(source)
    if prompts is not None:
        items = prompted_items(items, Path(prompts).expanduser(), labels)
        labels = list(dict.fromkeys([*labels, *(prompt.label for item in items for prompt in item.prompts or ())]))
        total = len(items)
    visit = InputPass(source, "Predicting", progress, total)
    answers = model.candidates(items, with_features=rank, skip=visit.skip)
    count, records = 0, []
    with replacing(folder / PREDICTIONS_FILE) as file:  # item by item, so that memory does not grow with the input
        file.write(b'{"format_version": %d, "labels": %s, "items": [' % (FORMAT_VERSION, _json(labels)))
        for count, (item, found) in enumerate(visit.through(answers), 1):
            record = pipeline.record(item, pipeline.decided(found, threshold))
            if ranking:
                ranking.add(item, found)
            if writer:
                records.append(with_shapes(record, labels))
            if (mask := record.get("mask")) is not None:
                record["mask"] = f"{MASKS_FOLDER}/{names.new(item, suffix='.png')}"
                check_writable(folder, [record["mask"]], force)
                write_picture(folder / record["mask"], mask.astype(np.uint8 if len(labels) <= 256 else np.uint16))
            file.write((b",\n" if count > 1 else b"\n") + _json(record))
        file.write(b'\n], "skipped": %s}\n' % _json(sorted(visit.skipped)))
    logger.info("Wrote %s, for %d images.", folder / PREDICTIONS_FILE, count)
    if ranking:
        ranking.write(folder / RANKING_FILE)
        logger.info("The images that are most worth labelling come first in %s.", folder / RANKING_FILE)
    if writer and annotation_format:
        shown = labels[len(model.labels) - len(pipeline.labels) :]  # without a semantic model's background
        write_files(folder / annotation_format.lower(), writer(records, shown))
    return folder / PREDICTIONS_FILE


def _annotation_writer(name: str, model: Model) -> Writer:
    task = model.description.template.task_type
    if task.is_anomaly or not model.labels:
        raise InputError("This model's answers are not annotations to correct. Leave out --annotation-format.")
    return writer_for(name, whole_image=annotation_kind(task) is Kind.LABELS)


def _json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
