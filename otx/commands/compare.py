"""`otx compare`: whether one model is better than another, on the same images."""

import logging
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from otx.algorithms.model_files import FileModel, stored_files
from otx.algorithms.model_task import Scores
from otx.algorithms.task_adapter import create_task
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError
from otx.api.utils.secrets import redacted, without_folders
from otx.api.utils.values import JsonObject
from otx.commands.evaluate import check_scorable, find_test_roots, held_out_data
from otx.data.labelled import LabelledData
from otx.data.labels import defect_labels, label_names, relabel
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, Paths, output_folder
from otx.experiments.run.config import TrainConfig
from otx.experiments.workspace import Workspace, data_paths
from otx.reports.comparison import find_changes, report_comparison
from otx.reports.intervals import FEWEST_IMAGES, Interval, paired_interval
from otx.reports.results import Results
from otx.reports.scoring import name_dataset, name_model
from otx.runtime.files import write_json
from otx.runtime.items import Item, name_of
from otx.runtime.latency import time_in_turns
from otx.runtime.model import Model
from otx.runtime.output import Output
from otx.runtime.seen_images import SeenImages, image_id
from otx.training.events import Listener, Progress, ignore

logger = logging.getLogger(__name__)

COMPARISON_FILE = "comparison.json"
FORMAT_VERSION = 1
_MOST_TURNS, _TIMING_SECONDS = 30, 3.0

Pair = tuple[Item, Item]  # one image, with its labels as each model numbers them


def compare(
    a: PathLike,
    b: PathLike,
    *,
    test_data_roots: Paths | None = None,
    test_ann_files: Paths | None = None,
    data: PathLike | None = None,
    skip_unknown_classes: bool = False,
    skip_unlabeled_images: bool = False,
    device: str | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    progress: Listener = ignore,
) -> JsonObject:
    """Score two models on the images that neither learned, and return comparison.json: whether one is better.

    Args:
        a: The earlier model: a .pth, .xml, .onnx or .zip file, a command's output folder, or a URL.
        b: The model that is to be better, likewise.
        skip_unknown_classes: Leave out the examples of classes that both models lack, which are otherwise an error.
        device: Where both models run: its runtime's name for a device, such as GPU, AUTO or CUDA.
    """
    space = Workspace.find(workspace)
    paths = data_paths({"test_data_roots": test_data_roots, "test_ann_files": test_ann_files}, data, space)
    roots, folder = find_test_roots(paths), output_folder(output, space, "compare")
    written = Output(folder, "compare", force, [COMPARISON_FILE])
    plain_space = space and _WithoutParameters(space.folder)
    stored = [open_model(weights, None, plain_space, None, device) for weights in (a, b)]
    tasks = list(map(create_task, stored))
    _check_comparable(*stored)

    sets, subsets, seen = zip(*(held_out_data(paths, each, skip_unlabeled_images) for each in stored), strict=True)
    if not skip_unknown_classes:
        sets[0].check_known_classes(subsets[0], others=label_names(sets[1].schema))
    replace(sets[0], problems=list(dict.fromkeys([*sets[0].problems, *sets[1].problems]))).raise_or_warn()
    pairs, notes = _pair_images(sets, subsets)
    pairs, seen_notes = _drop_seen(pairs, dict(zip("AB", seen, strict=True)))
    notes += seen_notes
    for note in notes:
        logger.warning("%s", note)

    items, done = [list(own) for own in zip(*pairs, strict=True)], count(1)
    with written:
        first, second = (
            task.score(own, lambda *_: progress(Progress("Scoring", next(done), 2 * len(pairs))))
            for task, own in zip(tasks, items, strict=True)
        )
        summary: JsonObject = _measure_difference(first, second, len(pairs)) | {"notes": notes}
        calls = [partial(_predict, task.inference_model(), own) for task, own in zip(tasks, items, strict=True)]
        latencies = map(statistics.median, time_in_turns(calls, _TIMING_SECONDS, _MOST_TURNS))
        old, new = Results.of(first), Results.of(second)
        described = map(_describe, map(_shorten_name, (a, b)), stored, (first, second), (old, new), latencies)
        summary["models"] = dict(zip("ab", described, strict=True))
        if results := (old, new) if old and new else None:
            for key, positions in zip(("fixed", "newly_wrong"), find_changes(*results), strict=True):
                summary[key] = [without_folders(name_of(items[0][position])) for position in positions]
            fewer, more = len(summary["fixed"]), len(summary["newly_wrong"])
            summary["verdict"] += f" B has fewer mistakes in {fewer:,} of them, and more in {more:,}."
        write_json(written.path(COMPARISON_FILE), summary)
    logger.info("Wrote %s.", folder / COMPARISON_FILE)

    facts = {key.upper(): "{name} ({template}, {format})".format(**each) for key, each in summary["models"].items()}
    facts |= {"Data": name_dataset(roots), "Images": f"{len(pairs):,}" + (f". {' '.join(notes)}" if notes else "")}
    report_comparison(folder, summary, facts, results)
    return summary


class _WithoutParameters(Workspace):
    """Each model runs as it was saved. The workspace's threshold or tiling would hide how they differ."""

    def configuration(self) -> TrainConfig:
        return TrainConfig(extra_code_directory=super().configuration().extra_code_directory)


def state_verdict(metric: str, difference: float, interval: Interval, images: int) -> str:
    """A plain sentence on B minus A."""
    low, high = interval
    change = f"{metric} changes by {difference:+z.3f} (95% interval {low:+z.3f} to {high:+z.3f}, on {images:,} images)."
    if images < FEWEST_IMAGES:
        return f"There are too few images to tell. {change}"
    if low > 0 or high < 0:
        return f"B is {'better' if low > 0 else 'worse'} than A. {change}"
    return f"There is no clear difference between A and B. {change}"


