"""Label Studio's labelling configs, and its regions, whose coordinates are in per cent of the image."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from xml.etree import ElementTree

import cv2
import numpy as np

from otx.api.utils.image_files import MAX_PIXELS
from otx.data.checks.problems import Malformed
from otx.data.documents import Record
from otx.data.records import UNNAMED_CLASS
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import box_outline, polygon_areas
from otx.runtime.items import Array
from otx.runtime.kinds import Shape

CONFIG_FILE = "label_config.xml"
BRUSH, POLYGON, RECTANGLE, KEYPOINTS = "BrushLabels", "PolygonLabels", "RectangleLabels", "KeyPointLabels"
CHOICES = "Choices"
CONTROLS = BRUSH, POLYGON, RECTANGLE, KEYPOINTS, CHOICES


@dataclass(frozen=True)
class LabelConfig:
    """The one control of a config that a model learns and answers."""

    tag: str
    labels: Sequence[str]
    options: Mapping[str, str]  # the control's attributes, such as `name` and `toName`
    data_key: str = "image"  # of the image's address in a task
    points: "LabelConfig | None" = None  # the control of the objects' keypoints, which may also be this one

    @classmethod
    def parse(cls, root: ElementTree.Element) -> "LabelConfig":
        """The control that says most wins, so that boxes beside a brush can be prompts. So are smart points."""
        images = {each.get("name"): each.get("value", "") for each in root.iter() if each.tag.lower() == "image"}
        found: dict[str, list[LabelConfig]] = {}
        for tag, each in product(CONTROLS, root.iter()):
            if each.tag.lower() != tag.lower() or (tag == KEYPOINTS and each.get("smart") == "true"):
                continue
            labels = [label.get("alias") or label.attrib["value"] for label in each.findall("*[@value]")]
            if labels and (data := images.get(each.get("toName"))):
                found.setdefault(tag, []).append(cls(tag, labels, each.attrib, data.removeprefix("$")))
        if not found:
            raise Malformed(f"it needs an Image, and labels under one of {', '.join(CONTROLS)}")
        main, *others = next(iter(found.values()))
        points = found.get(KEYPOINTS, []) if main.tag in (RECTANGLE, KEYPOINTS) else []
        if others or points[1:]:
            raise Malformed(f"it has several {main.tag if others else KEYPOINTS} tags, and a model learns one")
        labels = [UNNAMED_CLASS] if main.tag == KEYPOINTS else list(main.labels)
        return replace(main, labels=labels, points=next(iter(points), None))

    def to_xml(self) -> bytes:
        add, root = ElementTree.SubElement, ElementTree.Element("View")
        add(root, "Image", name=self.options["toName"], value=f"${self.data_key}")
        for own in {each.tag: each for each in (self, self.points) if each}.values():
            control = add(root, own.tag, dict(own.options))
            for label in own.labels:
                add(control, "Choice" if own.tag == CHOICES else "Label", value=label)
        ElementTree.indent(root)
        return ElementTree.tostring(root, "utf-8")

    def write_prediction(self, record: Record, version: str) -> Record:
        """From an item of predictions.json whose annotations have this control's kind of shape."""
        entries, sides = record["annotations"], np.array([record["width"], record["height"]])
        scores, regions = [entry.get("score", 1.0) for entry in entries], []
        if self.tag == CHOICES and entries:
            regions.append(self._write_region({}, [entry["label"] for entry in entries], min(scores)))
        for entry, score in zip(entries, scores, strict=True):
            own = [self._write_region(value, [entry["label"]], score) for value in _write_shape(entry, self.tag, sides)]
            regions += own
            if self.points and "keypoints" in entry:
                pose, parent = entry["keypoints"].pose, {"parentID": own[0]["id"]} if own else {}
                places = (pose.points[pose.is_labelled] * (*100 / sides, 1)).tolist()
                for name, (x, y, sureness) in zip(pose.labelled_names, places, strict=True):
                    regions.append(self.points._write_region({"x": x, "y": y, "width": 1}, [name], sureness) | parent)
        size = {"original_width": record["width"], "original_height": record["height"]}
        return {
            "model_version": version,
            "score": float(np.mean(scores or 0)),
            "result": [own | size for own in regions],
        }

    def _write_region(self, value: Record, labels: Sequence[str], score: float) -> Record:
        names = {"type": self.tag.lower(), "from_name": self.options["name"], "to_name": self.options["toName"]}
        return names | {"id": secrets.token_hex(5), "value": value | {self.tag.lower(): labels}, "score": score}


