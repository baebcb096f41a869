"""LabelMe: the desktop tool's JSON and the web tool's XML, one file for each image."""

import base64
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import cv2
import numpy as np

from otx.api.entities.shapes.keypoints import HIDDEN, VISIBLE
from otx.api.entities.task_type import TaskType
from otx.data import documents, files
from otx.data.checks.problems import Findings, Malformed
from otx.data.documents import Record, is_set, label_name, other_fields, read_json, stated_size, text_of
from otx.data.files import files_under, find_subfolder
from otx.data.index_maps import read_mask_values
from otx.data.records import IGNORE_LABEL, SHAPE_KINDS, Contents, Format, Kind, Part, Sample, Shape
from otx.data.shapes import attach_poses, box_shape, build_pose, join_parts
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import bounds, ellipse_outline

_SUFFIXES = {".json", ".xml"}
_MARK = r'"shapes"\s*:|<imagesize>|<pt>|<segm>'
_FIELDS = {"label", "points", "group_id", "shape_type", "mask", "difficult", "direction", "flags"}
_XML_FIELDS = {"name", "deleted", "verified", "type", "polygon", "segm", "parts"}


def find(folder: Path, kind: Kind | None) -> list[Part]:
    homes = documents.find_sidecars(folder, ("Annotations", "labels", "json"), _SUFFIXES, _MARK)
    return files.pair_parts(*homes, partial(_read, folder)) if homes else []


def _read(folder: Path, images: Path, labels: Path | None, findings: Findings, task: TaskType | None) -> Contents:
    annotations, mask_folder = find_subfolder(folder, "Annotations"), find_subfolder(folder, "Masks") or folder

    def describe(sample: Sample, findings: Findings) -> None:
        if sample.origin.suffix.lower() == ".json":
            _describe_json(sample, findings)
        else:
            _describe_xml(sample, mask_folder / sample.origin.parent.relative_to(annotations or folder), findings)

    pairs = documents.pair_sidecars(images, list(files_under(labels, _SUFFIXES)), labels, _MARK, findings)
    return Contents(_keep_labelled(files.read_samples(pairs, describe, findings), findings))


def _keep_labelled(samples: Iterable[Sample], findings: Findings) -> Iterator[Sample]:
    """LabelMe saves a file for each image that was looked at, so one without a file is not yet labelled."""
    for sample in samples:
        if sample.origin is sample.image:
            findings.warn(sample.image, "image not yet labelled", "It has no annotation file; left out.")
        elif IGNORE_LABEL in sample.tags:
            findings.use(sample.origin)
            findings.warn(sample.image, "image flagged to ignore", f"It has the flag {IGNORE_LABEL}; left out.")
        else:
            yield sample


def _describe_json(sample: Sample, findings: Findings) -> None:
    document = read_json(sample.origin)
    sample.size = stated_size(document.get("imageHeight"), document.get("imageWidth"))
    sample.tags = [label_name(name) for name, flag in (document.get("flags") or {}).items() if flag is True]
    grouped, points = [], defaultdict(list)
    for position, entry in enumerate(document["shapes"], 1):
        with findings.parsing(sample.origin, f"Shape {position}"):
            fields, group = entry | (entry.get("flags") or {}), entry.get("group_id")
            if entry.get("shape_type") == "point" and group is not None:
                ((x, y),), score = entry["points"], HIDDEN if is_set(fields.pop("occluded", None)) else VISIBLE
                points[group].append((label_name(entry["label"]), float(x), float(y), score))
            elif shape := _read_json_shape(entry, sample.size):
                grouped.append((group, shape._replace(crowd=is_set(entry.get("difficult")))))
            else:
                findings.skip(sample.origin, entry["shape_type"])
            findings.skip(sample.origin, *other_fields(fields, _FIELDS))
    grouped += [(group, Shape("", pose=build_pose(own))) for group, own in points.items()]
    sample.shapes = join_parts(attach_poses(grouped))


def _read_json_shape(entry: Record, size: tuple[int, int] | None) -> Shape | None:
    name, form = label_name(entry["label"]), entry.get("shape_type") or "polygon"
    points = np.array(entry["points"], np.float64).reshape(-1, 2)
    if form in ("polygon", "rotation", "oriented_rectangle"):
        return Shape(name, polygons=[points], rotated=form != "polygon")
    if form == "rectangle":  # drawn from any corner
        return Shape(name, bounds(points).tolist())
    if form == "circle":
        radius = math.dist(points[0], points[1])
        return Shape(name, polygons=[ellipse_outline([*points[0] - radius, *points[0] + radius])])
    if form == "mask" and size:
        window = cv2.imdecode(np.frombuffer(base64.b64decode(entry["mask"]) or b"0", np.uint8), cv2.IMREAD_GRAYSCALE)
        if window is None:
            raise Malformed("its mask is not an image")
        return Shape(name, mask=masks.encode_window(window, int(points[0, 0]), int(points[0, 1]), *size))
    return None


def _describe_xml(sample: Sample, mask_folder: Path, findings: Findings) -> None:
    root = documents.read_xml(sample.origin)
    sample.size = stated_size(*(root.findtext(f"imagesize/{side}", "").strip() for side in ("nrows", "ncols")))
    for position, element in enumerate(root.findall("object"), 1):
        if element.findtext("deleted", "").strip() == "1":
            continue
        with findings.parsing(sample.origin, f"Object {position}"):
            name = label_name(element.findtext("name"))
            findings.skip(sample.origin, *other_fields(element, _XML_FIELDS))
            if element.find("segm") is not None:
                findings.use(mask := mask_folder / Path(text_of(element, "segm/mask")).name)
                sample.shapes.append(Shape(name, mask=masks.encode(read_mask_values(mask))))
            else:
                points = [[float(text_of(point, axis)) for axis in "xy"] for point in element.findall("polygon/pt")]
                rotation = re.search(r"\brotation=([-\d.]+)", element.findtext("attributes", ""))  # from CVAT
                if points and _is_box(element) and (rotation or all(map(_is_box, root.findall("object")))):
                    degrees = float(rotation[1]) if rotation else 0
                    sample.shapes.append(box_shape(name, bounds(np.array(points)).tolist(), degrees))
                else:
                    sample.shapes.append(Shape(name, polygons=[points] if points else []))


def _is_box(element: Element) -> bool:
    return element.findtext("type", "").strip() == "bounding_box"


FORMAT = Format("label_me", SHAPE_KINDS | {Kind.LABELS}, find, companions="(^|/)scribbles/")
