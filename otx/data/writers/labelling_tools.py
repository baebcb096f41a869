"""COCO, YOLO, CVAT, LabelMe and Label Studio files, for converted datasets and for pre-labels.

Datumaro's writers mark each mask as a crowd in COCO, hold only boxes in YOLO, and mix the subsets' images in CVAT.
For LabelMe they write a picture of the whole image for each object.
"""

import base64
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import cv2
import numpy as np
import yaml

from otx.api.entities.shapes.keypoints import Skeleton
from otx.api.errors import InputError
from otx.data.label_studio import BRUSH, CHOICES, CONFIG_FILE, KEYPOINTS, RECTANGLE, LabelConfig
from otx.data.shapes import describe_skeleton, skeletons_by_label, to_triples
from otx.runtime.geometry import masks
from otx.runtime.geometry.iou import mask_iou, nms
from otx.runtime.geometry.rectangles import box_outline
from otx.runtime.items import Annotations, Array, Pose
from otx.runtime.kinds import BOXES

Record = dict[str, Any]  # an item of predictions.json
Records = Mapping[str | None, Sequence[Record]]  # by subset; None for images that are not divided
_SAME_OBJECT = 0.8  # IoU


def image_folder(format_name: str, subset: str | None) -> str:
    """Where the files of a format expect the images."""
    return f"images/{subset or 'default'}" if subset or format_name == "coco" else "images"


def class_masks(index_map: Array, labels: Sequence[str]) -> list[Record]:
    """An annotation for each class of a semantic mask. The labels start with the background."""
    present = np.unique(index_map[index_map > 0])
    drawn = [masks.encode(index_map == index) for index in present]
    boxes = BOXES.to_records(Annotations(present, boxes=BOXES.to_column([masks.box(mask) for mask in drawn])))
    rows = zip(present, drawn, boxes, strict=True)
    return [{"label": labels[index], "segmentation": mask, "bbox": box} for index, mask, box in rows]


def drop_rivals(record: Record) -> list[Record]:
    """Two labels on the same pixels are one object, and in a labelling tool the better would hide the other."""
    entries, size = record["annotations"], (record["height"], record["width"])
    if not any("bbox" in entry for entry in entries):
        return entries
    outlines = (entry.get("polygon") or BOXES.outline(entry) for entry in entries)
    regions = [
        e.get("segmentation") or masks.from_polygons([own], *size) for e, own in zip(entries, outlines, strict=True)
    ]
    objects = Annotations(np.zeros(len(entries), int), boxes=np.stack(list(map(masks.box, regions))), masks=regions)
    return [entries[row] for row in nms(objects, mask_iou, _SAME_OBJECT)]


def upright_box(corners: object) -> tuple[float, float, float, float, float]:
    """A rotated box as x, y, width and height before turning, and the degrees that it is turned by."""
    corners = np.array(corners, np.float64)
    along, across = corners[1] - corners[0], corners[2] - corners[1]
    width, height = float(np.hypot(*along)), float(np.hypot(*across))
    x, y = (corners.mean(0) - (width / 2, height / 2)).tolist()
    return x, y, width, height, float(np.degrees(np.arctan2(along[1], along[0])) % 360)


def _list_entries(subsets: Records) -> list[Record]:
    return [entry for records in subsets.values() for record in records for entry in record["annotations"]]


def _select_points(entry: Record, skeleton: Skeleton) -> Array:
    return entry["keypoints"].pose.select(skeleton.names).astype(float).round(3)


def _encode_coco(subsets: Records, labels: Sequence[str]) -> dict[str, bytes]:
    entries = _list_entries(subsets)
    skeletons = skeletons_by_label(entries)
    kind = "labels" if any("bbox" not in entry for entry in entries) else "instances"
    prefix = f"annotations/{'person_keypoints' if skeletons else kind}"
    return {f"{prefix}_{name or 'default'}.json": _coco_file(own, labels, skeletons) for name, own in subsets.items()}


def _coco_file(records: Sequence[Record], labels: Sequence[str], skeletons: Mapping[str, Skeleton]) -> bytes:
    images, annotations, ids = [], list[Record](), {label: number for number, label in enumerate(labels, 1)}
    for number, record in enumerate(records, 1):
        images.append(
            {"id": number, "file_name": record["image"], "width": record["width"], "height": record["height"]}
        )
        for entry in record["annotations"]:
            row: Record = {"id": len(annotations) + 1, "image_id": number, "category_id": ids[entry["label"]]}
            row |= {key: entry[key] for key in ("score", "bbox", "segmentation") if key in entry}
            if "polygon" in entry:
                row["segmentation"] = [np.ravel(entry["polygon"]).tolist()]
            if "bbox" in entry:
                area = masks.area(entry["segmentation"]) if "segmentation" in entry else np.prod(entry["bbox"][2:])
                row |= {"area": float(area), "iscrowd": entry.get("iscrowd", 0)}
                row.setdefault("segmentation", [])
            if skeleton := skeletons.get(entry["label"]):
                pose, points = entry["keypoints"].pose, to_triples(_select_points(entry, skeleton))
                row |= {"keypoints": points, "num_keypoints": len(pose.labelled_names)}
                row["area"] = pose.area or row["area"]
            annotations.append(row)
    stated = {name: {"keypoints": own.names} | describe_skeleton(own, "sigmas") for name, own in skeletons.items()}
    categories = [{"id": number, "name": label} | stated.get(label, {}) for label, number in ids.items()]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return json.dumps(content).encode()


