"""Sources of pixels, and the operations on them that every task shares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from otx.api.utils.image_files import averaged, read_image
from otx.runtime.files import atomic_write
from otx.runtime.items import Array, Source


@dataclass(frozen=True, slots=True)
class FileSource:
    """An image file, decoded on each read."""

    path: Path | str
    upright: bool = True
    reduction: int = 1

    def read(self) -> Array:
        return read_image(self.path, self.upright, self.reduction)

    def reduce(self, times: int) -> Self:
        return replace(self, reduction=times)


@dataclass(frozen=True, slots=True, eq=False)
class BytesSource:
    """An image file's content, decoded just as the file would be."""

    content: bytes
    reduction: int = 1

    def read(self) -> Array:
        return read_image(self.content, reduction=self.reduction)

    def reduce(self, times: int) -> Self:
        return replace(self, reduction=times)


@dataclass(frozen=True, slots=True, eq=False)
class ArraySource:
    """RGB pixels that are already in memory."""

    pixels: Array

    def read(self) -> Array:
        return self.pixels


@dataclass(frozen=True, slots=True)
class AveragedSource:
    source: Source
    times: int

    def read(self) -> Array:
        return averaged(self.source.read(), self.times)


def reduce_source(source: Source, times: int) -> Source:
    """The image with sides this many times shorter, each pixel the mean of a block. Some have a fast way."""
    return source.reduce(times) if hasattr(source, "reduce") else AveragedSource(source, times)


def file_of(source: Source) -> FileSource | None:
    """The file behind a source, through any caches and crops."""
    while hasattr(source, "source"):
        source = source.source
    return source if isinstance(source, FileSource) else None


def resize_image(pixels: Array, size: Sequence[int]) -> Array:
    """Stretch to (height, width) exactly as openvino-model-api does: bilinear, without antialiasing."""
    height, width = size
    if pixels.ndim == 4:  # a clip
        return np.stack([resize_image(frame, size) for frame in pixels])
    if pixels.shape[:2] == (height, width):
        return pixels
    return cv2.resize(pixels, (int(width), int(height)), interpolation=cv2.INTER_LINEAR)


def write_picture(path: Path, pixels: Array) -> None:
    """Write RGB or one-channel pixels in the format that the suffix names."""
    with atomic_write(path, sync=False) as file:  # pictures come by the thousand, and a disk would hold up the model
        file.write(encode_picture(pixels, path.suffix))


def encode_picture(pixels: Array, suffix: str) -> bytes:
    return cv2.imencode(suffix, pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].tobytes()


def write_mask(path: Path, indices: Array, labels: Sequence[str]) -> None:
    write_picture(path, mask_pixels(indices, labels))


def mask_pixels(indices: Array, labels: Sequence[str]) -> Array:
    return indices.astype(np.uint8 if len(labels) <= 256 else np.uint16, copy=False)
