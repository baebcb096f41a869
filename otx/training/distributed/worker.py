"""The program of a rank in a child process. It imports torch only once it is safe from signals."""

import faulthandler
import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler
from pathlib import Path

import psutil

from otx.runtime.machine import tune_process
from otx.training.distributed.failures import ROOT_CAUSE_SECONDS, Failure, is_collective_error
from otx.training.signals import Terminated, deferring_termination, handling_signals, raise_oom_score

NODE_SETUP, CANCEL, EVENTS = "setup", "cancel", "events"


@contextmanager
def as_child_of(parent: int) -> Iterator[threading.Event]:
    """End this process when its parent ends, however that happens. SIGTERM only sets the event."""
    with handling_signals(), deferring_termination() as termination:
        threading.Thread(target=_end_with, args=[psutil.Process(parent)], daemon=True).start()
        faulthandler.enable()
        raise_oom_score()
        yield termination


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _end_with(parent: psutil.Process) -> None:
    while is_alive(parent):
        time.sleep(0.2)
    os._exit(1)


def _train(folder: Path, local_rank: int, cancel_requested: Callable[[], bool]) -> None:
    from torch import distributed

    from otx.training.distributed.group import joining_group, train_as_rank
    from otx.training.distributed.processes import MessageFile

    setup, logger = pickle.loads((folder / NODE_SETUP).read_bytes()), logging.getLogger("otx")
    with joining_group(setup, local_rank, cancel_requested) as ranks:
        if ranks.is_main_process:
            events = MessageFile(setup.job_folder / EVENTS)
            logger.addHandler(QueueHandler(events))  # type: ignore[arg-type]  # it only puts
            logger.setLevel(logging.DEBUG)
            ranks.listener = events.put_nowait
            events.put_nowait(train_as_rank(setup, ranks))
        else:
            logger.addHandler(logging.StreamHandler())
            train_as_rank(setup, ranks)
    distributed.destroy_process_group()  # NCCL closes together, so the command's own rank would wait for this one


def main(folder: Path, local_rank: int, parent: int) -> None:
    with as_child_of(parent) as termination:
        tune_process()
        try:
            _train(folder, local_rank, lambda: termination.is_set() or (folder / CANCEL).exists())
        except (Exception, Terminated) as error:
            time.sleep(ROOT_CAUSE_SECONDS if is_collective_error(error) else 0)
            failure = Failure.of_error(error, f"Rank {os.environ['RANK']}")
            failure.write_error_file()
            os._exit(failure.status)
        os._exit(0)  # the interpreter's shutdown is slow, and could wait for ever on a collective call


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
