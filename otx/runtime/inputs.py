"""Items and videos to predict on, from a file, a folder or memory."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from otx.api.errors import InputError
from otx.api.utils.image_files import UnreadableImage, as_rgb, image_size, verify_image
from otx.runtime.items import Array, Item
from otx.runtime.media.images import ArraySource, BytesSource, FileSource
from otx.runtime.media.streams import file_input
from otx.runtime.media.video import FrameSequence, Video, VideoSource, sort_frames

logger = logging.getLogger(__name__)

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
IMAGE_SUFFIXES = frozenset(
    {*JPEG_SUFFIXES, ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".jp2", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"}
)
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv"})

_LITTER = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
    | {"thumbs.db", "desktop.ini"}
)
_WANTED = "An action model needs a video, a folder of frames, or a folder of either."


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


def _folder_items(folder: Path) -> Iterator[Item]:
    files = list(walk_files(folder))
    images = _list_images(files)
    videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
    if not images:
        kinds = ", ".join(sorted(IMAGE_SUFFIXES))
        remedy = f"Give a video by its own path, such as {videos[0]}" if videos else f"Image files end in {kinds}"
        raise InputError(f"There are no images in {folder}. {remedy}.")
    if videos:
        logger.warning("Left out %d videos, such as %s. Give a video by its own path.", len(videos), videos[0])
    return (_make_file_item(file, file.relative_to(folder).as_posix()) for file in images)


def _list_images(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]


def _make_file_item(file: Path, name: str) -> Item:
    try:
        height, width = image_size(file)
    except UnreadableImage:  # reading the item raises that again
        height = width = 0
    return Item(FileSource(file), name, width, height)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and path.is_file()


def frame_items(path: Path, step: int = 1) -> Generator[Item, None, None]:
    """Every `step`-th frame of a video."""
    video = open_input_video(path)
    numbers = range(0, video.length, step)
    for number, pixels in zip(numbers, video.frames(numbers), strict=True):
        timestamp = video.timestamp(number)
        yield Item(ArraySource(pixels), path.name, video.width, video.height, frame=number, timestamp=timestamp)


def open_input_video(path: Path) -> Video:
    video = Video.open(path)
    if video.damage:
        logger.warning("%s: %s", path, video.damage)
    return video


class InputReader:
    """Turns what a user gives into items. A family that needs more than single images extends it."""

    def items(self, path: Path) -> Iterator[Item]:
        """The items to predict on in a file, folder or video."""
        if path.is_dir():
            return _folder_items(path)
        if not path.exists():
            raise InputError(f"The input {path} does not exist. Give an image, a folder of images or a video.")
        return frame_items(path) if is_video(path) else iter([image_item(path)])

    def count(self, path: Path) -> int:
        """How many `items` gives; 0 if that is not known beforehand."""
        return len(_list_images(walk_files(path))) if path.is_dir() else 0

    def item_of(self, image: Any) -> Item:
        """The one item that a caller of `Model.predict` means."""
        return image_item(image.copy() if isinstance(image, np.ndarray) else image)  # a camera reuses its buffer


@dataclass(frozen=True, eq=False)
class _Unreadable:
    error: UnreadableImage

    def read(self) -> Array:
        raise self.error


def list_videos(path: Path) -> Iterator[tuple[str, VideoSource | Item]]:
    """Each video by name. In a folder, one that cannot be opened becomes an item that raises when it is read."""
    if not path.is_dir():
        return iter([(path.name, open_one_video(path))])
    files = list(walk_files(path))
    found = {file: [file] for file in files if file.suffix.lower() in VIDEO_SUFFIXES}
    frames = defaultdict(list)
    for file in _list_images(files):
        frames[file.parent].append(file)
    with_videos = {file.parent for file in found}
    sequences = {folder: own for folder, own in frames.items() if len(own) > 1 and folder not in with_videos}
    if not found and not sequences:
        raise InputError(f"There is no video in {path}. {_WANTED}")
    if stills := [file for folder, own in frames.items() if folder not in sequences for file in own]:
        logger.warning("Left out %d images that are no video's frames, such as %s.", len(stills), stills[0])
    return (_open_listed(place, own, path) for place, own in sorted((found | sequences).items()))


def open_one_video(path: Path) -> VideoSource:
    if not path.exists():
        raise InputError(f"The input {path} does not exist. {_WANTED}")
    if path.is_dir():
        if files := [file for file in _list_images(walk_files(path)) if file.parent == path]:
            return _open_sequence(files)
        raise InputError(f"{path}: holds no frames. Give one video, or the folder with its frames.")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{path}: is a single image. {_WANTED}")
    return open_input_video(path)


def wrap_frames(frames: Any) -> VideoSource:
    if getattr(frames, "ndim", 4) != 4 or not hasattr(frames, "__len__") or not len(frames):
        raise InputError("An action model needs a video's path, a T x H x W x 3 array or a list of frames.")
    sources = [ArraySource(as_rgb(frame)) for frame in frames]
    height, width = sources[0].pixels.shape[:2]
    return FrameSequence.of(sources, height, width)


def _open_listed(place: Path, files: Sequence[Path], root: Path) -> tuple[str, VideoSource | Item]:
    name = root.resolve().name if place == root else place.relative_to(root).as_posix()
    try:
        return name, _open_sequence(files) if place.is_dir() else open_input_video(place)
    except UnreadableImage as error:
        return name, Item(_Unreadable(error), name, 0, 0)


def _open_sequence(files: Sequence[Path]) -> VideoSource:
    ordered = sort_frames(files)
    (height, width), *_ = [verify_image(file).upright_size for file in ordered]
    return FrameSequence.of([FileSource(file) for file in ordered], height, width)


def fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
