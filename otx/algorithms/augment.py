"""Random views of an image. Every random choice comes from the generator given, so that runs can be repeated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
import torch
from torch import Tensor

from otx.algorithms.parameters import AugmentationParameters
from otx.data.cache import reduce_for_zoom
from otx.runtime.geometry.rectangles import box_corners
from otx.runtime.items import IGNORED, Array, Item
from otx.runtime.media.images import resize_image
from otx.runtime.pipeline import Pipeline

FILL = 114
_LUMA = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class Warp:
    """An affine map from an image to a network's input, applied alike to pixels, index maps and points."""

    matrix: Array  # 2 x 3, on coordinates whose origin is the corner of the first pixel
    size: Sequence[int]  # height, width

    @classmethod
    def stretch(cls, source: Sequence[int], size: Sequence[int]) -> Self:
        """The plain resize."""
        return cls(np.array([[size[1] / source[1], 0, 0], [0, size[0] / source[0], 0]]), size)

    def jittered(self, settings: AugmentationParameters, random: np.random.Generator) -> Self:
        """This map, followed by a random flip, turn, zoom and shift about the input's centre."""
        half = np.array(self.size[::-1]) / 2
        least, most = sorted([math.log(settings.min_zoom), math.log(settings.max_zoom)])
        zoom = math.exp(random.uniform(least, most))
        angle = math.radians(random.uniform(-settings.max_rotation, settings.max_rotation))
        flips = [-1 if on and random.random() < 0.5 else 1 for on in (settings.horizontal_flip, settings.vertical_flip)]
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        linear = zoom * turn @ np.diag(flips)
        shift = random.uniform(-1, 1, 2) * half * abs(zoom - 1)
        jitter = np.column_stack([linear, half + shift - linear @ half])
        return type(self)(jitter @ np.vstack([self.matrix, [0, 0, 1]]), self.size)

    def shifted(self, offset: Array) -> Self:
        """This map, followed by a move along x and y."""
        return type(self)(np.column_stack([self.matrix[:, :2], self.matrix[:, 2] + offset]), self.size)

    def cropped(self, left: int, top: int) -> Self:
        """The same map for the part of the image that starts at (left, top)."""
        return self.shifted(self.matrix[:, :2] @ (left, top))

    def showing(self, box: Array, item: Item, size: Sequence[int], random: np.random.Generator) -> Self:
        """This map, moved so that an output of `size` shows the item's box at a random place, and little padding."""
        shown, image = self.points(box_corners(np.array([box, [0, 0, item.width, item.height]])))
        sides = np.array(size[::-1])
        origin = shown.min(axis=0) - random.random(2) * (sides - np.ptp(shown, axis=0))
        limits = np.sort([image.min(axis=0), image.max(axis=0) - sides], axis=0)
        return replace(self.shifted(-origin.clip(*limits)), size=size)

    def for_pixels(self, pixels: Array, item: Item) -> Self:
        """The same map for the item's image at another resolution."""
        height, width = pixels.shape[-3:-1]
        return type(self)(self.matrix * (item.width / width, item.height / height, 1), self.size)

    def part_in_view(self, source: Sequence[int]) -> list[int]:
        """The x1, y1, x2, y2 of all that is read of an image of this height and width; never empty."""
        (height, width), (rows, columns) = source, self.size
        corners = np.array([[0, 0, 1], [columns, 0, 1], [0, rows, 1], [columns, rows, 1]])
        points = corners @ cv2.invertAffineTransform(self.matrix).T
        part = np.concatenate([points.min(0) - 2, points.max(0) + 2])
        return part.clip((0, 0, 1, 1), (width - 1, height - 1, width, height)).astype(int).tolist()

    def points(self, points: Array) -> Array:
        return points @ self.matrix[:, :2].T + self.matrix[:, 2]

    def image(self, pixels: Array, fill: int = FILL) -> Array:
        """Of an image, or of each frame of a clip."""
        if pixels.ndim == 4:
            return np.stack([self.image(frame, fill) for frame in pixels])
        return self._apply(pixels, cv2.INTER_LINEAR, (fill,) * 3)

    def coverage(self, mask: Array) -> Array:
        """How much of each pixel a boolean mask covers, from 0 to 255."""
        return self._apply(mask.astype(np.uint8) * 255, cv2.INTER_LINEAR, (0,))

    def index_map(self, indices: Array) -> Array:
        return self._apply(indices, cv2.INTER_NEAREST, (IGNORED,))

    def _apply(self, array: Array, interpolation: int, fill: tuple[int, ...]) -> Array:
        on_centres = self.matrix.copy()  # OpenCV puts whole coordinates at pixel centres
        on_centres[:, 2] += self.matrix[:, :2].sum(axis=1) / 2 - 0.5
        return cv2.warpAffine(array, on_centres, (self.size[1], self.size[0]), flags=interpolation, borderValue=fill)


def jitter_colours(pixels: Array, settings: AugmentationParameters, random: np.random.Generator) -> Array:
    """Change brightness, contrast and saturation at random. Hue stays, since classes often differ by colour."""
    brightness, contrast, saturation = 1 + random.uniform(-1, 1, 3) * settings.colour_jitter
    mix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    rows = pixels.reshape(-1, *pixels.shape[-2:])  # a clip's frames change alike
    offset = float((brightness * (1 - contrast) * _LUMA) @ cv2.mean(rows)[:3])
    return cv2.transform(rows, np.column_stack([mix, np.full(3, offset)])).reshape(pixels.shape)


def read_coarse_view(
    pipeline: Pipeline, item: Item, plain: Warp, settings: AugmentationParameters, random: np.random.Generator
) -> Array:
    """An item's view, perhaps smaller than the item: no finer than any jittered form of `plain` can show."""
    zoom = plain.matrix.diagonal().max() * max(settings.min_zoom, settings.max_zoom)
    return pipeline.view(replace(item, source=reduce_for_zoom(item.source, zoom)), random)


def augment_image(pixels: Array, warp: Warp, settings: AugmentationParameters, random: np.random.Generator) -> Tensor:
    """An image or a clip, warped and with colour jitter, as an example's "image"."""
    x1, y1, x2, y2 = warp.part_in_view(pixels.shape[-3:-1])  # OpenCV refuses more than 32,767 pixels a side
    pixels, warp = pixels[..., y1:y2, x1:x2, :], warp.cropped(x1, y1)
    return image_tensor(jitter_colours(warp.image(pixels), settings, random))


def load_whole_image(
    pipeline: Pipeline, item: Item, settings: AugmentationParameters, random: np.random.Generator | None
) -> Tensor:
    """An item stretched to the input's size, and varied unless `random` is None, as an example's "image"."""
    size = pipeline.input_size
    if random is None:
        return image_tensor(resize_image(pipeline.view(item), size))
    pixels = read_coarse_view(pipeline, item, Warp.stretch((item.height, item.width), size), settings, random)
    return augment_image(pixels, Warp.stretch(pixels.shape[-3:], size).jittered(settings, random), settings, random)


def whole_view(
    pipeline: Pipeline, item: Item, settings: AugmentationParameters, random: np.random.Generator | None
) -> Array:
    """`load_whole_image` as an array, channels last."""
    return load_whole_image(pipeline, item, settings, random).movedim(0, -1).numpy()


def image_tensor(pixels: Array) -> Tensor:
    """An image or a clip as an example's "image", channels first."""
    return torch.tensor(np.ascontiguousarray(pixels)).movedim(-1, 0)
