"""Caches of what frozen layers give: the backbone for the head warm-up, and a transformer's blocks for validation."""

import hashlib
import io
import json
import pickle
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Protocol, overload, runtime_checkable

import torch
from torch import Tensor, nn

from otx.api.errors import OTXError
from otx.api.parameters import flatten
from otx.runtime.files import atomic_write
from otx.training.job import Job
from otx.training.learner import Entry
from otx.training.parameters import TrainerParameters


class DiskRoom:
    """Caches may fill half of the space that is free when they start. The rest is for checkpoints, and for others."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reserved = shutil.disk_usage(folder).free // 2

    def holds(self, size: int) -> bool:
        return shutil.disk_usage(self._folder).free - size > self._reserved


class FeatureStore:
    """One rank's first entries: in memory up to a limit, then if it `spills` in a temporary file without a name."""

    def __init__(self, limit_bytes: int, folder: Path, spills: bool) -> None:
        self.is_full = False
        self._free_bytes = limit_bytes
        self._disk = DiskRoom(folder) if spills else None
        self._spill = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 - closed by `close`
        self._entries: list[Entry | tuple[int, int]] = []  # a tuple is an offset and a length in the file

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Entry:
        entry = self._entries[index]
        if isinstance(entry, dict):
            return entry
        self._spill.seek(entry[0])
        return _from_bytes(self._spill.read(entry[1]))

    def add(self, entry: Entry) -> None:
        """Once an entry does not fit, the store `is_full`, and takes no more."""
        if self.is_full:
            return
        targets = [value for key, value in entry.items() if key != "features"]
        size = sum(tensor.nbytes for tensor in (*entry["features"], *targets))
        if size <= self._free_bytes:
            self._free_bytes -= size
            self._entries.append(entry)
            return
        self.is_full = True
        if self._disk and self._disk.holds(size):
            content, offset = _to_bytes(entry), self._spill.seek(0, io.SEEK_END)
            with suppress(OSError):  # a quota may be lower than the free space
                if self._spill.write(content) == len(content):
                    self._entries.append((offset, len(content)))
                    self.is_full = False

    def close(self) -> None:
        self._entries.clear()
        self._spill.close()


class StoredFeatures(Sequence[list[Tensor]]):
    """Only the features of some entries, read as they are asked for."""

    def __init__(self, count: int, entry: Callable[[int], Entry]) -> None:
        self._count, self._entry = count, entry

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> list[Tensor]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[Tensor]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._entry(range(self._count)[index])["features"]


class FeatureCache:
    """Entries on disk, a file for each, which any number of jobs and ranks may read and write at once."""

    def __init__(self, folder: Path, job: Job) -> None:
        self._folder = folder / _hash_config(job)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._disk = DiskRoom(self._folder)

    def get(self, view: int, index: int) -> Entry | None:
        return _read_entry(self._path(view, index))

    def put(self, view: int, index: int, entry: Entry) -> None:
        _write_entry(self._path(view, index), entry, self._disk)

    def _path(self, view: int, index: int) -> Path:
        return self._folder / f"{view}-{index}.pt"


class OutputCache:
    """What a module with these weights gives for each image, in files that later runs find by the pixels."""

    def __init__(self, folder: Path, module: nn.Module) -> None:
        weights = hashlib.sha256(repr(module).encode())
        for value in module.state_dict().values():
            weights.update(value.cpu().numpy().tobytes())
        self._folder = folder / weights.hexdigest()[:16]
        self._folder.mkdir(parents=True, exist_ok=True)
        self._disk = DiskRoom(self._folder)

    def apply(self, compute: Callable[[Tensor], list[Tensor]], images: Tensor) -> list[Tensor]:
        hashes = (hashlib.sha256(repr(row.shape).encode() + row.tobytes()) for row in images.cpu().numpy())
        paths = [self._folder / f"{each.hexdigest()}.pt" for each in hashes]
        entries = {row: entry for row, path in enumerate(paths) if (entry := _read_entry(path))}
        if missing := [row for row in range(len(paths)) if row not in entries]:
            for row, *levels in zip(missing, *compute(images[missing]), strict=True):
                entries[row] = {"features": [level.to("cpu", copy=True) for level in levels]}
                _write_entry(paths[row], entries[row], self._disk)
        rows = (entries[row]["features"] for row in range(len(paths)))
        return [torch.stack([each.float() for each in level]).to(images.device) for level in zip(*rows, strict=True)]


