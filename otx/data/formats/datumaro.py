"""Datumaro's own JSON, the one format here that declares label groups and hierarchies."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from otx.api.entities.task_type import TaskType
from otx.data.checks.problems import Findings, Malformed
from otx.data.documents import Record, find_matching_files, is_set, label_name, other_fields, read_json, stated_size
from otx.data.files import ImageFinder, files_in, find_subfolder, subset_in
from otx.data.formats.coco import parse_rle
from otx.data.records import SHAPE_KINDS, Contents, Format, Kind, Part, Sample, Shape
from otx.data.shapes import box_from_centre, box_from_origin, box_shape, rotate_outline
from otx.runtime.geometry.rectangles import box_outline, ellipse_outline

_FIELDS = {"is_crowd", "difficult", "rotation"}


def find(folder: Path, kind: Kind | None) -> list[Part]:
    files = files_in(find_subfolder(folder, "annotations"), {".json"})
    found = find_matching_files(files, r'"dm_format_version"|"categories"\s*:\s*\{|"label_id"')
    return [Part(file, subset_in(file.stem), partial(_read, folder, file)) for file in found]


def _read(folder: Path, file: Path, findings: Findings, task: TaskType | None) -> Contents:
    document = read_json(file)
    categories = document["categories"]["label"]
    names = [label_name(label["name"]) for label in categories["labels"]]
    parents = {label_name(c["name"]): label_name(c["parent"]) for c in categories["labels"] if c.get("parent")}
    groups: dict[str, list[str]] = {}
    for group in categories.get("label_groups") or ():
        members = [label_name(name) for name in group["labels"]]
        if undeclared := [name for name in members if name not in names]:
            raise Malformed(f"the group '{group['name']}' holds '{undeclared[0]}', which is not among the labels")
        if str(group.get("group_type", "exclusive")).lower() == "exclusive" and len(members) > 1:
            groups[group["name"] if group["name"] not in groups else f"{group['name']} {len(groups)}"] = members
        else:
            groups |= {f"{group['name']}___{name}": [name] for name in members}
    home = find_subfolder(find_subfolder(folder, "images"), file.stem)
    finder = ImageFinder(folder, subset_in(file.stem), findings, home)
    return Contents(_read_items(file, document["items"], names, finder), names, groups, parents)


def _read_items(file: Path, items: list[Record], names: list[str], finder: ImageFinder) -> Iterator[Sample]:
    for position, item in enumerate(items, 1):
        with finder.findings.parsing(file, f"Item {position}"):
            image = item.get("image") or item.get("media") or {}
            if path := finder.find(image.get("path") or str(item["id"]), file):
                sample = Sample(path, file, stated_size(*image.get("size") or (0, 0)))
                finder.findings.skip(file, *other_fields(item.get("attr") or {}, {"frame"}))
                for annotation in item.get("annotations") or ():
                    _add(sample, annotation, names, finder.findings)
                yield sample


def _add(sample: Sample, annotation: Record, names: list[str], findings: Findings) -> None:
    form, number = annotation["type"], annotation.get("label_id")
    if number is None or form not in ("label", "bbox", "rotated_bbox", "polygon", "ellipse", "mask"):
        findings.skip(sample.origin, form + " without a label" * (number is None))
        return
    if not 0 <= int(number) < len(names):
        raise Malformed(f"its label_id {number} is not among the {len(names)} labels")
    name, attributes = names[int(number)], annotation.get("attributes") or {}
    findings.skip(sample.origin, *other_fields(attributes, _FIELDS))
    shape = Shape(name, crowd=is_set(attributes.get("is_crowd")) or is_set(attributes.get("difficult")))
    angle = float(attributes.get("rotation") or 0)
    if form == "label":
        sample.tags.append(name)
    elif form == "mask":
        sample.shapes.append(shape._replace(mask=parse_rle(annotation["rle"]["counts"], *annotation["rle"]["size"])))
    elif form == "bbox":
        sample.shapes.append(box_shape(name, box_from_origin(*map(float, annotation["bbox"])), angle, shape.crowd))
    elif form == "rotated_bbox" and len(values := annotation.get("bbox") or annotation["points"]) == 5:
        outline = rotate_outline(box_outline(box_from_centre(*map(float, values[:4]))), float(values[4]))
        sample.shapes.append(shape._replace(polygons=[outline], rotated=True))
    else:
        points = np.array(annotation["points"], np.float64).reshape(-1, 2)
        outline = rotate_outline(ellipse_outline(points.ravel().tolist()), angle) if form == "ellipse" else points
        sample.shapes.append(shape._replace(polygons=[outline], rotated=form == "rotated_bbox"))


FORMAT = Format("datumaro", SHAPE_KINDS | {Kind.LABELS}, find)
