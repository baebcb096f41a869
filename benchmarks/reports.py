"""The report of 100,000 images: python -m benchmarks.reports OUTPUT

Noise in 20 class folders makes nearly every answer a mistake, and gives the pictures that compress worst.
"""

import csv
import os
from pathlib import Path

import numpy as np

from benchmarks.harness import Targets, otx, run_parts
from otx.runtime.media.images import write_picture

_CLASSES, _DISTINCT, _IMAGES = 20, 5, 100_000


def many_images(output: Path, targets: Targets) -> None:
    data, random = output / "data", np.random.default_rng(0)
    for label in range(_CLASSES):
        for subset in ("train", "val", "test"):
            for number in range(_DISTINCT):
                write_picture(data / subset / str(label) / f"{number}.png", random.integers(0, 256, (32, 32, 3), "u1"))
        folder = data / "test" / str(label)
        for number in range(_DISTINCT, _IMAGES // _CLASSES):
            if not (folder / f"{number}.png").exists():
                os.link(folder / f"{number % _DISTINCT}.png", folder / f"{number}.png")
    tiny = ("--model.backbone", "test_resnet", "--model.pretrained", "false", "--learning_parameters.num_iters", 1)
    run = otx(
        "train", output / "train", "ResNet-18", "--train-data-roots", data, "params", *tiny, "--model.input_scale", 32
    )
    scored = otx("eval", output / "eval", "--load-weights", run.output, "--test-data-roots", data)
    page, scores = ((scored.output / name).stat() for name in ("report.html", "performance.json"))
    with (scored.output / "mistakes.csv").open(encoding="utf-8-sig") as file:
        listed = sum(1 for _ in csv.DictReader(file))
    wrong = round(_IMAGES * (1 - scored.read("performance.json")["Accuracy"]))
    targets.at_most("report.html, MB", page.st_size / 1e6, 10)
    targets.note("Wrong answers", wrong)
    targets.at_most("Difference from the rows of mistakes.csv", abs(listed - wrong), 0)
    targets.note("Seconds for the report", page.st_mtime - scores.st_mtime)
    targets.note("Seconds for the command", scored.seconds)
    targets.note("Peak GB", scored.peak_gb)


if __name__ == "__main__":
    run_parts(many_images)
