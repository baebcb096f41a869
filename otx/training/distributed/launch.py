"""Running a job: in this process, or in ranks, which a command starts and watches until the first failure.

The otx program, and a process that a launcher started, is itself its first rank, since an idle command and torchrun's
agent would take 1.5 GB. A host that calls the library keeps all ranks in child processes, since a process group is
global, and NCCL aborts its process when a call times out.
"""

import gc
import logging
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import distributed

from otx.api import __version__
from otx.api.errors import InputError, OTXError
from otx.training.callbacks import run_job
from otx.training.devices import Devices, Gpus
from otx.training.distributed import group
from otx.training.distributed.environment import ClusterEnvironment
from otx.training.distributed.group import NodeSetup, joining_group, train_as_rank
from otx.training.distributed.payload import DataPaths, make_portable
from otx.training.distributed.processes import RESUME_ADVICE, Child, Failure, MessageFile, root_cause_seconds
from otx.training.distributed.rendezvous import END, POLL_SECONDS, SETUP, Rendezvous, StoreAddress, wait_until
from otx.training.events import Event, Listener, ignore
from otx.training.job import Job
from otx.training.ranks import Ranks
from otx.training.signals import Terminated, deferring_termination, is_otx_program
from otx.training.state import CANCELLED, RunState

logger = logging.getLogger(__name__)

STUCK_SECONDS = 10  # after another's failure, for this process's own rank to notice


def launch(job: Job, devices: Devices, listener: Listener, cancel_requested: Callable[[], bool]) -> RunState:
    """Train a job, and return its final state.

    Args:
        job: What to train.
        devices: Where to train. A single rank runs in this process. A host's several ranks run in child processes.
        listener: Receives the run's events, in the calling thread.
        cancel_requested: Polled during the run. Once it is true, the run stops with the reason `CANCELLED`.

    Raises:
        Terminated: After SIGTERM, in a program that handles signals. The checkpoint is written first.
    """
    with deferring_termination() as termination:

        def stop() -> bool:
            return termination.is_set() or cancel_requested()

        if devices.is_alone:
            state = run_job(job, Ranks(devices.of_rank(), listener=listener, cancel_requested=stop))
        else:
            state = run_in_ranks(job, devices, listener, stop)
    if termination.is_set() or (state.stop_reason == CANCELLED and not cancel_requested()):
        if state.epoch == 0 and not state.first_model_seconds:
            job.weights_path.unlink(missing_ok=True)  # it has learned too little to be taken for a model
        raise Terminated
    return state


def run_in_ranks(job: Job, devices: Devices, listener: Listener, stop: Callable[[], bool]) -> RunState:
    """This command is the only one of the run, or its first node."""
    job.checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder = _make_temporary_folder(stack)
        job_folder = _make_temporary_folder(stack, ".ranks-", job.checkpoint_path.parent.resolve())
        if rendezvous := devices.rendezvous:
            logger.info("Waiting for all %d ranks to join.", devices.world_size)
            rendezvous.post(SETUP, {"devices": rendezvous.stated_devices, "facts": _list_facts(devices)})
        else:
            address = StoreAddress(file=str(folder / "store"))
            rendezvous = stack.enter_context(closing(Rendezvous(address, address.connect())))
        subsets = job.train, job.val, job.unlabeled, *job.other_val.values()
        train, val, unlabeled, *others = make_portable(subsets, job_folder)
        other_val = dict(zip(job.other_val, others, strict=True))
        job = replace(job, train=train, val=val, unlabeled=unlabeled, other_val=other_val)
        (job_folder / group.JOB).write_bytes(pickle.dumps(job))
        setup = NodeSetup(replace(devices, rendezvous=None), rendezvous.address, folder, job_folder)
        if (state := _Supervisor(setup, rendezvous, listener, stop).run(job)) is None:
            raise OTXError("Rank 0 ended without a result. Check that the model's code does not exit.")
        return state


def run_other_node(place: ClusterEnvironment, gpus: Gpus, processes: int | None, data_paths: DataPaths) -> range:
    """Run this node's ranks for the first node's job, until that ends. Returns their numbers."""
    rendezvous = Rendezvous.at(place)
    try:
        devices = _choose_devices(place, gpus, processes, rendezvous.wait_for(SETUP))
        with ExitStack() as stack, deferring_termination() as termination:
            setup = NodeSetup(devices, rendezvous.address, _make_temporary_folder(stack), None, data_paths)
            _Supervisor(setup, rendezvous, ignore, termination.is_set).run(None)
        rendezvous.wait_for(END)
    except BaseException as error:
        rendezvous.close(error)
        if isinstance(error, Exception) and rendezvous.get(END) and rendezvous.failure:
            raise OTXError("The run has ended early. The first node shows why.") from None
        raise
    rendezvous.close()
    return range(devices.base_rank, devices.base_rank + devices.processes)


