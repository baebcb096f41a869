"""Items to Datumaro's writers."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError
from otx.data.formats.bridge import datumaro_warnings
from otx.data.index_maps import BACKGROUND_NAME, IGNORED_NAME
from otx.data.labels import label_names
from otx.data.records import Kind
from otx.data.writers.images import check_file_names, image_file, unique_stems
from otx.data.writers.labelling_tools import Record, upright_box
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import box_outline
from otx.runtime.items import IGNORED, Array, Item, Rle

_OWN_FORMATS = ("datumaro", "datumaro_binary")
_WITH_LEGEND = ("voc", "camvid", "cityscapes", "kitti_segmentation")
CROWD_FLAGS = dict.fromkeys(_OWN_FORMATS, "is_crowd") | {"voc_detection": "difficult", "dota": "difficulty"}


def export(
    subsets: Mapping[str | None, Sequence[Item]], schema: LabelSchemaEntity, kind: Kind, exporter: str, folder: Path
) -> None:
    """Write with one of Datumaro's exporters. Its warnings are dropped: reading the result back shows more."""
    listed = [(subset, item) for subset, items in subsets.items() for item in items]
    names, keeps_spaces = label_names(schema), exporter in _OWN_FORMATS  # lists of images are split at spaces or commas
    stems = [stem for items in subsets.values() for stem in unique_stems(items, names, keeps_spaces)]
    if len(set(map(str.casefold, stems))) < len(stems):  # some formats have one folder for all subsets
        stems = [f"{subset}_{stem}" for (subset, _), stem in zip(listed, stems, strict=True)]
    if exporter == "voc_classification":
        check_file_names(names)
    with datumaro_warnings(), tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        import datumaro as dm

        entries = []
        for (subset, item), stem in zip(listed, stems, strict=True):
            suffix, content = image_file(item, keeps_exif=False)
            (file := Path(scratch, stem + suffix)).write_bytes(content)
            media = dm.Image.from_file(str(file), size=(item.height, item.width))
            annotations = list(_build_annotations(dm, item, kind, exporter, len(names)))
            entries.append(dm.DatasetItem(stem, subset=subset or "default", media=media, annotations=annotations))
        options = {"label_map": "source"} if exporter.startswith(_WITH_LEGEND) else {}
        try:
            dataset = dm.Dataset.from_iterable(entries, categories=_build_categories(dm, schema, kind, exporter))
            dataset.export(str(folder), exporter, save_media=True, **options)
        except (dm.errors.DatumaroError, ValueError, LookupError, AssertionError) as error:
            raise InputError(f"Datumaro cannot write this data as {exporter}. Choose coco or datumaro.") from error


def _has_background(kind: Kind, exporter: str) -> bool:
    """Whether the labels start with the background, as those of masks in image files do."""
    return kind.has_background or exporter == "voc_instance_segmentation"


def _build_categories(dm: ModuleType, schema: LabelSchemaEntity, kind: Kind, exporter: str) -> dict[object, object]:
    labels = dm.LabelCategories()
    if _has_background(kind, exporter):
        for name in (BACKGROUND_NAME, *label_names(schema), IGNORED_NAME):
            labels.add(name)
        return {dm.AnnotationType.label: labels, dm.AnnotationType.mask: dm.MaskCategories.generate(len(labels))}
    for label in schema.get_labels(include_empty=False):
        parent = schema.get_parent(label)
        labels.add(label.name, parent.name if parent else "")
    for group in schema.get_groups() if len(schema.get_groups()) > 1 else ():
        members = [label.name for label in group.labels]
        labels.add_label_group(group.name, members, dm.components.annotation.GroupType.EXCLUSIVE)
    return {dm.AnnotationType.label: labels}


def _build_annotations(dm: ModuleType, item: Item, kind: Kind, exporter: str, classes: int) -> Iterator[object]:
    truth = item.truth
    if kind is Kind.PIXELS or (_has_background(kind, exporter) and not len(truth)):  # or it would have no mask file
        index_map = item.index_map() if item.index_map else np.zeros((item.height, item.width), np.int16)
        for index in np.unique(index_map).tolist():
            yield _build_mask(dm, masks.encode(index_map == index), label=classes + 1 if index == IGNORED else index)
        return
    for row, label in enumerate(truth.labels.tolist()):
        if truth.boxes is None:
            yield dm.Label(label)
            continue
        facts: Record = {"label": label + _has_background(kind, exporter), "id": row + 1}
        if truth.is_crowd[row]:
            facts["attributes"] = {CROWD_FLAGS[exporter]: 1 if exporter == "dota" else True}
        x1, y1, x2, y2 = truth.boxes[row].tolist()
        if kind is Kind.ROTATED:
            corners = box_outline((x1, y1, x2, y2)) if truth.corners is None else truth.corners[row]
            yield _build_rotated_box(dm, corners, exporter, facts)
            continue
        if kind is Kind.INSTANCES and truth.masks:
            yield _build_mask(dm, truth.masks[row], **facts)
        if kind is Kind.BOXES or exporter == "voc_instance_segmentation":
            yield dm.Bbox(x1, y1, x2 - x1, y2 - y1, **facts)


def _build_mask(dm: ModuleType, mask: Rle, **facts: object) -> object:
    return dm.RleMask({"size": mask["size"], "counts": mask["counts"].encode()}, **facts)


def _build_rotated_box(dm: ModuleType, corners: Array, exporter: str, facts: Record) -> object:
    x, y, width, height, degrees = upright_box(corners)
    if exporter == "dota":
        return dm.components.annotation.RotatedBbox(x + width / 2, y + height / 2, width, height, degrees, **facts)
    attributes = facts.get("attributes", {}) | {"rotation": degrees}  # as CVAT does
    return dm.Bbox(x, y, width, height, **facts | {"attributes": attributes})
