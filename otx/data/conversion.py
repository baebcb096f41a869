"""Labelled data to another format, with an account of what that format cannot hold."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from otx.api.errors import InputError
from otx.data.checks.problems import REPEATED_IMAGE
from otx.data.index_maps import with_painted_map
from otx.data.labelled import LabelledData
from otx.data.labels import label_names
from otx.data.loading import check_data, detect_task
from otx.data.records import CLIP_KINDS, TASK_KINDS, Kind, kind_of
from otx.data.writers.datasets import TARGETS, Subsets, holds_crowds, write_dataset
from otx.runtime.items import IGNORED, Annotations, Item

# What each kind of annotation can become where a format lacks it, best first, and what is lost then.
_SUBSTITUTES = {
    Kind.INSTANCES: {
        Kind.BOXES: "It holds no masks of objects, so each became its box.",
        Kind.PIXELS: "It holds no objects, so their masks were merged by class.",
    },
    Kind.ROTATED: {Kind.BOXES: "It holds no angles, so each rotated box became the upright one around it."},
    Kind.KEYPOINTS: {Kind.BOXES: "It holds no keypoints, so only the boxes were written."},
    Kind.BOXES: {Kind.ROTATED: ""},
    Kind.ANOMALY: {Kind.LABELS: "It holds no anomaly sets, so each image only has the label Normal or Anomalous."},
}
_WITHOUT_IGNORED_PIXELS = ("coco", "yolo", "cvat")
_LOST_OF_KEYPOINTS = {
    "yolo": "areas, so OKS will measure by the boxes",
    "label_me": "edges, flip pairs, sigmas or areas",
    "cvat": "edges, flip pairs, sigmas or areas, and no box for a skeleton, so that will be derived from the points",
}
# Every other kind of problem means that something of the source is left out or changed.
_NOTHING_LOST = {"class not learned", "class not measured", "similar classes", "no label names", "no masks"}
_NOTHING_LOST |= {"crowd region", "same image with other labels", "unused annotation", REPEATED_IMAGE}
_NOTHING_LOST |= {"object without keypoints", "keypoint far from its box"}


def convert_data(data: LabelledData, name: str, folder: Path) -> tuple[LabelledData, list[str]]:
    """Write the data into an empty folder. Returns what reads back from there, and a sentence for each loss."""
    data, losses = _fit_to_format(data, name)
    kind = kind_of(data.task)
    subsets: Subsets = {subset: items for subset, items in data.subsets.items() if items}
    write_dataset(subsets, data.schema, kind, name, folder)
    try:
        written = check_data(folder, data.task)
        for problem in written.problems:
            if problem.severity == "error" and problem.kind != "too few classes":
                raise InputError(f"Reading it back gave: {problem.file}: {problem.message}")
    except InputError as error:
        cause = str(error).replace(str(folder), "the result")
        raise InputError(f"This data does not fit the format {name}, so nothing was written. {cause}") from error
    losses += [*_known_losses(data, name), *_describe_differences(data, written), *_unread_in_source(data)]
    with suppress(InputError):
        if kind_of(detect_task(folder)) is kind:
            return written, losses
    return written, [*losses, f"It does not state the task. Give --task {data.task.name} with it."]


def _fit_to_format(data: LabelledData, name: str) -> tuple[LabelledData, list[str]]:
    kind = kind_of(data.task)
    if kind in TARGETS[name]:
        return data, []
    if kind in CLIP_KINDS:
        raise InputError("Datasets of videos cannot be converted.")
    held = next((other for other in _SUBSTITUTES.get(kind, ()) if other in TARGETS[name]), None)
    if held is None:
        fitting = ", ".join(other for other, kinds in TARGETS.items() if kind in kinds)
        raise InputError(f"The format {name} cannot hold data for {data.task.name}. Choose from {fitting}.")
    task = next(task for task, needed in TASK_KINDS.items() if needed is held)
    subsets = {subset: [_substitute_kind(item, held) for item in items] for subset, items in data.subsets.items()}
    return replace(data, task=task, subsets=subsets), list(filter(None, [_SUBSTITUTES[kind][held]]))


def _substitute_kind(item: Item, kind: Kind) -> Item:
    truth = item.truth
    if kind is Kind.PIXELS:
        return with_painted_map(item, truth.masks or [], (truth.labels + 1).tolist())
    return replace(item, truth=Annotations(truth.labels, boxes=truth.boxes, crowd=truth.crowd), index_map=None)


def _known_losses(data: LabelledData, name: str) -> list[str]:
    kind, losses = kind_of(data.task), []
    items = [item for own in data.subsets.values() for item in own]
    crowds = sum(int(item.truth.is_crowd.sum()) for item in items)
    if crowds and not holds_crowds(name, kind):
        losses.append(f"It cannot mark a region as ignored, so {crowds} crowds and difficult objects were left out.")
    loses_pixels = kind is Kind.PIXELS and name in _WITHOUT_IGNORED_PIXELS
    if loses_pixels and (count := sum(bool((item.index_map() == IGNORED).any()) for item in items if item.index_map)):
        losses.append(f"It holds no ignored pixels, so those of {count} images became background.")
    if name == "yolo" and kind in (Kind.INSTANCES, Kind.PIXELS):
        losses.append("It holds outlines only: holes are filled, and each part of a mask is an object of its own.")
    if name == "yolo" and kind is not Kind.LABELS and not data.subsets.get("val"):
        losses.append("There is no validation subset, so `val` in data.yaml names the training images.")
    if name in _LOST_OF_KEYPOINTS and kind is Kind.KEYPOINTS:
        losses.append(f"It holds no {_LOST_OF_KEYPOINTS[name]}.")
    if name == "voc" and kind is Kind.INSTANCES:
        losses.append("It has one object on each pixel, so where masks overlap, the later one covers the earlier.")
    return losses


def _unread_in_source(data: LabelledData) -> list[str]:
    """What the source's files hold beyond its items."""
    losses = []
    if data.unused:
        listed = ", ".join(f"{name} ({count:,})" for name, count in data.unused.most_common())
        hint = " --task INSTANCE_SEGMENTATION keeps the outlines." * ("outline" in data.unused)
        losses.append(f"The source has more than {data.task.name} uses, which was not written: {listed}.{hint}")
    for kind, count in Counter(each.kind for each in data.problems if each.kind not in _NOTHING_LOST).items():
        first = next(each for each in data.problems if each.kind == kind)
        losses.append(f"In the source, {kind} ({count:,}), such as {first.file}: {first.message}")
    return losses


def _describe_differences(data: LabelledData, written: LabelledData) -> list[str]:
    found = []
    for subset, items in data.subsets.items():
        if len(items) != (count := len(written.subsets.get(subset, ()))):
            found.append(f"Of {len(items)} {subset} images, {count} read back.")
        elif items:
            after = written.counts(subset)
            changed = [
                f"'{label}' from {count} to {after.get(label, 0)}"
                for label, count in data.counts(subset).items()
                if after.get(label, 0) != count
            ]
            found += [f"In {subset}, counts changed: {', '.join(changed[:10])}."] * bool(changed)
    if lost := [name for name in label_names(data.schema) if name not in label_names(written.schema)]:
        found.append(f"These classes do not read back: {', '.join(lost[:10])}.")
    if kind_of(data.task) is Kind.LABELS and _structure(data) != _structure(written):
        found.append("It holds no groups or parents of labels.")
    return found


def _structure(data: LabelledData) -> tuple[set[frozenset[str]], set[str]]:
    groups = {frozenset(label.name for label in group.labels) for group in data.schema.get_groups()}
    return groups, {label.name for label in data.schema.get_labels(False) if data.schema.get_parent(label)}
