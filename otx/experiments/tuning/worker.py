"""The program that does a trial or a fold: the one in the folder that it is given, or else those named on stdin."""

import json
import logging
import os
import pickle
import queue
import sys
import threading
import time
from pathlib import Path

import torch

from otx.api.errors import OTXError
from otx.api.plugins import add_code_directory
from otx.api.utils.secrets import redacted
from otx.experiments.outputs import logging_to
from otx.experiments.tuning.pool import CANCEL, MESSAGES, WORK, Outcome
from otx.runtime.machine import tune_process
from otx.training.distributed.processes import MessageFile
from otx.training.events import EpochResult, Event, Progress
from otx.training.signals import handling_signals, raise_oom_score

logger = logging.getLogger("otx.experiments.tuning.worker")

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 0.5


def perform(scratch: Path) -> None:
    messages, spoke = MessageFile(scratch / MESSAGES), 0.0

    def listen(event: Event) -> None:
        nonlocal spoke
        if isinstance(event, EpochResult) or time.monotonic() - spoke > _SECONDS_BETWEEN_SIGNS_OF_LIFE:
            messages.put_nowait(event)
            spoke = time.monotonic()

    with logging_to(scratch.parent / "otx.log"):
        try:
            with (scratch / WORK).open("rb") as file:
                for directory in pickle.load(file):
                    add_code_directory(directory)
                work, devices, threads = pickle.load(file)
            listen(Progress("Starting", 0, 0))
            torch.set_num_threads(threads or torch.get_num_threads())
            outcome = Outcome(work(devices, listen, (scratch / CANCEL).exists))
        except Exception as error:
            logger.exception("The work failed.")
            outcome = Outcome(error=redacted(str(error) if isinstance(error, OTXError) else repr(error)))
    messages.put_nowait(outcome)


def serve() -> None:
    folders: queue.SimpleQueue[Path] = queue.SimpleQueue()

    def read_orders() -> None:
        for line in sys.stdin:
            folders.put(Path(json.loads(line)))
        os._exit(1)  # the input closes when the parent ends, however that happens

    threading.Thread(target=read_orders, daemon=True).start()
    while True:
        perform(folders.get())


if __name__ == "__main__":
    tune_process()
    logging.getLogger("otx").setLevel(logging.INFO)
    raise_oom_score()
    with handling_signals():
        perform(Path(sys.argv[1])) if sys.argv[1:] else serve()
