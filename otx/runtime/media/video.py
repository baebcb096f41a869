"""Video files, sequences of frames, and the clips that are cut from either."""

import hashlib
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import IO, Any, Self, cast

import numpy as np

from otx.api.errors import require
from otx.api.utils.image_files import UnreadableImage, turn_upright
from otx.runtime.files import atomic_write
from otx.runtime.items import Array, Item, Source
from otx.runtime.libraries import av
from otx.runtime.media.images import resize_image

USUAL_RATE = 25.0  # of a video that states none, such as a folder of frames
_TICKS = 60_000  # in a second. The usual frame rates divide it, and MPEG-4 allows it.
_HASHED_BYTES = 256  # of each packet: enough to tell videos apart


class UnreadableVideo(UnreadableImage):
    def __str__(self) -> str:
        advice = self._advice_if_absent() or " Copy or encode it again."
        return f"Cannot decode the video {self.path}: {self.cause}.{advice}"


@dataclass(frozen=True, eq=False)
class Video:
    """A file, which PyAV decodes only from the key frame before the frames that are asked for."""

    path: Path
    height: int
    width: int
    length: int  # the frames that are really there, whatever the header says
    rate: float
    times: Array | None  # of the frames, in the stream's units; None if seeking cannot be trusted
    unit: float  # in seconds
    digest: bytes
    damage: str = ""

    @classmethod
    def open(cls, path: Path) -> Self:
        """Counts the packets, and decodes the two ends. Only if they disagree is the whole file decoded."""
        with _open_stream(path) as stream:
            stated, rate = stream.frames, float(stream.average_rate or stream.guessed_rate or USUAL_RATE)
            unit, digest, stamps = float(stream.time_base or 0), hashlib.sha256(), list[Any]()
            for packet in _read_packets(stream):
                if packet.size:
                    digest.update(memoryview(packet)[:_HASHED_BYTES])
                    stated -= packet.is_discard
                    stamps += [packet.pts] * (not packet.is_discard)
        with _open_stream(path) as stream, closing(_decode_frames(stream)) as frames:
            if (first := next(frames, None)) is None:
                raise UnreadableVideo(path, "it has no frame that decodes")
            (height, width), first_time = upright_pixels(first).shape[:2], first.pts
        stated = max(stated, len(stamps))
        times = _check_timestamps(sorted(stamps)) if None not in stamps else None
        if times is None or first_time != times[0] or _find_last_time(path, int(times[-1])) != times[-1]:
            with _open_stream(path) as stream:
                stamps = [frame.pts for frame in _decode_frames(stream)]
            times = _check_timestamps(stamps)
        damage = f"Only {len(stamps)} of its {stated} frames decode, and are used." if stated > len(stamps) + 1 else ""
        return cls(path, height, width, len(stamps), rate, times, unit, digest.digest(), damage)

    def timestamp(self, position: int) -> float:
        """Seconds from the first frame. Phones vary their frame rate, so `rate` is only the average."""
        return position / self.rate if self.times is None else float(self.times[position] - self.times[0]) * self.unit

    def position_at(self, seconds: float) -> int:
        """The frame nearest in time. Beyond the video's ends, the position is beyond them too."""
        within = min(max(seconds, 0), self.timestamp(self.length - 1))
        starts = np.arange(self.length) / self.rate if self.times is None else (self.times - self.times[0]) * self.unit
        position = float(np.interp(within, starts, np.arange(self.length))) + (seconds - within) * self.rate
        return round(round(position, 3))

    def frames(self, positions: Sequence[int]) -> Iterator[Array]:
        """The frames at rising positions. For one that does not decode, its neighbour stands in."""
        done, frame = 0, None
        with closing(self._decode_from(positions[0])) as numbered:
            for position, frame in numbered:
                while done < len(positions) and positions[done] <= position:
                    yield resize_image(upright_pixels(frame), (self.height, self.width))
                    done += 1
                if done == len(positions):
                    return
        if frame is None:
            raise UnreadableVideo(self.path, "it has changed since it was opened")
        yield from [resize_image(upright_pixels(frame), (self.height, self.width))] * (len(positions) - done)

    def _decode_from(self, start: int) -> Generator[tuple[int, "av.VideoFrame"], None, None]:
        """Frames with their positions, from `start` or earlier."""
        if self.times is not None and start:
            with _open_stream(self.path) as stream, closing(_decode_frames(stream, int(self.times[start]))) as frames:
                first = next(frames, None)
                if first is not None and first.pts is not None and first.pts <= self.times[start]:  # not overshot
                    yield from ((self._position(frame, 0), frame) for frame in chain([first], frames))
                    return
        with _open_stream(self.path) as stream:
            yield from ((self._position(frame, count), frame) for count, frame in enumerate(_decode_frames(stream)))

    def _position(self, frame: "av.VideoFrame", counted: int) -> int:
        return counted if self.times is None or frame.pts is None else int(np.searchsorted(self.times, frame.pts))