@dataclass(frozen=True)
class FrozenBlocks:
    """The first blocks of a transformer. Each takes the tokens of the one before it."""

    blocks: Sequence[nn.Module]
    tapped: Collection[int]  # the positions of those whose output is also a feature map


@runtime_checkable
class HasFrozenBlocks(Protocol):
    def frozen_blocks(self) -> FrozenBlocks | None: ...


class FrozenBlockCache:
    """What the frozen blocks give for the validation images, which is the same in every epoch.

    For one thread on the CPU. Once it holds `most_bytes`, further batches are computed each time.
    """

    def __init__(self, learner: nn.Module, most_bytes: int) -> None:
        found = (module.frozen_blocks() for module in learner.modules() if isinstance(module, HasFrozenBlocks))
        self.frozen = next(filter(None, found), None)
        self.free_bytes = most_bytes
        self._by_input: dict[bytes, dict[int, Tensor]] = {}
        self._outputs: dict[int, Tensor] = {}  # of the batch that is passing through, by the block's position

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this, the frozen blocks answer from the cache."""
        with ExitStack() as undo:
            for position, block in enumerate(self.frozen.blocks if self.frozen else ()):
                block.forward = partial(self._forward, position)
                undo.callback(delattr, block, "forward")
            yield

    def _forward(self, position: int, tokens: Tensor, **options: object) -> Tensor:
        if position == 0:
            key = hashlib.sha256(tokens.numpy().tobytes()).digest()
            self._outputs = self._by_input.get(key) or self._compute(key, tokens, options)
        return self._outputs.get(position, tokens)  # nothing reads the output of a block that is not in there

    def _compute(self, key: bytes, tokens: Tensor, options: dict[str, object]) -> dict[int, Tensor]:
        assert self.frozen is not None
        outputs, last = {}, len(self.frozen.blocks) - 1
        for position, block in enumerate(self.frozen.blocks):
            tokens = type(block).forward(block, tokens, **options)
            if position == last or position in self.frozen.tapped:
                outputs[position] = tokens
        size = sum(output.nbytes for output in outputs.values())
        if size <= self.free_bytes:
            self._by_input[key] = outputs
            self.free_bytes -= size
        return outputs


def _hash_config(job: Job) -> str:
    """A hash of all settings that may change a feature. Of the trainer's own, only those of precision do."""
    ignored = {f"learning_parameters.{each.name}" for each in fields(TrainerParameters)}
    parameters = {name: value for name, value in flatten(job.metadata.parameters).items() if name not in ignored}
    precision = [job.settings.mixed_precision, job.settings.head_int8]
    config = [job.metadata.template_id, parameters, job.metadata.pipeline, job.seed, precision]
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]


def _read_entry(path: Path) -> Entry | None:
    try:
        return _from_bytes(path.read_bytes())
    except (OSError, EOFError, ValueError, RuntimeError, pickle.UnpicklingError):  # absent, or cut short
        return None


def _write_entry(path: Path, entry: Entry, disk: DiskRoom) -> None:
    """Unless the disk has no room for it."""
    if disk.holds(len(content := _to_bytes(entry))):
        with suppress(OTXError), atomic_write(path, sync=False) as file:
            file.write(content)


def _to_bytes(entry: Entry) -> bytes:
    buffer = io.BytesIO()
    torch.save(entry, buffer)
    return buffer.getvalue()


def _from_bytes(content: bytes) -> Entry:
    return torch.load(io.BytesIO(content), weights_only=True)
