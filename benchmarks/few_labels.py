"""Learning from fewer labels, over three seeds: python -m benchmarks.few_labels OUTPUT [PART ...]

A seed chooses the labelled images as well as the weights. Where labels are few, validation images are few too.
With OTX_SCORE_ON=val, scores come from the whole validation split, which is for choosing methods and defaults.
OTX_SEEDS and OTX_SETS name other seeds, and fewer classification sets.
"""

import csv
import json
import os
import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import otx
from benchmarks.harness import DATA, Targets, run_parts
from otx.experiments.outputs import Run
from otx.training.events import EpochResult, Event

TRASHNET, BCCD, DUBAI, MULTILABEL = (DATA / name for name in ("trashnet", "bccd", "dubai_aerial", "dubai_multilabel"))
SEEDS = [int(seed) for seed in os.environ.get("OTX_SEEDS", "0,1,2").split(",")]
SCORED = os.environ.get("OTX_SCORE_ON", "test")
CLASSIFICATION_SETS = os.environ.get("OTX_SETS", "trashnet,grocery,beans").split(",")
CLASSIFIER, DEFAULT_CLASSIFIER = "classification-resnet18", "classification-dinov2-small"
HEAD_ONLY = {"learning_parameters.num_iters": 1}
UNTIL_TIME_IS_UP = {"learning_parameters.num_iters": 1000, "learning_parameters.enable_early_stopping": False}

Figures = dict[str, float]
Sample = Callable[[Path, int], None]  # writes the few labelled images of a seed into a folder


def over_seeds(output: Path, targets: Targets, measure: Callable[[Path, int], Figures], **least: float) -> None:
    """Notes each figure's mean and standard deviation. `least` gives targets for means."""
    shutil.rmtree(output, ignore_errors=True)
    runs = []
    for seed in SEEDS:
        runs.append(measure(output / str(seed), seed))
        print(output.name, seed, runs[-1], flush=True)
    for name in runs[0]:
        values = [run[name] for run in runs]
        label = f"{output.name}: {name} (± {np.std(values, ddof=len(values) > 1):.3f})"
        if name in least:
            targets.at_least(label, float(np.mean(values)), least[name])
        else:
            targets.note(label, float(np.mean(values)))


def scores(model: Run, data: Path) -> Figures:
    return otx.eval(load_weights=model, test_data_roots=data, output=model.output / "scores", force=True)


def main_score(model: Run, data: Path) -> float:
    return next(iter(scores(model, data).values()))


def drawn(things: Iterable[Any], count: int, seed: int) -> list[Any]:
    things = list(things)
    return [things[index] for index in np.random.default_rng(seed).permutation(len(things))[:count]]


