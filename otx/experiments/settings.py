"""Reading the files in which a user or an earlier run has written settings, and the paths and lists in those."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from otx.api.configuration.configurable_parameters import GROUP_FIELDS, is_layout
from otx.api.errors import InputError, check_version
from otx.api.utils.secrets import HIDDEN, is_secret_name, redacted
from otx.api.utils.settings_files import read_settings
from otx.api.utils.values import JsonObject, as_type
from otx.experiments.remote import is_url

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


def parameter_values(entries: dict[str, object]) -> JsonObject:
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


def absolute_path(value: object, base: Path, what: str) -> str:
    """Or a URL. The empty text undoes what an earlier layer has set."""
    given = as_type(str, value)
    return given if is_url(given) or not given else str((base / Path(given).expanduser()).absolute())


def read_template(value: object, base: Path, what: str) -> object:
    return absolute_path(value, base, what) if as_type(str, value).lower().endswith((".yaml", ".yml")) else value


def read_group_rule(value: object, base: Path, what: str) -> object:
    from otx.data.splitting.groups import is_group_table

    return absolute_path(value, base, what) if is_group_table(as_type(str, value)) else value


def read_hook(value: object, base: Path, what: str) -> object:
    if callable(value):
        return value
    file, _, function = (given := as_type(str, value)).rpartition(":")
    return f"{absolute_path(file, base, what)}:{function}" if file.endswith(".py") else given


def read_gpus(value: object, base: Path, what: str) -> str:
    return ",".join(as_type(list[str], value))


def read_tags(value: object, base: Path, what: str) -> list[str]:
    return list(dict.fromkeys(as_type(list[str], value)))


def read_names(value: object, base: Path, what: str) -> list[str]:
    """Several, in a list or with commas between them."""
    return [word.strip() for given in read_tags(value, base, what) for word in given.split(",") if word.strip()]


def read_run_id(value: object, base: Path, what: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", given := as_type(str, value)):
        raise ValueError(f"names a folder, so it must be up to 100 letters, digits, dots and dashes; not '{given}'.")
    return given


def read_notes(value: object, base: Path, what: str) -> dict[str, str]:
    pairs = _read_pairs(value).items()
    return {key: HIDDEN if is_secret_name(key) else redacted(as_type(str, given)) for key, given in pairs}


def read_validation_sets(value: object, base: Path, what: str) -> dict[str, list[str]]:
    sets = _read_pairs(value)
    if taken := [name for name in sets if name in ("val", "train")]:
        raise ValueError(f"cannot be called {taken[0]}, which is the name of the usual one. Choose another name.")
    return {name: absolute_paths(roots, base, f"{what}.{name}") for name, roots in sets.items()}


def parse_milliseconds(text: str) -> str:
    return text.strip().lower().removesuffix("ms")


def _read_pairs(value: object) -> dict[str, object]:
    """A mapping, or texts such as key=value."""
    if isinstance(value, Mapping):
        return as_type(dict[str, object], value)
    pairs: dict[str, object] = {}
    for given in as_type(list[str], value):
        key, equals, rest = given.partition("=")
        if not (equals and key.strip()):
            raise ValueError(f"must be name=value, not '{given}'.")
        if key.strip() in pairs:
            raise ValueError(f"gives '{key}' twice.")
        pairs[key.strip()] = rest
    return pairs
