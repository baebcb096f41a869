"""Running a job here, or in ranks under torchrun.

torchrun is a child process, because starting it in this one would replace the host's signal handlers. The ranks
read the job from a private folder and write their events and errors back to it.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np

from otx.api.errors import OTXError
from otx.runtime.clips import Clip, Footage, FrameSequence
from otx.runtime.images import file_of
from otx.runtime.items import Array, Item, Source
from otx.runtime.machine import usable_cpus
from otx.training.devices import Devices
from otx.training.events import Listener
from otx.training.job import Job
from otx.training.loop import run_job
from otx.training.ranks import Ranks
from otx.training.state import RunState

logger = logging.getLogger(__name__)

JOB, EVENTS, CANCEL, FAILURE, OUTPUT = "job", "events", "cancel", "failure", "output"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5


def launch(job: Job, devices: Devices, listener: Listener, cancel_requested: Callable[[], bool]) -> RunState:
    if devices.processes == 1:
        return run_job(job, Ranks(devices.of_rank(), listener=listener, cancel_requested=cancel_requested))
    job.checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".ranks-", dir=job.checkpoint_path.parent.resolve()) as name:
        folder = Path(name)
        job = replace(job, train=_portable(job.train, folder / "train"), val=_portable(job.val, folder / "val"))
        (folder / JOB).write_bytes(pickle.dumps((job, devices)))
        with (folder / EVENTS).open("w+b") as events, (folder / OUTPUT).open("wb") as output:
            child = _start_torchrun(folder, devices, output)
            try:
                state = _relay(child, folder, events, listener, cancel_requested)
            finally:
                _end(child)
        if state is None:
            raise _first_failure(folder)
        return state


@dataclass(frozen=True)
class SavedArray:
    path: Path

    def read(self) -> Array:
        return np.load(self.path)


def _portable(items: Sequence[Item], folder: Path) -> list[Item]:
    """Pixels that only the host process can produce are written out for the ranks."""
    folder.mkdir()
    paths = (folder / f"{number}.npy" for number in count())

    @cache
    def frames(footage: Footage) -> Footage:
        if not isinstance(footage, FrameSequence):
            return footage
        return replace(footage, sources={position: portable(each) for position, each in footage.sources.items()})

    def portable(source: Source) -> Source:
        if isinstance(source, Clip):
            return replace(source, footage=frames(source.footage))
        if file_of(source):
            return source
        np.save(path := next(paths), source.read())
        return SavedArray(path)

    return [replace(item, source=portable(item.source)) for item in items]


def _start_torchrun(folder: Path, devices: Devices, output: IO[bytes]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={devices.processes}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]  # port 0: a free one
    command += [f"--log-dir={folder}", "--module", "otx.training.rank_process", str(folder)]
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // devices.processes))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    # The ranks import what this process would import, and nothing from a working folder that it would not.
    imports = {"PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path), "PYTHONSAFEPATH": "1"}
    # The ranks watch their standard input: it closes when this process ends, however that happens.
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=defaults | dict(os.environ) | imports,
        start_new_session=True,
    )


def _relay(
    child: subprocess.Popen[bytes],
    folder: Path,
    events: IO[bytes],
    listener: Listener,
    cancel_requested: Callable[[], bool],
) -> RunState | None:
    """Pass on what rank 0 says, until it gives its result or the ranks are gone."""
    while True:
        ended = child.poll() is not None
        for message in _whole_messages(events):
            if isinstance(message, RunState):
                return message
            if isinstance(message, logging.LogRecord):
                if (source := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    source.handle(message)
            else:
                listener(message)
        if ended:
            return None
        if cancel_requested():
            (folder / CANCEL).touch()
        time.sleep(_POLL_SECONDS)


def _whole_messages(events: IO[bytes]) -> list[Any]:
    messages = []
    while True:
        start = events.tell()
        try:
            messages.append(pickle.load(events))
        except (EOFError, pickle.UnpicklingError):  # the rest is still being written
            events.seek(start)
            return messages


def _end(child: subprocess.Popen[bytes]) -> None:
    assert child.stdin is not None
    child.stdin.close()
    for request in (signal.SIGTERM, signal.SIGKILL):
        child.send_signal(request)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
            return


def _first_failure(folder: Path) -> Exception:
    """A rank's failure makes the others fail too, so only the earliest one is a cause."""
    output = (folder / OUTPUT).read_text(errors="replace")
    logger.debug("torchrun said:\n%s", output)
    if "SIGKILL" in output:
        return OTXError("A rank was killed, most often for lack of memory. Use fewer ranks or a smaller batch.")
    if failures := sorted(folder.glob(f"{FAILURE}-*")):
        return pickle.loads(failures[0].read_bytes())
    return OTXError(f"The ranks ended without a result. torchrun's last words:\n{output[-2000:]}")
