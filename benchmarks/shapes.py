"""Classes that differ only by shape and fine detail, over everyday photos: python -m benchmarks.shapes OUTPUT"""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import DATA, Targets, otx, score
from otx.runtime.items import Array

LABELS = ("pentagon", "hexagon", "five-point star", "six-point star", "ring", "broken ring")
IMAGES = {"train": 240, "val": 60, "test": 120}
HEIGHT, WIDTH = 240, 320
SIDES = (24, 130)
_SUPERSAMPLING = 4

Scene = tuple[Array, list[tuple[int, list[int]]]]  # BGR pixels, and the label and COCO box of each object


def silhouette(label: str, side: int, random: np.random.Generator) -> Array:
    """The shape's coverage from 0 to 1, turned and squashed at random, and cropped to its box."""
    canvas = np.zeros((side * _SUPERSAMPLING,) * 2, np.uint8)
    if "ring" in label:
        angles = np.linspace(0, 2 * np.pi - (0.6 if label == "broken ring" else 0), 60)
        angles, radii = np.append(angles, angles[::-1]), np.repeat([1, random.uniform(0.5, 0.7)], 60)
    else:
        corners = 5 if label in ("pentagon", "five-point star") else 6
        radii = np.tile([1, random.uniform(0.45, 0.6)] if "star" in label else [1], corners)
        angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    angles = angles + random.uniform(0, 2 * np.pi)
    points = np.column_stack([np.cos(angles), np.sin(angles)]) * radii[:, None] * random.uniform(0.8, 1, 2)
    cv2.fillPoly(canvas, [((points + 1) / 2 * len(canvas)).astype(np.int32)], 255)
    coverage = cv2.resize(canvas, (side, side), interpolation=cv2.INTER_AREA)
    x, y, width, height = cv2.boundingRect(coverage)
    return coverage[y : y + height, x : x + width] / 255


def scene(photo: Path, random: np.random.Generator) -> Scene:
    """Colours are random, so they say nothing about the class."""
    pixels = cv2.resize(np.asarray(cv2.imread(str(photo))), (WIDTH, HEIGHT)).astype(np.float64)
    taken, objects = np.zeros((HEIGHT, WIDTH), bool), []
    for _ in range(10):
        label = int(random.integers(len(LABELS)))
        shape = silhouette(LABELS[label], int(np.exp(random.uniform(*np.log(SIDES)))), random)
        height, width = shape.shape
        y, x = random.integers(0, (HEIGHT - height, WIDTH - width)).tolist()
        place = np.s_[y : y + height, x : x + width]
        if taken[place].mean() < 0.1:
            taken[place] = True
            paint = cv2.resize(random.uniform(0, 255, 3) + random.normal(0, 25, (3, 3, 3)), (width, height))
            pixels[place] += shape[..., None] * (paint - pixels[place])
            objects.append((label, [x, y, width, height]))
    return np.clip(pixels + random.normal(0, 4, pixels.shape), 0, 255).astype(np.uint8), objects


def generate(photos: Path, root: Path) -> None:
    """A COCO dataset. Each subset is drawn over the photos of the same subset."""
    random = np.random.default_rng(0)
    for subset, count in IMAGES.items():
        backgrounds = random.permutation(np.array(sorted((photos / subset).rglob("*.jpg"))))[:count]
        write_coco(root, subset, LABELS, (scene(photo, random) for photo in backgrounds))


def write_coco(root: Path, subset: str, labels: Sequence[str], scenes: Iterable[Scene]) -> None:
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    (root / "images" / subset).mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number, (pixels, objects) in enumerate(scenes):
        cv2.imwrite(str(root / "images" / subset / f"{number}.jpg"), pixels)
        images.append({"id": number, "file_name": f"{number}.jpg", "height": len(pixels), "width": pixels.shape[1]})
        annotations += [{"image_id": number, "category_id": label + 1, "bbox": box} for label, box in objects]
    document = {
        "images": images,
        "annotations": [entry | {"id": number} for number, entry in enumerate(annotations, 1)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(labels, 1)],
    }
    (root / "annotations" / f"instances_{subset}.json").write_text(json.dumps(document))


def main(output: Path) -> None:
    targets, data = Targets(), output / "data"
    generate(DATA / "trashnet", data)
    run = otx("train", output / "train", "detection-resnet18", "--train-data-roots", data)
    targets.note("training, seconds", run.seconds)
    targets.note("training, CPU seconds", run.cpu_seconds)
    frozen, *tuned = (epoch["validation"] for epoch in run.read("metrics.json")["epochs"])
    test = score(run.output, data, output / "test")
    for metric in ("AP50", "mAP"):
        targets.note(f"validation {metric} on frozen features", frozen[metric])
        targets.note(f"validation {metric} after fine-tuning", max(tuned, key=lambda found: found["mAP"])[metric])
        targets.note(f"test {metric}", test[metric])
    targets.finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
