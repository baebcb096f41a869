"""Going on with the work when the output is redirected: to a reader such as `head`, or in a narrow encoding."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


class _Stream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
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
    reconfigure_stdout(errors="backslashreplace")  # as for stderr; Windows redirects in a code page such as cp1252
    out: Any = _Stream(sys.stdout)
    err: Any = _Stream(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield
        out.flush()
