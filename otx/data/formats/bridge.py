"""The formats that Datumaro reads for us. It is imported only for a folder that has the files of one."""

import csv
import hashlib
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from otx.api.entities.task_type import TaskType
from otx.data import records
from otx.data.archives import store_folder
from otx.data.checks.mask_pairs import are_flat, group_alike, is_named_as_mask
from otx.data.checks.problems import MALFORMED_ANNOTATION, Findings, Malformed, cause_of
from otx.data.documents import is_set, label_name, mentions, other_fields, peek, read_lines
from otx.data.files import files_in, files_under, find_child, subset_in
from otx.data.index_maps import BACKGROUND_NAME, IGNORED_NAME, read_mask_values, role_of
from otx.data.records import OBJECT_KINDS, SHAPE_KINDS, Contents, Format, Kind, Part, Sample, Shape
from otx.data.shapes import box_shape, join_parts
from otx.runtime.files import write_bytes
from otx.runtime.geometry import masks

if TYPE_CHECKING:
    from datumaro import Annotation, DatasetItem
    from datumaro.components.errors import ItemImportError

_CROWD_FLAGS = ("is_crowd", "is_group_of", "difficult", "ignored", "invalid")
_OTHER_LAYERS = re.compile("annot|instance|semantic|semseg|panoptic|_parts_|depth|gtleft", re.IGNORECASE)
_DOCUMENTS = r"\.(txt|csv|json|xml|datum|arrow|meta)$|-ubyte\.gz$|(^|/)(meta|train|test|\w*batch\w*)$"
_LABELS = frozenset({Kind.LABELS})
FolderTest = Callable[[Path], bool]


def _find(name: str, is_here: FolderTest, task: TaskType | None, folder: Path, _: Kind | None) -> list[Part]:
    if not is_here(folder):
        return []
    imported = _Import(name, folder)
    return [Part(folder, subset, partial(imported.read, subset), task) for subset in imported.items or [None]]


