"""Roboflow's exports that no other reader covers: CreateML JSON, and CSV tables of classes, boxes or mask values."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data.documents import label_name, mentions, read_json, read_table, stated_size
from otx.data.files import ImageFinder, child, files_in, paired, subset_in
from otx.data.formats.mask_folders import legend_labels, mask_samples
from otx.data.problems import Findings
from otx.data.records import OBJECT_KINDS, Contents, Format, Kind, Legend, Part, Sample, Shape

_MARKS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}


def _find(
    name: str, mark: str, read: Callable[..., Contents], task: TaskType, folder: Path, kind: Kind | None
) -> list[Part]:
    file = child(folder, name)
    if file is None and name.endswith(".json"):  # Apple's own tools choose other names
        file = next((other for other in files_in(folder, {".json"})[:5] if mentions(other, '"coordinates"')), None)
    return [Part(file, subset_in(file.stem), partial(read, file), task)] if file and mentions(file, mark) else []


def _read_create_ml(file: Path, findings: Findings, task: TaskType | None) -> Contents:
    def samples() -> Iterator[Sample]:
        finder = ImageFinder(file.parent, None, findings)
        for position, entry in enumerate(read_json(file), 1):
            with findings.parsing(file, f"Image {position}"):
                shapes = []
                for annotation in entry.get("annotation") or entry["annotations"]:
                    x, y, w, h = (float(annotation["coordinates"][key]) for key in ("x", "y", "width", "height"))
                    shapes.append(Shape(label_name(annotation["label"]), (x - w / 2, y - h / 2, x + w / 2, y + h / 2)))
                if image := finder.find(entry.get("imagefilename") or entry["image"], file):
                    yield Sample(image, file, shapes=shapes)
        finder.report_unlisted(file)

    return Contents(samples())


def _read_classes(file: Path, findings: Findings, task: TaskType | None) -> Contents:
    header, rows = read_table(file, "filename")
    names = {column: label_name(name) for column, name in enumerate(header) if name and name.lower() != "filename"}
    finder, samples = ImageFinder(file.parent, None, findings), []
    for number, row in rows:
        with findings.parsing(file, f"Line {number}"):
            if wrong := [row[column] for column in names if row[column].lower() not in _MARKS]:
                raise ValueError(f"'{wrong[0]}' is neither 0 nor 1")
            if image := finder.find(row[[name.lower() for name in header].index("filename")], file):
                samples.append(Sample(image, file, tags=[name for c, name in names.items() if _MARKS[row[c].lower()]]))
    finder.report_unlisted(file)
    return Contents(samples, list(names.values()))


def _read_boxes(file: Path, findings: Findings, task: TaskType | None) -> Contents:
    header, rows = read_table(file, "filename")
    finder = ImageFinder(file.parent, None, findings)
    samples: dict[Path, Sample] = {}
    for number, row in rows:
        with findings.parsing(file, f"Line {number}"):
            cells = dict(zip(map(str.lower, header), row, strict=False))
            shape = Shape(label_name(cells["class"]), [float(cells[key]) for key in ("xmin", "ymin", "xmax", "ymax")])
            if image := finder.find(cells["filename"], file):
                size = stated_size(cells.get("height"), cells.get("width"))
                samples.setdefault(image, Sample(image, file, size)).shapes.append(shape)
    # A table of boxes has no row for an image without objects.
    return Contents(
        [*samples.values(), *(Sample(image, file) for image in files_in(file.parent) if image not in samples)]
    )


def _read_masks(file: Path, findings: Findings, task: TaskType | None) -> Contents:
    legend = Legend({int(row[0]): label_name(row[1]) for _, row in read_table(file, "pixel value")[1]})
    masks = [image for image in files_in(file.parent) if image.stem.lower().endswith("_mask")]
    pairs = paired(file.parent, masks, file.parent, findings, ending="_mask")
    return Contents(mask_samples(pairs, legend, findings), legend_labels(legend))


FORMATS = tuple(
    Format(name, frozenset(kinds), partial(_find, file, mark, read, task))
    for name, kinds, file, mark, read, task in (
        ("roboflow_create_ml", OBJECT_KINDS, "_annotations.createml.json", "", _read_create_ml, TaskType.DETECTION),
        ("roboflow_tensorflow", OBJECT_KINDS, "_annotations.csv", "", _read_boxes, TaskType.DETECTION),
        ("roboflow_masks", {Kind.PIXELS}, "_classes.csv", "pixel value", _read_masks, TaskType.SEGMENTATION),
        ("roboflow_multiclass", {Kind.LABELS}, "_classes.csv", "", _read_classes, TaskType.CLASSIFICATION),
    )
)
