"""The record of a submitted job, with its cluster's settings. It lies in the run's folder, and an index finds it."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

from otx.api.errors import InputError, nearest_hint
from otx.api.utils.secrets import holds_secret, is_secret_variable, redacted, secret_variables_in
from otx.api.utils.values import JsonObject, naming, read_fields
from otx.experiments.settings import read_stored_json
from otx.runtime.files import write_bytes, write_json
from otx.training.parameters import parse_duration

Section = Literal["slurm", "ray", "azureml"]
SECTIONS = get_args(Section)
_COUNT, _DURATION = {"low": 1, "high": 4096}, {"low": 0, "high": 10**8, "parse": parse_duration}
FORMAT_VERSION = 1
JOB_FOLDER, RECORD, OUTCOME, CODE, JUNIT = "job", "job.json", "outcome.json", "code", "junit.xml"
RECORD_VARIABLE = "OTX_JOB_RECORD"  # tells a run which job it is in
CPUS_PER_GPU = 4  # with fewer, a GPU waits for its images to be decoded


@dataclass(frozen=True)
class JobSettings:
    num_nodes: int = field(default=0, metadata=_COUNT)  # 0 if not stated
    max_run_duration: float = field(default=0.0, metadata=_DURATION)  # seconds; 0 for no limit of its own
    python: str = ""  # on the nodes
    env: dict[str, str] = field(default_factory=dict)
    pass_env: list[str] = field(default_factory=list)  # names, whose values the job inherits and otx never saves

    secret_advice: ClassVar[str] = ""  # how a job on this kind of cluster gets a secret

    def with_values(self, values: Mapping[str, object], name_of: Callable[[str], str]) -> Self:
        """`name_of` says what errors call a setting."""
        changes = read_fields(type(self), values, name_of)
        for key, value in changes.items():
            with naming(name_of(key)):
                _check_texts(key, value)
                self.check_no_secret(key, value)
        return replace(self, **changes)

    def check_no_secret(self, key: str, value: Any) -> None:
        if key == "pass_env" and value and not isinstance(self, SlurmSettings):
            raise ValueError(
                f"would leave the value of {value[0]} in the cluster's own record of the job, which its other users "
                f"can read. Write `pass_env: []`, and put what is no secret in env. {self.secret_advice}"
            )
        if key == "address" and holds_secret(value if "://" in value else f"http://{value}"):
            raise ValueError("would save a login with the run. Give it to Ray through RAY_JOB_HEADERS.")
        if place := _locate_secret(key, value):
            raise ValueError(f"would save a secret with the run{place}. {self.secret_advice}")


@dataclass(frozen=True)
class SlurmSettings(JobSettings):
    partition: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""
    mem: str = ""
    cpus_per_rank: int = field(default=0, metadata=_COUNT)  # 0 if not stated
    setup: list[str] = field(default_factory=list)  # shell lines, such as `module load cuda`
    options: dict[str, str] = field(default_factory=dict)  # any other option of sbatch
    shared_folders: list[str] = field(default_factory=list)

    secret_advice = "Set a secret as a variable in your shell, list its name in pass_env, and write ${NAME} in setup."


@dataclass(frozen=True)
class RaySettings(JobSettings):
    address: str = ""
    cpus_per_rank: int = field(default=0, metadata=_COUNT)  # 0 if not stated
    resources: dict[str, float] = field(default_factory=dict)  # that each node of the job must have
    autoscaling: bool = False

    secret_advice = (
        "Set a secret as a variable on the nodes: in the environment of `ray start`, or with KubeRay from a "
        "Kubernetes Secret."
    )


@dataclass(frozen=True)
class AzureSettings(JobSettings):
    subscription_id: str = ""
    resource_group: str = ""
    workspace: str = ""
    compute: str = ""
    image: str = ""  # a registered environment as azureml:NAME:VERSION, or a Docker image
    experiment: str = "otx"
    datastore: str = "workspaceblobstore"
    data: dict[str, str] = field(default_factory=dict)  # the copies in Azure of local folders and files

    secret_advice = (
        "Keep a secret in Azure Key Vault, and read it in the job with the compute's managed identity. "
        "For data, register a datastore."
    )


SETTINGS: dict[str, type[JobSettings]] = dict(zip(SECTIONS, (SlurmSettings, RaySettings, AzureSettings), strict=True))


def _check_texts(key: str, value: object) -> None:
    """They become lines of a script."""
    names = [*value] if isinstance(value, dict | list) else []
    for name in names if key in ("env", "pass_env", "options") else ():
        if not re.fullmatch(r"[A-Za-z_][\w-]*" if key == "options" else r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"has the name '{redacted(name)}', which may hold only letters, digits and underscores.")
    for text in map(str, value.values() if isinstance(value, dict) else names or [value]):
        if not text.isprintable():
            raise ValueError(f"must be one line of text, not {redacted(text)!r}.")


def _locate_secret(key: str, value: Any) -> str:
    """Where in a setting a secret is, as the end of a sentence that does not show it. Empty if there is none."""
    if key == "env" and (names := [name for name in value if is_secret_variable(name, value[name])]):
        return f", in {names[0]}"
    if isinstance(value, dict):
        texts = {name: f"{name}={each}" for name, each in value.items()}
    elif isinstance(value, list):
        texts = {f"its entry {number}": each for number, each in enumerate(value, 1)}
    else:
        texts = {"its value": str(value)}
    for place, text in texts.items():
        if variables := secret_variables_in(text):
            return f": {place} holds the value of {variables[0]}"
        if holds_secret(text):
            return f", in {place}"
    return ""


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
    def code_copy(self) -> Path:
        return Path(self.output, JOB_FOLDER, CODE)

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


def index_folder() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return Path(os.environ.get("OTX_JOBS_DIR") or state / "otx" / "jobs")


def read_index() -> dict[str, Path]:
    return {path.name: Path(os.fsdecode(path.read_bytes())) for path in sorted(index_folder().glob("otx-*"))}
