"""Data that a program holds, written to the cache. A run can then be resumed, tuned or submitted like any other."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.adapter import SUBSETS
from otx.data.archives import keep_entry, new_entry, store_folder
from otx.data.checks.problems import MALFORMED, Malformed, cause_of
from otx.data.digests import file_digest
from otx.data.documents import Record, label_name
from otx.data.entities.from_entities import items_from_entities
from otx.data.entities.item_dataset import ItemDataset
from otx.data.formats.bridge import datumaro_warnings
from otx.data.formats.table_columns import carries_no_label
from otx.data.labels import build_schema
from otx.data.records import ANOMALOUS, CLIP_KINDS, NORMAL, TASK_KINDS, Kind, kind_of
from otx.data.writers.datasets import Subsets, write_dataset
from otx.runtime.geometry import masks
from otx.runtime.inputs import image_item
from otx.runtime.items import Annotations, Array, Item

logger = logging.getLogger(__name__)

_FIELDS = ("labels", "boxes", "masks", "iscrowd")
_FORMATS = {Kind.ANOMALY: "mvtec", Kind.PIXELS: "common_semantic_segmentation"}
_FORMATS |= dict.fromkeys((Kind.LABELS, Kind.ROTATED), "datumaro")  # which has groups of labels, and angles


def is_in_memory(data: Any) -> bool:
    """Whether it is a `datumaro.Dataset`, a `DatasetEntity` or a pair of images and labels, and not paths."""
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    is_pair = is_pair and all(hasattr(part, "__len__") and not isinstance(part, str | bytes) for part in data)
    return is_pair or isinstance(data, DatasetEntity) or _is_datumaros(data)


def _is_datumaros(data: object) -> bool:
    return hasattr(data, "categories") and any(kind.__module__.startswith("datumaro.") for kind in type(data).__mro__)


def store(data: Any) -> Path:
    """The folder that holds the data. The same data always gives the same folder."""
    with new_entry() as staging:
        (folder := staging / "in-memory").mkdir()
        if _is_datumaros(data):
            _write_datumaros(data, folder)
        elif isinstance(data, DatasetEntity):
            _write_entities(data, folder)
        else:
            _write_pair(data[0], data[1], folder)
        digest = hashlib.sha256()
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            digest.update(os.fsencode(file.relative_to(folder)) + file_digest(file))
        entry = store_folder() / digest.hexdigest()[:16]
        keep_entry(staging, entry)
    return entry / folder.name


def _write(subsets: Subsets, schema: LabelSchemaEntity, task: TaskType, folder: Path) -> None:
    kind = kind_of(task)
    write_dataset(subsets, schema, kind, _FORMATS.get(kind, "coco"), folder)


def _write_datumaros(dataset: Any, folder: Path) -> None:
    with datumaro_warnings():
        import datumaro as dm

        items = []
        for item in dataset:
            if not isinstance(item.media, dm.Image) or not item.media.has_data:
                raise InputError(f"The Datumaro dataset's item '{item.id}' has no image. Give it one, or remove it.")
            if not hasattr(item.media, "path") or isinstance(item.media, dm.VideoFrame):  # or it would become a JPEG
                item = item.wrap(media=dm.Image.from_numpy(item.media.data, ext=".png"))
            items.append(item)
        if not items:
            raise InputError("The Datumaro dataset has no items.")
        copy = dm.Dataset.from_iterable(items, categories=dataset.categories())
        copy.export(str(folder), "datumaro", save_media=True)


def _write_entities(dataset: DatasetEntity, folder: Path) -> None:
    if isinstance(dataset, ItemDataset):
        schema, task = dataset.schema, dataset.task
    else:
        labels = dataset.get_labels(include_empty=False)
        labels = sorted(labels, key=lambda label: (len(label.id_), label.id_, label.name))
        tasks = [task for task in TASK_KINDS if {task.domain} == {label.domain for label in labels}]
        if not tasks:
            raise InputError("The DatasetEntity needs annotations, and labels that are all of one task's domain.")
        schema, task = LabelSchemaEntity.from_labels(labels), tasks[0]
    if kind_of(task) in CLIP_KINDS:
        raise InputError("A DatasetEntity of video frames can be given only to a task. Give the dataset's folder.")
    subsets: dict[str | None, list[Item]] = {}
    for name, subset in SUBSETS.items():
        own = dataset.get_subset(subset)
        if len(own) and name == "unlabeled":
            raise InputError("The DatasetEntity has unlabelled items. Give their folder as unlabeled_data_roots.")
        if len(own):
            subsets[name] = (isinstance(own, ItemDataset) and own.items()) or items_from_entities(own, schema, task)
    if sum(map(len, subsets.values())) < len(dataset):
        rest = [item for item in dataset if item.subset not in SUBSETS.values()]
        name_of_rest = "train" if subsets else None
        subsets[name_of_rest] = [*subsets.get(name_of_rest, ()), *items_from_entities(rest, schema, task)]
    _write(subsets, schema, task, folder)


def _write_pair(images: Sequence[Any], labels: Sequence[Any], folder: Path) -> None:
    if len(images) != len(labels) or not len(images):
        raise InputError(f"There are {len(images)} images and {len(labels)} labels. Give one label for each image.")
    items, entries = [], list[Any]()
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        item = image_item(np.asarray(image) if hasattr(image, "numpy") else image)
        items.append(item if isinstance(image, str | os.PathLike) else replace(item, name=f"image_{number:06d}"))
        entries.append(label if isinstance(label, Mapping) else np.asarray(label))
    try:
        if all(isinstance(entry, Mapping) for entry in entries):
            _write_objects(items, entries, folder)
        elif all(entry.ndim == 2 and entry.dtype.kind in "biu" for entry in entries):
            _write_masks(items, entries, folder)
        else:
            _write_tags(items, entries, folder)
    except InputError:
        raise
    except MALFORMED as error:
        raise InputError(
            f"The labels cannot be read: {cause_of(error)}. For each image give a class, a list of classes, "
            "a mask of whole numbers, or a dictionary with boxes and labels."
        ) from error


def _number_classes(labels: Sequence[Sequence[str | float]]) -> tuple[list[str], list[Array]]:
    """The names of the classes, which are given as text or as numbers, and each image's labels as their positions."""
    ordered = sorted({value for own in labels for value in own}, key=lambda value: (isinstance(value, str), value))
    if any(isinstance(value, float) and not value.is_integer() for value in ordered):
        raise Malformed("a class is neither text nor a whole number")
    name_of = {value: label_name(int(value) if isinstance(value, float) else value) for value in ordered}
    number = {name: position for position, name in enumerate(dict.fromkeys(name_of.values()))}
    return list(number), [np.array([number[name_of[value]] for value in own], np.int64) for own in labels]


