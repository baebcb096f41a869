"""The program of each rank of a training run."""

import logging
import os
import pickle
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import distributed

from otx.api.errors import InputError, OTXError
from otx.runtime.machine import tune_process
from otx.training import rank_life
from otx.training.local_ranks import EVENTS, JOB, SETUP
from otx.training.loop import run_job
from otx.training.nodes import ECHO, RAISED, Failure
from otx.training.places import timeout_seconds
from otx.training.shipping import Parcel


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
    devices, data_paths = pickle.loads((folder / SETUP).read_bytes())
    ranks = rank_life.join(folder, devices.of_rank(int(os.environ["LOCAL_RANK"])), timeout_seconds())
    job = pickle.loads((folder / JOB).read_bytes()) if (folder / JOB).exists() else None
    if devices.place:
        parcels = [Parcel.of(job) if job and ranks.is_first else None]
        distributed.broadcast_object_list(parcels, 0)
        job = job or parcels[0].opened(data_paths, folder)  # type: ignore[union-attr]
        parcels.clear()
    assert job is not None
    outbox = Outbox(folder / EVENTS)
    if ranks.is_first:
        ranks.listener = outbox.send
        logging.getLogger("otx").addHandler(outbox)
        logging.getLogger("otx").setLevel(logging.DEBUG)
    # The loop shares the cache out between all ranks, but each node has that much.
    state = run_job(replace(job, cache_bytes=job.cache_bytes * ranks.size // devices.ranks_on_node), ranks)
    ranks.largest(0)  # no rank leaves while another still needs it
    if ranks.is_first:
        outbox.send(state)


def failure_of(error: Exception) -> Failure:
    rank, trace = os.environ["RANK"], traceback.format_exc()
    if rank_life.is_echo(error):
        advice = f"A rank that hangs is waited for {timeout_seconds():g} s, which TORCH_DIST_TIMEOUT sets."
        return Failure(ECHO, f"Rank {rank} lost the others: {str(error).splitlines()[0]}\n{advice}", trace=trace)
    message = str(error) if isinstance(error, OTXError) else f"Rank {rank} failed: {error!r}"
    return Failure(RAISED, message, isinstance(error, InputError), trace)


def main(folder: Path) -> None:
    rank_life.begin(folder)
    tune_process()
    failure = None
    try:
        train_as_rank(folder)
    except Exception as error:
        failure = failure_of(error)
    rank_life.leave(folder, failure)
    rank_life.end(1 if failure else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
