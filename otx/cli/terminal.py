"""What a command shows: results on standard output; progress and the log on standard error."""

import logging
import os
import re
import sys
import textwrap
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any, Self, TextIO

from otx.api.utils.secrets import redacted

if TYPE_CHECKING:  # `otx --help` does without
    from otx.training.events import Event, Progress

_SECONDS_BETWEEN_LINES = 15  # of progress, where there is no terminal to redraw
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _Stream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._unless_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._unless_closed():
            self._stream.flush()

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
    def __init__(self, debug: bool, started: float, words: Sequence[str] = ()) -> None:
        super().__init__()
        self.debug, self.started, self.words = debug, started, words
        self._bars: Any = None
        self._first: Progress | None = None  # of the present activity
        self._began, self._said = 0.0, time.monotonic()
        self._filters = warnings.catch_warnings()

    def __enter__(self) -> Self:
        logger = logging.getLogger("otx")
        self._level_before = logger.level
        logger.addHandler(self)
        logger.setLevel(logging.DEBUG if self.debug else logging.INFO)
        self._filters.__enter__()
        if not (self.debug or sys.warnoptions):
            # Most are for a library's programmers. Those about the GPU and about repeatable results are for the user.
            warnings.simplefilter("ignore")
            warnings.filterwarnings("default", category=UserWarning, module=r"torch\.cuda")
            warnings.filterwarnings("default", r"(?s).*\b(CUDA|cuDNN|NCCL|NVIDIA|deterministic)\b", UserWarning)
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", str(message).strip())
        return self

    def __exit__(self, *_: object) -> None:
        self._end_bars()
        self._filters.__exit__(None, None, None)
        logging.getLogger("otx").removeHandler(self)
        logging.getLogger("otx").setLevel(self._level_before)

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

    def progress(self, event: "Event") -> None:
        from otx.training.events import Progress

        if not isinstance(event, Progress):
            return
        now = time.monotonic()
        if self._first is None or event.activity != self._first.activity or event.done < self._first.done:
            self._first, self._began = event, now
        step, run = estimate_time_left(self._first, event, now - self._began)
        count = f"{event.done}/{event.total}" if event.total else str(event.done)
        left = "" if step is None else f"{_format_time(step)} left"
        whole = "" if run is None else f"{_format_time(run)} left at this pace"
        if sys.stderr.isatty():
            self._draw(event, f"{count}  {left}", whole)
        elif now - self._said > _SECONDS_BETWEEN_LINES:
            self._said = now
            print(
                ", ".join(filter(None, [f"{event.activity} {count}", left, whole and f"run: {whole}"])), file=sys.stderr
            )

    def _draw(self, event: "Progress", note: str, whole: str) -> None:
        if self._bars is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[note]}")
            self._bars = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
            self._step, self._run = (self._bars.add_task("", total=None, note="", visible=False) for _ in range(2))
            self._bars.start()
        self._bars.update(
            self._step,
            description=event.activity,
            completed=event.done,
            total=event.total or None,
            note=note,
            visible=True,
        )
        self._bars.update(
            self._run, description="Run", completed=event.overall, total=1, note=whole, visible=event.overall > 0
        )

    def _end_bars(self) -> None:
        if self._bars is not None:
            self._bars.stop()
            self._bars = None


def estimate_time_left(first: "Progress", now: "Progress", seconds: float) -> tuple[float | None, float | None]:
    """Of the present activity and of the run, both at the pace of the `seconds` since the activity's `first` event.

    Earlier activities say nothing of what is to come: fitting a head is many times faster than an epoch.
    """
    if seconds <= 1 or not now.total or now.done <= first.done:
        return None, None
    step = seconds * (now.total - now.done) / (now.done - first.done)
    if not first.overall < now.overall < 1:
        return step, None
    run = seconds * (1 - now.overall) / (now.overall - first.overall)
    return min(step, run), run  # a time budget cuts the activity short


def _format_time(seconds: float) -> str:
    minutes, rest = divmod(round(max(0, seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}" if minutes >= 60 else f"{minutes}:{rest:02d}"
