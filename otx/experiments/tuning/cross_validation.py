"""Training on all folds but one, for each fold, and scoring the one left out."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from otx.algorithms.preparing import CHECKPOINT_FILE
from otx.api.errors import InputError, OTXError
from otx.api.utils.values import JsonObject
from otx.data.labels import defect_labels
from otx.data.splitting.groups import group_images, make_stratified_folds
from otx.data.splitting.migration import groups_v1, split_groups_v1
from otx.data.splitting.splits import SplitOptions, split_items
from otx.data.unlabeled import without_held_out
from otx.experiments.tuning.pool import Executor, Outcome, Pool
from otx.experiments.tuning.training import FOLDS_FILE, Training, read_stage, write_stage
from otx.runtime.files import atomic_write, write_csv
from otx.runtime.items import Item, Prediction
from otx.runtime.media.images import write_mask
from otx.runtime.records import start_of_file
from otx.runtime.runner import PictureNames
from otx.runtime.seen_images import SeenImages, image_ids
from otx.training.devices import Devices
from otx.training.events import Listener, Progress
from otx.training.job import Job, TrainingData

logger = logging.getLogger(__name__)

_RECORDS = "predictions.jsonl"


@dataclass(frozen=True)
class Fold:
    number: int  # from 1
    train: Sequence[Item]
    val: Sequence[Item]  # chooses the epoch and the thresholds, which the held-out images therefore cannot flatter
    held_out: Sequence[Item]


def make_folds(data: TrainingData, count: int, options: SplitOptions, split_version: int | None = None) -> list[Fold]:
    """Of the training and the validation images together. What a starting model has learned is never held out."""
    items = list({id(item): item for item in (*data.train, *data.val)}.values())
    options = replace(options, seen=SeenImages(data.seen.learned))
    seed, defects = options.seed, defect_labels(data.schema)
    if split_version == 1:
        groups = groups_v1(items, options.group_by)
    else:
        groups = [group.positions for group in group_images(items, seed, options.group_by)]
        groups = [group for group in groups if not image_ids(items[at] for at in group) & options.seen.learned]
    if count > len(groups):
        what = "groups" if options.group_by else "different images or videos"
        new = " that the starting model has not learned" if options.seen.learned else ""
        raise InputError(
            f"cross_validation is {count}, but the data has only {len(groups)} {what}{new}. Use fewer folds."
        )

    parts, folds = make_stratified_folds(items, groups, count, seed), []
    for number, part in enumerate(parts, 1):
        positions = {position for group in part for position in group}
        if split_version == 1:
            rest = [group for other in parts if other is not part for group in other]
            train, val = split_groups_v1(items, rest, seed, defects)
        else:
            subsets = split_items([item for at, item in enumerate(items) if at not in positions], defects, options)
            train, val = subsets["train"], subsets["val"]
        folds.append(Fold(number, train, val, [items[position] for position in sorted(positions)]))
    return folds


def _train_fold(
    training: Training, fold: Fold, folder: Path, devices: Devices, listener: Listener, cancelled: Callable[[], bool]
) -> JsonObject:
    """Also writes the held-out images' predictions."""
    unlabeled, checkpoint = without_held_out(training.data.unlabeled, fold.held_out), folder / CHECKPOINT_FILE
    data = replace(training.data, train=fold.train, val=fold.val, unlabeled=unlabeled, other_val={})
    resume_from, began = checkpoint if checkpoint.is_file() else None, time.time()
    options = replace(training.options, folder=folder, resume_from=resume_from, validation_sets={})
    training = training.with_parameters({"algo_backend.enable_noisy_label_detection": False})
    task, state = replace(training, data=data, options=options).run(devices, listener, cancelled)
    seconds = state.seconds if state else time.time() - began
    model, names = task.inference_model(), PictureNames()

    def write(item: Item, found: Prediction) -> None:
        record = dict(model.result(item, found))
        record["fold"] = fold.number
        if (mask := record.get("mask")) is not None:
            inside = replace(item, name=Path(item.name).name)  # its path may lead out of the folder
            record["mask"] = f"{folder.name}/masks/{names.new(inside, suffix='.png')}"
            write_mask(folder.parent / record["mask"], mask, model.labels)
        file.write(json.dumps(record).encode() + b"\n")

    with atomic_write(folder / _RECORDS) as file:
        scores = task.score(fold.held_out, write).metrics
    return {
        "fold": fold.number,
        "images": {"train": len(fold.train), "val": len(fold.val), "held_out": len(fold.held_out)},
        "validation": scores,
        "seconds": seconds,
        "labels": model.labels,
        "legend": model.pipeline.legend(),
    }


