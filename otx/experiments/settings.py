"""Reading the files in which a user or an earlier run has written settings, and the paths in those."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from otx.api.errors import InputError, check_version
from otx.api.utils.settings_files import read_settings
from otx.api.utils.values import JsonObject

FORMAT_VERSION = 2


def read_versioned(path: Path) -> JsonObject:
    """A file's entries. One that a person wrote needs no format version."""
    return without_version(read_settings(path), path)[1]


def read_stored_json(path: Path, version: int, advice: str, keys: Collection[str] = ()) -> JsonObject:
    """A file that otx wrote, with at least those keys, without its format version. Empty if there is none."""
    if not path.is_file():
        return {}
    try:
        entries = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path}: is damaged. {advice}") from None
    check_version(entries.pop("format_version", None), version, path)
    if not entries.keys() >= set(keys):
        raise InputError(f"{path}: is damaged. {advice}")
    return entries


def without_version(entries: Mapping[str, object], path: Path) -> tuple[int, JsonObject]:
    """The checked format version, and the other entries."""
    others = dict(entries)
    stated = str(others.pop("format_version", FORMAT_VERSION))
    check_version(int(stated) if stated.isdecimal() else None, FORMAT_VERSION, path)
    return int(stated), others


def absolute_paths(value: Any, base: Path, what: str) -> list[str]:
    """One path, several with commas between them, or a list. A path that exists is never split at its commas."""
    if not isinstance(value, str | os.PathLike):
        from otx.data import in_memory  # imports OpenCV, which `otx train --help` does without

        if in_memory.is_in_memory(value):
            return [str(in_memory.store(value))]
    if isinstance(value, str) and not (base / Path(value).expanduser()).exists():
        value = [part.strip() for part in value.split(",") if part.strip()]
    parts = value if isinstance(value, list | tuple) else [value]
    if not parts or not all(isinstance(part, str | os.PathLike) and os.fspath(part) for part in parts):
        raise InputError(f"{what} must be a path or a list of paths, not {value!r}.")
    return [str((base / Path(part).expanduser()).absolute()) for part in parts]
