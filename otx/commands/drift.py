"""`otx drift`: whether new images are like those that a model learned. It needs no labels."""

import heapq
import logging
import math
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from otx.algorithms.task_adapter import create_task
from otx.api.errors import InputError
from otx.api.utils.values import JsonObject
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, output_folder
from otx.experiments.workspace import Workspace
from otx.reports.elements import Comparison, Section, Table
from otx.reports.page import reporting, write_page
from otx.reports.pictures import MOST_PICTURES
from otx.runtime.drawing.predictions import draw_prediction
from otx.runtime.files import write_json
from otx.runtime.items import Item, Prediction, name_of
from otx.runtime.media.images import encode_picture
from otx.runtime.media.streams import RECONNECT_SECONDS, open_input
from otx.runtime.model import Feed
from otx.runtime.output import Output
from otx.runtime.pipeline import Pipeline
from otx.runtime.records import count_labels
from otx.runtime.runner import InputRunner
from otx.training.events import Listener, advancing, ignore

logger = logging.getLogger(__name__)

DRIFT_FILE, FORMAT_VERSION = "drift.json", 1

# A change counts if it is both large and more than chance.
_MOST_UNFAMILIAR, _LEAST_RATIO, _STANDARD_ERRORS = 0.1, 1.5, 3
_LOOKS = {"brightness": ("darker", "brighter"), "sharpness": ("blurrier", "sharper or noisier")}
_PER_ROW, _PICTURE_SIZE = 3, (360, 360)


def drift(
    template: PathLike | None = None,
    *,
    input: PathLike | int,
    load_weights: PathLike | None = None,
    frame_step: int = 1,
    max_frames: int | None = None,
    reconnect: float = RECONNECT_SECONDS,
    device: str | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, object] | None = None,
    progress: Listener = ignore,
) -> JsonObject:
    """Compare images with the model's training data. Write and return drift.json, with a page of the strangest."""
    space, feed = Workspace.find(workspace), Feed(open_input(input, reconnect), frame_step, max_frames)
    folder = output_folder(output, space, "drift")
    with Output(folder, "drift", force, [DRIFT_FILE], [feed.path]) as results:
        model = create_task(open_model(load_weights, template, space, params, device)).inference_model()
        if model.pipeline.familiar is None:
            raise InputError(
                "This model keeps no summary of its training images, as earlier models and those for clips or "
                "prompts do not. Train a new model on still images."
            )
        runner, tally = InputRunner(model, feed), DriftTally(model.pipeline)
        with runner.until_stopped(), closing(runner.candidates(advancing("Comparing", progress))) as answers:
            for answer in answers:
                tally.add(*answer)
        summary = tally.summarise() | {"skipped": sorted(runner.tally.skipped)}
        write_json(results.path(DRIFT_FILE), summary)
    logger.info("Wrote %s.", folder / DRIFT_FILE)
    tally.write_page(folder, summary)
    feed.raise_if_lost()
    return summary


class DriftTally:
    """Takes each answer of an input. It keeps two numbers of each image, and pictures of the strangest."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.count, self.unfamiliar = pipeline, 0, 0
        self._looks, self._answered = {name: array("f") for name in _LOOKS}, Counter[str]()
        self._strangest: list[tuple[float, int, str, bytes]] = []

    def add(self, item: Item, found: Prediction) -> None:
        if found.novelty is None:
            raise InputError("This task's own `infer` gives no novelty, so there is nothing to compare.")
        found = self.pipeline.apply_threshold(found)
        record = self.pipeline.record(item, found)
        self.count += 1
        self.unfamiliar += record["unfamiliar"]
        self._answered.update(name for name, n in count_labels(record, self.pipeline.reported_labels()).items() if n)
        for name, value in self.pipeline.measure_look(item).items():
            self._looks[name].append(value)
        has_room = len(self._strangest) < MOST_PICTURES
        if has_room or record["novelty"] > self._strangest[0][0]:
            picture = encode_picture(draw_prediction(self.pipeline, item, found, _PICTURE_SIZE), ".jpg")
            push = heapq.heappush if has_room else heapq.heapreplace
            push(self._strangest, (record["novelty"], -self.count, name_of(item), picture))

    def summarise(self) -> JsonObject:
        """The content of drift.json. The mix of answers decides nothing: a line may rightly make more of one class."""
        profile, share = self.pipeline.training_profile or {}, self.unfamiliar / self.count
        looks = {name: compare_values(profile[name], values) for name, values in self._looks.items()}
        findings = [_LOOKS[name][look["ratio"] > 1] for name, look in looks.items() if look["drifted"]]
        error = math.sqrt(_MOST_UNFAMILIAR * (1 - _MOST_UNFAMILIAR) / self.count)
        if share >= min(1, _MOST_UNFAMILIAR + _STANDARD_ERRORS * error):
            findings.insert(0, f"{share:.0%} unfamiliar")
        return {
            "format_version": FORMAT_VERSION,
            "drifted": bool(findings),
            "verdict": f"The images have drifted: {', '.join(findings)}." if findings else "No drift was found.",
            "images": self.count,
            "unfamiliar_share": share,
            **looks,
            "labels": {
                name: {"training": trained, "input": self._answered[name] / self.count}
                for name, trained in profile["labels"].items()
            },
            "strangest": [{"image": name, "novelty": score} for score, _, name, _ in sorted(self._strangest)[::-1]],
        }

    def write_page(self, folder: Path, summary: JsonObject) -> None:
        with reporting(folder, "drift") as (page, _):
            looks = [[name, *(summary[name][key] for key in ("training", "input", "ratio"))] for name in _LOOKS]
            labels = [[name, *shares.values()] for name, shares in summary["labels"].items()]
            note = "The share of images with each label: true ones in training, and the model's answers now."
            sides = [(f"{score:.2f}: {name}", (jpeg, ())) for score, _, name, jpeg in sorted(self._strangest)[::-1]]
            rows = [dict(sides[start : start + _PER_ROW]) for start in range(0, len(sides), _PER_ROW)]
            sections = [
                Section("Looks", [Table(["Median", "Training", "Now", "Typical ratio"], looks)], [DRIFT_FILE]),
                Section("Answers", [Table(["Label", "Training", "Now"], labels, note)]),
                Section("The strangest images", [Comparison("", _PICTURE_SIZE, row, ()) for row in rows]),
            ]
            tiles = {"unfamiliar share": summary["unfamiliar_share"], "images": self.count}
            write_page(page, "drift", summary["verdict"], tiles, {}, sections)


def compare_values(training: Sequence[float], values: Sequence[float]) -> JsonObject:
    """The medians, the Hodges-Lehmann ratio, and whether that is large and passes the Mann-Whitney test."""
    old, new = len(training), len(values)
    sample = np.sort(values)[:: math.ceil(new / 1000)]
    ratios = np.divide.outer(sample.astype(float) + 1e-3, np.add(training, 1e-3))
    ratio, lead = float(np.median(ratios)), np.sign(ratios - 1).mean() / 2
    is_significant = abs(lead) > _STANDARD_ERRORS * math.sqrt((old + new + 1) / (12 * old * new))
    drifted = bool(is_significant and max(ratio, 1 / ratio) >= _LEAST_RATIO)
    medians = {"training": float(np.median(training)), "input": round(float(np.median(values)), 4)}
    return medians | {"ratio": round(ratio, 4), "drifted": drifted}