def _choose_devices(place: ClusterEnvironment, gpus: Gpus, processes: int | None, first: dict[str, Any]) -> Devices:
    """A node that is given no devices takes those of the first, which may have them from a file that only it has."""
    if gpus is None and processes is None:
        gpus, processes = first["devices"]
    devices = Devices.at(place, gpus, processes)
    for name, own in _list_facts(devices).items():
        if own != first["facts"][name]:
            raise InputError(
                f"The {name} is {own} here, but {first['facts'][name]} on the first node. Make them equal."
            )
    return devices


def _list_facts(devices: Devices) -> dict[str, object]:
    """What all nodes must agree on."""
    return {"version of otx": __version__, "world size": devices.world_size, "kind of device": devices.kind}


def _make_temporary_folder(stack: ExitStack, prefix: str = "otx-ranks-", parent: Path | None = None) -> Path:
    # Windows cannot delete a file that is still open.
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)))


class _Supervisor:
    def __init__(self, setup: NodeSetup, rendezvous: Rendezvous, listener: Listener, stop: Callable[[], bool]) -> None:
        self.setup, self.rendezvous, self.listener, self.stop = setup, rendezvous, listener, stop
        self.children: list[Child] = []

    def run(self, job: Job | None) -> RunState | None:
        devices = self.setup.devices
        is_launched = devices.place is not None and devices.place.local_rank is not None
        is_a_rank = (is_otx_program() or is_launched) and not distributed.is_initialized()
        local_ranks = range(1 if is_a_rank else 0, devices.processes)
        with group.running_ranks(group.train_in_child, self.setup, local_ranks) as self.children:
            state = self._train_here(job) if is_a_rank else self._watch_children()
        self._log_output()
        if state is None:
            self.rendezvous.raise_failure()
        return state

    def _poll_children(self) -> None:
        for child in self.children:
            if failure := child.find_failure(RESUME_ADVICE):
                self.rendezvous.fail(failure)
        self._log_output()

    def _log_output(self) -> None:
        for child in self.children:
            if text := child.read_output().rstrip():
                logger.info("%s (process %d):\n%s", child.name, child.process.pid, text)

    def _watch_children(self) -> RunState | None:
        """Pass on rank 0's events and log records. Its last message is its result."""
        folder = self.setup.job_folder or self.setup.folder
        events = MessageFile[RunState | Event | logging.LogRecord](folder / group.EVENTS)
        while True:
            have_ended = all(child.has_ended for child in self.children)
            self._poll_children()
            for message in events.poll():
                if isinstance(message, RunState):
                    return message
                if isinstance(message, Event):
                    self.listener(message)
                elif (own := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    own.handle(message)
            if have_ended or self.rendezvous.failure:
                return None
            if self.stop():
                (self.setup.folder / group.CANCEL).touch()
            time.sleep(POLL_SECONDS)

    def _train_here(self, job: Job | None) -> RunState | None:
        has_left, state = threading.Event(), None
        watchdog = threading.Thread(target=self._watch_from_thread, args=[has_left], name="ranks", daemon=True)
        watchdog.start()
        try:
            with joining_group(self.setup, 0, self._cancel_requested) as ranks:
                ranks.listener = self.listener
                state = train_as_rank(self.setup, ranks, job)
        except BaseException as error:
            wait_until(lambda: self.rendezvous.failure, root_cause_seconds(error))
            self.rendezvous.fail(Failure.of_error(error, f"Rank {self.setup.devices.base_rank}"))
            if not isinstance(error, Exception):
                raise
        finally:
            gc.collect()  # the others wait for this rank for as long as anything holds its connections
            if state is None:
                _abort_nccl()
            with suppress(RuntimeError):  # a group that has failed may fail again, and would hide the cause
                if distributed.is_initialized():
                    distributed.destroy_process_group()
            has_left.set()
            watchdog.join()
        return state

    def _cancel_requested(self) -> bool:
        self.rendezvous.raise_failure()
        return self.stop()

    def _watch_from_thread(self, has_left: threading.Event) -> None:
        """After a failure anywhere, get this process's rank out of whatever call it waits in."""
        while (failure := self.rendezvous.failure) is None:
            if has_left.wait(POLL_SECONDS):
                return
            self._poll_children()
        if self.setup.devices.gpus and self.rendezvous.is_first:  # NCCL may abort this process before it can raise
            logger.warning("Stopping all ranks. %s", failure.message)
        threading.Thread(target=_abort_nccl, daemon=True).start()
        for child in self.children:
            child.kill()
        if not has_left.wait(STUCK_SECONDS):
            logger.error("%s", failure.message)
            failure.write_error_file()
            os._exit(failure.status)


def _abort_nccl() -> None:
    """gloo raises when a peer is gone, but NCCL's kernels may wait until the timeout."""
    with suppress(ValueError, RuntimeError):  # there is no group, or no longer
        if distributed.get_backend() == "nccl" and (world := distributed.group.WORLD):
            world.abort()