def _name_classes(schema: LabelSchemaEntity) -> set[str]:
    """A model that tells good from defective has none, whatever it calls the two."""
    return set() if defect_labels(schema) else set(label_names(schema))


def _check_comparable(a: FileModel, b: FileModel) -> None:
    check_scorable(a)
    check_scorable(b)
    first, second = a.template.task_type, b.template.task_type
    names = [_name_classes(stored.configuration.label_schema) for stored in (a, b)]
    if any(names) and first is not second:
        raise InputError(f"{a.path} is for {first}, but {b.path} is for {second}. Give two models of one task.")
    if any(names) and not names[0] & names[1]:
        raise InputError(f"{a.path} and {b.path} have no class in common. Give two models of the same classes.")


def _pair_images(sets: Sequence[LabelledData], subsets: Sequence[str]) -> tuple[list[Pair], list[str]]:
    """The images that both models can be scored on, with only the classes that both know."""
    names, notes = [label_names(data.schema) for data in sets], []
    first, second = (data.subsets[subset] for data, subset in zip(sets, subsets, strict=True))
    if unshared := _name_classes(sets[0].schema) ^ _name_classes(sets[1].schema):
        notes.append(f"Only one model knows these classes, so they are not scored: {', '.join(sorted(unshared))}.")
        first, second = _without_labels(first, names[0], unshared), _without_labels(second, names[1], unshared)
    others = {(item.name, item.frame, item.digest): item for item in second}
    pairs = [(item, others[key]) for item in first if (key := (item.name, item.frame, item.digest)) in others]
    if not pairs:
        raise InputError("The two models have no test image in common. Give some with --test-data-roots.")
    if unpaired := len(first) + len(second) - 2 * len(pairs):
        notes.append(f"Left out {unpaired} images that only one model can be scored on.")
    return pairs, notes


def _without_labels(items: Sequence[Item], names: Sequence[str], unshared: set[str]) -> list[Item]:
    kept = [name for name in names if name not in unshared]
    ignored = {label for label, name in enumerate(names) if name in unshared}
    return [
        replace(item, ignored_labels=tuple(sorted(ignored.union(item.ignored_labels))))
        for item in relabel(relabel(items, names, kept), kept, names)
    ]


def _drop_seen(pairs: list[Pair], seen: Mapping[str, SeenImages | None]) -> tuple[list[Pair], list[str]]:
    """Without what either model learned, nor what either was validated on if a test part is among the images."""
    known = {name: images for name, images in seen.items() if images is not None}
    unknown = (name for name in seen if name not in known)
    notes = [f"{name} does not list its training images, so any among these count too." for name in unknown]
    ids = [image_id(item) for item, _ in pairs]
    left_out = {each for each in ids if any(each in images.learned for images in known.values())}
    if left_out.issuperset(ids):
        raise InputError(
            f"A or B learned each of these {len(ids)} images, so they cannot tell which is better. Give other images."
        )
    if left_out:
        notes.append(f"Left out {sum(each in left_out for each in ids)} images that A or B learned.")
    validated = {name: images.validated.intersection(ids) - left_out for name, images in known.items()}
    either = frozenset[bytes]().union(*validated.values())
    has_test_part = any(images.set_aside.intersection(ids) - left_out - either for images in known.values())
    if either and has_test_part:
        notes.append(f"Left out {len(either)} validation images, and scored the test part.")
        left_out |= either
    elif either:
        counts = " and ".join(f"{len(own)} chose {name}" for name, own in validated.items() if own)
        notes.append(f"Of these images, {counts} as validation images, which favours that model a little.")
    return [pair for pair, each in zip(pairs, ids, strict=True) if each not in left_out], notes


def _measure_difference(first: Scores, second: Scores, images: int) -> JsonObject:
    (metric, a), (other_metric, b) = (next(iter(scores.metrics.items())) for scores in (first, second))
    if metric != other_metric:
        raise InputError(f"A is scored by {metric}, but B by {other_metric}. Give two models with one main metric.")
    interval = paired_interval(b - a, first.weighted_score(), second.weighted_score(), images)
    return {
        "format_version": FORMAT_VERSION,
        "metric": metric,
        "a": a,
        "b": b,
        "interval": list(interval),
        "verdict": state_verdict(metric, b - a, interval, images),
        "images": images,
    }


def _describe(
    name: str, stored: FileModel, scores: Scores, results: Results | None, latency_ms: float
) -> dict[str, object]:
    path, files = stored.path, stored_files(stored)
    by_label = results.label_scores() if results else {}
    return {
        "name": name,
        "template": stored.template.model_template_id,
        "format": f"{path.suffix} {stored.loaded.spec.metadata.precision}" if stored.loaded else "its task's own files",
        "size_bytes": path.stat().st_size if path.suffix.lower() == ".zip" else sum(map(len, files.values())),
        "latency_ms": latency_ms,
        "metrics": scores.metrics,
        "by_label": {f"{metric}/{label}": value for label, (metric, value) in by_label.items()},
    }


def _shorten_name(weights: PathLike) -> str:
    """As typed, but an absolute path keeps only what tells one run from another."""
    typed = redacted(os.fspath(weights))
    if without_folders(typed) == typed:
        return typed
    return name_model(path) if (path := Path(typed)).is_file() else path.name


def _predict(model: Model, items: Sequence[Item], turn: int) -> None:
    """What is timed: from a file to its answer."""
    model.predict_item(items[turn % len(items)])
