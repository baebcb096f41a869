"""Where a command writes."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from otx.api.utils.secrets import redacted
from otx.runtime.files import write_bytes

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

OUTPUTS, LATEST = "outputs", "latest_trained_model"


@dataclass(frozen=True)
class Run:
    """What `train`, `export` and `optimize` return. It can stand wherever a model's path is wanted."""

    output: Path
    weights: Path
    metrics: dict[str, Any] = field(default_factory=dict)

    def __fspath__(self) -> str:
        return str(self.weights)


class HasFolder(Protocol):
    @property
    def folder(self) -> Path: ...


def output_folder(output: PathLike | None, workspace: HasFolder | None, command: str, inside: str = "") -> Path:
    """The folder that the user named, or else a new dated one. It is not made until there is something to write."""
    if output is not None:
        return Path(output).expanduser()
    home = workspace.folder if workspace else Path()
    stem = f"{datetime.now():%Y%m%d_%H%M%S}_{command}"
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    return next(folder for name in names if not (folder := home / OUTPUTS / name).exists()) / inside


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    # The largest first: if the disk fills, it most likely does so before any file has been replaced.
    for name in sorted(files, key=lambda name: -len(files[name])):
        write_bytes(folder / name, files[name])


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Keep with a run whatever this thread logs, at the level that the host has chosen."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _QuietFileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    thread = threading.get_ident()
    handler.addFilter(lambda _: threading.get_ident() == thread)
    logging.getLogger("otx").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("otx").removeHandler(handler)
        with suppress(OSError):
            handler.close()


class _QuietFileHandler(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return redacted(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the write that matters."""


def follow_latest(path: Path) -> Path:
    """Where links cannot be made, a workspace's LATEST is a file that holds the link's target, as in git."""
    for link in (path, *path.parents):
        if link.name == LATEST and link.is_file():
            return link.parent / os.fsdecode(link.read_bytes().strip()) / path.relative_to(link)
    return path


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()
