"""Small generated datasets, one for each kind of annotation, in the layouts that users bring."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from otx.api.entities.task_type import TaskType
from otx.commands.quickstart import draw_background, write_class_folders
from otx.runtime.files import write_bytes, write_json
from otx.runtime.items import Array
from otx.runtime.media.images import write_picture

LABELS = ("red bar", "grün")  # a space and a letter outside ASCII, which must come back as they are
COUNTS = {"train": 12, "val": 5, "test": 4}  # five does not divide between two ranks
_COLOURS = ((230, 40, 40), (40, 230, 40))

Colours = Sequence[tuple[int, int, int]]
Scene = tuple[str, Array, list[tuple[int, Array]]]  # a file name, pixels, and each object's label and corners


def _draw_scenes(subset: str, colours: Colours = _COLOURS) -> Iterator[Scene]:
    """Images of two sizes with turned bars on them. Every fourth is empty."""
    random = np.random.default_rng(list(COUNTS).index(subset))
    for number in range(COUNTS[subset]):
        height, width = (64, 96) if number % 2 else (72, 104)
        pixels, objects = draw_background(height, width, random), []
        for place, label in enumerate(random.permutation(2) if number % 4 != 3 else ()):
            centre = width * (0.27 + 0.46 * place), height * random.uniform(0.35, 0.65)
            corners = cv2.boxPoints((centre, (random.uniform(26, 36), random.uniform(14, 20)), random.uniform(0, 180)))
            cv2.fillPoly(pixels, [np.round(corners).astype(np.int32)], colours[label])
            objects.append((int(label), np.round(corners)))
        yield f"{subset}_{number}.png", pixels, objects


def write_classes(root: Path) -> None:
    write_class_folders(root, {"train": 6, "val": 3, "test": 2}, side=48)


def write_coco(root: Path, labels: Sequence[str] = LABELS, colours: Colours = _COLOURS) -> None:
    for subset in COUNTS:
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for name, pixels, objects in _draw_scenes(subset, colours):
            write_picture(root / "images" / subset / name, pixels)
            images.append({"id": len(images), "file_name": name, "height": pixels.shape[0], "width": pixels.shape[1]})
            for label, corners in objects:
                box = [*corners.min(0).tolist(), *np.ptp(corners, axis=0).tolist()]
                shape = {"bbox": box, "segmentation": [corners.ravel().tolist()], "iscrowd": 0}
                annotations.append({"id": len(annotations), "image_id": len(images) - 1, "category_id": label} | shape)
        categories = [{"id": number, "name": name} for number, name in enumerate(labels)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_json(root / "annotations" / f"instances_{subset}.json", content)


def write_needles(root: Path, labels: Sequence[str] = ("needle",), count: int = 1) -> None:
    """Dials whose needles point every way, in YOLO's pose format. `count` multiplies the number of images."""
    random = np.random.default_rng(0)
    for subset, number in ((subset, number) for subset, own in COUNTS.items() for number in range(own * count)):
        pixels, label = draw_background(96, 128, random), number % len(labels)
        pivot, length, angle = random.uniform((44, 44), (84, 52)), random.uniform(26, 36), random.uniform(0, 2 * np.pi)
        points = np.rint([pivot, pivot + length * np.array([np.sin(angle), -np.cos(angle)])]).astype(int)
        cv2.circle(pixels, points[0].tolist(), round(length) + 6, (235, 235, 225), -1, cv2.LINE_AA)
        cv2.line(pixels, points[0].tolist(), points[1].tolist(), _COLOURS[label], 2, cv2.LINE_AA)
        cv2.circle(pixels, points[0].tolist(), 4, (30, 30, 30), -1, cv2.LINE_AA)
        write_picture(root / "images" / subset / f"{subset}_{number}.png", pixels)
        row = np.vstack([points.mean(0) + 0.5, np.ptp(points, axis=0) + 10, points + 0.5]) / (128, 96)
        line = " ".join(map(str, [label, *row.flat]))
        write_bytes(root / "labels" / subset / f"{subset}_{number}.txt", line.encode())
    write_bytes(root / "data.yaml", f"names: {list(labels)}\nkpt_shape: [2, 2]\nkpt_names: [pivot, tip]\n".encode())


def write_mask_folders(root: Path, labels: Sequence[str] = LABELS, colours: Colours = _COLOURS) -> None:
    for subset in COUNTS:
        for name, pixels, objects in _draw_scenes(subset, colours):
            mask = np.zeros(pixels.shape[:2], np.uint8)
            for label, corners in objects:
                cv2.fillPoly(mask, [corners.astype(np.int32)], (label + 1,))
            write_picture(root / subset / "images" / name, pixels)
            write_picture(root / subset / "masks" / name, mask)
        write_json(root / subset / "dataset_meta.json", {"label_map": dict(enumerate(("background", *labels)))})


