"""Sending a job to ranks in other processes, and to other nodes, where its files may have other paths."""

import io
import os
import pickle
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np

from otx.api.errors import InputError
from otx.api.parameters import flatten
from otx.runtime.items import Array, Item, Source
from otx.runtime.media.images import file_of
from otx.runtime.media.video import Clip, FrameSequence, VideoSource
from otx.training.job import Job

DataPaths = Mapping[str, Sequence[str]]  # by the dotted name of their setting
_WORDS = ("tag", "note", "remote_dir")  # not inputs, whatever they look like


def find_paths(entries: Mapping[str, object]) -> DataPaths:
    found = {
        name: [_split(each)[0] for each in (value if isinstance(value, list) else [value]) if _is_path(each)]
        for name, value in flatten({key: value for key, value in entries.items() if key not in _WORDS}).items()
    }
    return {name: paths for name, paths in found.items() if paths}


def move_path(path: Path, moves: Mapping[str, str]) -> Path:
    """The path after the move of the innermost folder that holds it."""
    old = max((old for old in moves if path.is_relative_to(old)), key=len, default=None)
    return path if old is None else Path(moves[old]) / path.relative_to(old)


def with_moves(value: Any, moves: Mapping[str, str]) -> Any:
    if isinstance(value, Mapping):
        return {key: each if key in _WORDS else with_moves(each, moves) for key, each in value.items()}
    if isinstance(value, list):
        return [with_moves(each, moves) for each in value]
    if not _is_path(value):
        return value
    path, function = _split(value)
    return value if (new := move_path(Path(path), moves)) == Path(path) else f"{new}{function}"


def _split(value: str) -> tuple[str, str]:
    """A hook is named as file.py:function."""
    hook = re.fullmatch(r"(.*\.py)(:[\w.]+)", value)
    return (hook[1], hook[2]) if hook else (value, "")


def _is_path(value: object) -> bool:
    return isinstance(value, str) and Path(value).is_absolute()


@dataclass(frozen=True)
class SavedArray:
    path: Path

    def read(self) -> Array:
        return np.load(self.path)


def make_portable(subsets: Sequence[Sequence[Item]], folder: Path) -> list[list[Item]]:
    """Write the images that exist only in this process's memory to `folder`, so that other processes can read them."""
    paths = (folder / f"{number}.npy" for number in count())

    @cache
    def save_frames(video: VideoSource) -> VideoSource:
        if not isinstance(video, FrameSequence):
            return video
        return replace(video, sources={position: save(each) for position, each in video.sources.items()})

    def save(source: Source) -> Source:
        if isinstance(source, Clip):
            return replace(source, video_source=save_frames(source.video_source))
        if file_of(source):
            return source
        np.save(path := next(paths), source.read())
        return SavedArray(path)

    return [[replace(item, source=save(item.source)) for item in items] for items in subsets]


@dataclass(frozen=True)
class Payload:
    """A job for the other nodes, which read the images from their own disks."""

    job: bytes
    roots: DataPaths
    checkpoint: bytes | None
    age: float  # seconds since the run began; a start time would not do, as the nodes' clocks may differ

    @classmethod
    def pack(cls, job: Job) -> Self:
        class Packer(pickle.Pickler):
            def persistent_id(self, value: object) -> tuple[str, int | None] | None:
                return (str(value), _size(value)) if isinstance(value, Path) else None

        in_run_folder: dict[str, Any] = {name: None for name, value in vars(job).items() if isinstance(value, Path)}
        Packer(packed := io.BytesIO()).dump(replace(job, **in_run_folder))
        checkpoint = job.resume_from.read_bytes() if job.resume_from else None
        return cls(packed.getvalue(), find_paths(job.run_info.config), checkpoint, time.time() - job.started)

    def unpack(self, own_roots: DataPaths, folder: Path) -> Job:
        started, faulty = time.time() - self.age, set()
        moves = {
            old: new for name in self.roots for old, new in zip(self.roots[name], own_roots.get(name, ()), strict=False)
        }

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, facts: Any) -> Path:
                path = move_path(Path(facts[0]), moves)
                if facts[1] not in (None, _size(path)):
                    faulty.add(path)
                return path

        try:
            job = Unpacker(io.BytesIO(self.job)).load()
        except ImportError as error:
            raise InputError(f"{error}. Install it on every node, or give each its --extra-code-directory.") from None
        if faulty:
            raise InputError(
                f"{len(faulty)} data files are missing or differ from the first node's, such as {min(faulty)}. "
                "Copy the data to this node; if it lies elsewhere here, give this node its own --train-data-roots."
            )
        checkpoint = folder / f"checkpoint-{os.getpid()}"
        if self.checkpoint:
            checkpoint.write_bytes(self.checkpoint)
        resume_from = checkpoint if self.checkpoint else None
        return replace(job, checkpoint_path=checkpoint, resume_from=resume_from, started=started)


def _size(path: Path) -> int | None:
    return path.stat().st_size if os.path.isfile(path) else None  # noqa: PTH113 - it never raises
