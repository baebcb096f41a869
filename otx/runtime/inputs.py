"""Items to predict on, from a file, a folder, a video or memory."""

import logging
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from otx.api.errors import InputError
from otx.api.utils.image_files import UnreadableImage, as_rgb, image_size
from otx.runtime.items import Array, Item
from otx.runtime.media.images import ArraySource, BytesSource, FileSource
from otx.runtime.media.streams import file_input
from otx.runtime.media.video import Video

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".jp2", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"}
)
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv"})

_LITTER = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
    | {"thumbs.db", "desktop.ini"}
)


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system, an editor or a notebook."""
    return name.startswith((".", "~$")) or name.casefold() in _LITTER


def walk_files(
    folder: Path, parents: frozenset[Path] = frozenset(), endings: tuple[str, ...] = ("",)
) -> Iterator[Path]:
    """The files under a folder that have one of the endings, sorted. Links are followed, except in circles."""
    real = folder.resolve()
    if real in parents:
        return
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan if not is_litter(entry.name))
    except OSError as error:
        raise InputError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    for name, is_folder in entries:
        if is_folder:
            yield from walk_files(folder / name, parents | {real}, endings)
        elif name.lower().endswith(endings):
            yield folder / name


def image_item(image: str | os.PathLike[str] | bytes | Image.Image | Array) -> Item:
    """One image, given as a path, a file's bytes, a PIL image or an RGB array."""
    if isinstance(image, str | os.PathLike):
        path = file_input(image)
        height, width = image_size(path)
        return Item(FileSource(path), path.name, width, height)
    if isinstance(image, bytes | bytearray | memoryview):
        height, width = image_size(content := bytes(image))
        return Item(BytesSource(content), "image", width, height)
    pixels = as_rgb(image)
    return Item(ArraySource(pixels), "image", pixels.shape[1], pixels.shape[0])


def input_items(path: str | os.PathLike[str]) -> Iterator[Item]:
    """An image, the images under a folder, or the frames of a video.

    A file in a folder whose header is unreadable becomes an item of size 0 x 0 that raises UnreadableImage when read.
    """
    path = Path(path)
    if path.is_dir():
        return _folder_items(path)
    if not path.exists():
        raise InputError(f"The input {path} does not exist. Give an image, a folder of images or a video.")
    return frame_items(path) if is_video(path) else iter([image_item(path)])


def _folder_items(folder: Path) -> Iterator[Item]:
    files = list(walk_files(folder))
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
    if not images:
        kinds = ", ".join(sorted(IMAGE_SUFFIXES))
        remedy = f"Give a video by its own path, such as {videos[0]}" if videos else f"Image files end in {kinds}"
        raise InputError(f"There are no images in {folder}. {remedy}.")
    if videos:
        logger.warning("Left out %d videos, such as %s. Give a video by its own path.", len(videos), videos[0])
    return (_make_file_item(file, file.relative_to(folder).as_posix()) for file in images)


def _make_file_item(file: Path, name: str) -> Item:
    try:
        height, width = image_size(file)
    except UnreadableImage:
        height = width = 0
    return Item(FileSource(file), name, width, height)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and path.is_file()


def frame_items(path: Path, step: int = 1) -> Generator[Item, None, None]:
    """Every `step`-th frame of a video."""
    video = open_input_video(path)
    numbers = range(0, video.length, step)
    for number, pixels in zip(numbers, video.frames(numbers), strict=True):
        yield Item(
            ArraySource(pixels), path.name, video.width, video.height, frame=number, timestamp=video.timestamp(number)
        )


def open_input_video(path: Path) -> Video:
    video = Video.open(path)
    if video.damage:
        logger.warning("%s: %s", path, video.damage)
    return video


class InputReader:
    """Turns what a user gives into items. A family that needs more than single images extends it."""

    def items(self, path: Path) -> Iterator[Item]:
        """The items to predict on in a file, folder or video."""
        return input_items(path)

    def count(self, path: Path) -> int:
        """How many `items` gives; 0 if that is not known beforehand."""
        return sum(file.suffix.lower() in IMAGE_SUFFIXES for file in walk_files(path)) if path.is_dir() else 0

    def item_of(self, image: Any) -> Item:
        """The one item that a caller of `Model.predict` means."""
        return image_item(image.copy() if isinstance(image, np.ndarray) else image)  # a camera reuses its buffer
