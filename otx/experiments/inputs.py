"""What `predict` and `explain` share: going through an input, and naming a picture for each of its images."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import cv2

from otx.api.errors import InputError
from otx.api.utils.image_files import UnreadableImage
from otx.runtime.files import write_bytes
from otx.runtime.items import Array, Item
from otx.runtime.model import Answer
from otx.training.events import Listener, Progress

logger = logging.getLogger(__name__)

_LONGEST_PART = 60  # characters, which may take four bytes each


class InputPass:
    """Reports progress over an input's answers, and keeps count of the images that cannot be read."""

    def __init__(self, path: Path, activity: str, progress: Listener, total: int) -> None:
        self.path, self.activity, self.progress, self.total = path, activity, progress, total
        self.skipped: dict[str, str] = {}

    def skip(self, item: Item, error: UnreadableImage) -> None:
        self.skipped[item.name] = str(error)

    def through(self, answers: Iterator[Answer]) -> Iterator[Answer]:
        done = 0
        for done, answer in enumerate(answers, 1):
            yield answer
            self.progress(Progress(self.activity, done + len(self.skipped), self.total))
        examples = " ".join(self.skipped[name] for name in sorted(self.skipped)[:3])
        if not done:
            raise InputError(f"{self.path}: holds no image that can be read, and no such video. {examples}")
        if self.skipped:
            logger.warning("Skipped %d unreadable images or videos. %s", len(self.skipped), examples)


class PictureNames:
    """File names that follow the input's folders, and never collide, not even on a disk that ignores letter case."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def new(self, item: Item, *parts: str, suffix: str) -> str:
        source = PurePosixPath(item.name)
        words = [source.stem[: 2 * _LONGEST_PART], *([] if item.frame is None else [f"{item.frame:06d}"])]
        words += [re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", part)[:_LONGEST_PART] for part in parts]
        first = name = str(source.parent / "_".join(words))
        number = 1
        while (name + suffix).casefold() in self._taken:
            number += 1
            name = f"{first}_{number}"
        self._taken.add((name + suffix).casefold())
        return name + suffix


def write_picture(path: Path, pixels: Array) -> None:
    """Write RGB or one-channel pixels in the format that the suffix names."""
    _, encoded = cv2.imencode(path.suffix, pixels[..., ::-1] if pixels.ndim == 3 else pixels)
    write_bytes(path, encoded.tobytes())
