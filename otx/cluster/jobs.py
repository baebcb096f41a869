"""A submitted job: what each kind of cluster supplies, and what `otx jobs` makes of that."""

import json
import logging
import shlex
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from otx.api.errors import InputError, OTXError
from otx.api.utils.importing import get_impl_class
from otx.api.utils.values import as_option, naming
from otx.experiments.outputs import PathLike, Run
from otx.experiments.run.submission import JUNIT, Submission, read_index

QUEUED, RUNNING, SUCCEEDED, FAILED = "queued", "running", "succeeded", "failed"
TIMED_OUT, CANCELLED = "timed out", "cancelled"
ACTIVE = (QUEUED, RUNNING)
Log = Callable[[str], None]  # takes a job's log, line by line
_CLASSES = {"slurm": "slurm.Slurm", "ray": "ray_jobs.RayJobs", "azureml": "azure_ml.AzureML"}
_STATE_SECONDS = (1.0, 15.0)  # between questions to the cluster: at first, and at most
logger = logging.getLogger(__name__)

ACTIONS = ("status", "logs", "cancel", "results")
UNKNOWN = "unknown"


class Backend(ABC):
    """Handles one job."""

    def __init__(self, job: Submission) -> None:
        self.job, self.settings = job, job.settings

    @abstractmethod
    def describe(self) -> str:
        """The job as the cluster would get it. This needs no cluster, and writes nothing."""

    @abstractmethod
    def check(self) -> None:
        """Raise whatever can be known to stand in the job's way."""

    @abstractmethod
    def submit(self) -> str:
        """Gives the cluster's name for the job."""

    @abstractmethod
    def cluster_state(self) -> str | None:
        """None once the cluster has forgotten the job."""

    @abstractmethod
    def cancel(self) -> None: ...

    def fetch(self) -> None:  # noqa: B027 - most clusters write to the run's folder themselves
        """Bring the logs and results of a job that has ended to the run's folder."""

    def state(self) -> str:
        job = self.job
        if job.final_state:
            return job.final_state
        state = self.cluster_state() if job.handle else FAILED
        if state in ACTIVE:
            return state
        outcome = job.outcome()
        if outcome.get("exit_status") == 0 or (state == SUCCEEDED and not outcome):
            return SUCCEEDED
        if job.was_cancelled or state == CANCELLED:
            return CANCELLED
        return TIMED_OUT if state == TIMED_OUT or outcome.get("timed_out") else FAILED

    def read_status(self) -> "JobRun":
        job, state = self.job, self.state()
        if state not in ACTIVE and job.outcome() and not job.final_state:
            job.final_state = state
            with suppress(OTXError):  # the run may be another user's
                job.save()
        return JobRun.of(job, state)

    def cancel_all(self) -> None:
        if self.state() in ACTIVE:
            self.cancel()
            self.job.was_cancelled = True
            self.job.save()
        for part in self.job.parts():  # they outlive a run that was killed outright
            if not part.outcome():
                create_backend(part).cancel_all()

    def show_log(self, output: Log, follow: bool) -> None:
        logs, (pause, longest), asked = Logs(self.job.folder), _STATE_SECONDS, 0.0
        while follow:
            if time.monotonic() - asked > pause:
                if self.state() not in ACTIVE:
                    break
                asked, pause = time.monotonic(), min(longest, pause * 1.1)
            if self.job.outcome():
                pause = _STATE_SECONDS[0]
            for line in logs.poll():
                output(line)
            time.sleep(0.2)
        for line in logs.poll(whole_lines=False):
            output(line)


