"""VideoSource to predict on, from video files, folders of frames or memory."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otx.api.errors import InputError
from otx.api.utils.image_files import UnreadableImage, as_rgb, verify_image
from otx.runtime.inputs import IMAGE_SUFFIXES, VIDEO_SUFFIXES, open_input_video, walk_files
from otx.runtime.items import Array, Item
from otx.runtime.media.clips import FrameSequence, VideoSource, in_frame_order
from otx.runtime.media.images import ArraySource, FileSource

logger = logging.getLogger(__name__)

_WANTED = "An action model needs a video, a folder of frames, or a folder of either."


@dataclass(frozen=True, eq=False)
class _Unreadable:
    error: UnreadableImage

    def read(self) -> Array:
        raise self.error


def videos_in(path: Path) -> Iterator[tuple[str, VideoSource | Item]]:
    """Each video by name. In a folder, one that cannot be opened becomes an item that raises when it is read."""
    if not path.is_dir():
        return iter([(path.name, one_video(path))])
    files = list(walk_files(path))
    found = {file: [file] for file in files if file.suffix.lower() in VIDEO_SUFFIXES}
    frames = defaultdict(list)
    for file in (file for file in files if file.suffix.lower() in IMAGE_SUFFIXES):
        frames[file.parent].append(file)
    with_videos = {file.parent for file in found}
    sequences = {folder: own for folder, own in frames.items() if len(own) > 1 and folder not in with_videos}
    if not found and not sequences:
        raise InputError(f"There is no video in {path}. {_WANTED}")
    if stills := [file for folder, own in frames.items() if folder not in sequences for file in own]:
        logger.warning("Left out %d images that are no video's frames, such as %s.", len(stills), stills[0])
    return (_open_listed(place, own, path) for place, own in sorted((found | sequences).items()))


def one_video(path: Path) -> VideoSource:
    if not path.exists():
        raise InputError(f"The input {path} does not exist. {_WANTED}")
    if path.is_dir():
        if files := [
            file for file in walk_files(path) if file.parent == path and file.suffix.lower() in IMAGE_SUFFIXES
        ]:
            return _open_sequence(files)
        raise InputError(f"{path}: holds no frames. Give one video, or the folder with its frames.")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{path}: is a single image. {_WANTED}")
    return open_input_video(path)


def array_video(frames: Any) -> VideoSource:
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
    ordered = in_frame_order(files)
    (height, width), *_ = [verify_image(file).upright_size for file in ordered]
    return FrameSequence.of([FileSource(file) for file in ordered], height, width)
