"""The grid of overlapping tiles that covers a large image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from otx.runtime.items import Array
from otx.runtime.media.images import resize_image

PAD_VALUE = 114
_LONGEST_SALIENCY_SIDE = 512


def tile_windows(height: int, width: int, size: int, overlap: float) -> Array:
    """N x 4 integers (x1, y1, x2, y2), row by row.

    Tiles are spread evenly and never leave the image, so all have one shape, and neighbours share at least the
    fraction `overlap` of a side. Along a side shorter than `size` there is one tile, as long as that side.
    """
    rows, columns = _spans(height, size, overlap), _spans(width, size, overlap)
    return np.array([(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns], np.int64)


def _spans(length: int, size: int, overlap: float) -> list[tuple[int, int]]:
    size = min(size, length)
    step = max(1, math.floor(size * (1 - overlap)))
    gaps = math.ceil((length - size) / step)
    starts = (number * (length - size) // max(gaps, 1) for number in range(gaps + 1))
    return [(start, start + size) for start in starts]


@dataclass(frozen=True)
class View:
    window: Array  # x1, y1, x2, y2
    input_size: Sequence[int]
    padding: int = PAD_VALUE

    @property
    def filled(self) -> Array:
        """The width and height of the part of the input that is not padding."""
        sides = self.window[2:] - self.window[:2]
        return np.rint(sides * (self.input_size[::-1] / sides).min()).astype(int).clip(1)

    @property
    def zoom(self) -> Array:
        """Input pixels to an image pixel, along x and y."""
        return self.filled / (self.window[2:] - self.window[:2])

    def input(self, pixels: Array) -> Array:
        """Of an image, or of each frame of a clip. If the window is the whole image, any resolution will do."""
        (x1, y1, x2, y2), (width, height) = self.window, self.filled
        padded = np.full((*pixels.shape[:-3], *self.input_size, 3), self.padding, np.uint8)
        padded[..., :height, :width, :] = resize_image(pixels[..., y1:y2, x1:x2, :], (height, width))
        return padded

    def to_image(self, points: Array) -> Array:
        """Input coordinates, x and y alternating along the last axis, as those of the image."""
        return (points.reshape(-1, 2) / self.zoom + self.window[:2]).reshape(points.shape).astype(np.float32)


class SaliencyCanvas:
    """Collects the saliency maps of an image's views into one that spans the image, without the padding."""

    def __init__(self, height: int, width: int) -> None:
        self.sides = np.array([width, height])
        self.maps: Array | None = None

    def add(self, view: View, maps: Array) -> None:
        columns, rows = np.rint(view.filled * maps.shape[:0:-1] / view.input_size[::-1]).astype(int).clip(1)
        self.paste(view.window, maps[:, :rows, :columns])

    def paste(self, window: Array, maps: Array) -> None:
        """Maps that span a window of the image exactly."""
        if self.maps is None:
            cells = self.sides * maps.shape[:0:-1] / (window[2:] - window[:2])
            width, height = np.rint(cells * min(1, _LONGEST_SALIENCY_SIDE / cells.max())).astype(int).clip(1)
            self.maps = np.zeros((len(maps), height, width), np.float32)
        start, end = window.reshape(2, 2) * self.maps.shape[:0:-1] / self.sides
        (x1, y1), (x2, y2) = np.floor(start).astype(int), np.ceil(end).astype(int)
        for target, single in zip(self.maps[:, y1:y2, x1:x2], maps, strict=True):
            np.maximum(target, resize_image(single, target.shape), out=target)
