"""The sections of a settings file that say how to reach and use each kind of cluster."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, get_args, get_origin

from otx.api.errors import InputError, nearest_hint
from otx.api.utils.secrets import HIDDEN, is_secret_name, redacted
from otx.api.utils.values import as_type, check_range
from otx.training.parameters import parse_duration

SECTIONS = ("slurm", "ray", "azureml")


@dataclass(frozen=True)
class JobSettings:
    num_nodes: int = 0  # not stated
    max_run_duration: float = 0.0  # seconds; 0 for no limit of its own
    python: str = ""  # on the nodes
    env: dict[str, str] = field(default_factory=dict)
    pass_env: list[str] = field(default_factory=list)  # names, whose values are read at submission and never saved

    def updated(self, values: Mapping[str, Any], where: str) -> Self:
        """`where` starts each error's sentence, up to the setting's name."""
        kinds, changes = {each.name: each.type for each in fields(self)}, {}
        for key, value in values.items():
            if key not in kinds:
                raise InputError(f"{where}{key} is not a setting. {nearest_hint(key, kinds)}")
            if value is None:
                continue
            try:
                changes[key] = _checked(key, kinds[key], value)
            except ValueError as error:
                raise InputError(f"{where}{key.replace('_', '-') if where == '--' else key} {error}") from None
        return replace(self, **changes)

    def environment(self, hidden: bool = False) -> dict[str, str]:
        for name in self.pass_env:
            if name not in os.environ:
                raise InputError(f"pass_env names {name}, which is not set here. Set it, or take it off the list.")
        return self.env | {name: HIDDEN if hidden else os.environ[name] for name in self.pass_env}


@dataclass(frozen=True)
class SlurmSettings(JobSettings):
    partition: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""
    mem: str = ""
    cpus_per_rank: int = 1
    setup: list[str] = field(default_factory=list)  # shell lines, such as `module load cuda`
    options: dict[str, str] = field(default_factory=dict)  # any other option of sbatch
    shared_folders: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RaySettings(JobSettings):
    address: str = ""
    cpus_per_rank: int = 1
    resources: dict[str, float] = field(default_factory=dict)  # that each node of the job must have
    autoscaling: bool = False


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


SETTINGS: dict[str, type[JobSettings]] = dict(zip(SECTIONS, (SlurmSettings, RaySettings, AzureSettings), strict=True))


def _checked(key: str, kind: Any, value: Any) -> Any:
    if key == "max_run_duration":
        try:
            value = parse_duration(str(value))
        except ValueError as error:
            raise ValueError(f"is not valid: {error}.") from None
    typed = _converted(kind, value)
    if kind in (int, float):
        check_range(typed, int(kind is int), 10**8 if kind is float else 4096)
    for name in typed if key in ("env", "pass_env", "options") else ():
        if not re.fullmatch(r"[A-Za-z_][\w-]*" if key == "options" else r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"has the name '{name}', which may hold only letters, digits and underscores.")
        if key == "env" and is_secret_name(name):
            raise ValueError(
                f"would save the secret {name} with the run. Set it in your shell, and list it in pass_env."
            )
    if key == "address" and redacted(typed) != typed:
        raise ValueError("would save a login with the run. Give it to Ray through RAY_JOB_HEADERS.")
    return typed


def _converted(kind: Any, value: Any) -> Any:
    if get_origin(kind) is list:
        return [_converted(str, each) for each in (value if isinstance(value, list) else [value])]
    if get_origin(kind) is dict:
        if not isinstance(value, dict):
            raise ValueError("must hold names with their values, such as 'name: value'.")
        return {str(name): _converted(get_args(kind)[1], each) for name, each in value.items()}
    typed = as_type(kind, value)
    if kind is str and not typed.isprintable():
        raise ValueError(f"must be one line of text, not {typed!r}.")
    return typed
