"""Polygons that carry exact masks through the entity API, which has only outlines."""

from typing import Self

import cv2
import numpy as np

from otx.api.entities.label import LabelEntity
from otx.api.entities.shapes.polygon import Point, Polygon
from otx.api.entities.shapes.shape import Move
from otx.data.checks.objects import box_outline
from otx.runtime.geometry import masks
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
        x1, y1, x2, y2 = masks.box(mask).astype(int).tolist()
        return cls(masks.decode_window(mask, x1, y1, x2, y2), x1, y1, *mask["size"]) if x2 > x1 else None

    def pixels(self, height: int, width: int) -> tuple[Array, int, int]:
        """The window in an image of this size, with its left and top."""
        x1, y1, x2, y2 = (round(edge * side) for edge, side in zip(self.bounds, (width, height) * 2, strict=True))
        window, size = masks.decode(self.window), (max(x2 - x1, 1), max(y2 - y1, 1))
        return cv2.resize(window.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT), x1, y1

    def _moved(self, move: Move) -> Self:
        moved = super()._moved(move)
        moved.window = self.window
        return moved


class IgnoredRegion(MaskPolygon):
    """Pixels that are neither learned nor scored. Its annotation has no label, so the entity metrics pass it by."""

    crowd_of: LabelEntity | None = None

    def _moved(self, move: Move) -> Self:
        moved = super()._moved(move)
        moved.crowd_of = self.crowd_of
        return moved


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
