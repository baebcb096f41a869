"""The record of a submitted job. It lies in the run's folder, where the nodes read it, and an index finds it by id."""

import os
import secrets
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from otx.api.errors import InputError, nearest_hint
from otx.api.utils.values import JsonObject
from otx.experiments.run.job_settings import SETTINGS, JobSettings, Section
from otx.experiments.settings import read_stored_json
from otx.runtime.files import write_bytes, write_json

FORMAT_VERSION = 1
JOB_FOLDER, RECORD, OUTCOME, CODE, JUNIT = "job", "job.json", "outcome.json", "code", "junit.xml"
QUEUED, RUNNING, SUCCEEDED, FAILED = "queued", "running", "succeeded", "failed"
TIMED_OUT, CANCELLED = "timed out", "cancelled"
RECORD_VARIABLE = "OTX_JOB_RECORD"  # tells a run which job it is in
ACTIVE = (QUEUED, RUNNING)
CPUS_PER_GPU = 4  # with fewer, a GPU waits for its images to be decoded


@dataclass
class Submission:
    """One attempt at a run. Paths are those of the machine that submits."""

    id: str
    backend: Section
    settings: JobSettings
    output: str
    config: dict[str, Any]  # as `otx train --config` reads it
    attempt: int = 1
    inputs: list[str] = field(default_factory=list)  # what the nodes read, other than the copy of the code
    origin: dict[str, Any] = field(default_factory=dict)  # the state of git where it was submitted
    code_source: str | None = None  # the folder that the job has a copy of
    pytest_mark: str | None = None
    work: str | None = None  # the folder of a trial or fold, which this job does in place of a run
    part: int = 0  # which of those it is
    moves: dict[str, str] = field(default_factory=dict)  # where the nodes find a path, if elsewhere
    handle: str = ""  # the cluster's name for the job
    submitted: str = field(default_factory=lambda: datetime.now().astimezone().isoformat(timespec="seconds"))
    replaces_remote: bool = False  # the run that its remote folder holds
    was_cancelled: bool = False
    final_state: str | None = None  # kept, as clusters forget

    @property
    def name(self) -> str:
        return f"{self.id}-{self.attempt}" + (f"-{self.part}" if self.part else "")

    @property
    def folder(self) -> Path:
        """For this attempt's record, logs and outcome."""
        attempt = Path(self.output) / JOB_FOLDER / f"attempt-{self.attempt}"
        return attempt / f"part-{self.part}" if self.part else attempt

    @property
    def gpus(self) -> int:
        """On each node."""
        return len(str(self.config["gpus"]).split(",")) if self.config.get("gpus") else 0

    @property
    def ranks(self) -> int:
        return self.gpus or self.config.get("processes") or 1

    @property
    def cpus_per_rank(self) -> int:
        """For Slurm and Ray."""
        return getattr(self.settings, "cpus_per_rank", 0) or (CPUS_PER_GPU if self.gpus else 1)

    @property
    def fans_out(self) -> bool:
        return bool(self.config.get("enable_hpo") or self.config.get("cross_validation"))

    @property
    def nodes(self) -> int:
        """Of this job. A search or cross-validation uses its other nodes through jobs of their own."""
        return 1 if self.fans_out or self.work else self.settings.num_nodes or 1

    @property
    def has_code(self) -> bool:
        return bool(self.config.get("extra_code_directory"))

    @property
    def tags(self) -> list[str]:
        return list(self.config.get("tag") or ())

    def save(self) -> None:
        write_json(self.folder / RECORD, {"format_version": FORMAT_VERSION} | asdict(self))

    def register(self) -> None:
        write_bytes(index_folder() / self.id, os.fsencode(self.output))

    def outcome(self) -> JsonObject:
        """What the job's first node wrote as it ended; nothing if it never did."""
        return read_stored_json(self.folder / OUTCOME, FORMAT_VERSION, "Use an intact copy.")

    def parts(self) -> list[Self]:
        return [self.read(path) for path in sorted(self.folder.glob(f"part-*/{RECORD}"))]

    @classmethod
    def read(cls, path: Path) -> Self:
        entries = read_stored_json(path, FORMAT_VERSION, "Use an intact copy.")
        try:
            entries["settings"] = SETTINGS[entries["backend"]](**entries["settings"])
            return cls(**entries)
        except (KeyError, TypeError) as error:
            raise InputError(f"{path}: is not a job's record ({error}). Use an intact copy.") from None

    @classmethod
    def of_this_process(cls) -> Self | None:
        return cls.read(Path(record)) if (record := os.environ.get(RECORD_VARIABLE)) else None

    @classmethod
    def latest_in(cls, output: Path) -> Self | None:
        records = (output / JOB_FOLDER).glob(f"attempt-*/{RECORD}")
        newest = max(records, key=lambda path: (len(path.parent.name), path.parent.name), default=None)
        if newest is None:
            return None
        job = cls.read(newest)
        job.output = str(output.absolute())  # it may have been moved
        return job

    @classmethod
    def find(cls, reference: str | os.PathLike[str]) -> Self:
        """By its recovery id, or by its run's folder."""
        known, reference = read_index(), str(reference).strip()
        job = cls.latest_in(known.get(reference) or Path(reference).expanduser())
        if reference in known and (job is None or job.id != reference):
            raise InputError(f"The job {reference} is no longer in {known[reference]}. Give its run's folder instead.")
        if job is None:
            hint = nearest_hint(reference, known)
            raise InputError(
                f"There is no job '{reference}'. Give an id that `otx jobs` lists, or a run's folder. {hint}"
            )
        return job


def origin_of_this_job() -> dict[str, object]:
    """For the record of a run in a job, which has only a copy of the code. Empty for any other run."""
    job = Submission.of_this_process()
    return {} if job is None else job.origin | {"job": job.name}


def new_id() -> str:
    return f"otx-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def index_folder() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return Path(os.environ.get("OTX_JOBS_DIR") or state / "otx" / "jobs")


def read_index() -> dict[str, Path]:
    return {path.name: Path(os.fsdecode(path.read_bytes())) for path in sorted(index_folder().glob("otx-*"))}
