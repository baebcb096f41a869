"""Running trials and folds in processes of their own, so that one can crash or hang alone.

A piece of work and whoever started it talk through the files of a folder. So a `Executor` may as well run the work
as a cluster's job.
"""

import json
import math
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Protocol, Self

import torch

from otx.api.plugins import code_directories
from otx.runtime.files import write_bytes
from otx.training.devices import Devices
from otx.training.distributed.processes import MessageFile, start_child
from otx.training.events import EpochResult, Listener
from otx.training.signals import KILLED, MEMORY_ADVICE, SIGKILL

SCRATCH = ".work"
WORK, MESSAGES, CANCEL = "work", "messages", "cancel"
_WORKER = [sys.executable, "-P", "-m", "otx.experiments.tuning.worker"]
_POLL_SECONDS = 0.05

PoolTask = Callable[[Devices, Listener, Callable[[], bool]], object]  # the last says whether it is cancelled


def worker_command(folder: Path) -> list[str]:
    """Does the work in that folder, and ends."""
    return [*_WORKER, str(folder)]


class Executor(Protocol):
    """Runs at most one piece of work in each of its slots."""

    slots: int

    def share(self, slot: int, alone: bool) -> tuple[Devices, int]:
        """The devices and threads (0 for torch's choice) of a slot, or of work that has all slots to itself."""

    def start(self, slot: int, folder: Path) -> None: ...

    def failure(self, slot: int) -> str | None:
        """Why the slot's process is gone; None while it waits or runs."""

    def kill(self, slot: int) -> None:
        """End whatever the slot holds, if anything."""


class LocalExecutor:
    """A slot for each GPU or process. Its worker stays for the next piece of work, which saves importing torch."""

    def __init__(self, devices: Devices) -> None:
        self.devices, self.slots = devices, devices.processes
        self._workers: dict[int, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}

    def share(self, slot: int, alone: bool) -> tuple[Devices, int]:
        if alone:
            return self.devices, torch.get_num_threads()
        return Devices(self.devices.gpus[slot : slot + 1]), max(1, torch.get_num_threads() // self.slots)

    def start(self, slot: int, folder: Path) -> None:
        if slot not in self._workers or self.failure(slot):
            self.kill(slot)
            output = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `kill`
            self._workers[slot] = start_child(_WORKER, output, {}, subprocess.PIPE), output
        orders = self._workers[slot][0].stdin
        assert orders is not None
        with suppress(BrokenPipeError):  # `failure` will tell
            orders.write(json.dumps(str(folder)).encode() + b"\n")

    def failure(self, slot: int) -> str | None:
        process, output = self._workers[slot]
        if (status := process.poll()) is None:
            return None
        if status == -SIGKILL:
            return f"It {KILLED}. {MEMORY_ADVICE}"
        output.seek(0)
        last = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"Its process ended with status {status}. {last[:300]}".strip()

    def kill(self, slot: int) -> None:
        if slot in self._workers:
            process, output = self._workers.pop(slot)
            with process, output:
                process.kill()


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    error: str | None = None


@dataclass
class _Running:
    key: int
    scratch: Path
    messages: MessageFile
    heard: float | None = None  # None until it first speaks, as it may wait in a queue


@dataclass
class Pool:
    executor: Executor
    hang_seconds: float = math.inf
    longest_silence: float = 0.0
    _running: dict[int, _Running] = field(default_factory=dict)  # by slot

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for slot in range(self.executor.slots):
            self.executor.kill(slot)
        for running in self._running.values():
            shutil.rmtree(running.scratch, ignore_errors=True)

    def __len__(self) -> int:
        return len(self._running)

    @property
    def has_room(self) -> bool:
        return len(self) < self.executor.slots

    def start(self, key: int, work: PoolTask, folder: Path, alone: bool = False) -> None:
        """The work's log goes to `folder`."""
        slot = next(slot for slot in range(self.executor.slots) if slot not in self._running)
        scratch = folder.absolute() / SCRATCH
        shutil.rmtree(scratch, ignore_errors=True)
        parts = code_directories(), (work, *self.executor.share(slot, alone))  # the first is needed to read the second
        write_bytes(scratch / WORK, b"".join(map(pickle.dumps, parts)))
        self._running[slot] = _Running(key, scratch, MessageFile(scratch / MESSAGES))
        self.executor.start(slot, scratch)

    def cancel(self, key: int) -> None:
        for running in self._running.values():
            if running.key == key:
                (running.scratch / CANCEL).touch()

    def poll(self) -> Iterator[tuple[int, EpochResult | Outcome]]:
        """After a short wait, what has happened since the last call. An outcome frees its slot."""
        time.sleep(_POLL_SECONDS)
        for slot, running in list(self._running.items()):
            failure, outcome, now = self.executor.failure(slot), None, time.monotonic()
            for message in running.messages.poll():
                self.longest_silence = max(self.longest_silence, now - (running.heard or now))
                running.heard = now
                if isinstance(message, EpochResult):
                    yield running.key, message
                elif isinstance(message, Outcome):
                    outcome = message
            if running.heard and now - running.heard > self.hang_seconds:
                failure = f"It hung: there was no progress for {self.hang_seconds:.0f} s."
            if outcome := outcome or (Outcome(error=failure) if failure else None):
                if outcome.error:
                    self.executor.kill(slot)  # whatever went wrong may have left the process unfit
                shutil.rmtree(self._running.pop(slot).scratch, ignore_errors=True)
                yield running.key, outcome
