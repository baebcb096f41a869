"""The shapes of the entity API in pixels, and polygons that carry exact masks through it."""

from typing import Self

import cv2
import numpy as np

from otx.api.entities.label import LabelEntity
from otx.api.entities.shapes.ellipse import Ellipse
from otx.api.entities.shapes.polygon import Point, Polygon
from otx.api.entities.shapes.shape import Shape
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import box_outline, ellipse_outline
from otx.runtime.items import Array, Rle

_INSET = 0.001  # keeps a point inside its pixel


class MaskPolygon(Polygon):
    """An outline, with bridges to its holes and other parts, that also knows the exact pixels within its bounds."""

    __slots__ = ("window",)

    def __init__(self, window: Array, left: int, top: int, height: int, width: int) -> None:
        """`window` is a mask cut tightly to its pixels, at (left, top) in an image of height x width."""
        points = (_outline(window) + np.array([left, top])) / (width, height)
        super().__init__(Point(x, y) for x, y in points.tolist())
        self.window = masks.encode(window)

    @classmethod
    def of(cls, mask: Rle) -> Self | None:
        """None for an empty mask."""
        window, left, top = masks.crop(mask)
        return cls(window, left, top, *mask["size"]) if window.size else None

    def pixels(self, height: int, width: int) -> tuple[Array, int, int]:
        """The window in an image of this size, with its left and top."""
        x1, y1, x2, y2 = (round(edge * side) for edge, side in zip(self.bounds, (width, height) * 2, strict=True))
        window, size = masks.decode(self.window), (max(x2 - x1, 1), max(y2 - y1, 1))
        return cv2.resize(window.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT), x1, y1


class IgnoredRegion(MaskPolygon):
    """Pixels that are neither learned nor scored. Its annotation has no label, so the entity metrics pass it by."""

    crowd_of: LabelEntity | None = None


class RoiView:
    """The ROI of an entity, in pixels of its image."""

    def __init__(self, roi: Shape, height: int, width: int) -> None:
        self.image_size = height, width
        self.bounds = self.left, self.top, right, bottom = roi.pixel_bounds(width, height)
        self.size = bottom - self.top, right - self.left

    def outline(self, shape: Shape) -> Array:
        if isinstance(shape, Polygon):
            points = np.array([(point.x, point.y) for point in shape.points])
        else:
            points = (ellipse_outline if isinstance(shape, Ellipse) else box_outline)(shape.bounds)
        return self.locate(points)

    def locate(self, points: Array) -> Array:
        return points * self.image_size[::-1] - (self.left, self.top)

    def mask(self, shape: Shape) -> Rle:
        """Exact where the shape carries its mask; otherwise painted as the Dice metric paints it, outline included."""
        if isinstance(shape, MaskPolygon):
            window, left, top = shape.pixels(*self.image_size)
            return masks.encode_window(window, left - self.left, top - self.top, *self.size)
        points = np.floor(self.outline(shape)).astype(np.int32)
        low = points.min(axis=0).clip(0, self.size[::-1])
        columns, rows = (points.max(axis=0).clip(0, self.size[::-1]) - low + 1).tolist()
        window = cv2.drawContours(np.zeros((rows, columns), np.uint8), [(points - low).astype(np.int32)], 0, (1,), -1)
        return masks.encode_window(window, int(low[0]), int(low[1]), *self.size)


def _outline(window: Array) -> Array:
    height, width = window.shape
    if min(height, width) == 1:
        return box_outline((_INSET, _INSET, width - _INSET, height - _INSET))
    found, _ = cv2.findContours(np.ascontiguousarray(window).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    main, *others = sorted((contour[:, 0] for contour in found), key=cv2.contourArea, reverse=True)
    detours = sorted(
        ((int(np.square(main - other[0], dtype=np.int64).sum(axis=1).argmin()), other) for other in others),
        key=lambda detour: detour[0],
    )
    pieces, done = [], 0
    for start, other in detours:
        pieces += [main[done : start + 1], other, other[:1]]
        done = start
    points = np.concatenate([*pieces, main[done:]])
    # Each point stays in its own pixel, as painting needs, while the bounds grow to the outer edges of the pixels.
    return points + _INSET + points * (1 - 2 * _INSET) / (width - 1, height - 1)
