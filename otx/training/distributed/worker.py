"""Ranks in child processes."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from logging.handlers import QueueHandler

from torch import distributed

from otx.runtime.machine import usable_cpus
from otx.training.distributed.failures import ERROR_FILE, ROOT_CAUSE_SECONDS, Failure, is_collective_error
from otx.training.distributed.group import NodeSetup, joining_group, train_as_rank
from otx.training.distributed.processes import ERROR, Child, MessageFile
from otx.training.signals import Terminated, deferring_termination, forwarding_stack_requests

CANCEL, EVENTS = "cancel", "events"


@contextmanager
def running_ranks(
    work: Callable[[NodeSetup, int], object], setup: NodeSetup, local_ranks: Iterable[int]
) -> Iterator[list[Child]]:
    """A child for each local rank, with torchrun's variables. They are killed when the block ends."""
    devices, children = setup.devices, []
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // devices.ranks_on_node)), "PYTHONWARNINGS": "ignore"}
    defaults = {name: value for name, value in defaults.items() if name not in os.environ}
    with ExitStack() as stack:
        for local_rank in local_ranks:
            folder = setup.folder / f"rank-{local_rank}"
            variables = defaults | devices.variables(local_rank) | {ERROR_FILE: str(folder / ERROR)}
            child = Child(f"Rank {variables['RANK']}", partial(work, setup, local_rank), folder, variables)
            stack.callback(child.kill)
            stack.enter_context(forwarding_stack_requests(child.ask_for_stacks))
            children.append(child)
        yield children


def train_in_child(setup: NodeSetup, local_rank: int) -> None:
    """Rank 0 sends its events, its log and its result to EVENTS. Any rank reports a failure in its error file."""
    with deferring_termination() as termination:
        try:
            _train(setup, local_rank, lambda: termination.is_set() or (setup.folder / CANCEL).exists())
        except (Exception, Terminated) as error:
            time.sleep(ROOT_CAUSE_SECONDS if is_collective_error(error) else 0)
            failure = Failure.of_error(error, f"Rank {os.environ['RANK']}")
            failure.write_error_file()
            os._exit(failure.status)
        os._exit(0)  # here, where a late SIGTERM cannot turn success into a failure


def _train(setup: NodeSetup, local_rank: int, cancel_requested: Callable[[], bool]) -> None:
    logger = logging.getLogger("otx")
    with joining_group(setup, local_rank, cancel_requested) as ranks:
        if ranks.is_main_process and setup.job_folder:
            events = MessageFile(setup.job_folder / EVENTS)
            logger.addHandler(QueueHandler(events))  # type: ignore[arg-type]  # it only puts
            logger.setLevel(logging.DEBUG)
            ranks.listener = events.put_nowait
            events.put_nowait(train_as_rank(setup, ranks))
        else:
            logger.addHandler(logging.StreamHandler())
            train_as_rank(setup, ranks)
    distributed.destroy_process_group()  # NCCL closes together, so the command's own rank would wait for this one
