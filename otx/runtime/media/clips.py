"""A stretch of a video file or of a sequence of images, as the source of an item."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from otx.runtime.items import Array, Item, Source
from otx.runtime.media.images import resize_image
from otx.runtime.media.video import Video


class VideoSource(Protocol):
    @property
    def height(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def digest(self) -> bytes:
        """Equal for equal content."""

    def frames(self, positions: Sequence[int]) -> Iterator[Array]:
        """The frames at rising positions."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True, eq=False)
class FrameSequence:
    sources: Mapping[int, Source]  # by position; an excerpt holds only those that will be asked for
    height: int
    width: int
    length: int
    digest: bytes = b""

    @classmethod
    def of(cls, sources: Sequence[Source], height: int, width: int, digest: bytes = b"") -> "FrameSequence":
        return cls(dict(enumerate(sources)), height, width, len(sources), digest)

    def frames(self, positions: Sequence[int]) -> Iterator[Array]:
        return (resize_image(self.sources[position].read(), (self.height, self.width)) for position in positions)


@dataclass(frozen=True, slots=True)
class Clip:
    """The frames from `start` up to `stop`. Boxes belong to the `key` frame, which also stands for it as a picture."""

    video_source: VideoSource
    start: int
    stop: int
    key: int

    @classmethod
    def spanning(cls, video_source: VideoSource, start: int = 0, stop: int | None = None) -> "Clip":
        stop = video_source.length if stop is None else stop
        return cls(video_source, start, stop, (start + stop) // 2)

    def read(self) -> Array:
        return self.frames([self.key])[0]

    def frames(self, positions: Iterable[int]) -> Array:
        """T x H x W x 3. Positions may repeat."""
        distinct, places = np.unique(list(positions), return_inverse=True)
        return np.stack(list(self.video_source.frames(distinct.tolist())))[places]

    def item(self, name: str) -> Item:
        video = self.video_source
        timestamp = video.timestamp(self.key) if isinstance(video, Video) else None
        return Item(self, name, video.width, video.height, frame=self.key, timestamp=timestamp)


def in_frame_order(files: Iterable[Path]) -> list[Path]:
    """2.jpg comes before 10.jpg."""

    def key(file: Path) -> list[str | int]:
        return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", file.stem.casefold()))]

    return sorted(files, key=key)
