"""Unfamiliar input and drift, with the suite's INT8 models: python -m benchmarks.novelty SUITE_OUTPUT [--split val]

It scores each set whose `int8` folder `benchmarks.suite` has left there.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import mean, median

import cv2
import numpy as np
import openvino

import otx
from benchmarks.harness import DATA, Targets
from benchmarks.suite import SUITES
from otx.data.loading import check_data
from otx.runtime.inputs import image_item
from otx.runtime.items import Array, Item
from otx.runtime.latency import time_in_turns
from otx.runtime.media.images import write_picture
from otx.runtime.model import Model

SETS = [name for _, names in SUITES.values() for name in names]
LEAST_FOREIGN, MOST_OWN, MOST_DEFECTS, MOST_LATENCY, MOST_MB = 0.95, 0.03, 0.05, 1.03, 0.5
CHANGES: dict[str, Callable[[Array], Array]] = {
    "dimmed to a third": lambda pixels: pixels // 3,
    "blurred": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), max(pixels.shape) / 150),
}
CHANGED_IMAGES = 30


@cache
def items_of(name: str, split: str) -> list[Item]:
    return list(check_data(DATA / name).subsets[split])


def spread(items: Sequence[Item], count: int) -> list[Item]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items))).astype(int)]


def failed_frames(height: int, width: int) -> list[Item]:
    """Other frames than those that a model keeps: in two sizes, and with a sensor's noise."""
    random, frames = np.random.default_rng(1), []
    for shape in ((height, width, 3), (720, 1280, 3)):
        frames += [np.zeros(shape), np.full(shape, 255), random.integers(0, 256, shape)]
        frames += [random.normal(level, noise, shape) for level, noise in ((2, 1), (253, 1), (128, 40))]
    return [image_item(frame.clip(0, 255).astype(np.uint8)) for frame in frames]


def flag(model: Model, items: Sequence[Item]) -> Array:
    return np.array([model.result(*answer)["unfamiliar"] for answer in model.candidates(items)])


def latency_ratio(folder: Path, model: Model, item: Item) -> float:
    """Against the file as any other program runs it, which computes no feature vector."""
    plain = otx.load(folder)
    plain.spec = replace(plain.spec, pipeline=replace(plain.pipeline, familiar_features=None))
    plain.networks["model"] = openvino.Core().read_model(folder / "openvino.xml")  # type: ignore[attr-defined]
    pixels = item.source.read()
    new, old = time_in_turns([lambda _: model.predict(pixels), lambda _: plain.predict(pixels)], 3)
    return median(one / other for one, other in zip(new, old, strict=False))


def has_drifted(folder: Path, items: Sequence[Item], change: Callable[[Array], Array]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        for number, item in enumerate(items):
            write_picture(Path(scratch, "images", f"{number}.png"), change(item.source.read()))
        return otx.drift(load_weights=folder, input=Path(scratch, "images"), output=Path(scratch, "drift"))["drifted"]


def judge(folder: Path, name: str, split: str, each: int, targets: Targets) -> tuple[float, float]:
    """Return the shares of its own and of foreign images that are flagged."""
    model, own, val = otx.load(folder), items_of(name, split), items_of(name, "val")
    flagged = flag(model, own)
    foreign = flag(model, [item for other in SETS if other != name for item in spread(items_of(other, split), each)])
    targets.note(f"{name}: own images flagged", flagged.mean())
    targets.note(f"{name}: foreign images flagged", foreign.mean())
    targets.at_least(
        f"{name}: failed frames flagged", flag(model, failed_frames(own[0].height, own[0].width)).mean(), 1
    )
    if model.spec.template.task_type.is_anomaly:
        defects = [model.pipeline.is_defect(item) for item in own]  # type: ignore[attr-defined]
        targets.at_most(f"{name}: defects flagged", flagged[defects].mean(), MOST_DEFECTS)
    targets.at_most(f"{name}: latency, over that without", latency_ratio(folder, model, own[0]), MOST_LATENCY)
    stored = json.dumps([model.pipeline.familiar_features, model.pipeline.training_profile])
    targets.at_most(f"{name}: MB", len(stored) / 1e6, MOST_MB)
    targets.at_most(f"{name}: drift on validation", has_drifted(folder, val, lambda pixels: pixels), 0)
    for title, change in CHANGES.items():
        targets.at_least(f"{name}: drift when {title}", has_drifted(folder, spread(val, CHANGED_IMAGES), change), 1)
    return flagged.mean(), foreign.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--split", choices=["test", "val"], default="test")
    parser.add_argument("--foreign", type=int, default=20, help="How many images of each other set.")
    options, targets = parser.parse_args(), Targets()
    folders = {name: folder for name in options.sets if (folder := options.output / name / "int8").is_dir()}
    shares = [judge(folder, name, options.split, options.foreign, targets) for name, folder in folders.items()]
    targets.at_most("Own images flagged, on the mean", mean(own for own, _ in shares), MOST_OWN)
    targets.at_least("Foreign images flagged, on the mean", mean(foreign for _, foreign in shares), LEAST_FOREIGN)
    targets.finish()


if __name__ == "__main__":
    main()