def _write_tags(items: list[Item], entries: list[Array], folder: Path) -> None:
    if any(entry.ndim > 1 for entry in entries):
        raise Malformed("a mask has several channels or holds fractions")
    tags = [entry.ravel().tolist() for entry in entries]
    if len({len(own) for own in tags}) == 1 and len(tags[0]) > 1 and all(set(own) <= {0, 1} for own in tags):
        tags = [np.flatnonzero(own).tolist() for own in tags]  # a column for each class
    names, labels = _number_classes(tags)
    task = TaskType.ANOMALY_CLASSIFICATION if set(names) <= {NORMAL, ANOMALOUS} else TaskType.CLASSIFICATION
    labelled = [replace(item, truth=Annotations(own)) for item, own in zip(items, labels, strict=True)]
    _write({None: labelled}, build_schema(task, names, {}, {}), task, folder)


def _write_objects(items: list[Item], entries: list[Record], folder: Path) -> None:
    names, labels = _number_classes([np.asarray(entry["labels"]).ravel().tolist() for entry in entries])
    has_masks, labelled = any("masks" in entry for entry in entries), []
    for item, entry, own in zip(items, entries, labels, strict=True):
        regions = [masks.encode(_binarize_mask(mask, item)) for mask in entry.get("masks", ())] if has_masks else None
        boxes = np.asarray(entry["boxes"] if regions is None else list(map(masks.box, regions)), np.float32)
        if boxes.size != 4 * len(own):
            raise Malformed(f"{item.name} has {len(own)} labels, but not as many {'masks' if has_masks else 'boxes'}")
        crowd = np.asarray(entry["iscrowd"], bool).ravel() if "iscrowd" in entry else None
        labelled.append(replace(item, truth=Annotations(own, boxes=boxes.reshape(-1, 4), masks=regions, crowd=crowd)))
    if others := {key for entry in entries for key in entry if key not in _FIELDS and not carries_no_label(key)}:
        logger.warning("The labels' entries %s are not used.", ", ".join(sorted(others)))
    task = TaskType.INSTANCE_SEGMENTATION if has_masks else TaskType.DETECTION
    _write({None: labelled}, build_schema(task, names, {}, {}), task, folder)


def _binarize_mask(mask: ArrayLike, item: Item) -> Array:
    """A model's soft mask counts from a half."""
    values = np.asarray(mask)
    values = values[0] if values.ndim == 3 and len(values) == 1 else values
    if values.shape != (item.height, item.width) or not np.all(values >= 0):
        raise Malformed(f"a mask of {item.name} is not of its size, or has values below 0")
    return values > values.max(initial=1) / 2 if values.dtype.kind == "f" else values > 0


def _write_masks(items: list[Item], index_maps: list[Array], folder: Path) -> None:
    """Without a file of names, so that the values mean what they mean in mask files."""
    if any(each.min() < -1 or each.max() > 255 for each in index_maps):
        raise Malformed("a mask has values outside 0 to 255")
    masked = [replace(item, index_map=own.astype(np.int16).copy) for item, own in zip(items, index_maps, strict=True)]
    _write({None: masked}, LabelSchemaEntity(), TaskType.SEGMENTATION, folder)
    (folder / "dataset_meta.json").unlink()
