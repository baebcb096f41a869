"""COCO JSON: instances, keypoints, panoptic and stuff segments, and whole-image labels."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from otx.api.entities.shapes.keypoints import Skeleton
from otx.api.entities.task_type import TaskType
from otx.data import documents
from otx.data.checks.problems import MALFORMED, Findings, Malformed
from otx.data.documents import Record, is_set, label_name, mentions, other_fields, read_json, stated_size
from otx.data.files import IMAGE_FOLDERS, ImageFinder, files_in, find_subfolder, subset_in, subset_named
from otx.data.index_maps import IGNORED_NAME, read_mask_values
from otx.data.records import SHAPE_KINDS, TASK_KINDS, UNNAMED_CLASS, Contents, Format, Kind, Legend, Part, Sample, Shape
from otx.data.shapes import box_from_origin, box_shape, read_pose, read_skeleton
from otx.runtime.geometry import masks
from otx.runtime.items import Array, Rle

Id = int | str | None
Names = dict[Id, str]  # of the categories
SkeletonFinder = Callable[[Id, int], Skeleton]  # by category and number of points

# The file prefixes to look for, in order of preference. "" stands for any other name.
_PURPOSES = "instances|panoptic|stuff|labels|person_keypoints|captions|image_info"
_FOR_OBJECTS = ("instances", "", "panoptic", "person_keypoints", "stuff")
_PREFERRED = {
    None: (*_FOR_OBJECTS, "labels"),
    Kind.LABELS: ("labels",),
    Kind.KEYPOINTS: ("person_keypoints", "", "instances"),
    Kind.PIXELS: ("panoptic", "stuff", "instances", ""),
}
_FIELDS = {"id", "image_id", "category_id", "bbox", "segmentation", "iscrowd", "area", "attributes"}
_FIELDS |= {"keypoints", "num_keypoints"}
_WITHOUT_OUTLINES = (None, Kind.BOXES, Kind.KEYPOINTS)
_SOME_OUTLINE = (np.zeros(6, np.float32),)
_MORE_THAN_BOXES = r'"(segmentation|keypoints)"\s*:\s*(\[\s*[^\s\]]|\{)|"rotation"'
_IMAGE_FIELDS = {"id", "file_name", "height", "width", "split", "subset"}
_TASKS = {"panoptic": TaskType.SEGMENTATION, "stuff": TaskType.SEGMENTATION, "labels": TaskType.CLASSIFICATION}


class _Row(NamedTuple):
    """An annotation, in a tenth of the memory that its dictionary takes."""

    id: Id
    image: Id
    category: Id
    box: Any
    segmentation: Any
    crowd: object
    rotation: float | str = 0
    keypoints: Sequence[float] = ()
    area: float | None = None


def find(folder: Path, kind: Kind | None) -> list[Part]:
    files = files_in(find_subfolder(folder, "annotations"), {".json"}) or files_in(folder, {".json"})
    if folder.name.lower() == "annotations":
        return []
    pattern = r'"images"\s*:\s*\[\s*\{|"category_id"'
    for purpose in _PREFERRED.get(kind, _FOR_OBJECTS):
        named = [file for file in files if _purpose(file) == purpose]
        # A file that its name gives away is taken unopened, so that a damaged one is reported.
        sure = [file for file in named if re.search(r"^(instances|panoptic)_|coco\.json$", file.name.lower())]
        if found := sure or documents.find_matching_files(named, pattern):
            return [part(folder, file) for file in found]
    return []


def part(folder: Path, file: Path) -> Part:
    subset, task = subset_in(file.stem), _TASKS.get(_purpose(file))
    if task is None and subset != "test" and mentions(file, '"bbox"') and not mentions(file, _MORE_THAN_BOXES):
        task = TaskType.DETECTION  # spares parsing a large file only to learn its task
    return Part(file, subset, partial(_read, folder, file), task)


def _purpose(file: Path) -> str:
    match = re.match(f"({_PURPOSES})_", file.name.lower())
    return match[1] if match else ""


def _read(folder: Path, file: Path, findings: Findings, task: TaskType | None) -> Contents:
    kind = TASK_KINDS[task] if task else None
    document = read_json(file, partial(_compact_entry, kind, partial(findings.skip, file)))
    if not isinstance(document, dict):
        raise Malformed("it is a list, as a model's results are, and not a dataset with images and categories")
    categories = document["categories"]
    by_id = {_key(category["id"]): category for category in categories}
    names = {key: label_name(by_id[key]["name"]) for key in sorted(by_id, key=lambda key: (isinstance(key, str), key))}
    if any(category["name"] != by_id[_key(category["id"])]["name"] for category in categories):
        raise Malformed("two categories have the same id")
    rows: dict[Id, list[Any]] = defaultdict(list)
    for row in document.pop("annotations", None) or ():
        rows[_key(row.image if isinstance(row, _Row) else row["image_id"])].append(row)
    if rows and all(_is_crowd_mask(row) for listed in rows.values() for row in listed):
        # Datumaro, too, marks each mask as a crowd. A set of nothing but crowds would hold nothing to learn.
        rows.update({key: [row._replace(crowd=0) for row in listed] for key, listed in rows.items()})
    used = set(map(_key, {row.category for listed in rows.values() for row in listed if isinstance(row, _Row)}))
    if not names and used == {None}:  # VIA names no classes
        names[None] = UNNAMED_CLASS
    # Roboflow lists the project as a category, the parent of the real ones.
    parents = {category.get("supercategory") for category in categories}
    projects = {_key(c["id"]) for c in categories if c.get("supercategory") == "none" and c["name"] in parents}
    labels = [name for key, name in names.items() if key in used or key not in projects]
    findings.skip(file, *("supercategory" for _ in parents - {None, "", "none", *names.values()}))
    documents.check_one_subset(image.get("split") or image.get("subset") for image in document["images"])

    @cache
    def skeleton_of(key: Id, count: int) -> Skeleton:
        category = by_id.get(_key(key), {})
        return read_skeleton(category, category.get("keypoints"), len(category.get("keypoints") or ()) or count)

    is_of_points = _purpose(file) == "person_keypoints" or any(category.get("keypoints") for category in categories)
    kind = kind or (Kind.KEYPOINTS if is_of_points else Kind.BOXES)  # stray points set no task
    add = partial(_add, names, skeleton_of, kind, findings)
    return Contents(_read_samples(folder, file, document["images"], rows, add, findings), labels)


def _is_crowd_mask(row: object) -> bool:
    return isinstance(row, _Row) and is_set(row.crowd) and isinstance(row.segmentation, dict)


def _read_samples(
    folder: Path, file: Path, images: Any, rows: dict[Any, Any], add: Callable[..., None], findings: Findings
) -> Iterator[Sample]:
    own = re.sub(f"^({_PURPOSES})_", "", file.stem)
    subset = None if subset_named(folder.name) else subset_in(file.stem)
    homes = find_subfolder(find_subfolder(folder, *IMAGE_FOLDERS), own), find_subfolder(folder, own)
    finder, seen = ImageFinder(folder, subset, findings, *homes), set()
    for position, image in enumerate(images, 1):
        with findings.parsing(file, f"Image {position}"):
            key = _key(image["id"])
            if key in seen:
                raise Malformed(f"its id {key} is used twice")
            seen.add(key)
            listed = rows.pop(key, ())
            findings.skip(file, *other_fields(image, _IMAGE_FIELDS))
            if path := finder.find(image["file_name"], file):
                sample = Sample(path, file, stated_size(image.get("height"), image.get("width")))
                for row in listed:
                    add(sample, row)
                yield sample
    for key, listed in rows.items():
        message = f"{len(listed)} annotations name the image id {key}, which the file does not list; dropped."
        findings.warn(file, "annotation without an image", message)


def _add(
    names: Names, skeleton_of: SkeletonFinder, kind: Kind, findings: Findings, sample: Sample, row: _Row | Record
) -> None:
    try:
        if not isinstance(row, _Row):
            findings.use(_add_panoptic(sample, row, names, kind))
        elif (name := names.get(row.category) or names.get(_key(row.category))) is None:
            if row.category is None:
                raise Malformed("it has no class, since it lacks a category_id")
            raise Malformed(f"its category_id {row.category} is not among the categories")
        elif row.keypoints and (kind is Kind.KEYPOINTS if row.box else row.segmentation or any(row.keypoints)):
            skeleton, area = skeleton_of(row.category, len(row.keypoints) // 3), max(float(row.area or 0), 0)
            sample.shapes.append(_read_shape(name, row)._replace(pose=read_pose(skeleton, row.keypoints, area=area)))
        elif row.box or row.segmentation:
            sample.shapes.append(_read_shape(name, row))
        elif kind is Kind.LABELS:
            sample.tags.append(name)
        else:
            message = f"In {sample.image.name}, annotation {row.id} has neither a box nor a mask; dropped."
            findings.warn(sample.origin, "empty box", message)
    except MALFORMED:  # entering the context for each of a million good rows would be slow
        with findings.parsing(sample.origin, f"Annotation {getattr(row, 'id', '')} of {sample.image.name}"):
            raise


def _read_shape(name: str, row: _Row) -> Shape:
    if row.box and len(row.box) != 4:
        raise Malformed(f"its bbox {list(row.box)} is not x, y, width, height")
    box, crowd = box_from_origin(*map(float, row.box)) if row.box else None, is_set(row.crowd)
    if box and row.rotation and not row.segmentation:
        return box_shape(name, box, float(row.rotation), crowd)
    if isinstance(row.segmentation, dict):
        return Shape(name, box, mask=parse_rle(row.segmentation["counts"], *row.segmentation["size"]), crowd=crowd)
    return Shape(name, box, _read_polygons(row.segmentation) if row.segmentation else (), crowd=crowd)


def _read_polygons(segmentation: Any) -> list[Array]:
    parts = [segmentation] if np.isscalar(segmentation[0]) else segmentation
    polygons = [np.asarray(part, np.float32) for part in parts if len(part)]
    if any(polygon.size % 2 for polygon in polygons):
        raise Malformed("a polygon has an odd number of coordinates")
    return [polygon for polygon in polygons if polygon.size > 4]  # some tools repeat a box as two corners


def parse_rle(counts: str | list[int], height: float, width: float) -> Rle:
    """Compressed or uncompressed RLE. The C library trusts its input, so check that the runs fill the image."""
    height, width = int(height), int(width)
    runs = masks.runs({"counts": counts}) if isinstance(counts, str) else np.array(counts, np.int64)
    if runs.ndim != 1 or runs.min() < 0 or runs.sum() != height * width or min(height, width) <= 0:
        raise Malformed(f"its RLE does not cover {width} x {height} pixels")
    return masks.from_runs(runs.tolist(), height, width)


def _add_panoptic(sample: Sample, row: Record, names: Names, kind: Kind) -> Path:
    file = sample.origin.with_suffix("") / Path(row["file_name"]).name
    # A segment's id is red + 256 green + 65536 blue.
    segments = {int.from_bytes(int(s["id"]).to_bytes(3, "little")): s for s in row["segments_info"]}
    classes = {colour: names[_key(segment["category_id"])] for colour, segment in segments.items()}
    if kind is Kind.PIXELS:
        sample.mask, sample.legend = file, Legend(colours={0: IGNORED_NAME} | classes)
        return file
    values = read_mask_values(file)
    for colour, segment in segments.items():
        crowd = is_set(segment.get("iscrowd"))
        sample.shapes.append(Shape(classes[colour], mask=masks.encode(values == colour), crowd=crowd))
    return file


def _compact_entry(kind: Kind | None, skip: Callable[..., None], entry: Record) -> object:
    if "image_id" not in entry or "segments_info" in entry or "file_name" in entry:
        return entry
    if not entry.keys() <= _FIELDS:
        skip(*other_fields(entry, _FIELDS))
    box, segmentation = entry.get("bbox"), entry.get("segmentation")
    if segmentation and kind is Kind.KEYPOINTS:
        skip(*other_fields({"segmentation": segmentation}, set()))
    if segmentation and isinstance(segmentation, list):
        try:  # with a box present, keeping one point is enough to record that there was an outline
            is_plain = box and isinstance(segmentation[0], list) and len(segmentation[0]) > 4
            segmentation = _SOME_OUTLINE if is_plain and kind in _WITHOUT_OUTLINES else _read_polygons(segmentation)
        except MALFORMED:
            segmentation = tuple(segmentation)  # reported with its image later
    box = tuple(box) if isinstance(box, list) else box
    crowd, rotation = entry.get("iscrowd"), 0
    if isinstance(attributes := entry.get("attributes"), dict):
        rotation = attributes.get("rotation") or 0
        skip(*other_fields(attributes, {"rotation"}))
        if "occluded" in attributes and isinstance(segmentation, dict):
            crowd = 0  # CVAT, which alone writes `occluded`, calls every brush mask a crowd
    points = entry.get("keypoints") or ()
    if points and box and kind not in (None, Kind.KEYPOINTS):
        skip(*other_fields({"keypoints": points}, set()))
        points = ()
    ids = entry.get("id"), entry["image_id"], entry.get("category_id")
    return _Row(*ids, box, segmentation or None, crowd, rotation, points, entry.get("area") if points else None)


def _key(identifier: Id) -> Id:
    """7, 7.0 and "7" are one id."""
    return int(identifier) if isinstance(identifier, str) and identifier.isdecimal() else identifier


FORMAT = Format("coco", SHAPE_KINDS | {Kind.LABELS}, find)
