"""The program that torchrun starts for each rank."""

import logging
import os
import pickle
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from otx.api.errors import InputError, OTXError
from otx.runtime.machine import keep_freed_memory
from otx.training.launch import CANCEL, EVENTS, FAILURE, JOB
from otx.training.loop import run_job
from otx.training.ranks import Ranks

DEFAULT_TIMEOUT_SECONDS = 1800


class Outbox(logging.Handler):
    """Rank 0's line to the parent, for events and log records alike."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = path.open("ab", buffering=0)

    def send(self, message: Any) -> None:
        self._file.write(pickle.dumps(message))

    def emit(self, record: logging.LogRecord) -> None:
        self.send(logging.makeLogRecord(vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}))


def train_as_rank(folder: Path) -> None:
    job, devices = pickle.loads((folder / JOB).read_bytes())
    device = devices.of_rank(int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=float(os.environ.get("TORCH_DIST_TIMEOUT", DEFAULT_TIMEOUT_SECONDS)))
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    ranks = Ranks(
        device, distributed.get_rank(), distributed.get_world_size(), cancel_requested=(folder / CANCEL).exists
    )
    outbox = Outbox(folder / EVENTS)
    if ranks.is_first:
        ranks.listener = outbox.send
        logging.getLogger("otx").addHandler(outbox)
        logging.getLogger("otx").setLevel(logging.DEBUG)
    state = run_job(job, ranks)
    ranks.largest(0)  # no rank leaves while another still needs it
    if ranks.is_first:
        outbox.send(state)


def end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main(folder: Path) -> None:
    threading.Thread(target=end_with_parent, daemon=True).start()
    keep_freed_memory()
    try:
        train_as_rank(folder)
    except Exception as error:
        rank = os.environ["RANK"]
        kind = InputError if isinstance(error, InputError) else OTXError
        cause = kind(str(error) if isinstance(error, OTXError) else f"Rank {rank} failed: {error!r}")
        cause.add_note(traceback.format_exc())
        report = folder / f".{rank}"
        report.write_bytes(pickle.dumps(cause))
        report.replace(folder / f"{FAILURE}-{time.time_ns()}-{rank}")
        os._exit(1)  # a normal exit could wait for ever on a collective call
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