def read_shape(label: str, region: Record) -> Shape | None:
    """None for a kind of region that outlines nothing."""
    value, (width, height) = region["value"], (region["original_width"], region["original_height"])
    scale = np.array([width, height]) / 100
    if "rle" in value:
        return Shape(label, mask=masks.encode(_decode_brush(value["rle"], height, width)))
    if "points" in value:
        return Shape(label, polygons=[np.array(value["points"], float) * scale])
    if "height" not in value:
        return None
    corner, sides = np.array([[value["x"], value["y"]], [value["width"], value["height"]]], float) * scale
    if not (angle := np.radians(value.get("rotation", 0) % 360)):
        return Shape(label, [*corner.tolist(), *(corner + sides).tolist()])
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])  # about the first corner
    return Shape(label, polygons=[corner + box_outline((0, 0, *sides)) @ turn], rotated=True)


def _write_shape(entry: Record, tag: str, sides: Array) -> Iterator[Record]:
    if tag == BRUSH:
        yield {"format": "rle", "rle": _encode_brush(masks.decode(entry["segmentation"]))}
    elif tag == POLYGON:
        outlines = (cv2.approxPolyDP(outline, 0.75, True)[:, 0] for outline in masks.outlines(entry["segmentation"]))
        yield from (
            {"points": ((own + 0.5) * 100 / sides).tolist(), "closed": True} for own in outlines if len(own) > 2
        )
    elif tag == RECTANGLE:
        x, y, width, height = entry["bbox"]
        corners = np.array(entry.get("polygon", box_outline((x, y, x + width, y + height))))
        corners = corners if polygon_areas(corners) >= 0 else corners[::-1]
        along, across = corners[1] - corners[0], corners[2] - corners[1]
        box = (np.array([corners[0], [np.hypot(*along), np.hypot(*across)]]) * 100 / sides).ravel().tolist()
        rotation = float(np.degrees(np.arctan2(along[1], along[0])) % 360)
        yield dict(zip(("x", "y", "width", "height"), box, strict=True)) | {"rotation": rotation}


def _encode_brush(mask: Array) -> list[int]:
    """RGBA bytes, packed: their number and the fields' widths, then each run's length and value."""
    bits = [f"{4 * mask.size:032b}{8 - 1:05b}", *[f"{16 - 1:04b}"] * 4]
    for position, pixels in enumerate(masks.runs(masks.encode(mask.T)).tolist()):  # along the rows
        lengths = (min(4 * pixels - start, 1 << 16) for start in range(0, 4 * pixels, 1 << 16))
        bits += [f"100{length - 1:016b}{255 * (position % 2):08b}" for length in lengths]
    return np.packbits(np.frombuffer("".join(bits).encode(), np.uint8) - ord("0")).tolist()


def _decode_brush(packed: Sequence[int], height: int, width: int) -> Array:
    bits, start = (np.unpackbits(np.array(packed, np.uint8)) + ord("0")).tobytes(), 0

    def read(length: int) -> int:
        nonlocal start
        return int(bits[start : (start := start + length)], 2)

    count, word, widths = read(32), read(5) + 1, [read(4) + 1 for _ in range(4)]
    if not count == 4 * height * width <= 4 * MAX_PIXELS:
        raise Malformed("a brush mask is not of its image's size")
    values, done = np.zeros(count, np.uint8), 0
    while done < count:
        is_run, length = read(1), 1 + read(widths[read(2)])
        values[done : done + length] = read(word) if is_run else [read(word) for _ in range(length)]
        done += length
    alpha = values.reshape(height, width, 4)[..., 3]
    return alpha > alpha.max() / 2
