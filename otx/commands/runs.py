"""`otx runs`: the training runs under some folders, and how they differ."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from otx.api.errors import InputError, choices_hint
from otx.api.parameters import flatten
from otx.api.utils.values import JsonObject
from otx.experiments.outputs import PathLike, Paths
from otx.experiments.run.config import CONFIG_FILES
from otx.experiments.run.provenance import RECORD_FILE, read_record
from otx.experiments.settings import read_stored_json, read_versioned

logger = logging.getLogger(__name__)

_DEPTH = 4
_RECORDED = ("status", "started", "command", "data_fingerprint", "git", "packages", "python")


def runs(folders: Paths = ".", *, tag: Sequence[str] | str = (), compare: Sequence[PathLike] = ()) -> list[JsonObject]:
    """List the training runs under some folders, oldest first.

    Args:
        folders: Where to look.
        tag: Only the runs with this tag. It may be repeated.
        compare: Show how these runs differ, by id or folder.
    """
    roots = [Path(each).expanduser() for each in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    if lacking := [root for root in roots if not root.is_dir()]:
        raise InputError(f"{lacking[0]}: is not a folder. Give one that holds runs.")
    found = []
    for folder in {path.resolve(): path for root in roots for path in _walk_runs(root, _DEPTH)}.values():
        try:
            found.append(_describe(folder))
        except InputError as error:
            logger.warning("%s", error)
    if compare and tag:
        raise InputError("--compare names its runs, so --tag has no effect. Leave it out.")
    if compare:
        return [_find_run(str(name), found) for name in compare]
    wanted = {tag} if isinstance(tag, str) else set(tag)
    tagged = (run for run in found if wanted <= set(run["tags"]))
    return sorted(tagged, key=lambda run: (run["started"] or "", run["folder"]))


def list_differences(described: Sequence[JsonObject]) -> dict[str, list[Any]]:
    """The metrics of each run, and then whatever else is not the same in all."""
    kept = ("validation", "seconds", "settings", "data_fingerprint", "git", "packages", "python")
    flat = [flatten({key: run[key] for key in kept}) for run in described]
    names = dict.fromkeys(name for key in kept for each in flat for name in each if name.partition(".")[0] == key)
    rows = {name: [each.get(name) for each in flat] for name in names}
    return {
        name.removeprefix("settings."): values
        for name, values in rows.items()
        if name.startswith("validation.") or any(value != values[0] for value in values)
    }


def explain_incomparable(described: Sequence[JsonObject]) -> str:
    """Why the runs' scores cannot be set against each other. Empty if they come from the same images."""
    validation, data = ({run[key] for run in described} for key in ("validation_fingerprint", "data_fingerprint"))
    is_known = None not in validation
    if len(validation if is_known else data) == 1:
        return ""
    return (
        f"These scores {'come' if is_known else 'may come'} from different images, so they do not say which model is "
        "better. `otx compare` scores two models on the same ones."
    )


def _is_run(folder: Path) -> bool:
    return (folder / RECORD_FILE).is_file() and (folder / CONFIG_FILES[0]).is_file()


def _walk_runs(folder: Path, depth: int) -> Iterator[Path]:
    if _is_run(folder):
        yield folder
    elif depth and os.access(folder, os.R_OK | os.X_OK):
        with os.scandir(folder) as entries:
            inner = sorted(e.name for e in entries if e.is_dir(follow_symlinks=False) and not e.name.startswith("."))
        for name in inner:
            yield from _walk_runs(folder / name, depth - 1)


def _describe(folder: Path) -> JsonObject:
    record, settings = read_record(folder), read_versioned(folder / CONFIG_FILES[0])
    metrics = read_stored_json(folder / "metrics.json", 1, "So that run is left out.")
    return {
        "run_id": record.get("run_id"),
        "folder": str(folder),
        "template": record.get("template"),
        "tags": record.get("tags", []),
        "notes": record.get("notes", {}),
        **{key: record.get(key) for key in _RECORDED},
        "validation": metrics.get("validation", {}),
        "validation_fingerprint": metrics.get("validation_fingerprint"),
        "seconds": metrics.get("seconds"),
        "settings": settings,
    }


def _find_run(name: str, found: Sequence[JsonObject]) -> JsonObject:
    if _is_run(Path(name)):
        return _describe(Path(name))
    matches = [run for run in found if run["run_id"] == name]
    if len(matches) > 1:
        raise InputError(f"Several runs have the id {name}. Name one of {', '.join(run['folder'] for run in matches)}.")
    if not matches:
        raise InputError(f"There is no run '{name}'. {choices_hint(name, [run['run_id'] for run in found])}")
    return matches[0]