class _Import:
    """What Datumaro has read of a folder, for all its subsets."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.items: dict[str | None, list[DatasetItem]] = {}  # by subset
        self.labels: list[str] = []
        self.faults: list[str] = []
        with datumaro_warnings() as self.warnings:
            try:
                self._load()
            except Exception as error:  # its readers raise nearly every type, and assert
                self.items, self.faults = {}, [f"It cannot be read as {name}: {_describe_cause(error)}."]

    def _load(self) -> None:
        import datumaro
        from datumaro.components.contexts.importer import ImportErrorPolicy

        faults = self.faults

        class Recording(ImportErrorPolicy):
            def fail(self, error: "ItemImportError") -> None:
                faults.append(f"The entry for '{error.item_id[0]}' cannot be read: {_describe_cause(error)}.")

        dataset = datumaro.Dataset.import_from(str(self.folder), self.name, error_policy=Recording())
        for item in dataset:
            self.items.setdefault(subset_in(item.subset), []).append(item)
        categories = dataset.categories().get(datumaro.AnnotationType.label, ())
        shown = _read_open_images_names(self.folder) if self.name == "open_images" else {}
        self.labels = [shown.get(label.name, label.name) for label in categories]

    def read(self, subset: str | None, findings: Findings, task: TaskType | None) -> Contents:
        first = min(self.items, key=("train", None, "val", "test").index, default=None)
        self._reconcile(findings if subset == first else replace(findings, problems=[]))
        samples = list(self._read_samples(subset, records.annotation_kind(task) if task else None, findings))
        # These formats declare hundreds of classes, of which a task and a download have a few.
        used = {name for sample in samples for name in (*sample.tags, *(shape.label for shape in sample.shapes))}
        return Contents(samples, [name for name in map(label_name, filter(None, self.labels)) if name in used])

    def _reconcile(self, findings: Findings) -> None:
        """Datumaro does not say which files it has read, so masks and `_DOCUMENTS` count as used."""
        for fault in self.faults:
            findings.error(self.folder, MALFORMED_ANNOTATION, f"{fault} Correct or export it again.")
        for message in dict.fromkeys(record.getMessage() for record in self.warnings):
            findings.warn(self.folder, "warning from Datumaro", message)
        read = {_find_file(item) for items in self.items.values() for item in items}
        for group in group_alike(file for file in files_under(self.folder) if file not in read):
            name = findings.relative(group[0])
            if is_named_as_mask(name) or _OTHER_LAYERS.search(name) or are_flat(group):
                findings.use(*group)

    def _read_samples(self, subset: str | None, kind: Kind | None, findings: Findings) -> Iterator[Sample]:
        for item in self.items.get(subset, ()):
            with findings.parsing(self.folder, f"The entry for '{item.id}'"):
                if (image := _find_file(item) or _store_image(item)) is None:
                    findings.lack_image(self.folder, item.id)
                elif not item.annotations and kind is Kind.PIXELS:
                    findings.warn(image, "missing mask", "It has no mask; left out.")
                else:
                    if not item.annotations and kind in OBJECT_KINDS:
                        findings.warn(image, "image without annotations", "It has no objects, so it is background.")
                    self._describe(sample := Sample(image, self.folder), item, kind, findings)
                    yield sample

    def _describe(self, sample: Sample, item: "DatasetItem", kind: Kind | None, findings: Findings) -> None:
        annotations = _pick_ade20k(item.annotations, kind) if "ade20k" in self.name else item.annotations
        outlines = [each for each in annotations if each.type.name in ("mask", "polygon")]
        # A box in an outline's group is that object again. Group 0 is none, except in Segment Anything, without labels.
        outlined = {each.group for each in outlines if each.group or each.label is None}
        grouped = []
        for each in sorted(annotations, key=lambda each: getattr(each, "z_order", 0)):
            form, number = each.type.name, getattr(each, "label", None)
            if number is not None and not 0 <= number < len(self.labels):
                raise Malformed(f"its class {number} is not among the {len(self.labels)} that are named")
            name = records.UNNAMED_CLASS if number is None else label_name(self.labels[number])
            findings.skip(sample.origin, *other_fields(each.attributes, {*_CROWD_FLAGS, "rotation"}))
            if form == "label" and kind in (None, Kind.LABELS):
                # Open Images also lists the labels that were checked and are absent.
                if each.attributes.get("score", 1) != 0:
                    sample.tags.append(name)
            elif form not in ("bbox", "polygon", "mask") or kind is Kind.LABELS:
                findings.skip(sample.origin, form)
            elif not (form == "bbox" and each.group in outlined):
                if name == "DontCare" or role_of(name) == IGNORED_NAME:
                    name = records.IGNORE_LABEL
                if kind in (None, Kind.PIXELS) or role_of(name) != BACKGROUND_NAME:
                    grouped.append((each.group or None, _read_shape(name, each)))
        sample.shapes = join_parts(grouped)


def _read_open_images_names(folder: Path) -> dict[str, str]:
    """Datumaro keeps ids such as /m/01g317, of which the file of descriptions has the names."""
    files = (folder / "annotations").glob("*class-descriptions*.csv")
    rows = (row for file in files for row in csv.reader(line for _, line in read_lines(file)))
    return {row[0]: row[1] for row in rows if len(row) > 1 and row[0].startswith("/")}


def _describe_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, OSError) and error.filename:
        return f"{Path(str(error.filename)).name} is missing or unreadable"
    if isinstance(error, UnicodeError):
        return "one of its files is not UTF-8 text"
    is_datumaros = type(error).__module__.startswith("datumaro")
    return " ".join(str(error).split()).rstrip(".") if is_datumaros else cause_of(error)


def _find_file(item: "DatasetItem") -> Path | None:
    path = getattr(item.media, "path", None)
    return Path(path) if path and Path(path).is_file() else None


def _store_image(item: "DatasetItem") -> Path | None:
    """A file for pixels that the format packs together, as CIFAR does."""
    if item.media is None or hasattr(item.media, "path") or not item.media.has_data:
        return None
    content = cv2.imencode(".png", np.asarray(item.media.data).astype(np.uint8))[1].tobytes()
    digest = hashlib.sha256(f"{item.subset} {item.id}".encode() + content).hexdigest()
    path = store_folder() / "images" / f"{digest[:32]}.png"
    if not path.exists():
        write_bytes(path, content)
    return path


def _pick_ade20k(annotations: Sequence["Annotation"], kind: Kind | None) -> list["Annotation"]:
    """Without parts, such as a chair's legs. Its 2020 layout gives each object as a class's mask and a polygon too."""
    whole = [each for each in annotations if each.z_order == 0]
    polygons = [each for each in whole if each.type.name == "polygon"]
    if polygons and kind not in (None, Kind.PIXELS):
        return polygons
    return [each for each in whole if type(each).__name__ == "ExtractedMask"]


def _read_shape(name: str, annotation: "Annotation") -> Shape:
    crowd = any(is_set(annotation.attributes.get(flag)) for flag in _CROWD_FLAGS)
    if annotation.type.name == "bbox":
        return box_shape(name, annotation.points, float(annotation.attributes.get("rotation") or 0), crowd)
    if annotation.type.name == "polygon":
        return Shape(name, polygons=[annotation.points], crowd=crowd)
    return Shape(name, mask=masks.encode(np.atleast_2d(annotation.image)), crowd=crowd)


def _has(*patterns: str) -> FolderTest:
    return lambda folder: all(any(folder.glob(pattern)) for pattern in patterns)


def _has_text(pattern: str, text: str) -> FolderTest:
    return lambda folder: any(mentions(file, text) for file in sorted(folder.glob(pattern))[:3])


def _in_subsets(pattern: str) -> FolderTest:
    """Files at any depth of the subset folders, but not in a folder that only wraps the dataset."""

    def is_here(folder: Path) -> bool:
        tops = (top for top in folder.iterdir() if top.is_dir() and (subset_in(top.name) or top.name == "default"))
        return any(any(top.rglob(pattern)) for top in tops)

    return is_here


def _is_camvid(folder: Path) -> bool:
    """Lists with an image and its mask on each line."""
    lists = (file for file in files_in(folder, {".txt"}) if subset_in(file.stem) != "test")
    rows = (re.match(r'"?/?(\S.*?\.\w+)"? +"?/?(\S.*?\.png)"?\s', peek(file) + "\n") for file in lists)
    found = next((folder / row[2] for row in rows if row and (folder / row[1]).is_file()), None)
    if found is None or not found.is_file():
        return False
    # Without names of its own, Datumaro takes CamVid's 32 classes, which only colours can vouch for.
    return bool(find_child(folder, "label_colors.txt", "dataset_meta.json")) or read_mask_values(found).max() > 0xFFFF


_SEMANTIC, _INSTANCES = TaskType.SEGMENTATION, TaskType.INSTANCE_SEGMENTATION
_BOXES, _CLASSES = TaskType.DETECTION, TaskType.CLASSIFICATION

# Datumaro's name of each format, what it holds, how its root is known, and its task unless the shapes have to tell.
_KNOWN = (
    ("ade20k2017", SHAPE_KINDS, _in_subsets("*_atr.txt"), _SEMANTIC),
    ("ade20k2020", SHAPE_KINDS, _in_subsets("instance_000_*.png"), _SEMANTIC),
    ("kitti_detection", OBJECT_KINDS, _has("label_2/", "image_2/"), _BOXES),
    ("kitti_detection", OBJECT_KINDS, _has("*/label_2/", "*/image_2/"), _BOXES),
    ("kitti_segmentation", SHAPE_KINDS, _has("*/instance", "*/image_2"), _SEMANTIC),
    ("camvid", frozenset({Kind.PIXELS}), _is_camvid, _SEMANTIC),
    ("open_images", SHAPE_KINDS | _LABELS, _has("annotations/*class-descriptions*.csv"), None),
    ("mapillary_vistas_instances", SHAPE_KINDS, _has("*/v[12].[02]/instances"), _SEMANTIC),
    ("mapillary_vistas_panoptic", SHAPE_KINDS, _has("*/v[12].[02]/panoptic"), _SEMANTIC),
    ("synthia_rand", SHAPE_KINDS, _has("RGB", "GTTXT"), _SEMANTIC),
    ("synthia_sf", SHAPE_KINDS, _has("RGBLeft", "GTLeft"), _SEMANTIC),
    ("synthia_al", SHAPE_KINDS, _has("RGB", "SemSeg"), _SEMANTIC),
    ("segment_anything", SHAPE_KINDS, _has_text("[!.]*.json", '"predicted_iou"|"stability_score"'), _INSTANCES),
    ("mot_seq", OBJECT_KINDS, _has("gt/gt.txt"), _BOXES),
    ("mots", SHAPE_KINDS, _has("instances/labels.txt"), _INSTANCES),
    ("mots", SHAPE_KINDS, _has("*/instances/labels.txt"), _INSTANCES),
    ("wider_face", OBJECT_KINDS, _has("wider_face_split/*.txt"), _BOXES),
    ("vgg_face2", OBJECT_KINDS | _LABELS, _has("bb_landmark/loose_*.csv"), None),
    ("celeba", OBJECT_KINDS | _LABELS, _has("Img/img_celeba"), _CLASSES),
    ("align_celeba", _LABELS, _has("Img/img_align_celeba"), _CLASSES),
    ("icdar_text_localization", OBJECT_KINDS, _has("*/images", "*/gt_*.txt"), _BOXES),
    ("vott_json", OBJECT_KINDS, _has_text("*-export.json", '"assets"'), _BOXES),
    ("imagenet_txt", _LABELS, _has("synsets.txt", "images"), _CLASSES),
    ("voc_classification", _LABELS, _has("ImageSets/Main/*_train.txt"), _CLASSES),
    ("voc_classification", _LABELS, _has("ImageSets/Main/*_default.txt"), _CLASSES),
    ("cifar", _LABELS, lambda folder: all((folder / name).is_file() for name in ("meta", "train")), _CLASSES),
    ("cifar", _LABELS, _has("batches.meta"), _CLASSES),
    ("mnist", _LABELS, _has("*-labels-idx1-ubyte.gz"), _CLASSES),
    ("mnist_csv", _LABELS, _has("mnist_train.csv"), _CLASSES),
    ("datumaro_binary", SHAPE_KINDS | _LABELS, _has("annotations/*.datum"), None),
    ("arrow", SHAPE_KINDS | _LABELS, _has("datum-*.arrow"), None),
)
FORMATS = tuple(
    Format(name, kinds, partial(_find, name, is_here, task), companions=_DOCUMENTS)
    for name, kinds, is_here, task in _KNOWN
)


@contextmanager
def datumaro_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collect what Datumaro logs in the block. Import it there too: it gives a bare root logger a handler."""
    collector, thread = BufferingHandler(sys.maxsize), threading.get_ident()
    collector.setLevel(logging.WARNING)
    collector.addFilter(lambda record: record.name == "root" and threading.get_ident() == thread)
    logging.getLogger().addHandler(collector)
    try:
        yield collector.buffer
    finally:
        logging.getLogger().removeHandler(collector)
