"""`otx quickstart`: the whole job in one call, on a user's folder or on generated images."""

import logging
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from otx.api.parameters import flatten
from otx.api.utils.values import JsonObject
from otx.commands.evaluate import evaluate
from otx.commands.export import export
from otx.commands.optimize import optimize
from otx.commands.predict import predict
from otx.data.loading import has_test_subset
from otx.experiments.models import load
from otx.experiments.outputs import PathLike
from otx.runtime.inputs import IMAGE_SUFFIXES, VIDEO_SUFFIXES, walk_files
from otx.runtime.items import Array
from otx.runtime.media.images import write_picture
from otx.runtime.output import Output
from otx.training.events import Listener, ignore

logger = logging.getLogger(__name__)

_STEPS = {  # the command that writes each folder
    "train": "train",
    "export": "export",
    "int8": "optimize",
    "eval-torch": "eval",
    "eval-int8": "eval",
    "predict": "predict",
}
SHAPES = {"disc": 32, "square": 4, "triangle": 3}  # by the number of corners


def quickstart(
    data: PathLike | None = None,
    *,
    template: PathLike | None = None,
    output: PathLike = "otx-quickstart",
    time_budget: str | float | None = None,
    force: bool = False,
    params: JsonObject | None = None,
    progress: Listener = ignore,
) -> JsonObject:
    """Run the whole job: train, export, quantize, score and predict.

    Args:
        data: A dataset's folder. Default: generated shapes.
        template: A template's id, name or path. Default: chosen from the data.
        output: Gets a folder for each step.
        time_budget: The most time to train for. Default: 2m.
        params: The template's parameters, by dotted name.

    Returns:
        The scores of the torch and the INT8 model, and the paths of the latter and its predictions.
    """
    from otx.commands.train import train  # imports torch, which `--help` does without

    folder = Path(output).expanduser()
    for step, command in _STEPS.items():  # before the long work
        results = Output(folder / step, command, force)
        results.check(*results.manifest.hashes)
    if data is None:
        with Output(data := folder / "data", "quickstart", force) as sample:
            sample.check_folder(".")
            sample.manifest.claim("*/*/*.png")
            write_class_folders(data, {"train": 24, "val": 10, "test": 10}, side=128)
        params = {"learning_parameters.num_iters": 2} | (params or {})
        logger.info("Drew a sample dataset in %s.", data)
    if time_budget is None and "learning_parameters.time_budget" not in flatten(params or {}):
        time_budget = "2m"
    common: dict[str, Any] = {"force": force, "progress": progress}
    run = train(
        template, train_data_roots=data, output=folder / "train", time_budget=time_budget, params=params, **common
    )
    exported = export(load_weights=run, output=folder / "export", force=force)
    int8 = optimize(load_weights=exported, train_data_roots=data, output=folder / "int8", **common)
    subset, scores = "validation", {"torch": run.metrics["validation"], "int8": int8.metrics["after"]["metrics"]}
    if has_test_subset(data):
        subset = "test"
        for name, model in {"torch": run, "int8": int8}.items():
            scores[name] = evaluate(load_weights=model, test_data_roots=data, output=folder / f"eval-{name}", **common)
    predictions = None
    if not load(int8).pipeline.needs_prompts:
        predictions = predict(load_weights=int8, input=_choose_input(Path(data)), output=folder / "predict", **common)
    precision = int8.metrics.get("precision", "INT8")  # a plugin's own method names none
    return scores | {"subset": subset, "precision": precision, "weights": int8.weights, "predictions": predictions}


def _choose_input(root: Path) -> Path:
    """The folder of test images where there is one, else the last folder with images or videos."""
    for name in ("test/images", "images/test", "test"):
        if (root / name).is_dir():
            return root / name
    return [file.parent for file in walk_files(root) if file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES][-1]


def draw_background(height: int, width: int, random: np.random.Generator) -> Array:
    soft = cv2.resize(random.uniform(20, 100, (4, 4, 3)), (width, height), interpolation=cv2.INTER_CUBIC)
    return np.clip(soft + random.normal(0, 6, soft.shape), 0, 255).astype(np.uint8)


def write_class_folders(root: Path, per_class: Mapping[str, int], side: int, seed: int = 0) -> Path:
    """`root/<subset>/<shape>/` with this many images each. The classes differ by shape alone."""
    random = np.random.default_rng(seed)
    for (subset, count), (shape, corners) in product(per_class.items(), SHAPES.items()):
        for number in range(count):
            pixels = draw_background(side, side, random)
            centre, radius = random.uniform(0.4, 0.6, 2) * side, random.uniform(0.25, 0.38) * side
            angles = random.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, corners, endpoint=False)
            outline = np.round(centre + radius * np.column_stack([np.cos(angles), np.sin(angles)])).astype(np.int32)
            cv2.fillPoly(pixels, [outline], random.integers(140, 256, 3).tolist(), cv2.LINE_AA)
            write_picture(root / subset / shape / f"{number:03d}.png", pixels)
    return root
