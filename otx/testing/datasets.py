"""Small generated datasets, one for each kind of annotation, in the layouts that users bring."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from otx.api.entities.task_type import TaskType
from otx.experiments.inputs import write_picture
from otx.experiments.samples import background, write_class_folders
from otx.runtime.files import write_json
from otx.runtime.items import Array

LABELS = ("red bar", "grün")  # a space and a letter outside ASCII, which must come back as they are
COUNTS = {"train": 12, "val": 5, "test": 4}  # five does not divide between two ranks
_COLOURS = ((230, 40, 40), (40, 230, 40))

Scene = tuple[str, Array, list[tuple[int, Array]]]  # a file name, pixels, and each object's label and corners


def _scenes(subset: str) -> Iterator[Scene]:
    """Images of two sizes with turned bars on them. Every fourth is empty."""
    random = np.random.default_rng(list(COUNTS).index(subset))
    for number in range(COUNTS[subset]):
        height, width = (64, 96) if number % 2 else (72, 104)
        pixels, objects = background(height, width, random), []
        for place, label in enumerate(random.permutation(2) if number % 4 != 3 else ()):
            centre = width * (0.27 + 0.46 * place), height * random.uniform(0.35, 0.65)
            corners = cv2.boxPoints((centre, (random.uniform(26, 36), random.uniform(14, 20)), random.uniform(0, 180)))
            cv2.fillPoly(pixels, [np.round(corners).astype(np.int32)], _COLOURS[label])
            objects.append((int(label), np.round(corners)))
        yield f"{subset}_{number}.png", pixels, objects


def write_classes(root: Path) -> None:
    write_class_folders(root, {"train": 6, "val": 3, "test": 2}, side=48)


def write_coco(root: Path) -> None:
    for subset in COUNTS:
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for name, pixels, objects in _scenes(subset):
            write_picture(root / "images" / subset / name, pixels)
            images.append({"id": len(images), "file_name": name, "height": pixels.shape[0], "width": pixels.shape[1]})
            for label, corners in objects:
                box = [*corners.min(0).tolist(), *np.ptp(corners, axis=0).tolist()]
                shape = {"bbox": box, "segmentation": [corners.ravel().tolist()], "iscrowd": 0}
                annotations.append({"id": len(annotations), "image_id": len(images) - 1, "category_id": label} | shape)
        categories = [{"id": number, "name": name} for number, name in enumerate(LABELS)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_json(root / "annotations" / f"instances_{subset}.json", content)


def write_mask_folders(root: Path) -> None:
    for subset in COUNTS:
        for name, pixels, objects in _scenes(subset):
            mask = np.zeros(pixels.shape[:2], np.uint8)
            for label, corners in objects:
                cv2.fillPoly(mask, [corners.astype(np.int32)], (label + 1,))
            write_picture(root / subset / "images" / name, pixels)
            write_picture(root / subset / "masks" / name, mask)
        write_json(root / subset / "dataset_meta.json", {"label_map": dict(enumerate(("background", *LABELS)))})


WRITERS: dict[TaskType, Callable[[Path], None]] = {
    TaskType.CLASSIFICATION: write_classes,
    TaskType.DETECTION: write_coco,
    TaskType.ROTATED_DETECTION: write_coco,
    TaskType.INSTANCE_SEGMENTATION: write_coco,
    TaskType.SEGMENTATION: write_mask_folders,
}
