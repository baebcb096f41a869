"""Shapes from any format, checked and turned into the boxes, rotated boxes or masks that a task needs."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from otx.data.checks.problems import Malformed
from otx.data.records import Kind, Shape
from otx.runtime.geometry import masks
from otx.runtime.items import Annotations, Array, Rle

Warn = Callable[[str, str], None]  # kind, message

_ROUNDING = 0.05  # pixels; what printing fractions to a few digits can add
_ENOUGH_TO_JUDGE = 10  # a few boxes can all be cut by the border without any fault


class Row(NamedTuple):
    box: Sequence[float] | Array
    identity: Hashable  # equal for an object that is listed twice
    detail: Array | Rle | None = None


def box_outline(box: Sequence[float]) -> Array:
    x1, y1, x2, y2 = box
    return np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]], np.float64)


def ellipse_outline(box: Sequence[float]) -> Array:
    x1, y1, x2, y2 = box
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return np.stack([x1 + x2 + (x2 - x1) * np.cos(angles), y1 + y2 + (y2 - y1) * np.sin(angles)], axis=1) / 2


def rotate_outline(outline: Array, degrees: float) -> Array:
    """Rotate clockwise on the screen about the centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    centre = outline.mean(axis=0)
    return (outline - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre


def box_shape(label: str, box: Sequence[float], degrees: float = 0, crowd: bool = False) -> Shape:
    """A box as CVAT stores it: upright, with the angle by which it is turned about its centre."""
    if degrees % 360:
        return Shape(label, polygons=[rotate_outline(box_outline(box), degrees)], crowd=crowd, rotated=True)
    return Shape(label, box, crowd=crowd)


def rotated_box(points: Array) -> Array:
    """The smallest rectangle around points: clockwise on the screen, from the corner with the least x + y."""
    points = points[np.lexsort(points.T)].astype(np.float32)  # sorted, so that ties do not depend on the given order
    corners = cv2.boxPoints(cv2.minAreaRect(points)).astype(np.float64).round(3)
    x, y = (corners - corners.mean(axis=0)).T
    corners = corners[np.argsort(np.arctan2(y, x))]
    return np.roll(corners, -np.lexsort((corners[:, 1], corners.sum(axis=1).round(2)))[0], axis=0)


class Boxes:
    """The geometry of a kind of object: upright boxes here, and a subclass for each kind that has a further column."""

    needs_outline = False  # whether an object that has only a box is ignored
    prefers_box = True  # to the extent of the outline, where a file gives both
    is_clipped = True  # to the image
    when_empty = "empty box", "has no area"

    def convert(self, shape: Shape, box: Sequence[float], size: tuple[int, int]) -> Row | None:
        """One object, from a shape whose visible part is `box`. None if nothing is left of it."""
        return Row(box, identity=tuple(box))

    def add_details(self, objects: Annotations, details: Sequence[Any]) -> Annotations:
        """The objects with the kind's own column, from the `detail` of each row."""
        return objects


class RotatedBoxes(Boxes):
    prefers_box = False
    is_clipped = False  # clipping would bend a rotated box, so its corners stay

    def convert(self, shape: Shape, box: Sequence[float], size: tuple[int, int]) -> Row | None:
        corners = rotated_box(_points(shape))
        bounds = np.clip([corners.min(axis=0), corners.max(axis=0)], 0, size[::-1]).ravel()
        return Row(bounds, corners.tobytes(), corners) if cv2.contourArea(corners.astype(np.float32)) > 0 else None

    def add_details(self, objects: Annotations, details: Sequence[Array]) -> Annotations:
        return replace(objects, corners=np.array(details, np.float32).reshape(-1, 4, 2))


class Masks(Boxes):
    needs_outline = True
    prefers_box = False
    when_empty = "empty mask", "covers no pixel"

    def convert(self, shape: Shape, box: Sequence[float], size: tuple[int, int]) -> Row | None:
        mask = _mask(shape, box, size)
        bounds = masks.box(mask)
        return Row(bounds, mask["counts"], mask) if bounds[2] > bounds[0] else None

    def add_details(self, objects: Annotations, details: Sequence[Rle]) -> Annotations:
        return replace(objects, masks=list(details))


GEOMETRIES = {Kind.BOXES: Boxes(), Kind.ROTATED: RotatedBoxes(), Kind.INSTANCES: Masks(), Kind.PIXELS: Masks()}


def check_objects(
    shapes: Sequence[Shape], labels: Sequence[int], kind: Kind, size: tuple[int, int], warn: Warn, tally: Counter[str]
) -> Annotations:
    """The usable objects of one image. `tally` counts what only the whole set can show to be a fault."""
    geometry = GEOMETRIES[kind]
    rows: dict[tuple[int, Hashable], Row] = {}
    crowds = []
    for shape, label in zip(shapes, labels, strict=True):
        extent = _extent(shape, geometry)
        box = _visible_box(shape, extent, geometry, size, warn, tally)
        if box is None:
            continue
        row = geometry.convert(shape, box, size)
        if row is None:
            problem, cause = geometry.when_empty
            warn(problem, f"{_describe(shape, extent)} {cause}; dropped.")
            continue
        if lacks_outline := geometry.needs_outline and not _is_outlined(shape):
            warn("object without a mask", f"{_describe(shape, extent)} has only a box; its area is ignored.")
        if (label, row.identity) in rows:
            warn("repeated object", f"{_describe(shape, extent)} is listed twice; one is dropped.")
            continue
        rows[label, row.identity] = row
        crowds.append(shape.crowd or lacks_outline)
    objects = Annotations(
        labels=np.array([label for label, _ in rows], np.int64),
        boxes=np.array([row.box for row in rows.values()], np.float32).reshape(-1, 4),
        crowd=np.array(crowds) if any(crowds) else None,
    )
    return geometry.add_details(objects, [row.detail for row in rows.values()])


def wrong_units(tally: Counter[str]) -> str | None:
    """What shows that a subset's coordinates are in other units than its format says, if anything does."""
    total = tally["objects"]
    outside = tally["outside"] + tally["cut"] * (total >= _ENOUGH_TO_JUDGE)
    for count, fault in (outside, "lie outside their image"), (tally["tiny"], "are smaller than a pixel"):
        if count > total / 2:
            return f"{count} of {total} boxes {fault}."
    return None


def join_parts(shapes: Sequence[tuple[Any, Shape]]) -> list[Shape]:
    """Shapes by group id, with the polygons of one group and label made the parts of one object."""
    objects: dict[Any, Shape] = {}
    for position, (group, shape) in enumerate(shapes):
        is_part = group is not None and len(shape.polygons) and not shape.rotated
        key = (str(group), shape.label) if is_part else position
        objects[key] = shape._replace(polygons=[*objects[key].polygons, *shape.polygons]) if key in objects else shape
    return list(objects.values())


def in_pixels(shape: Shape, height: int, width: int) -> Shape:
    """A shape whose coordinates were fractions of the image."""
    box = shape.box and [value * side for value, side in zip(shape.box, (width, height) * 2, strict=True)]
    return shape._replace(box=box, polygons=[np.reshape(part, (-1, 2)) * (width, height) for part in shape.polygons])


def _visible_box(
    shape: Shape, extent: Sequence[float], geometry: Boxes, size: tuple[int, int], warn: Warn, tally: Counter[str]
) -> Sequence[float] | None:
    x1, y1, x2, y2 = extent
    tally["objects"] += 1
    if _is_outlined(shape):
        tally["outlined"] += 1
    if 0 <= x1 <= x2 - 1 and 0 <= y1 <= y2 - 1 and x2 <= size[1] and y2 <= size[0]:
        return x1, y1, x2, y2
    if not (x1 < x2 and y1 < y2 and math.isfinite(x1 + y1 + x2 + y2)):
        warn("empty box", f"{_describe(shape, extent)} has no area; dropped.")
        return None
    tally["tiny"] += x2 - x1 < 1 and y2 - y1 < 1
    box = left, top, right, bottom = max(x1, 0), max(y1, 0), min(x2, size[1]), min(y2, size[0])
    if right <= left or bottom <= top:
        tally["outside"] += 1
        warn("box outside the image", f"{_describe(shape, extent)} lies outside {size[1]} x {size[0]}; dropped.")
        return None
    if max(left - x1, top - y1, x2 - right, y2 - bottom) > _ROUNDING:
        tally["cut"] += (right - left) * (bottom - top) < 0.75 * (x2 - x1) * (y2 - y1)
        if geometry.is_clipped:
            warn("box partly outside", f"{_describe(shape, extent)} sticks out of {size[1]} x {size[0]}; clipped.")
    return box


def _is_outlined(shape: Shape) -> bool:
    return shape.mask is not None or len(shape.polygons) > 0


def _extent(shape: Shape, geometry: Boxes) -> Sequence[float]:
    if shape.box is not None and (geometry.prefers_box or not _is_outlined(shape)):
        return shape.box
    if shape.mask is not None:
        return masks.box(shape.mask).tolist()
    points = _points(shape)
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]


def _points(shape: Shape) -> Array:
    if shape.mask is not None:  # an outline runs through pixels, each of which reaches one further
        return (np.concatenate(masks.outlines(shape.mask))[:, None] + box_outline((0, 0, 1, 1))).reshape(-1, 2)
    if len(shape.polygons):
        return np.concatenate([np.reshape(part, (-1, 2)) for part in shape.polygons])
    return box_outline(shape.box or (0, 0, 0, 0))


def _mask(shape: Shape, box: Sequence[float], size: tuple[int, int]) -> Rle:
    if shape.mask is None:
        reach = 4 * max(size)  # drawing takes memory in proportion to the outline's length
        return masks.from_polygons([np.clip(p, -reach, reach) for p in shape.polygons or [box_outline(box)]], *size)
    if tuple(shape.mask["size"]) != size:
        height, width = shape.mask["size"]
        raise Malformed(f"a mask of '{shape.label}' is {width} x {height}, but the image is {size[1]} x {size[0]}")
    return shape.mask


def _describe(shape: Shape, extent: Sequence[float]) -> str:
    return "'{}' from ({:g}, {:g}) to ({:g}, {:g})".format(shape.label, *extent)
