"""The image files of a dataset that is written."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from otx.api.errors import InputError
from otx.api.utils.image_files import read_header
from otx.data.cache import CachedSource
from otx.data.splitting.frame_sequences import path_of
from otx.runtime.items import Item
from otx.runtime.media.images import FileSource
from otx.runtime.media.video import Clip

_COMMON_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")


def image_file(item: Item, keeps_exif: bool = True) -> tuple[str, bytes]:
    """A suffix and a content: the file itself if other tools will see the pixels that were labelled, or else those."""
    source = item.source.source if isinstance(item.source, CachedSource) else item.source
    if isinstance(source, FileSource):
        path, is_shown_so = Path(source.path), source.upright and keeps_exif
        if path.suffix.lower() in _COMMON_SUFFIXES and (is_shown_so or read_header(path).orientation == 1):
            return path.suffix, path.read_bytes()
    pixels = source.frames([source.key])[0] if isinstance(source, Clip) else source.read()
    if pixels.dtype == np.float32:  # OpenCV's own compression of floats is lossy
        return ".tif", cv2.imencode(".tif", pixels[..., ::-1], [cv2.IMWRITE_TIFF_COMPRESSION, 1])[1].tobytes()
    return ".png", cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()


def unique_stems(items: Sequence[Item], labels: Collection[str], keeps_spaces: bool = True) -> Iterator[str]:
    """A stem for each item, since most formats have one folder and know an image by its stem alone.

    Folders keep a video's frames and a patient's images together, so their names go in front, unless they are only
    the classes of images whose names tell them apart.
    """
    paths, taken = list(map(path_of, items)), set[str]()
    shared = len(os.path.commonprefix([path.parent.parts for path in paths]))  # noqa: RUF071
    series = {(path.parent, re.sub(r"\d+(?=\D*$)", "", path.stem)) for path in paths}
    are_classes = all(name in labels for folder, _ in series for name in folder.parts[shared:])
    is_bare = are_classes and len(series) == len({name for _, name in series})
    unfit = re.compile(r'[\x00-\x1f<>:"/\\|?*]' if keeps_spaces else r'[\x00-\x20<>:"/\\|?*,]')
    for position, path in enumerate(paths):
        own = path.stem if is_bare else "_".join([*path.parent.parts[shared:], path.stem])
        stem = own = unfit.sub("_", own).strip().lstrip(".#") or "image"
        while stem.casefold() in taken:
            stem, position = f"{own}_{position}", position + 1
        taken.add(stem.casefold())
        yield stem


def check_file_names(labels: Iterable[str]) -> None:
    """For the formats that name a file or a folder after each class."""
    for name in labels:
        if name.startswith(".") or set(name) & set("/\\\0") or Path(name).name != name or len(name.encode()) > 200:
            raise InputError(f"The class '{name}' cannot be a file's name. Choose coco, cvat or datumaro.")
