"""What each kind of cluster supplies."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path

from otx.api.utils.importing import get_impl_class
from otx.experiments.run.submission import ACTIVE, CANCELLED, FAILED, SUCCEEDED, TIMED_OUT, Submission

Output = Callable[[str], None]  # takes a job's log, line by line
_CLASSES = {"slurm": "slurm.Slurm", "ray": "ray_jobs.RayJobs", "azureml": "azure_ml.AzureML"}
_STATE_SECONDS = (1.0, 15.0)  # between questions to the cluster: at first, and at most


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

    def show_log(self, output: Output, follow: bool) -> None:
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
