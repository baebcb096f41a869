"""What a command shows: results on standard output; progress and the log on standard error."""

import logging
import os
import re
import sys
import textwrap
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, Self, TextIO

from otx.api.utils.secrets import redacted
from otx.training.events import Event, Progress

_SECONDS_BETWEEN_LINES = 15  # of progress, where there is no terminal to redraw
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _Stream:
    """Once its reader has gone, it writes to nowhere."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        member = getattr(self._stream, name)
        return self._unless_closed()(member) if name in ("write", "flush") else member

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def reconfigure_stdout(**options: str) -> None:
    if reconfigure := getattr(sys.stdout, "reconfigure", None):  # a stand-in may take any text as it is
        reconfigure(**options)


@contextmanager
def surviving_closed_pipes() -> Iterator[None]:
    """Go on with the work when the output is redirected: to a reader such as `head`, or in a narrow encoding."""
    reconfigure_stdout(errors="backslashreplace")  # as for stderr; Windows redirects in a code page such as cp1252
    out: Any = _Stream(sys.stdout)
    err: Any = _Stream(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield
        out.flush()


def escape_controls(text: object) -> str:
    """Names from users' files stay text: they cannot send the terminal a command."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


class Terminal(logging.Handler):
    def __init__(self, debug: bool) -> None:
        super().__init__()
        self.debug = debug
        self._bars: Any = None
        self._first: Progress | None = None  # of the present activity
        self._began, self._said = 0.0, time.monotonic()

    @contextmanager
    def attached(self) -> Iterator[Self]:
        """Within this, it shows the log of otx and the warnings of libraries."""
        logger = logging.getLogger("otx")
        with warnings.catch_warnings(), ExitStack() as stack:
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, self)
            stack.callback(self._end_bars)
            logger.addHandler(self)
            logger.setLevel(logging.DEBUG if self.debug else logging.INFO)
            if not (self.debug or sys.warnoptions):
                # Most are for a library's programmers. Those about the GPU and repeatable results are for the user.
                warnings.simplefilter("ignore")
                warnings.filterwarnings("default", category=UserWarning, module=r"torch\.cuda")
                warnings.filterwarnings("default", r"(?s).*\b(CUDA|cuDNN|NCCL|NVIDIA|deterministic)\b", UserWarning)
                warnings.showwarning = lambda message, *_, **__: logger.warning("%s", str(message).strip())
            yield self

    def emit(self, record: logging.LogRecord) -> None:
        text = escape_controls(redacted(self.format(record)))
        print(("warning: " if record.levelno >= logging.WARNING else "") + text, file=sys.stderr)

    def table(self, header: Sequence[object], rows: Sequence[Sequence[object]]) -> None:
        self._end_bars()
        cells = [
            [f"{cell:.4f}" if isinstance(cell, float) else escape_controls(cell) for cell in row]
            for row in (header, *rows)
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

    def say(self, text: str) -> None:
        self._end_bars()
        print(escape_controls(text), flush=True)

    def paragraph(self, text: str, indent: int) -> None:
        self.say(textwrap.indent(textwrap.fill(text, 100 - indent), " " * indent))

    def progress(self, event: Event) -> None:
        if not isinstance(event, Progress):
            return
        now = time.monotonic()
        if self._first is None or event.activity != self._first.activity or event.done < self._first.done:
            self._first, self._began = event, now
        step, run = estimate_time_left(self._first, event, now - self._began), event.seconds_left
        count = f"{event.done}/{event.total}" if event.total else str(event.done)
        left = "" if step is None else f"{_format_time(step)} left"
        whole = "" if run is None else f"{_format_time(run)} left at this pace"
        if sys.stderr.isatty():
            self._draw(event, f"{count}  {left}", whole)
        elif now - self._said > _SECONDS_BETWEEN_LINES:
            self._said = now
            parts = f"{event.activity} {count}", left, whole and f"run: {whole}"
            print(", ".join(filter(None, parts)), file=sys.stderr)

    def _draw(self, event: Progress, note: str, whole: str) -> None:
        if self._bars is None:
            from rich import console, progress

            columns = "{task.description}", progress.BarColumn(), "{task.fields[note]}"
            stderr = console.Console(stderr=True)
            self._bars = progress.Progress(*columns, console=stderr, transient=True, refresh_per_second=4)
            self._step = self._bars.add_task(event.activity, total=None, note=note)
            self._run = self._bars.add_task("Run", total=1, note=whole, visible=False)
            self._bars.start()
        total = event.total or None
        self._bars.update(self._step, description=event.activity, completed=event.done, total=total, note=note)
        self._bars.update(self._run, completed=event.overall, note=whole, visible=event.overall > 0)

    def _end_bars(self) -> None:
        if self._bars is not None:
            self._bars.stop()
            self._bars = None


def estimate_time_left(first: Progress, now: Progress, seconds: float) -> float | None:
    """Of the present activity, at the pace of the `seconds` since its `first` event."""
    if seconds <= 1 or not now.total or now.done <= first.done:
        return None
    step = seconds * (now.total - now.done) / (now.done - first.done)
    return step if now.seconds_left is None else min(step, now.seconds_left)  # a time budget cuts it short


def _format_time(seconds: float) -> str:
    minutes, rest = divmod(round(max(0, seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}" if minutes >= 60 else f"{minutes}:{rest:02d}"
