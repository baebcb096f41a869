"""Sources of pixels, and the operations on them that every task shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from otx.api.utils.image_files import UnreadableImage, read_image, to_uint8
from otx.runtime.items import Array, Item, Source

__all__ = ["ArraySource", "FileSource", "UnreadableImage", "estimate_intensity", "file_of", "resized", "to_uint8"]

_SAMPLED_IMAGES = 32
_SAMPLED_PIXELS = 1 << 16
_PERCENTILES = (0.01, 99.99)  # past hot pixels, but short of small bright objects


@dataclass(frozen=True, slots=True)
class FileSource:
    """An image file, decoded on each read."""

    path: Path | str
    upright: bool = True
    reduction: int = 1

    def read(self) -> Array:
        return read_image(self.path, self.upright, self.reduction)


@dataclass(frozen=True, slots=True, eq=False)
class ArraySource:
    """RGB pixels that are already in memory."""

    pixels: Array

    def read(self) -> Array:
        return self.pixels


def file_of(source: Source) -> FileSource | None:
    """The file behind a source, through any caches and crops."""
    while hasattr(source, "source"):
        source = source.source
    return source if isinstance(source, FileSource) else None


def estimate_intensity(items: Sequence[Item]) -> list[float] | None:
    """The values of 16-bit or float images that should become 0 and 255; None for 8-bit data."""
    samples = []
    for position in np.linspace(0, len(items) - 1, min(len(items), _SAMPLED_IMAGES), dtype=int):
        pixels = items[position].source.read()
        if pixels.dtype != np.uint8:
            step = math.ceil(math.sqrt(pixels.size / 3 / _SAMPLED_PIXELS))
            sample = pixels[..., ::step, ::step, :]
            samples.append(sample[np.isfinite(sample)])
    values = np.concatenate(samples) if samples else np.zeros(0)
    if not values.size:
        return None
    low, high = np.percentile(values, _PERCENTILES)
    if high <= low:
        low, high = values.min(), values.max()
    return [float(low), float(high) if high > low else float(low) + 1]


def resized(pixels: Array, size: Sequence[int]) -> Array:
    """Stretch to (height, width) exactly as openvino-model-api does: bilinear, without antialiasing."""
    height, width = size
    if pixels.ndim == 4:  # a clip
        return np.stack([resized(frame, size) for frame in pixels])
    if pixels.shape[:2] == (height, width):
        return pixels
    return cv2.resize(pixels, (int(width), int(height)), interpolation=cv2.INTER_LINEAR)