def open_container(source: IO[bytes] | str, **options: Any) -> "av.container.InputContainer":
    if int(av.__version__.partition(".")[0]) < 19:  # these refuse a title that is not UTF-8; later ones lack the option
        options["metadata_errors"] = "ignore"
    return av.open(source, "r", **options)


@contextmanager
def _open_stream(path: Path) -> Iterator["av.VideoStream"]:
    require("av", f"The video {path}")
    try:
        # Without protocols, a playlist that is named like a video cannot make FFmpeg open anything else.
        options = {"protocol_whitelist": "none"}
        with path.open("rb") as file, open_container(file, options=options) as container:
            if not container.streams.video:
                raise UnreadableVideo(path, "it has no picture")
            yield container.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise UnreadableVideo(path, str(error.strerror).lower()) from error


def _read_packets(stream: "av.VideoStream") -> Iterator["av.Packet"]:
    with suppress(av.FFmpegError):  # a file that is cut short ends here
        yield from cast("av.container.InputContainer", stream.container).demux(stream)


def _decode_frames(stream: "av.VideoStream", start_time: int | None = None) -> Generator["av.VideoFrame", None, None]:
    if start_time is not None:
        with suppress(av.FFmpegError):
            cast("av.container.InputContainer", stream.container).seek(start_time, stream=stream)
    for packet in _read_packets(stream):
        with suppress(av.FFmpegError):
            yield from packet.decode()


def _find_last_time(path: Path, expected: int) -> int | None:
    with _open_stream(path) as stream:
        return max((frame.pts for frame in _decode_frames(stream, expected) if frame.pts is not None), default=None)


def _check_timestamps(stamps: Sequence[int | None]) -> Array | None:
    times = np.array(stamps)
    return times if len(times) and None not in stamps and (np.diff(times) > 0).all() else None


def upright_pixels(frame: "av.VideoFrame") -> Array:
    """Phones store video sideways, and a front camera's mirrored, with a matrix that says how to show it."""
    from av.sidedata.sidedata import SideDataContainer  # before PyAV 18.1.1, `frame.side_data` keeps the frame alive

    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    pixels = frame.to_ndarray(format="rgb24")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(a) >= abs(b):  # x becomes a x + c y, and y becomes b x + d y
        return turn_upright(pixels, ((1, 2), (4, 3))[d < 0][a < 0])
    return turn_upright(pixels, ((5, 6), (8, 7))[b < 0][c < 0])


@dataclass(frozen=True, eq=False)
class FrameSequence:
    """Images that are read as a `Video` is."""

    sources: Mapping[int, Source]  # by position; an excerpt holds only those that will be asked for
    height: int
    width: int
    length: int
    digest: bytes = b""  # equal for equal content

    @classmethod
    def of(cls, sources: Sequence[Source], height: int, width: int, digest: bytes = b"") -> "FrameSequence":
        return cls(dict(enumerate(sources)), height, width, len(sources), digest)

    def frames(self, positions: Sequence[int]) -> Iterator[Array]:
        return (resize_image(self.sources[position].read(), (self.height, self.width)) for position in positions)


VideoSource = Video | FrameSequence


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


def sort_frames(files: Iterable[Path]) -> list[Path]:
    """2.jpg comes before 10.jpg."""

    def key(file: Path) -> list[str | int]:
        return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", file.stem.casefold()))]

    return sorted(files, key=key)


@contextmanager
def video_writer(path: Path, rate: float, first: Array, endless: bool) -> Iterator[Callable[[Array, float], None]]:
    """Gives a function that takes a frame and its time in seconds. The file is MP4, with the size of `first`."""
    require("av", "Writing a video")
    # Without fragments, the index of all frames stays in memory.
    layout = {"movflags": "frag_keyframe+empty_moov+delay_moov"} if endless else {}
    with atomic_write(path) as file, av.open(file, "w", format="mp4", options=layout) as container:
        codec, options = ("libx264", {"preset": "veryfast"}) if "libx264" in av.codecs_available else ("mpeg4", {})
        stream: Any = container.add_stream(codec, rate=Fraction(rate).limit_denominator(1001), options=options)
        padding = [(0, side % 2) for side in first.shape[:2]]  # what players can show has even sides
        encoder = stream.codec_context
        encoder.height, encoder.width = (side + side % 2 for side in first.shape[:2])
        encoder.time_base, last = Fraction(1, _TICKS), -1

        def write(pixels: Array, seconds: float) -> None:
            nonlocal last
            frame = av.VideoFrame.from_ndarray(np.pad(pixels, [*padding, (0, 0)], "edge"))
            frame.pts = last = max(last + 1, round(seconds * _TICKS))
            container.mux(stream.encode(frame))

        yield write
        container.mux(stream.encode())
