"""The folder in the user's cache for data that came without files of its own: from an archive or from memory."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from otx.api.errors import InputError

_SEAL = ".seal"  # describes an entry's files as they were written, and is touched on each use
_KEPT_SECONDS = 14 * 24 * 3600


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


def store_folder() -> Path:
    return cache_home() / "otx" / "datasets-v1"


@contextmanager
def new_entry() -> Iterator[Path]:
    """A hidden folder in the store. Give it to `keep_entry` when it is whole; otherwise it is removed."""
    try:
        store_folder().mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".", dir=store_folder()))
    except OSError as error:
        raise InputError(f"Cannot write to {store_folder()}: {error.strerror}. Set XDG_CACHE_HOME.") from error
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def keep_entry(staging: Path, entry: Path) -> None:
    """Make the folder this entry, unless another process has, and remove the entries that are long out of use."""
    (staging / _SEAL).write_text(_describe_files(staging))
    if not is_intact(entry):
        shutil.rmtree(entry, ignore_errors=True)
        with suppress(OSError):
            staging.rename(entry)
    for seal in store_folder().glob(f"*/{_SEAL}"):
        with suppress(OSError):
            if seal.stat().st_mtime < time.time() - _KEPT_SECONDS:
                shutil.rmtree(seal.parent)


def is_intact(entry: Path) -> bool:
    """Cleaning tools remove single files from a cache, and people edit them there."""
    try:
        return (entry / _SEAL).read_text() == _describe_files(entry)
    except OSError:
        return False


def mark_used(path: Path) -> None:
    """Keep the entry that holds this path, if one does."""
    for entry in (folder for folder in path.parents if folder.parent == store_folder()):
        with suppress(OSError):
            os.utime(entry / _SEAL)


def _describe_files(entry: Path) -> str:
    found = [os.lstat(f"{top}/{name}") for top, _, names in os.walk(entry) for name in names if name != _SEAL]
    return f"{len(found)} {sum(each.st_size for each in found)} {sum(each.st_mtime_ns for each in found)}"
