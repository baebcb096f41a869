"""A training run's settings: gathered from their layers, and saved so that the run can be repeated or resumed."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import yaml

from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError, nearest_hint
from otx.api.parameters import values_of, with_values
from otx.api.templates import installed_templates
from otx.api.utils.values import as_type
from otx.experiments.settings import FORMAT_VERSION, absolute_paths, parameter_values, read_versioned

CONFIG_FILES = ("config.yaml", "config.json")
DATA_FIELDS = (
    "train_data_roots",
    "val_data_roots",
    "train_ann_files",
    "val_ann_files",
    "unlabeled_data_roots",
    "unlabeled_file_list",
)
_SCALARS = {"template": str, "task": str, "seed": int, "deterministic": bool, "gpus": str, "processes": int}

Layer = tuple[str, Mapping[str, Any]]  # where some parameter values came from, and the values


@dataclass(frozen=True)
class TrainConfig:
    """None stands for "not stated"."""

    template: str | None = None
    task: str | None = None
    train_data_roots: list[str] | None = None
    val_data_roots: list[str] | None = None
    train_ann_files: list[str] | None = None
    val_ann_files: list[str] | None = None
    unlabeled_data_roots: list[str] | None = None
    unlabeled_file_list: list[str] | None = None
    load_weights: str | None = None
    seed: int | None = None
    deterministic: bool | None = None
    gpus: str | None = None
    processes: int | None = None
    layers: list[Layer] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.from_entries(read_versioned(path), path)

    @classmethod
    def from_entries(cls, entries: Mapping[str, Any], path: Path) -> Self:
        """Run settings and parameter groups stand side by side. Relative paths start at the file's folder."""
        own = [entry.name for entry in fields(cls) if entry.name != "layers"]
        stated: dict[str, Any] = {}
        groups = {key: value for key, value in entries.items() if key not in own}
        for key, value in groups.items():
            if "." not in key and not isinstance(value, dict | None) and "type" not in groups:
                raise InputError(f"In {path}, there is no setting '{key}'. {nearest_hint(key, own)}")
        for key in own:
            if entries.get(key) is not None:
                stated[key] = _converted(key, entries[key], path)
        return cls(**stated, layers=[(str(path), parameter_values(groups))])

    def over(self, lower: "TrainConfig") -> Self:
        """These settings, with those of `lower` where these state none."""
        missing = {name: value for name, value in vars(lower).items() if getattr(self, name) is None}
        if self.gpus is not None or self.processes is not None:
            missing = {name: value for name, value in missing.items() if name not in ("gpus", "processes")}
        for subset in ("train", "val"):
            if getattr(self, f"{subset}_data_roots") not in (None, getattr(lower, f"{subset}_data_roots")):
                missing.pop(f"{subset}_ann_files", None)
        return replace(self, **missing, layers=[*lower.layers, *self.layers])

    def settings(self, base: Any) -> Any:
        for source, values in self.layers:
            base = with_values(base, values, source)
        return base

    def entries(self, template: ModelTemplate, settings: Any) -> dict[str, Any]:
        """What was really used, in the layout that `read` takes."""
        installed = template.model_template_path in {each.model_template_path for each in installed_templates()}
        reference = template.model_template_id if installed else template.model_template_path
        stated = {name: value for name, value in asdict(replace(self, layers=[])).items() if name != "layers"}
        return {"format_version": FORMAT_VERSION} | stated | {"template": reference} | values_of(settings)


def config_files(entries: dict[str, Any]) -> dict[str, bytes]:
    texts = yaml.safe_dump(entries, sort_keys=False, allow_unicode=True), json.dumps(entries, indent=2) + "\n"
    return {name: text.encode() for name, text in zip(CONFIG_FILES, texts, strict=True)}


def _converted(key: str, value: Any, path: Path) -> Any:
    if key in DATA_FIELDS:
        return absolute_paths(value, path.parent, f"In {path}, {key}")
    try:
        typed = as_type(
            _SCALARS.get(key, str), ",".join(map(str, value)) if key == "gpus" and isinstance(value, list) else value
        )
    except ValueError as error:
        raise InputError(f"In {path}, {key} {error}") from error
    is_path = key == "load_weights" or (key == "template" and typed.lower().endswith((".yaml", ".yml")))
    return str(path.parent / Path(typed).expanduser()) if is_path else typed
