"""The pages of `otx check` and `otx select`, which show a dataset as it was read."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from otx.api.utils.image_files import for_display
from otx.data.labelled import LabelledData
from otx.data.labels import label_names
from otx.reports.elements import Chart, Comparison, Section, Table
from otx.reports.page import reporting, write_page
from otx.runtime.drawing.predictions import Canvas
from otx.runtime.items import Item, name_of
from otx.runtime.media.video import Clip
from otx.runtime.records import truth_entries

_PICTURES, _PICKS_SHOWN, _PER_ROW, _PICTURE_SIZE = 24, 120, 3, (360, 360)
_PROBLEMS_SHOWN = 20  # of each kind
_SMALL, _LARGE = 32, 96  # COCO's limits, as the side of a square


def report_dataset(folder: Path, data: LabelledData) -> None:
    """Write report.html: the problems, the class counts, the sizes, and images with their labels drawn."""
    with reporting(folder, "check") as (page, _):
        severities = Counter(problem.severity for problem in data.problems)
        tiles = {f"{subset} images": len(items) for subset, items in data.subsets.items()}
        tiles |= {
            "classes": len(label_names(data.schema)),
            "errors": severities["error"],
            "warnings": severities["warning"],
        }
        samples = Section("Samples", _show_images(_choose_samples(data), label_names(data.schema)))
        sections = [_show_problems(data), _show_classes(data), _show_sizes(data), samples]
        write_page(page, "check", "The dataset as read", tiles, {"Task": data.task, "Format": data.format}, sections)


def report_selection(folder: Path, data: LabelledData, picked: Sequence[Item]) -> None:
    with reporting(folder, "select") as (page, _):
        tiles = {"picked": len(picked), "different and usable": sum(map(len, data.subsets.values()))}
        shown = _show_images([(str(number), item) for number, item in enumerate(picked[:_PICKS_SHOWN], 1)], [])
        sections = [Section("Picked", shown, ["selected.csv"]), Section("Left out", _show_problems(data).elements)]
        write_page(page, "select", "The images to label first", tiles, {}, sections)


def _show_problems(data: LabelledData) -> Section:
    seen, rows = Counter[str](), []
    for problem in sorted(data.problems, key=lambda problem: (problem.severity, problem.kind)):
        seen[problem.kind] += 1
        if seen[problem.kind] <= _PROBLEMS_SHOWN:
            rows.append([problem.severity, problem.kind, problem.file, problem.message])
    note = f"The first {_PROBLEMS_SHOWN} of each kind." if len(rows) < seen.total() else ""
    return Section(
        "Problems", [Table(["Severity", "Kind", "File", "Cause"], rows, note)] if rows else [], ["check.json"]
    )


def _show_classes(data: LabelledData) -> Section:
    counts = {subset: data.counts(subset) for subset in data.subsets}
    rows = [[name, *(own[name] for own in counts.values())] for name in label_names(data.schema)]
    has_objects = any(item.truth.boxes is not None for items in data.subsets.values() for item in items)
    note = "Objects, without crowds." if has_objects else "Images that show the class."
    return Section("Classes", [Table(["Class", *counts], rows, note)] if rows else [])


def _show_sizes(data: LabelledData) -> Section:
    items = [item for own in data.subsets.values() for item in own]
    common = Counter((item.width, item.height) for item in items).most_common(5)
    listed = ", ".join(f"{width} x {height} ({count:,})" for (width, height), count in common)
    images = f"The most common image sizes: {listed}." if common else ""
    truths = [item.truth.without_crowds() for item in items]
    boxed = [(truth.labels, truth.boxes) for truth in truths if truth.boxes is not None and len(truth)]
    if not boxed:
        return Section("Sizes", [images])
    labels, boxes = (np.concatenate(column) for column in zip(*boxed, strict=True))
    sides, rows = np.sqrt(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)), []
    for number, name in enumerate(label_names(data.schema)):
        if len(own := sides[labels == number]):
            shares = np.histogram(own, [0, _SMALL, _LARGE, np.inf])[0].tolist()
            rows.append([name, *(round(float(side)) for side in np.percentile(own, [0, 50, 100])), *shares])
    header = ["Class", "Smallest", "Median", "Largest", f"Under {_SMALL}", f"{_SMALL} to {_LARGE}", f"Over {_LARGE}"]
    table = Table(header, rows, "An object's size is the side of a square with its box's area, in pixels.")
    counts, edges = np.histogram(sides, 20)
    chart = Chart(("Size in pixels", "Objects"), {"All classes": ((edges[:-1] + edges[1:]) / 2, counts)})
    return Section("Sizes", [images, table, chart])


def _show_images(chosen: Sequence[tuple[str, Item]], names: Sequence[str]) -> list[Comparison]:
    rows = []
    for start in range(0, len(chosen), _PER_ROW):
        row = chosen[start : start + _PER_ROW]
        sides = {f"{title}: {name_of(item)}": (_draw(item, names), ()) for title, item in row}
        rows.append(Comparison("", _PICTURE_SIZE, sides, ()))
    return rows


def _choose_samples(data: LabelledData) -> list[tuple[str, Item]]:
    """An image of each class, the rarest first, and then images from all over the dataset."""
    listed = [(subset, item) for subset, items in data.subsets.items() for item in items]
    first: dict[int, int] = {}
    counts = Counter[int]()
    for position, (_, item) in enumerate(listed):
        for label in set(item.truth.labels.tolist()):
            first.setdefault(label, position)
            counts[label] += 1
    positions = list(dict.fromkeys(first[label] for label in sorted(first, key=counts.__getitem__)))[
        : _PICTURES * 2 // 3
    ]
    spread = np.linspace(0, len(listed) - 1, min(len(listed), _PICTURES - len(positions))).astype(int).tolist()
    return [listed[position] for position in sorted({*positions, *spread})]


def _draw(item: Item, names: Sequence[str]) -> bytes:
    source = item.source
    pixels = source.frames([source.key])[0] if isinstance(source, Clip) else source.read()
    canvas = Canvas(for_display(pixels), names, _PICTURE_SIZE)
    canvas.regions(item.index_map() if item.index_map else None)
    entries = truth_entries(item, names)
    canvas.annotations([entry | {"label": "(ignored)"} if entry["iscrowd"] else entry for entry in entries])
    return cv2.imencode(".jpg", canvas.finished()[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
