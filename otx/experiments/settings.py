"""Reading the files in which a user or an earlier run has written settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otx.api.configuration.configurable_parameters import GROUP_FIELDS, is_layout
from otx.api.errors import InputError, check_version
from otx.api.utils.settings_files import read_settings

FORMAT_VERSION = 2


def read_versioned(path: Path) -> dict[str, Any]:
    """A file's entries. One that a person wrote needs no format version."""
    return without_version(read_settings(path), path)[1]


def without_version(entries: Mapping[str, Any], path: Path) -> tuple[int, dict[str, Any]]:
    """The checked format version, and the other entries."""
    others = dict(entries)
    stated = str(others.pop("format_version", FORMAT_VERSION))
    check_version(int(stated) if stated.isdecimal() else None, FORMAT_VERSION, path)
    return int(stated), others


def parameter_values(entries: dict[str, Any]) -> dict[str, Any]:
    """Plain values, from those or from the layout of OTX 1.6, in which each parameter is a mapping of its own."""
    values = {}
    for key, entry in entries.items():
        if isinstance(entry, dict) and ("value" in entry or "default_value" in entry):
            values[key] = entry.get("value", entry.get("default_value"))
        elif not (is_layout(entries) and key in GROUP_FIELDS):
            values[key] = parameter_values(entry) if isinstance(entry, dict) else entry
    return values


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
