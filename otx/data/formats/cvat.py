"""CVAT XML, for images and for the exported frames of a video."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from otx.api.entities.shapes.keypoints import HIDDEN, VISIBLE
from otx.api.entities.task_type import TaskType
from otx.api.utils.image_files import MAX_PIXELS
from otx.data.checks.problems import Findings, Malformed
from otx.data.documents import find_matching_files, label_name, other_fields, read_xml, stated_size
from otx.data.files import ImageFinder, files_in, find_subfolder, subset_in
from otx.data.records import SHAPE_KINDS, Contents, Format, Kind, Part, Sample, Shape
from otx.data.shapes import NamedPoint, attach_poses, box_shape, build_pose, join_parts, rotate_outline
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import ellipse_outline


def find(folder: Path, kind: Kind | None) -> list[Part]:
    candidates = files_in(folder, {".xml"})
    if len(candidates) >= 50:  # a file for each image, as in VOC
        return []
    parts = []
    for file in find_matching_files(candidates, r"<annotations[\s>]"):
        named = [] if subset_in(file.stem) else re.findall(rb"""\ssubset=["']([^"']*)""", file.read_bytes())
        for subset in dict.fromkeys(subset_in(name.decode(errors="ignore")) for name in named or [file.stem.encode()]):
            parts.append(Part(file, subset, partial(read, folder, file, subset)))
    return parts


def read(folder: Path, file: Path, subset: str | None, findings: Findings, task: TaskType | None) -> Contents:
    root = read_xml(file)
    declared = root.findall("meta/*/labels/label")  # one with a parent is a point of a skeleton
    names = [label_name(label.findtext("name")) for label in declared if not label.findtext("parent")]
    finder = ImageFinder(folder, subset, findings)
    findings.skip(file, *(each.tag for each in root if each.tag not in ("version", "meta", "image")))

    def own(tag: str) -> list[Element]:
        return [e for e in root.findall(tag) if (subset_in(file.stem) or subset_in(e.get("subset", ""))) == subset]

    def samples() -> Iterator[Sample]:
        for image in [*own("image"), *_read_frames(root, own("track"), finder)]:
            with findings.parsing(file, f"Image '{image.get('name')}'"):
                if path := finder.find(image.attrib["name"], file):
                    sample = Sample(path, file, stated_size(image.get("height"), image.get("width")))
                    _describe(sample, image, findings)
                    yield sample

    return Contents(samples(), names)


def _read_frames(root: Element, tracks: list[Element], finder: ImageFinder) -> list[Element]:
    """Tracks regrouped as the <image> elements that an export for images would have."""
    shapes: dict[int, list[Element]] = defaultdict(list)
    for track in tracks:
        for shape in track:
            shape.set("label", track.get("label", ""))
            shapes[int(shape.attrib["frame"])] += [shape] * (shape.get("outside") != "1")
    for file in files_in(next(iter(finder.own), find_subfolder(finder.root, "images"))) if tracks else ():
        if match := re.fullmatch(r"frame_(\d{6,})", file.stem):
            shapes.setdefault(int(match[1]), [])
    size = {side: root.findtext(f"meta//original_size/{side}", "") for side in ("height", "width")}
    images = []
    for frame, visible in sorted(shapes.items()):
        images.append(Element("image", size, name=f"frame_{frame:06d}"))
        images[-1].extend(visible)
    return images


def _describe(sample: Sample, image: Element, findings: Findings) -> None:
    grouped = []
    for element in sorted(image, key=lambda element: int(element.get("z_order", 0))):
        label = element.get("label", "").strip()
        attributes = {each.get("name", ""): each.text for each in element.findall("attribute")}
        findings.skip(sample.origin, *other_fields(attributes | {"occluded": element.get("occluded")}, set()))
        if not label or element.tag not in ("tag", "box", "polygon", "ellipse", "mask", "skeleton"):
            findings.skip(sample.origin, element.tag + " without a label" * (not label))
        elif element.tag == "tag":
            sample.tags.append(label_name(label))
        elif element.tag == "skeleton":
            pose = build_pose([_read_point(point) for point in element.findall("points")])
            if pose.is_labelled.any():  # or else the object has left the frame
                grouped.append((element.get("group_id"), Shape(label_name(label), pose=pose)))
        else:
            grouped.append((element.get("group_id"), _read_shape(label_name(label), element, sample.size)))
    sample.shapes = join_parts(attach_poses(grouped))


def _read_point(element: Element) -> NamedPoint:
    x, y = map(float, element.attrib["points"].split(","))
    score = 0 if element.get("outside") == "1" else HIDDEN if element.get("occluded") == "1" else VISIBLE
    return label_name(element.attrib["label"]), x, y, score


def _read_shape(name: str, element: Element, size: tuple[int, int] | None) -> Shape:
    def numbers(*keys: str) -> list[float]:
        return [float(element.attrib[key]) for key in keys]

    angle = float(element.get("rotation") or 0)
    if element.tag == "polygon":
        points = re.split("[,;]", element.attrib["points"].strip("; "))
        return Shape(name, polygons=[np.array(points, np.float64).reshape(-1, 2)])
    if element.tag == "ellipse":
        x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
        return Shape(name, polygons=[rotate_outline(ellipse_outline((x - rx, y - ry, x + rx, y + ry)), angle)])
    if element.tag == "box":
        return box_shape(name, numbers("xtl", "ytl", "xbr", "ybr"), angle)
    left, top, width, height = map(int, numbers("left", "top", "width", "height"))
    runs = [int(run) for run in element.attrib["rle"].split(",")]
    if size is None or not sum(runs) == width * height <= MAX_PIXELS:
        raise Malformed(f"the mask of '{name}' does not fill its box, or the image has no size")
    window = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return Shape(name, mask=masks.encode_window(window, left, top, *size))


FORMAT = Format("cvat", SHAPE_KINDS | {Kind.LABELS}, find)