def run_folds(
    training: Training, job: Job, folds: Sequence[Fold], executor: Executor, progress: Listener
) -> JsonObject:
    """Do the folds that are not done yet, and give the merged metrics."""
    path = training.folder / FOLDS_FILE
    if training.options.resume_from and len((merged := read_stage(path)).get("folds", ())) == len(folds):
        return merged  # the run is past its folds, and its settings may have changed since
    members = [[Path(item.name).name for item in fold.held_out] for fold in folds]
    stamp = training.hash_config(job, members)
    done = {result["fold"]: result for result in read_stage(path, stamp).get("folds", ())}
    waiting, failures = [fold for fold in folds if fold.number not in done], {}
    write_stage(path, stamp, _merge(done))
    with closing(Pool(executor)) as pool:
        while waiting or len(pool):
            while waiting and pool.has_room:
                fold = waiting.pop(0)
                folder = _folder(path, fold.number)
                pool.start(fold.number, partial(_train_fold, training, fold, folder), folder)
            for number, event in pool.poll():
                if not isinstance(event, Outcome):
                    logger.info("Fold %d: %s", number, event)
                elif event.error:
                    failures[number] = event.error
                else:
                    done[number] = event.result
                    write_stage(path, stamp, _merge(done))
                    (_folder(path, number) / CHECKPOINT_FILE).unlink(missing_ok=True)
            progress(Progress("Folds", len(done), len(folds)))
    if failures:
        causes = " ".join(f"Fold {number} failed: {cause}" for number, cause in sorted(failures.items()))
        raise OTXError(f"{causes} Its log is in {path.parent}. --resume-from goes on with the unfinished folds.")
    merged = _merge(done)
    write_csv(path.with_name("folds.csv"), tabulate_folds(merged))
    _join_predictions(path, merged["folds"])
    return merged


def tabulate_folds(merged: JsonObject, most: int | None = None) -> list[list[object]]:
    """A header, a row for each fold, then the mean and the standard deviation."""
    names = list(merged["mean"])[:most]
    rows = [(fold["fold"], fold["images"]["held_out"], fold["validation"]) for fold in merged["folds"]]
    rows += [(name, "", merged[name]) for name in ("mean", "std")]
    return [["fold", "images", *names], *([*row[:2], *(row[2].get(name, "") for name in names)] for row in rows)]


def _folder(state: Path, number: int) -> Path:
    return state.with_name(f"fold_{number}")


def _merge(done: dict[int, JsonObject]) -> JsonObject:
    """A metric that some folds lack, such as a rare class's, is averaged over the others."""
    folds, columns = [done[number] for number in sorted(done)], dict[str, list[float]]()
    for fold in sorted(folds, key=lambda fold: -len(fold["validation"])):
        for name, value in fold["validation"].items():
            columns.setdefault(name, []).append(value)
    return {
        "folds": folds,
        "mean": {name: float(np.mean(values)) for name, values in columns.items()},
        "std": {name: float(np.std(values, ddof=len(values) > 1)) for name, values in columns.items()},
    }


def _join_predictions(state: Path, folds: Sequence[JsonObject]) -> None:
    with atomic_write(state.with_name("predictions.json")) as file:
        separator = b"\n"
        file.write(start_of_file(folds[0]["labels"], folds[0].get("legend", {})))
        for fold in folds:
            with (_folder(state, fold["fold"]) / _RECORDS).open("rb") as records:
                for record in records:
                    file.write(separator + record.rstrip())
                    separator = b",\n"
        file.write(b"\n]}\n")
