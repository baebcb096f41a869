"""A model's answers as pictures and videos. `otx demo` and a deployment package share this."""

import logging
import math
import os
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice, pairwise
from pathlib import Path, PurePosixPath
from typing import Self

from PIL import Image

from otx.runtime.drawing.predictions import Canvas
from otx.runtime.inputs import open_one_video
from otx.runtime.items import Array, Item, Prediction
from otx.runtime.libraries import ImageTk, tkinter
from otx.runtime.media.images import write_picture
from otx.runtime.media.video import USUAL_RATE, Clip, Video, video_writer
from otx.runtime.model import Answer
from otx.runtime.output import Output
from otx.runtime.pipeline import Pipeline, pipeline_for
from otx.runtime.runner import InputRunner, PictureNames

logger = logging.getLogger(__name__)

_LIVE_RATE = 30.0


@dataclass(frozen=True)
class Frame:
    item: Item
    found: Prediction  # the candidates
    pixels: Array
    seconds: float | None = None  # from the start of a video
    rate: float = 0.0


@dataclass
class Shown:
    """What `demo` returns. The time covers decoding, the model, drawing and writing, but no pause of the window."""

    files: list[Path] = field(default_factory=list)
    frames: int = 0
    seconds: float = 0.0

    @property
    def frames_per_second(self) -> float:
        return self.frames / self.seconds if self.seconds else 0.0


def file_frames(pipeline: Pipeline, answers: Iterable[Answer], path: Path) -> Generator[Frame, None, None]:
    """Each image, and every frame of each video. Between the key frames of an action model, the nearest counts."""
    for name, group in groupby(answers, lambda answer: answer[0].name):
        first = next(group)
        own = chain([first], group)  # noqa: B031
        if first[0].frame is None:
            yield from (Frame(item, found, pipeline.pixels(item)) for item, found in own)
            continue
        place = path / name if (path / name).exists() else path
        video_source = open_one_video(place) if place.is_dir() else Video.open(place)
        rate = getattr(video_source, "rate", USUAL_RATE)
        if not isinstance(first[0].source, Clip):
            yield from (Frame(item, found, pipeline.pixels(item), item.timestamp, rate) for item, found in own)
            continue
        pictures, done = enumerate(video_source.frames(range(video_source.length))), 0
        for answer, following in pairwise(chain(own, [None])):
            assert answer is not None
            stop = ((answer[0].frame or 0) + (following[0].frame or 0) + 1) // 2 if following else video_source.length
            for position, pixels in islice(pictures, stop - done):
                seconds = video_source.timestamp(position) if isinstance(video_source, Video) else position / rate
                yield Frame(*answer, pipeline.pixels(answer[0], pixels), seconds, rate)
            done = stop


def frames_of(runner: InputRunner, answers: Iterable[Answer]) -> Iterator[Frame]:
    """Of a stream, those that were answered. Live ones are placed by the clock, so that a recording keeps its pace."""
    pipeline, source, began = runner.pipeline, runner.feed.source, 0.0
    if isinstance(source, Path):
        yield from file_frames(pipeline, answers, source)
        return
    for item, found in answers:
        began = began or source.time
        rate = _LIVE_RATE if source.is_live else source.rate or USUAL_RATE
        seconds = source.time - began if source.is_live else item.timestamp or (item.frame or 0) / rate
        yield Frame(item, found, pipeline.pixels(item), seconds, rate)


class Window:
    """Tk comes with Python, whereas the OpenCV that otx installs has no windows."""

    def __init__(self) -> None:
        self._to_photo = ImageTk.PhotoImage  # some builds of Pillow lack it, which must show before a window opens
        self._root = tkinter.Tk()
        self._label = tkinter.Label(self._root, borderwidth=0)
        self.closed = self._pressed = False
        self._label.pack()
        self._root.protocol("WM_DELETE_WINDOW", lambda: self._press("Escape"))
        self._root.bind("<Key>", lambda event: self._press(event.keysym))

    @classmethod
    def opened(cls) -> Self | None:
        """None in a Python without Tk, or without a display."""
        with suppress(ImportError), suppress(tkinter.TclError):
            return cls()
        return None

    def show(self, pixels: Array, title: str) -> None:
        picture = Image.fromarray(pixels)
        picture.thumbnail(self._root.maxsize())
        self._shown = self._to_photo(picture, master=self._root)  # Tk keeps no reference of its own
        self._label.configure(image=self._shown)
        self._root.title(title)

    def wait(self, milliseconds: int) -> None:
        """Until a key is pressed, or at most this long unless it is 0."""
        deadline, self._pressed = time.monotonic() + (milliseconds / 1000 or math.inf), False
        self._root.update()
        while not (self._pressed or self.closed) and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.01))
            self._root.update()

    def close(self) -> None:
        self._root.destroy()

    def _press(self, key: str) -> None:
        self._pressed = True
        self.closed |= key in ("Escape", "q", "Q")


@dataclass
class Visualizer:
    """Draws frames, and writes them to a folder, shows them in a window, or both."""

    pipeline: Pipeline
    output: Output | None
    subfolder: str = ""
    threshold: float | None = None
    fit: Sequence[int] | None = None
    with_rate: bool = False
    window: Window | None = None
    delay: int = 3
    shown: Shown = field(default_factory=Shown)

    def present(self, frames: Iterable[Frame], live: bool = False) -> None:
        """Ctrl-C is how a stream's recording ends, so there it leaves a whole video."""
        names, name = PictureNames(), None
        with ExitStack() as video, suppress(*[KeyboardInterrupt] * live):
            for frame, picture in self._drawn(frames):
                if self.output is None:
                    continue
                if frame.seconds is None:
                    suffix = PurePosixPath(frame.item.name).suffix
                    suffix = suffix if suffix.lower() in (".jpg", ".jpeg") else ".png"
                    write_picture(self._claimed(names.new(frame.item, suffix=suffix)), picture)
                    continue
                if frame.item.name != name:
                    video.close()
                    name = frame.item.name
                    path = self._claimed(names.new(replace(frame.item, frame=None), suffix=".mp4"))
                    write = video.enter_context(video_writer(path, frame.rate, picture, endless=live))
                write(picture, frame.seconds)

    def report(self) -> Shown:
        where = f", and wrote them to {os.path.commonpath(self.shown.files)}" if self.shown.files else ""
        logger.info("Drew %d frames at %.1f a second%s.", self.shown.frames, self.shown.frames_per_second, where)
        return self.shown

    def _drawn(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, Array]]:
        clock = time.perf_counter()
        for frame in frames:
            canvas = Canvas(frame.pixels, self.pipeline.labels, self.fit)
            pipeline = pipeline_for(frame.found, self.pipeline)
            canvas.prediction(pipeline, frame.item, pipeline.apply_threshold(frame.found, self.threshold))
            self.shown.frames += 1
            self.shown.seconds += time.perf_counter() - clock
            clock, rate = time.perf_counter(), f"{self.shown.frames_per_second:.1f}"
            if self.with_rate:
                canvas.footer(f"{rate}\tFPS")
            picture = canvas.finished()
            yield frame, picture
            if self.window:
                self.window.show(picture, f"{frame.item.name} - {rate} FPS")
                self.shown.seconds += time.perf_counter() - clock
                self.window.wait(self.delay)
                clock = time.perf_counter()
                if self.window.closed:
                    return

    def _claimed(self, name: str) -> Path:
        assert self.output is not None
        name = str(PurePosixPath(self.subfolder, name))
        self.shown.files.append(self.output.folder / name)
        return self.output.path(name)
