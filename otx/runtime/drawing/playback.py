"""A window and a video file: where a demo's frames go to."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from otx.api.errors import require
from otx.runtime.files import atomic_write
from otx.runtime.items import Array

_TICKS = 60_000  # in a second. The usual frame rates divide it, and MPEG-4 allows it.


@contextmanager
def video_writer(
    path: Path, rate: float, first: Array, endless: bool = False
) -> Iterator[Callable[[Array, float], None]]:
    """Gives a function that takes a frame and its time in seconds. The file is MP4, with the size of `first`."""
    require("av", "Writing a video")
    import av

    layout = (
        {"movflags": "frag_keyframe+empty_moov+delay_moov"} if endless else {}
    )  # or the index of all frames stays in memory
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


class Window:
    """Tk comes with Python, whereas the OpenCV that otx installs has no windows."""

    def __init__(self, root: Any, label: Any) -> None:
        self._root, self._label = root, label
        self.closed = self._pressed = False
        label.pack()
        root.protocol("WM_DELETE_WINDOW", lambda: self._press("Escape"))
        root.bind("<Key>", lambda event: self._press(event.keysym))

    @classmethod
    def opened(cls) -> Self | None:
        """None without a display, or in a Python without Tk."""
        try:
            import tkinter

            from PIL import ImageTk  # noqa: F401
        except ImportError:
            return None
        try:
            root = tkinter.Tk()
        except tkinter.TclError:
            return None
        return cls(root, tkinter.Label(root, borderwidth=0))

    def show(self, pixels: Array, title: str) -> None:
        from PIL import ImageTk

        picture = Image.fromarray(pixels)
        picture.thumbnail(self._root.maxsize())
        self._shown = ImageTk.PhotoImage(picture, master=self._root)  # Tk keeps no reference of its own
        self._label.configure(image=self._shown)
        self._root.title(title)

    def wait(self, milliseconds: int) -> None:
        """Until a key is pressed, or at most this long unless it is 0."""
        deadline, self._pressed = time.monotonic() + (milliseconds / 1000 or np.inf), False
        self._root.update()
        while not (self._pressed or self.closed) and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.01))
            self._root.update()

    def close(self) -> None:
        self._root.destroy()

    def _press(self, key: str) -> None:
        self._pressed = True
        self.closed |= key in ("Escape", "q", "Q")
