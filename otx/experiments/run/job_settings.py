"""The sections of a settings file that say how to reach and use each kind of cluster."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self, get_args

from otx.api.errors import InputError
from otx.api.utils.secrets import holds_secret, is_secret_variable, redacted, secret_variables_in
from otx.api.utils.values import naming, read_fields
from otx.training.parameters import parse_duration

Section = Literal["slurm", "ray", "azureml"]
SECTIONS = get_args(Section)
_COUNT, _DURATION = {"low": 1, "high": 4096}, {"low": 0, "high": 10**8, "parse": parse_duration}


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
                self._check_no_secret(key, value)
        return replace(self, **changes)

    def check_no_secrets(self, where: str) -> None:
        """For settings that may come from the record of an earlier job, which is opened unchecked."""
        for key, value in vars(self).items():
            try:
                self._check_no_secret(key, value)
            except ValueError as error:
                raise InputError(f"{where}{key} {error} Then give the new {key} in a --config file.") from None

    def check_passed_variables(self) -> None:
        for name in self.pass_env:
            if name not in os.environ:
                raise InputError(f"pass_env names {name}, which is not set here. Set it, or take it off the list.")

    def _check_no_secret(self, key: str, value: Any) -> None:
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