def _encode_yolo(subsets: Records, labels: Sequence[str]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    skeleton = Skeleton.merge(skeletons_by_label(_list_entries(subsets)).values())  # YOLO has one for all classes
    for subset, record in ((subset, record) for subset, records in subsets.items() for record in records):
        name = str(PurePosixPath("labels", subset or "", record["image"]).with_suffix(".txt"))
        if name in files:
            raise InputError(
                f"{record['image']}: another image has its stem, which YOLO cannot tell apart. Rename one."
            )
        sides = np.array([record["width"], record["height"]])
        files[name] = "".join(
            f"{labels.index(entry['label'])} {' '.join(f'{value:.6f}' for value in (points / sides).ravel())}"
            f"{_yolo_keypoints(entry, skeleton, sides)}\n"
            for entry in record["annotations"]
            for points in _yolo_shapes(entry)
        ).encode()
    # Ultralytics demands `train` and `val`, and would take a `path` of "." for the current folder.
    folders = {subset or "train": image_folder("yolo", subset) for subset in subsets}
    first = next(iter(folders.values()))
    settings: Record = {"train": first, "val": first} | folders | {"names": dict(enumerate(labels))}
    if names := skeleton.names:
        settings |= {"kpt_shape": [len(names), 3], "kpt_names": {number: [*names] for number in range(len(labels))}}
        settings |= describe_skeleton(skeleton, "kpt_oks_sigmas")
    return files | {"data.yaml": yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode()}


def _yolo_keypoints(entry: Record, skeleton: Skeleton, sides: Array) -> str:
    values = to_triples(_select_points(entry, skeleton) / (*sides, 1)) if skeleton.names else ()
    return "".join(f" {round(value, 6)}" for value in values)


def _yolo_shapes(entry: Record) -> Iterator[object]:
    if "segmentation" in entry:
        for outline in masks.outlines(entry["segmentation"]):
            # An outline runs through the pixels' centres, so that of a part one pixel wide would enclose nothing.
            low, high = outline.min(axis=0), outline.max(axis=0)
            yield outline + 0.5 if cv2.contourArea(outline) > 1 else box_outline((*low, *high + 1))
    elif "polygon" in entry:
        yield np.array(entry["polygon"])
    else:
        x, y, width, height = entry["bbox"]
        yield np.array([[x + width / 2, y + height / 2], [width, height]])


def _encode_cvat(subsets: Records, labels: Sequence[str]) -> dict[str, bytes]:
    add, root = ElementTree.SubElement, ElementTree.Element("annotations")
    add(root, "version").text = "1.1"
    meta = add(add(root, "meta"), "task" if None in subsets else "project")
    if None in subsets:
        add(meta, "subset").text = "default"
    else:
        add(meta, "subsets").text = "\n".join(map(str, subsets))
        tasks = add(meta, "tasks")
        for subset in subsets:
            add(add(tasks, "task"), "subset").text = subset
    skeletons = skeletons_by_label(_list_entries(subsets))
    declared = add(meta, "labels")
    for label in labels:
        add(add(declared, "label"), "name").text = label
    listed = ((subset, record) for subset, records in subsets.items() for record in records)
    for number, (subset, record) in enumerate(listed):
        size = {"width": str(record["width"]), "height": str(record["height"])}
        image = add(root, "image", size | ({"subset": subset} if subset else {}), id=str(number), name=record["image"])
        for entry in record["annotations"]:
            if entry.get("keypoints") and entry["keypoints"].pose.is_labelled.any():
                _add_cvat_skeleton(image, entry, skeletons[entry["label"]])
                continue
            tag, facts = _cvat_shape(entry)
            add(image, tag, {key: str(value) for key, value in facts.items()}, label=entry["label"], source="auto")
    ElementTree.indent(root)
    return {"annotations.xml": ElementTree.tostring(root, "utf-8", xml_declaration=True)}


def _add_cvat_skeleton(image: ElementTree.Element, entry: Record, skeleton: Skeleton) -> None:
    parent = ElementTree.SubElement(image, "skeleton", label=entry["label"], source="auto")
    for name, (x, y, score) in zip(skeleton.names, _select_points(entry, skeleton).tolist(), strict=True):
        flags = {"outside": str(int(score == 0)), "occluded": str(int(0 < score < 0.5))}
        ElementTree.SubElement(parent, "points", flags, label=name, source="auto", points=f"{x:.2f},{y:.2f}")


def _cvat_shape(entry: Record) -> tuple[str, Record]:
    if "bbox" not in entry:
        return "tag", {}
    if "segmentation" in entry:
        window, left, top = masks.crop(entry["segmentation"])
        runs = ", ".join(map(str, masks.runs(masks.encode(window.T))))  # CVAT counts along the rows
        place = {"left": left, "top": top, "width": window.shape[1], "height": window.shape[0]}
        return "mask", {"rle": runs, **place, "occluded": 0}
    x, y, width, height = entry["bbox"]
    turn = {}
    if "polygon" in entry:
        x, y, width, height, degrees = upright_box(entry["polygon"])
        turn = {"rotation": f"{degrees:.2f}"}
    edges = {"xtl": x, "ytl": y, "xbr": x + width, "ybr": y + height}
    return "box", {key: f"{value:.2f}" for key, value in edges.items()} | turn | {"occluded": 0}


def _encode_label_me(subsets: Records, labels: Sequence[str]) -> dict[str, bytes]:
    files = {}
    for subset, record in ((subset, record) for subset, records in subsets.items() for record in records):
        path, entries = PurePosixPath(image_folder("label_me", subset), record["image"]), record["annotations"]
        size = {"imageHeight": record["height"], "imageWidth": record["width"]}
        content: Record = {"imagePath": path.name, "imageData": None} | size
        content["flags"] = {entry["label"]: True for entry in entries if "bbox" not in entry}
        content["shapes"] = []
        for group, entry in enumerate(entry for entry in entries if "bbox" in entry):
            own = [_label_me_shape(entry), *_label_me_points(entry)]
            content["shapes"] += [shape | {"group_id": group} for shape in own] if "keypoints" in entry else own
        files[str(path.with_suffix(".json"))] = json.dumps(content).encode()
    return files


def _label_me_points(entry: Record) -> Iterator[Record]:
    pose = entry["keypoints"].pose if "keypoints" in entry else Pose()
    for name, (x, y, score) in zip(pose.labelled_names, pose.points[pose.is_labelled].tolist(), strict=True):
        yield {"label": name, "shape_type": "point", "points": [[x, y]], "flags": {"occluded": score < 0.5}}


def _label_me_shape(entry: Record) -> Record:
    x, y, width, height = entry["bbox"]
    shape = {"label": entry["label"], "difficult": bool(entry.get("iscrowd")), "shape_type": "rectangle"}
    if "segmentation" in entry:
        window, left, top = masks.crop(entry["segmentation"])
        png = base64.b64encode(cv2.imencode(".png", window.view(np.uint8))[1].tobytes()).decode()
        points = [[left, top], [left + window.shape[1] - 1, top + window.shape[0] - 1]]
        return shape | {"shape_type": "mask", "points": points, "mask": png}
    if "polygon" in entry:
        return shape | {"shape_type": "polygon", "points": entry["polygon"]}
    return shape | {"points": [[x, y], [x + width, y + height]]}


def _encode_label_studio(subsets: Records, labels: Sequence[str]) -> dict[str, bytes]:
    """Tasks with predictions. Label Studio serves the images, if this folder is the root of its local files."""
    records = subsets[None]
    keys = {key for record in records for entry in record["annotations"] for key in entry}
    tag = BRUSH if "segmentation" in keys else CHOICES if keys and "bbox" not in keys else RECTANGLE
    is_multi_label = tag == CHOICES and any(len(record["annotations"]) != 1 for record in records)
    options = {"name": "label", "toName": "image"} | ({"choice": "multiple"} if is_multi_label else {})
    names = Skeleton.merge(skeletons_by_label(_list_entries(subsets)).values()).names
    points = LabelConfig(KEYPOINTS, names, {"name": "point", "toName": "image"}) if names else None
    config = LabelConfig(tag, labels, options, points=points)
    tasks = [
        {
            "data": {"image": f"/data/local-files/?d=images/{quote(record['image'])}"},
            "predictions": [config.write_prediction(record, "otx")] if labels else [],
        }
        for record in records
    ]
    return {"tasks.json": json.dumps(tasks).encode()} | ({CONFIG_FILE: config.to_xml()} if labels else {})


WRITERS: dict[str, Callable[[Records, Sequence[str]], dict[str, bytes]]] = {
    "coco": _encode_coco,
    "yolo": _encode_yolo,
    "cvat": _encode_cvat,
    "label_me": _encode_label_me,
    "label_studio": _encode_label_studio,
}
