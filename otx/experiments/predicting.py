"""`otx predict`: a model's answers for images without labels."""

import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from otx.experiments.inputs import InputPass, PictureNames, write_picture
from otx.experiments.models import command_model
from otx.experiments.outputs import PathLike, check_writable, output_folder
from otx.experiments.workspace import Workspace
from otx.runtime.files import replacing
from otx.runtime.items import Item
from otx.runtime.model import check_threshold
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
    check_writable(folder, [PREDICTIONS_FILE], force)
    model, _ = command_model(load_weights, template, space, params)
    pipeline, names, labels = model.pipeline, PictureNames(), model.labels
    pipeline.check_prompts(prompts is not None)
    items: Iterable[Item] = pipeline.inputs(source)
    total = pipeline.input_count(source)
    if prompts is not None:
        items = prompted_items(items, Path(prompts).expanduser(), labels)
        labels = list(dict.fromkeys([*labels, *(prompt.label for item in items for prompt in item.prompts or ())]))
        total = len(items)
    visit = InputPass(source, "Predicting", progress, total)
    answers = model.candidates(items, skip=visit.skip)
    count = 0
    with replacing(folder / PREDICTIONS_FILE) as file:  # item by item, so that memory does not grow with the input
        file.write(b'{"format_version": %d, "labels": %s, "items": [' % (FORMAT_VERSION, _json(labels)))
        for count, (item, found) in enumerate(visit.through(answers), 1):
            record = pipeline.record(item, pipeline.decided(found, threshold))
            if (mask := record.get("mask")) is not None:
                record["mask"] = f"{MASKS_FOLDER}/{names.new(item, suffix='.png')}"
                check_writable(folder, [record["mask"]], force)
                write_picture(folder / record["mask"], mask.astype(np.uint8 if len(labels) <= 256 else np.uint16))
            file.write((b",\n" if count > 1 else b"\n") + _json(record))
        file.write(b'\n], "skipped": %s}\n' % _json(sorted(visit.skipped)))
    logger.info("Wrote %s, for %d images.", folder / PREDICTIONS_FILE, count)
    return folder / PREDICTIONS_FILE


def _json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
