"""Trials and folds as jobs, which the run's own job submits."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from otx.api.errors import OTXError
from otx.cluster.jobs import ACTIVE, QUEUED, Backend, create_backend
from otx.cluster.node import claim
from otx.cluster.submitting import enqueue
from otx.experiments.run.submission import Submission
from otx.experiments.tuning.pool import Executor
from otx.training.devices import Devices

logger = logging.getLogger(__name__)

DEFAULT_SLOTS = 4
_STATE_SECONDS = 5


@dataclass
class _Part:
    backend: Backend
    folder: Path
    asked: float
    state: str = QUEUED


class JobStarter(Executor):
    """The run's own node does one piece of work at a time, and each of the others is a job.

    When it is idle, it takes over a piece that is still in the queue. So a full cluster cannot stall the run.
    """

    def __init__(self, job: Submission) -> None:
        super().__init__(Devices.chosen(job.config.get("gpus"), job.config.get("processes")))
        self._here = Executor(self.devices)
        self.job, self.slots = job, job.settings.num_nodes or DEFAULT_SLOTS
        self._own_work: tuple[int, Path] | None = None  # its slot and folder
        self._parts: dict[int, _Part] = {}

    def share(self, slot: int, alone: bool) -> tuple[Devices, int]:
        return self.devices, 0

    def start(self, slot: int, folder: Path) -> None:
        self._parts.pop(slot, None)  # its job has reported, and ends by itself
        if self._own_work and (self._own_work[0] == slot or self._own_work[1] == folder):
            self._own_work = None
        if self._is_idle():
            self._do_here(slot, folder)
            return
        number = len(self.job.parts()) + 1
        backend = create_backend(replace(self.job, work=str(folder), part=number, pytest_mark=None, handle=""))
        try:
            enqueue(backend)
            logger.info("%s is job %s.", folder.parent.name, backend.job.handle)
        except OTXError as error:
            logger.warning("%s was not submitted, and waits for this job's own node: %s", folder.parent.name, error)
        self._parts[slot] = _Part(backend, folder, time.monotonic())

    def find_failure(self, slot: int) -> str | None:
        if (part := self._parts.get(slot)) is None:
            return self._here.find_failure(0)
        job = part.backend.job
        if job.handle and time.monotonic() - part.asked > _STATE_SECONDS:
            with suppress(OTXError):  # the job may well go on while the scheduler is silent
                part.state = part.backend.state()
            part.asked = time.monotonic()
        if part.state not in ACTIVE:
            return f"Its job {job.handle} has ended ({part.state}). See {job.folder}."
        if self._is_idle() and claim(part.folder):
            self.kill(slot)
            self._do_here(slot, part.folder)
        return None

    def kill(self, slot: int) -> None:
        if part := self._parts.pop(slot, None):
            try:
                part.backend.cancel_all()
            except OTXError as error:
                logger.warning("The job %s may still be running: %s", part.backend.job.handle, error)
        elif self._own_work is None or self._own_work[0] == slot:
            self._here.kill(0)
            self._own_work = None

    def _is_idle(self) -> bool:
        return self._own_work is None or not self._own_work[1].exists()  # the pool removes what is done

    def _do_here(self, slot: int, folder: Path) -> None:
        self._own_work = slot, folder
        self._here.start(0, folder)


def choose_executor(devices: Devices) -> Executor:
    """Trials and folds are jobs if this run is itself one, and its cluster's jobs share a folder."""
    job = Submission.of_this_process()
    return Executor(devices) if job is None or job.backend == "azureml" else JobStarter(job)