class Logs:
    """Reads on in the log files of a job's nodes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, int] = {}

    def poll(self, whole_lines: bool = True) -> Iterator[str]:
        paths = [*self._folder.glob("*.log"), *self._folder.glob("*_log.out")]
        for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
            with path.open("rb") as file:
                file.seek(self._read.get(path, 0))
                while (line := file.readline()).endswith(b"\n") or (line and not whole_lines):
                    self._read[path] = file.tell()
                    if not line.startswith(b"submitit INFO"):
                        yield line.decode(errors="replace").rstrip("\r\n")


def create_backend(job: Submission) -> Backend:
    return get_impl_class(f"{__package__}.{_CLASSES[job.backend]}")(job)


@dataclass(frozen=True)
class JobRun(Run):
    """A run that a cluster has, had or would have. `weights` and `metrics` are there once it has succeeded."""

    id: str = ""
    backend: str = ""
    handle: str = ""  # the cluster's own name for the job
    attempt: int = 1
    submitted: str = ""
    tags: list[str] = field(default_factory=list)
    state: str = ""
    exit_status: int | None = None
    junit: Path | None = None

    @classmethod
    def of(cls, job: Submission, state: str) -> "JobRun":
        output, status = Path(job.output), job.outcome().get("exit_status")
        has_metrics = (status is not None or state == SUCCEEDED) and (output / "metrics.json").exists()
        metrics = json.loads((output / "metrics.json").read_bytes()) if has_metrics else {}
        facts = job.id, job.backend, job.handle, job.attempt, job.submitted, job.tags
        junit = output / JUNIT if job.pytest_mark and (output / JUNIT).exists() else None
        return cls(output, output / "models" / "weights.pth", metrics, *facts, state, status, junit)


class JobFailed(OTXError):
    def __init__(self, run: JobRun) -> None:
        tests = f" The tests' report is {run.junit}." if run.junit else ""
        super().__init__(
            f"The job {run.id} {'was ' * (run.state == 'cancelled')}{run.state}.{tests} "
            f"To go on: otx train --run-recovery-id {shlex.quote(run.id)}"
        )
        self.run, self.exit_status = run, run.exit_status or 1


def jobs(
    action: str = "status", job: PathLike | None = None, *, wait: bool = False, job_output: Log = logger.info
) -> list[JobRun]:
    """List submitted jobs; show, follow or cancel one, or fetch its results.

    Args:
        action: status, logs, cancel or results.
        job: A recovery id, or the folder of a submitted run. Default: all jobs.
        wait: Wait until the job has ended. One that did not succeed raises `JobFailed`, unless this call cancelled it.
        job_output: Gets the lines of a log.
    """
    with naming("The action"):
        action = as_option(ACTIONS, action)
    if job is None:
        if action != "status" or wait:
            raise InputError(f"Name the job: otx jobs {action} ID. `otx jobs` lists the ids.")
        return _list_jobs()
    backend = create_backend(Submission.find(job))
    if action == "cancel":
        backend.cancel_all()
    if wait:
        output = job_output if action == "logs" else lambda _: None
        return [wait_for(backend, output, must_succeed=action != "cancel")]
    if action == "logs":
        backend.show_log(job_output, follow=False)
    elif action == "results":
        if (state := backend.state()) in ACTIVE:
            raise InputError(f"The job {backend.job.id} is still {state}. Add --wait to wait for its results.")
        backend.fetch()
    return [backend.read_status()]


def wait_for(backend: Backend, output: Log, must_succeed: bool = True) -> JobRun:
    advice = f"The job goes on. To follow it again: otx jobs logs {backend.job.id} --wait"
    try:
        backend.show_log(output, follow=True)
    except OTXError as error:
        raise OTXError(f"{error}\n{advice}") from error
    except KeyboardInterrupt as error:
        error.add_note(advice)
        raise
    backend.fetch()
    if (run := backend.read_status()).state != SUCCEEDED and must_succeed:
        raise JobFailed(run)
    return run


def _list_jobs() -> list[JobRun]:
    runs, silent = [], set()
    for name, folder in read_index().items():
        try:
            job = Submission.latest_in(folder)
        except InputError as error:
            logger.warning("%s", error)
            continue
        if job is None or job.id != name:  # its run was deleted or replaced
            continue
        cluster, run = (job.backend, getattr(job.settings, "address", "")), JobRun.of(job, job.final_state or UNKNOWN)
        try:
            run = run if cluster in silent else create_backend(job).read_status()
        except OTXError as error:
            logger.warning("%s", error)
            silent.add(cluster)
        runs.append(run)
    return runs
