"""Running trials and folds in processes of their own, so that one can crash or hang alone.

A piece of work and whoever started it talk through the files of a folder, so it may as well run as a cluster's job.
"""

import logging
import math
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from otx.api.errors import OTXError
from otx.api.plugins import add_code_directory, code_directories
from otx.api.utils.secrets import redacted
from otx.experiments.outputs import logging_to
from otx.runtime.files import write_bytes
from otx.training.devices import Devices
from otx.training.distributed.processes import WORK, Child, MessageFile, call_work
from otx.training.events import EpochResult, Event, Listener, Progress

logger = logging.getLogger(__name__)

SCRATCH = ".work"
_MESSAGES, _CANCEL, _ORDERS = "messages", "cancel", "orders"
_POLL_SECONDS, _SECONDS_BETWEEN_SIGNS_OF_LIFE = 0.05, 0.5

PoolTask = Callable[[Devices, Listener, Callable[[], bool]], object]  # the last says whether it is cancelled


class Executor:
    """A slot for each GPU or process. Its worker stays for the next piece of work, which saves importing torch."""

    def __init__(self, devices: Devices) -> None:
        self.devices, self.slots = devices, devices.processes
        self._workers: dict[int, Child] = {}

    def share(self, slot: int, alone: bool) -> tuple[Devices, int]:
        """The devices and threads (0 for torch's choice) of a slot, or of work that has all slots to itself."""
        if alone:
            return self.devices, torch.get_num_threads()
        return Devices(self.devices.gpus[slot : slot + 1]), max(1, torch.get_num_threads() // self.slots)

    def start(self, slot: int, folder: Path) -> None:
        if slot not in self._workers or self._workers[slot].has_ended:
            self.kill(slot)
            private = Path(tempfile.mkdtemp(prefix="otx-worker-"))
            self._workers[slot] = Child("It", partial(_serve, private), private, {})
        MessageFile[Path](self._workers[slot].folder / _ORDERS).put_nowait(folder)

    def find_failure(self, slot: int) -> str | None:
        """Why the slot's process is gone; None while it waits or runs."""
        if not self._workers[slot].has_ended:
            return None
        failure = self._workers[slot].find_failure()
        return failure.message if failure else "Its process ended without a result."

    def kill(self, slot: int) -> None:
        """End whatever the slot holds, if anything."""
        if worker := self._workers.pop(slot, None):
            worker.kill()
            shutil.rmtree(worker.folder, ignore_errors=True)


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    error: str | None = None


@dataclass
class _Running:
    key: int
    scratch: Path
    messages: MessageFile[Event | Outcome]
    patience: float
    heard: float | None = None  # None until it first speaks, as it may wait in a queue


class Pool:
    def __init__(self, executor: Executor) -> None:
        self.executor, self.longest_silence = executor, 0.0
        self._running: dict[int, _Running] = {}  # by slot

    def close(self) -> None:
        for slot in range(self.executor.slots):
            self.executor.kill(slot)
        for running in self._running.values():
            shutil.rmtree(running.scratch, ignore_errors=True)

    def __len__(self) -> int:
        return len(self._running)

    @property
    def has_room(self) -> bool:
        return len(self) < self.executor.slots

    def start(self, key: int, work: PoolTask, folder: Path, alone: bool = False, patience: float = math.inf) -> None:
        """The work's log goes to `folder`. It has hung after `patience` seconds without progress."""
        slot = next(slot for slot in range(self.executor.slots) if slot not in self._running)
        scratch = folder.absolute() / SCRATCH
        shutil.rmtree(scratch, ignore_errors=True)
        call = partial(_perform, scratch, code_directories(), pickle.dumps(work), *self.executor.share(slot, alone))
        write_bytes(scratch / WORK, pickle.dumps(call))
        self._running[slot] = _Running(key, scratch, MessageFile(scratch / _MESSAGES), patience)
        self.executor.start(slot, scratch)

    def cancel(self, key: int) -> None:
        for running in self._running.values():
            if running.key == key:
                (running.scratch / _CANCEL).touch()

    def poll(self) -> Iterator[tuple[int, EpochResult | Outcome]]:
        """After a short wait, what has happened since the last call. An outcome frees its slot."""
        time.sleep(_POLL_SECONDS)
        for slot, running in list(self._running.items()):
            failure, outcome, now = self.executor.find_failure(slot), None, time.monotonic()
            for message in running.messages.poll():
                self.longest_silence = max(self.longest_silence, now - (running.heard or now))
                running.heard = now
                if isinstance(message, EpochResult):
                    yield running.key, message
                elif isinstance(message, Outcome):
                    outcome = message
            if running.heard and now - running.heard > running.patience:
                failure = f"It hung: there was no progress for {running.patience:.0f} s."
            if outcome := outcome or (Outcome(error=failure) if failure else None):
                if outcome.error:
                    self.executor.kill(slot)  # whatever went wrong may have left the process unfit
                shutil.rmtree(self._running.pop(slot).scratch, ignore_errors=True)
                yield running.key, outcome


def _serve(private: Path) -> None:
    """Do the work in each folder that is named, until the process is killed."""
    orders = MessageFile[Path](private / _ORDERS)
    while True:
        for folder in list(orders.poll()):
            call_work(folder)
        time.sleep(_POLL_SECONDS)


def _perform(scratch: Path, code: Sequence[Path], work: bytes, devices: Devices, threads: int) -> None:
    """`work` is a pickled `PoolTask`, which may need the `code` directories to be read."""
    messages, spoke = MessageFile[Event | Outcome](scratch / _MESSAGES), 0.0

    def listen(event: Event) -> None:
        nonlocal spoke
        if isinstance(event, EpochResult) or time.monotonic() - spoke > _SECONDS_BETWEEN_SIGNS_OF_LIFE:
            messages.put_nowait(event)
            spoke = time.monotonic()

    logging.getLogger("otx").setLevel(logging.INFO)
    with logging_to(scratch.parent / "otx.log"):
        try:
            for directory in code:
                add_code_directory(directory)
            task = pickle.loads(work)
            listen(Progress("Starting", 0, 0))
            torch.set_num_threads(threads or torch.get_num_threads())
            outcome = Outcome(task(devices, listen, (scratch / _CANCEL).exists))
        except Exception as error:
            logger.exception("The work failed.")
            outcome = Outcome(error=redacted(str(error) if isinstance(error, OTXError) else repr(error)))
    messages.put_nowait(outcome)
