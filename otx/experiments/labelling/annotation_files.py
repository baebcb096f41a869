"""Predictions as the files that labelling tools import."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from otx.api.errors import InputError, choices_hint
from otx.data.writers import labelling_tools
from otx.data.writers.images import image_file
from otx.data.writers.labelling_tools import WRITERS, Record, image_folder
from otx.runtime.files import atomic_write
from otx.runtime.items import Item

logger = logging.getLogger(__name__)

Writer = Callable[[Sequence[Record], Sequence[str]], dict[str, bytes]]


def writer_for(name: str, whole_image: bool) -> Writer:
    """The function that turns records and label names into the files of a format, by their paths."""
    if name.lower() not in WRITERS:
        raise InputError(f"There is no annotation format '{name}'. {choices_hint(name, WRITERS)}")
    if whole_image and name.lower() == "yolo":
        raise InputError("YOLO's files cannot hold labels for whole images. Choose coco or cvat.")
    return partial(_files, name.lower())


def _files(name: str, records: Sequence[Record], labels: Sequence[str]) -> dict[str, bytes]:
    if name == "yolo" and any("segmentation" in entry for record in records for entry in record["annotations"]):
        logger.warning("YOLO holds outlines only: holes are filled, and each part of a mask is an object of its own.")
    return WRITERS[name]({None: records}, labels)


def with_shapes(record: Record, labels: Sequence[str]) -> Record:
    """A semantic mask becomes a shape for each class in it. A video's frames get the names that CVAT gives them."""
    annotations = labelling_tools.class_masks(record["mask"], labels) if "mask" in record else record["annotations"]
    name = record["image"] if "frame" not in record else f"frame_{record['frame']:06d}.png"
    return {"image": name, "width": record["width"], "height": record["height"], "annotations": annotations}


def write_image(item: Item, record: Record, annotation_format: str, path_of: Callable[[str], Path]) -> None:
    """Put a record's image where its format has it. A type that labelling tools cannot open becomes a PNG."""
    suffix, content = image_file(item)
    if PurePosixPath(record["image"]).suffix != suffix:
        record["image"] += suffix
    name = annotation_format.lower()
    with atomic_write(path_of(f"{name}/{image_folder(name, None)}/{record['image']}"), sync=False) as file:
        file.write(content)
