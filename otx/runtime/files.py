"""Writing files so that a crash or a full disk leaves the old one whole."""

import codecs
import csv
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

from otx.api.errors import InputError, OTXError


def check_folder_writable(folder: Path) -> None:
    nearest = next(filter(os.path.lexists, chain([folder.absolute()], folder.absolute().parents)))
    if not nearest.is_dir():
        raise InputError(f"{nearest}: is not a folder, so nothing can be written there. Choose another output.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest}: is read-only. Choose another output folder.")


@contextmanager
def atomic_write(path: Path, sync: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once all of it is written: to the disk itself, with `sync`."""
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")  # two writers never share one
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed or interrupted write as a RuntimeError
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        cause = error if isinstance(error, OSError) else error.__context__
        reason = cause.strerror if isinstance(cause, OSError) else str(error)
        raise OTXError(
            f"{path}: cannot be written ({reason}). Any earlier version of it is whole. "
            "Free some disk space or choose another output folder."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def write_json(path: Path, content: object) -> None:
    write_bytes(path, json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """For a spreadsheet: with a BOM, and with an apostrophe before text that it would run as a formula."""
    with atomic_write(path) as file:
        csv.writer(codecs.getwriter("utf-8-sig")(file, "backslashreplace")).writerows(
            map(_format_cell, row) for row in rows
        )


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, 4)
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value
