"""How time and memory grow with the data. Images are tiny and the network is too, so that all else shows."""

import json
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import Measured, Targets, otx

_SIZES = 10_000, 100_000
_TINY = ("--model.backbone", "test_resnet", "--model.pretrained", "false", "--model.input_scale", 32)
_HEAD_AND_ONE_EPOCH = ("--learning_parameters.num_iters", 2, "--learning_parameters.batch_size", 128)


def write_images(root: Path, count: int) -> Path:
    random = np.random.default_rng(count)
    for number in range(0 if not root.exists() else count, count):
        pixels = random.integers(0, 128, (32, 32, 3), np.uint8)
        pixels[..., number % 3] += 100
        (folder := root / str(number % 3)).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / f"{number}.jpg"), pixels)
    return root


def growth(output: Path, targets: Targets) -> None:
    runs: dict[str, list[Measured]] = {"check": [], "train": [], "predict": []}
    for count in _SIZES:
        data, home = write_images(output / f"images_{count}", count), output / str(count)
        runs["check"].append(otx("check", home / "check", data))
        words = ("ResNet-18", "--train-data-roots", data, "--mem-cache-size", 0, "params", *_TINY)
        run = otx("train", home / "train", *words, *_HEAD_AND_ONE_EPOCH)
        runs["train"].append(run)
        export = otx("export", home / "export", "--load-weights", run.output)
        runs["predict"].append(otx("predict", home / "predict", "--load-weights", export.output, "--input", data))
    for name, (small, large) in runs.items():
        targets.at_most(f"{name}: {large.seconds:.0f} s over {small.seconds:.1f} s", large.seconds / small.seconds, 11)
        targets.at_most(f"{name}: more MB at the peak", 1000 * (large.peak_gb - small.peak_gb), 300)


def million_boxes(output: Path, targets: Targets) -> None:
    files = sorted(write_images(output / "images", _SIZES[0]).rglob("*.jpg"))
    images = [
        {"id": n, "file_name": f"{file.parent.name}/{file.name}", "width": 32, "height": 32}
        for n, file in enumerate(files)
    ]
    boxes = np.random.default_rng(0).uniform(1, 15, (1_000_000, 4)).round(2).tolist()
    objects = [
        {"id": n, "image_id": n % len(files), "category_id": n % 7, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for n, box in enumerate(boxes)
    ]
    content = {"images": images, "annotations": objects, "categories": [{"id": n, "name": f"c{n}"} for n in range(7)]}
    (output / "annotations").mkdir(exist_ok=True)
    (output / "annotations/instances_default.json").write_text(json.dumps(content))
    check = otx("check", output.with_name("million_boxes_check"), output)
    targets.at_least("COCO: boxes read", sum(check.read("check.json")["subsets"]["train"]["labels"].values()), 1e6)
    targets.at_most("COCO: seconds", check.seconds, 60)
    targets.at_most("COCO: peak GB", check.peak_gb, 2)