def link(files: Iterable[Path], root: Path, target: Path) -> None:
    for file in files:
        (target / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        (target / file.relative_to(root)).symlink_to(file)


def few_photos(data: Path, target: Path, seed: int) -> None:
    for folder in (*(data / "train").iterdir(), *(data / "val").iterdir()):
        link(drawn(sorted(folder.iterdir()), 3, seed), data, target)


def few_smears(target: Path, seed: int) -> None:
    for subset, count in {"train": 22, "val": 12}.items():
        content = json.loads((BCCD / "annotations" / f"instances_{subset}.json").read_text())
        images = drawn(content["images"], count, seed)
        kept = [entry for entry in content["annotations"] if entry["image_id"] in {image["id"] for image in images}]
        link([BCCD / "images" / subset / image["file_name"] for image in images], BCCD, target)
        (target / "annotations").mkdir(exist_ok=True)
        (target / "annotations" / f"instances_{subset}.json").write_text(
            json.dumps(content | {"images": images, "annotations": kept})
        )


def few_scenes(target: Path, seed: int) -> None:
    for subset, count in {"train": 21, "val": 12}.items():
        for folder in ("images", "masks"):
            link(drawn(sorted((DUBAI / subset / folder).iterdir()), count, seed), DUBAI, target)
        link([DUBAI / subset / "dataset_meta.json"], DUBAI, target)


def few_patches(target: Path, seed: int) -> None:
    for subset, count in {"train": 21, "val": 12}.items():
        content = json.loads((MULTILABEL / "annotations" / f"{subset}.json").read_text())
        items = drawn(content["items"], count, seed)
        link(
            [file for item in items for file in (MULTILABEL / "images" / subset).glob(f"{item['id']}.*")],
            MULTILABEL,
            target,
        )
        (target / "annotations").mkdir(exist_ok=True)
        (target / "annotations" / f"{subset}.json").write_text(json.dumps(content | {"items": items}))


def semi_supervised(sample: Sample, pool: Path, scored: Path, output: Path, seed: int, **words: Any) -> Figures:
    """The time lets one core make several passes over the unlabelled images."""
    sample(output / "data", seed)
    train = partial(otx.train, train_data_roots=output / "data", seed=seed, **{"params": UNTIL_TIME_IS_UP} | words)
    runs = train(output=output / "supervised"), train(output=output / "semi", unlabeled_data_roots=pool)
    supervised, semi = (main_score(run, scored) for run in runs)
    return {"supervised": supervised, "semi-supervised": semi, "gain": semi - supervised}


def semi_classes(output: Path, targets: Targets) -> None:
    """Three labels a class, with default settings. The gain is the mean over the classification sets."""

    def measure(output: Path, seed: int) -> Figures:
        gains = {}
        for name in CLASSIFICATION_SETS:
            data = DATA / name
            sample = partial(few_photos, data)
            gains[name] = semi_supervised(sample, data / "train", data / SCORED, output / name, seed, params={})["gain"]
        return gains | {"gain": float(np.mean(list(gains.values())))}

    over_seeds(output, targets, measure, gain=0.03)


def semi_bccd(output: Path, targets: Targets) -> None:
    words = {"template": "detection-resnet18", "time_budget": 240}
    measure = partial(semi_supervised, few_smears, BCCD / "images" / "train", BCCD / "images" / SCORED, **words)
    over_seeds(output, targets, measure, gain=0.02)


def semi_dubai(output: Path, targets: Targets) -> None:
    words = {"template": "segmentation-resnet18", "time_budget": 240}
    measure = partial(semi_supervised, few_scenes, DUBAI / "train" / "images", DUBAI / SCORED, **words)
    over_seeds(output, targets, measure, gain=0.02)


def incremental(output: Path, targets: Targets) -> None:
    def measure(output: Path, seed: int) -> Figures:
        classes = sorted(folder.name for folder in (TRASHNET / "train").iterdir())
        new = drawn(classes, 2, seed)
        for name in classes:
            link(TRASHNET.glob(f"train/{name}/*"), TRASHNET, output / ("new" if name in new else "old"))
        train = partial(otx.train, CLASSIFIER, seed=seed, params=HEAD_ONLY)
        first = train(train_data_roots=output / "old", output=output / "first")
        added = train(train_data_roots=output / "new", load_weights=first, output=output / "added")
        whole = train(train_data_roots=[output / "old", output / "new"], output=output / "whole")
        figures = {}
        for name, run in {"added": added, "all at once": whole}.items():
            found = scores(run, TRASHNET / SCORED)
            figures[f"old classes, {name}"] = np.mean([found[f"Recall/{each}"] for each in classes if each not in new])
            figures[f"new classes, {name}"] = np.mean([found[f"Recall/{each}"] for each in new])
        return figures | {"change": figures["old classes, added"] - figures["old classes, all at once"]}

    over_seeds(output, targets, measure, change=-0.03)


def self_supervised(output: Path, targets: Targets) -> None:
    """As a control, a head is also fitted on the backbone as it was."""

    def measure(output: Path, seed: int) -> Figures:
        few_patches(output / "data", seed)
        words = {"train_data_roots": MULTILABEL / "images" / "train", "train_type": "Selfsupervised", "time_budget": 45}
        backbone = otx.train(CLASSIFIER, seed=seed, output=output / "backbone", **words)
        train = partial(otx.train, CLASSIFIER, train_data_roots=output / "data", seed=seed)
        adapted = train(load_weights=backbone, output=output / "adapted", params=HEAD_ONLY)
        seconds = backbone.metrics["seconds"] + adapted.metrics["seconds"]
        plain = train(output=output / "plain", params=UNTIL_TIME_IS_UP, time_budget=seconds)
        runs = {"supervised": plain, "adapted": adapted, "head alone": train(output=output / "head", params=HEAD_ONLY)}
        found = {name: scores(run, MULTILABEL / "images" / SCORED)["mAP"] for name, run in runs.items()}
        return found | {"gain": found["adapted"] - found["supervised"]}

    over_seeds(output, targets, measure, gain=0)


def aware_training(output: Path, targets: Targets) -> None:
    """Any drop is allowed, so that each side gives its first recipe: all layers, with and without training.

    As a control, the float model is fine-tuned for as many epochs, and then quantized without training.
    """

    def measure(output: Path, seed: int) -> Figures:
        train = partial(otx.train, train_data_roots=TRASHNET, seed=seed)
        optimize = partial(otx.optimize, train_data_roots=TRASHNET, max_drop=1)
        plainly = partial(optimize, params={"nncf_optimization.max_epochs": 0})
        run = train(DEFAULT_CLASSIFIER, output=output / "float", params=HEAD_ONLY | {"model.input_scale": 84})
        events: list[Event] = []
        trained = optimize(load_weights=run, output=output / "trained", progress=events.append)
        settings = otx.load(run).spec.settings
        alike = {
            "num_iters": sum(isinstance(event, EpochResult) for event in events),
            "head_steps": 0,
            "learning_rate": settings.learning_parameters.learning_rate
            * settings.nncf_optimization.learning_rate_factor,
        }
        params = {f"learning_parameters.{name}": value for name, value in alike.items()}
        tuned = train(load_weights=run, output=output / "tuned", params=params)
        models = {
            "float": run,
            "plain INT8": plainly(load_weights=run, output=output / "plain"),
            "trained INT8": trained,
            "fine-tuned, plain INT8": plainly(load_weights=tuned, output=output / "control"),
        }
        found = {name: scores(model, TRASHNET / SCORED)["Accuracy"] for name, model in models.items()}
        loss, regained = found["float"] - found["plain INT8"], found["trained INT8"] - found["plain INT8"]
        return found | {"loss": loss, "margin": regained - loss / 2}

    over_seeds(output, targets, measure, loss=0.01, margin=0)


def flipped_labels(output: Path, targets: Targets) -> None:
    def measure(output: Path, seed: int) -> Figures:
        files, random = sorted(TRASHNET.glob("train/*/*")), np.random.default_rng(seed)
        classes, flipped = sorted({file.parent.name for file in files}), drawn(files, len(files) // 10, seed)
        for file in files:
            others = [name for name in classes if name != file.parent.name]
            link(
                [file], file.parent, output / "data" / (random.choice(others) if file in flipped else file.parent.name)
            )
        run = otx.train(
            CLASSIFIER,
            train_data_roots=output / "data",
            seed=seed,
            output=output / "run",
            params=HEAD_ONLY,
            check_labels=True,
        )
        with (run.output / "doubtful_labels.csv").open(encoding="utf-8-sig") as listing:
            first = {Path(row["image"]).name for row in list(csv.DictReader(listing))[: len(files) // 5]}
        return {"found": np.mean([file.name in first for file in flipped])}

    over_seeds(output, targets, measure, found=0.8)


if __name__ == "__main__":
    run_parts(semi_classes, semi_bccd, semi_dubai, incremental, self_supervised, aware_training, flipped_labels)
