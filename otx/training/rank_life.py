"""What every rank's process does around its work, in training and in tests."""

import faulthandler
import os
import pickle
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import distributed

from otx.training.local_ranks import CANCEL, ENDED, NOTES
from otx.training.ranks import Ranks
from otx.training.signals import HAS_USER_SIGNALS, open_debugger
from otx.training.torchrun import end_with_parent


def begin(folder: Path) -> None:
    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: (folder / CANCEL).touch())
    rank, hidden = int(os.environ["RANK"]), folder / f".notes-{os.getpid()}"
    notes = os.open(hidden, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(notes)
    if HAS_USER_SIGNALS:
        faulthandler.register(signal.SIGUSR1, notes)
        signal.signal(signal.SIGUSR2, lambda *_: os.write(notes, open_debugger(rank).encode()))
    hidden.replace(folder / f"{NOTES}-{rank}-{os.getpid()}")  # which tells the parent that it may send signals


def join(folder: Path, device: torch.device, timeout: float) -> Ranks:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout))
    size = distributed.get_world_size()
    return Ranks(device, distributed.get_rank(), size, cancel_requested=(folder / CANCEL).exists)


def leave(folder: Path, ending: Any) -> None:
    """Leave the parent a word on how this rank ended."""
    rank = os.environ["RANK"]
    (hidden := folder / f".ended-{rank}").write_bytes(pickle.dumps(ending))
    hidden.replace(folder / f"{ENDED}-{time.time_ns()}-{rank}")


def end(status: int) -> NoReturn:
    """At once: a normal exit could wait for ever on a collective call."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def is_echo(error: BaseException) -> bool:
    """Whether it is a collective call that broke, which is how a rank learns that another has failed."""
    is_gloo = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    return is_gloo or isinstance(error, distributed.DistError)
