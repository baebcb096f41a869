"""`otx quickstart`: the whole job in one call, on a user's folder or on generated images."""

import logging
from pathlib import Path
from typing import Any

import otx
from otx.experiments.outputs import PathLike, check_writable
from otx.experiments.samples import write_class_folders
from otx.training.events import Listener, ignore

logger = logging.getLogger(__name__)

_STEPS = ("train", "export", "int8", "eval-torch", "eval-int8", "predict")


def quickstart(
    data: PathLike | None = None,
    *,
    template: PathLike | None = None,
    output: PathLike = "otx-quickstart",
    time_budget: str | float = "2m",
    force: bool = False,
    params: dict[str, Any] | None = None,
    progress: Listener = ignore,
) -> dict[str, Any]:
    """Train, score, export, quantize, score again and predict. Returns the scores and the INT8 model's path."""
    folder = Path(output).expanduser()
    check_writable(folder, [*_STEPS, *(["data"] if data is None else [])], force)
    if data is None:
        data = write_class_folders(folder / "data", {"train": 24, "val": 10, "test": 10}, side=128)
        params = {"learning_parameters.num_iters": 2} | (params or {})
        logger.info("Drew a sample dataset in %s.", data)
    common: dict[str, Any] = {"force": force, "progress": progress}
    run = otx.train(
        template, train_data_roots=data, output=folder / "train", time_budget=time_budget, params=params, **common
    )
    before = otx.eval(load_weights=run, test_data_roots=data, output=folder / "eval-torch", **common)
    exported = otx.export(load_weights=run, output=folder / "export", force=force)
    int8 = otx.optimize(load_weights=exported, train_data_roots=data, output=folder / "int8", **common)
    after = otx.eval(load_weights=int8, test_data_roots=data, output=folder / "eval-int8", **common)
    images = Path(data) / "test" if (Path(data) / "test").is_dir() else data
    predictions = otx.predict(load_weights=int8, input=images, output=folder / "predict", **common)
    return {"torch": before, "int8": after, "weights": int8.weights, "predictions": predictions}
