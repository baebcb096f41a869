"""The copy of the extra code directory that a job runs, so that later edits do not reach a job in the queue."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from otx.api.errors import InputError

MOST_BYTES = 300 * 2**20
_NOT_CODE = ("__pycache__", "node_modules", "outputs")
_MARKS = ("pyvenv.cfg", "conda-meta", "checkpoints/last.pth", "job/attempt-1")  # of an environment or a run


def code_files(source: Path, left_out: Collection[str]) -> list[Path]:
    """All but hidden files, environments, runs and the folders in `left_out`."""
    files: list[Path] = []
    seen, size = {Path(each).resolve() for each in left_out} | {source.resolve()}, 0
    for parent, folders, names in os.walk(source, followlinks=True):
        inside = [Path(parent, name) for name in folders if name[0] != "." and name not in _NOT_CODE]
        inside = [each for each in inside if not any((each / mark).exists() for mark in _MARKS)]
        folders[:] = [each.name for each in inside if each.resolve() not in seen]
        seen |= {Path(parent).resolve()}  # a link may lead back here
        for path in (Path(parent, name) for name in names if name[0] != "."):
            if path.is_file():
                files.append(path)
                size += path.stat().st_size
        if size > MOST_BYTES:
            raise InputError(
                f"{source}: holds more than {MOST_BYTES >> 20} MiB, and would be copied with the job. Move data and "
                "models out of the extra code directory."
            )
    return files


def copy_code(source: Path, files: Collection[Path], target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for path in files:
        (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