def write_mvtec(root: Path) -> None:
    """Stripes, on which a defect is a red or green blot."""
    random = np.random.default_rng(0)
    for subset, count in COUNTS.items():
        for kind, number in product(("good",) if subset == "train" else ("good", "blot"), range(count)):
            stripes = 120 + 50 * np.sin(np.arange(80) / 2 + random.uniform(0, 6))[:, None]
            pixels = np.clip(stripes + random.normal(0, 5, (64, 80, 3)), 0, 255).astype(np.uint8)
            if kind != "good":
                mask = cv2.circle(np.zeros((64, 80), np.uint8), random.integers(14, 50, 2).tolist(), 9, (255,), -1)
                pixels[mask > 0] = _COLOURS[number % 2]
                write_picture(root / "ground_truth" / kind / f"{subset}_{number}_mask.png", mask)
            write_picture(root / subset / kind / f"{subset}_{number}.png", pixels)


def write_video(path: Path, frames: Iterable[Array], rate: int = 8, codec: str = "libx264", **options: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream: Any = container.add_stream(codec, rate=rate, options=options)
        for number, pixels in enumerate(frames):
            if not number:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def _draw_moving_square(label: int, random: np.random.Generator) -> tuple[list[Array], Array]:
    """Sixteen frames of a square that goes right or left, and its box in the ninth."""
    scenery, square = draw_background(64, 96, random), random.integers(120, 256, (5, 5, 3)).repeat(4, 0).repeat(4, 1)
    x, y = int(random.integers(26, 50)), int(random.integers(4, 40))
    frames = [scenery.copy() for _ in range(16)]
    for number, frame in enumerate(frames):
        left = x + (number - 8) * (3 - 6 * label)
        frame[y : y + 20, left : left + 20] = square
    return frames, np.array([x, y, x + 20, y + 20])


def write_video_folders(root: Path, labels: Sequence[str] = LABELS) -> None:
    random = np.random.default_rng(0)
    for subset, count in COUNTS.items():
        for number in range(count):
            frames, _ = _draw_moving_square(number % 2, random)
            write_video(root / subset / labels[number % 2] / f"{number}.mp4", frames)


def write_ava(root: Path, labels: Sequence[str] = LABELS) -> None:
    random = np.random.default_rng(0)
    for subset, count in COUNTS.items():
        rows = []
        for number in range(count):
            frames, box = _draw_moving_square(number % 2, random)
            write_video(root / "videos" / f"{subset}_{number}.mp4", frames)
            rows.append([f"{subset}_{number}", 1, *(box / (96, 64, 96, 64)).round(3), 1 + number % 2, 0])
        write_bytes(root / f"ava_{subset}.csv", "".join(",".join(map(str, row)) + "\n" for row in rows).encode())
    actions = (f'label {{\n  name: "{name}"\n  label_id: {number}\n}}\n' for number, name in enumerate(labels, 1))
    write_bytes(root / "ava_action_list.pbtxt", "".join(actions).encode())


WRITERS: dict[TaskType, Callable[[Path], None]] = {
    TaskType.CLASSIFICATION: write_classes,
    TaskType.DETECTION: write_coco,
    TaskType.ROTATED_DETECTION: write_coco,
    TaskType.INSTANCE_SEGMENTATION: write_coco,
    TaskType.KEYPOINT_DETECTION: partial(write_needles, labels=LABELS),
    TaskType.SEGMENTATION: write_mask_folders,
    TaskType.ANOMALY_CLASSIFICATION: write_mvtec,
    TaskType.ANOMALY_DETECTION: write_mvtec,
    TaskType.ANOMALY_SEGMENTATION: write_mvtec,
    TaskType.ACTION_CLASSIFICATION: write_video_folders,
    TaskType.ACTION_DETECTION: write_ava,
    TaskType.VISUAL_PROMPTING: write_coco,
}

# The manual's samples, whose names say what they show, and on which drawn predictions stand out.
_BARS: dict[str, Any] = {"labels": ("white bar", "blue bar"), "colours": ((235, 235, 235), (90, 130, 240))}
_MOTIONS: dict[str, Any] = {"labels": ("moves right", "moves left")}
_SAMPLES: dict[object, dict[str, Any]] = {
    write_coco: _BARS,
    write_mask_folders: _BARS,
    write_video_folders: _MOTIONS,
    write_ava: _MOTIONS,
    WRITERS[TaskType.KEYPOINT_DETECTION]: {"labels": ("needle",), "count": 5},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m otx.testing.datasets", description="Draw a task's sample dataset.")
    parser.add_argument("task", type=str.lower, choices=[task.name.lower() for task in WRITERS])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder}: exists already. Name a new folder.")
    write = WRITERS[TaskType[arguments.task.upper()]]
    write(arguments.folder, **_SAMPLES.get(write, {}))
