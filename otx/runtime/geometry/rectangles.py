"""Rotated rectangles.

As five numbers, a rectangle is its centre x and y, its long side, its short side, and the angle in radians from the
x axis to the long side: clockwise on the screen, at least -pi/2 and below pi/2. Its corners run clockwise on the
screen, and the first two span a long side at that angle.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from otx.runtime.items import Array

UNIT_CORNERS = ((-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5))
_INSET = 1e-7  # so that an edge that two polygons share is counted once


def enclosing_rectangle(points: Array) -> Array:
    """The smallest rectangle around N x 2 points in any order, as five numbers."""
    origin = points[0].astype(np.float64)  # OpenCV computes in 32 bits, which is coarse far from the origin
    centre, sides, degrees = cv2.minAreaRect((points - origin).astype(np.float32))
    return canonical(np.array([*(origin + centre), *sides, np.radians(degrees)]))


def canonical(rectangles: Array) -> Array:
    """The same rectangles with the long side first and the angle in its range."""
    x, y, width, height, angle = np.moveaxis(rectangles, -1, 0)
    angle = (angle + np.where(width < height, np.pi, np.pi / 2)) % np.pi - np.pi / 2
    return np.stack([x, y, np.maximum(width, height), np.minimum(width, height), angle], axis=-1)


def corners_of(rectangles: Array) -> Array:
    x, y, width, height, angle = np.moveaxis(rectangles[..., None], -2, 0)
    along, across = width * np.array(UNIT_CORNERS)[:, 0], height * np.array(UNIT_CORNERS)[:, 1]
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([x + along * cos - across * sin, y + along * sin + across * cos], axis=-1)


def box_corners(boxes: Array) -> Array:
    return boxes[..., [[0, 1], [2, 1], [2, 3], [0, 3]]]


def box_outline(box: Sequence[float]) -> Array:
    return box_corners(np.array(box, np.float64))


def ellipse_outline(box: Sequence[float]) -> Array:
    x1, y1, x2, y2 = box
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return np.stack([x1 + x2 + (x2 - x1) * np.cos(angles), y1 + y2 + (y2 - y1) * np.sin(angles)], axis=1) / 2


def bounds(points: Array) -> Array:
    """The upright box around each set of points."""
    return np.concatenate([points.min(axis=-2), points.max(axis=-2)], axis=-1)


def part_within(corners: Array, box: Array) -> Array:
    """The corners of what is left of a convex polygon within an upright box; none if it lies outside."""
    area, part = cv2.intersectConvexConvex(corners.astype(np.float32), box_corners(box).astype(np.float32))
    return part[:, 0] if area > 0 else corners[:0]


def polygon_areas(corners: Array) -> Array:
    """Positive for corners that run clockwise on the screen."""
    local = corners.astype(np.float64) - corners[..., :1, :]
    return _cross(local, np.roll(local, -1, axis=-2)).sum(axis=-1) / 2


def shared_areas(first: Array, second: Array) -> Array:
    """The area common to each convex polygon of the first and the same row of the second.

    The outline of an intersection consists of each polygon's edges within the other, and the shoelace sum over those
    pieces needs no order.
    """
    origin = second.mean(axis=1, keepdims=True, dtype=np.float64)
    first, second = _clockwise(first - origin), _clockwise(second - origin) * (1 - _INSET)
    shared = _shoelace_within(first, second) + _shoelace_within(second, first)
    return shared.clip(0, np.minimum(polygon_areas(first), polygon_areas(second)))


def _shoelace_within(polygons: Array, limits: Array) -> Array:
    edges, walls = np.roll(polygons, -1, axis=1) - polygons, (np.roll(limits, -1, axis=1) - limits)[:, None]
    # The point `polygons + t * edges` is inside a wall while `depth + t * rate` is not negative.
    depth, rate = _cross(walls, polygons[:, :, None] - limits[:, None]), _cross(walls, edges[:, :, None])
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        crossing = -depth / rate
    start = np.where(rate > 0, crossing, (rate == 0) & (depth < 0)).max(axis=2).clip(0, 1)
    end = np.where(rate < 0, crossing, 1).min(axis=2).clip(0, 1)
    return ((end - start).clip(0) * _cross(polygons, edges)).sum(axis=1) / 2


def _clockwise(corners: Array) -> Array:
    return np.where(polygon_areas(corners)[:, None, None] < 0, corners[:, ::-1], corners)


def _cross(first: Array, second: Array) -> Array:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
