"""A window of an image as the network sees it: scaled with its shape kept, and padded at the right and bottom."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from otx.runtime.images import resized
from otx.runtime.items import Array

PAD_VALUE = 114
_LONGEST_SALIENCY_SIDE = 512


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
        """Of an image, or of each frame of a clip."""
        (x1, y1, x2, y2), (width, height) = self.window, self.filled
        padded = np.full((*pixels.shape[:-3], *self.input_size, 3), self.padding, np.uint8)
        padded[..., :height, :width, :] = resized(pixels[..., y1:y2, x1:x2, :], (height, width))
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
            np.maximum(target, resized(single, target.shape), out=target)
