"""`otx jobs`: what has become of submitted jobs."""

import json
import logging
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from otx.api.errors import InputError, OTXError
from otx.api.utils.values import as_option, naming
from otx.cluster.backend import Backend, Output, create_backend
from otx.experiments.outputs import PathLike, Run
from otx.experiments.run.submission import ACTIVE, JUNIT, SUCCEEDED, Submission, read_index

logger = logging.getLogger(__name__)

ACTIONS = ("status", "logs", "cancel", "results")
UNKNOWN = "unknown"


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
        metrics: dict[str, Any] = {}
        if status is not None or state == SUCCEEDED:
            with suppress(FileNotFoundError):
                metrics = json.loads((output / "metrics.json").read_bytes())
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
    action: str = "status", job: PathLike | None = None, *, wait: bool = False, job_output: Output = logger.info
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
        cancel(backend)
    if wait:
        run = wait_for(backend, job_output if action == "logs" else lambda _: None)
        if run.state != SUCCEEDED and action != "cancel":
            raise JobFailed(run)
        return [run]
    if action == "logs":
        backend.show_log(job_output, follow=False)
    elif action == "results":
        if (state := backend.state()) in ACTIVE:
            raise InputError(f"The job {backend.job.id} is still {state}. Add --wait to wait for its results.")
        backend.fetch()
    return [read_status(backend)]


def read_status(backend: Backend) -> JobRun:
    job, state = backend.job, backend.state()
    if state not in ACTIVE and job.outcome() and not job.final_state:
        job.final_state = state
        with suppress(OTXError):  # the run may be another user's
            job.save()
    return JobRun.of(job, state)


def cancel(backend: Backend) -> None:
    job = backend.job
    if backend.state() in ACTIVE:
        backend.cancel()
        job.was_cancelled = True
        job.save()
    for part in job.parts():  # they outlive a run that was killed outright
        if not part.outcome():
            cancel(create_backend(part))


def wait_for(backend: Backend, output: Output) -> JobRun:
    try:
        backend.show_log(output, follow=True)
    except (KeyboardInterrupt, OTXError) as error:
        advice = f"The job goes on. To follow it again: otx jobs logs {backend.job.id} --wait"
        if isinstance(error, OTXError):
            raise OTXError(f"{error}\n{advice}") from error
        error.add_note(advice)
        raise
    backend.fetch()
    return read_status(backend)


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
            run = run if cluster in silent else read_status(create_backend(job))
        except OTXError as error:
            logger.warning("%s", error)
            silent.add(cluster)
        runs.append(run)
    return runs
