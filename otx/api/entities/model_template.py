"""A template names a model's classes and their parameters. Reading one imports none of the classes."""

import logging
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from otx.api.entities.task_type import TargetDevice, TaskType, task_type_to_label_domain
from otx.api.errors import InputError, choices_hint
from otx.api.migrations import migrate_class_path
from otx.api.utils.importing import get_impl_class
from otx.api.utils.settings_files import read_settings
from otx.api.utils.values import as_option, as_type

__all__ = [
    "EntryPoints",
    "HyperParameterData",
    "InstantiationType",
    "ModelCategory",
    "ModelStatus",
    "ModelTemplate",
    "TargetDevice",
    "TaskFamily",
    "TaskType",
    "parse_model_template",
    "task_type_to_label_domain",
]

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
OPTIMIZING_TASK = "otx.algorithms.optimizing_task.OptimizingTask"
EXPORTED_MODEL_TASK = "otx.algorithms.exported_task.ExportedModelTask"
# These keys of OTX 1.6 ask for some behaviour. Its other keys only describe the model to a host.
_WITHOUT_EFFECT = ("base_model_path", "dependencies", "exportable_code_paths", "grpc_address", "hpo", "initial_weights")


class _Named(Enum):
    def __str__(self) -> str:
        return self.name


class TaskFamily(_Named):
    VISION = 1
    FLOW_CONTROL = 2
    DATASET = 3


class InstantiationType(_Named):
    NONE = 1
    CLASS = 2


class ModelCategory(_Named):
    SPEED = 1
    BALANCE = 2
    ACCURACY = 3
    OTHER = 4


class ModelStatus(_Named):
    ACTIVE = 1
    DEPRECATED = 2


@dataclass
class EntryPoints:
    """Dotted paths of classes."""

    base: str
    openvino: str | None = None
    nncf: str | None = None
    pipeline: str | None = None
    parameters: str | None = None

    def parameters_class(self) -> Any:
        """The dataclass that `parameters` names, or else the `Parameters` of the task class. None without either."""
        if self.parameters:
            return get_impl_class(self.parameters)
        return getattr(get_impl_class(self.base), "Parameters", None)


@dataclass
class HyperParameterData:
    """A template's parameters: `values` over those of a dataclass, or in OTX 1.6 a file with overrides."""

    template: "ModelTemplate" = field(repr=False, compare=False)
    values: dict[str, Any] = field(default_factory=dict)
    base_path: str | None = None
    parameter_overrides: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def data(self) -> dict[str, Any]:
        """The layout of configuration.yaml, without any `value`. A caller may edit it before passing it to `create`."""
        from otx.api.configuration.helper import convert, create
        from otx.api.parameters import describe

        source = self.template.model_template_path
        if self.base_path is None:
            return _without_values(describe(self.template.default_settings(), self.template.name))
        path = Path(source).parent / self.base_path
        layout = _without_values(read_settings(path))
        _override(layout, self.parameter_overrides, f"In {source}, parameter_overrides")
        return _without_values(convert(create(layout, f"{path} with the overrides of {source}"), dict, True, True))

    @property
    def has_overrides(self) -> bool:
        return bool(self.values or self.parameter_overrides)


@dataclass(kw_only=True)
class ModelTemplate:
    """The content of a template.yaml."""

    model_template_id: str
    model_template_path: str
    name: str
    task_type: TaskType
    entrypoints: EntryPoints
    hyper_parameters: HyperParameterData = field(init=False)
    aliases: list[str] = field(default_factory=list)
    stands_in_for: list[str] = field(default_factory=list)  # names of OTX 1.6 that meant another network there
    summary: str = ""
    weights_licence: str = ""
    extra: str = ""  # the optional dependencies that it needs, by their name in pyproject.toml
    model_category: ModelCategory = ModelCategory.OTHER
    model_status: ModelStatus = ModelStatus.ACTIVE
    is_default_for_task: bool = False
    default_on: list[str] = field(default_factory=list)  # "CPU" or "GPU": where `otx train` picks this template
    lighter: str = ""  # the template that `--max-latency` takes where this one is too slow
    lighter_below: float = 0.0  # the share of the input's usual sides below which that one should score better
    gigaflops: float = 0.0
    size: float = 0.0
    # The rest is kept for hosts of OTX 1.6 to read.
    task_family: TaskFamily = TaskFamily.VISION
    instantiation: InstantiationType = InstantiationType.CLASS
    application: str | None = None
    framework: str | None = None
    capabilities: list[str] = field(default_factory=list)
    max_nodes: int = 1
    training_targets: list[TargetDevice] = field(default_factory=list)
    inference_targets: list[TargetDevice] = field(default_factory=list)
    is_trainable: bool = True
    task_type_sort_priority: int = -1
    base_model_path: str = ""
    initial_weights: str | None = None
    grpc_address: str | None = None
    dependencies: Any = field(default_factory=list)
    model_optimization_methods: Any = field(default_factory=list)
    dataset_requirements: Any = None
    exportable_code_paths: Any = None
    hpo: Any = None

    def __post_init__(self) -> None:
        self.hyper_parameters = HyperParameterData(self)

    def default_settings(self) -> Any:
        """The family's dataclass of parameters, with this template's values."""
        from otx.api.configuration.helper import create
        from otx.api.parameters import from_configurable, parameters_from, with_values

        try:
            parameters = self.entrypoints.parameters_class()
        except (ImportError, AttributeError) as error:
            raise InputError(f"Cannot load the parameters that {self.model_template_path} names: {error}.") from error
        if self.hyper_parameters.base_path is not None:
            layout = create(self.hyper_parameters.data)
            return from_configurable((parameters or parameters_from(layout))(), layout)
        values = self.hyper_parameters.values
        return with_values((parameters or parameters_from(values))(), values, self.model_template_path)

    def computes_representations(self) -> bool:
        return "compute_representations" in self.capabilities

    def computes_uncertainty_score(self) -> bool:
        return "compute_uncertainty_score" in self.capabilities

    def is_task_global(self) -> bool:
        return self.task_type.is_global


def parse_model_template(model_template_path: str | os.PathLike[str]) -> ModelTemplate:
    """Read a template.yaml: this library's if it has a `format_version`, and else that of OTX 1.6."""
    path = str(Path(model_template_path).absolute())
    entries = read_settings(path)
    is_native = "format_version" in entries
    if (version := str(entries.pop("format_version", 1))) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(
            f"{path} has format_version {version}, but this otx reads up to {FORMAT_VERSION}. Upgrade otx."
        )
    _check_keys(entries, _CONVERTERS, ("name", "task_type", "entrypoints"), f"In {path}, the template")
    values = {}
    for key, value in entries.items():
        try:
            if value is not None:
                values[key] = _CONVERTERS[key](value)
        except InputError as error:
            raise InputError(f"In {path}, {error}") from error
        except ValueError as error:
            raise InputError(f"In {path}, {key} {error}") from error
    if unused := tuple(key for key in _WITHOUT_EFFECT if values.get(key)):
        _warn_once(path, unused)
    parameters = values.pop("hyper_parameters", {})
    values.setdefault("model_template_id", values["name"].replace(" ", "_"))
    template = ModelTemplate(model_template_path=path, **values)
    paths = vars(template.entrypoints)
    template.entrypoints = EntryPoints(**{key: path and migrate_class_path(path) for key, path in paths.items()})
    if is_native:
        template.entrypoints.openvino = template.entrypoints.openvino or EXPORTED_MODEL_TASK
        template.entrypoints.nncf = template.entrypoints.nncf or OPTIMIZING_TASK
        template.hyper_parameters.values = parameters
    else:
        where = f"In {path}, which has no format_version and so is read as in OTX 1.6, hyper_parameters"
        _check_keys(parameters, ("base_path", "parameter_overrides"), ("base_path",), where)
        template.hyper_parameters.base_path = str(parameters["base_path"])
        template.hyper_parameters.parameter_overrides = parameters.get("parameter_overrides") or {}
        _ = template.hyper_parameters.data  # OTX 1.6 reports faulty overrides while it parses
    return template


@cache  # a command reads its templates several times
def _warn_once(path: str, keys: tuple[str, ...]) -> None:
    logger.warning("In %s, these keys of OTX 1.6 have no effect here: %s", path, ", ".join(keys))


def _check_keys(entries: Mapping[str, Any], valid: Collection[str], required: Collection[str], where: str) -> None:
    for key in entries:
        if key not in valid:
            raise InputError(f"{where} has the unknown key '{key}'. {choices_hint(key, valid)}")
    if missing := [key for key in required if entries.get(key) is None]:
        raise InputError(f"{where} needs {' and '.join(missing)}.")


def _without_values(layout: dict[str, Any]) -> dict[str, Any]:
    if "default_value" in layout:
        return {key: entry for key, entry in layout.items() if key != "value"}
    return {key: _without_values(entry) if isinstance(entry, dict) else entry for key, entry in layout.items()}


def _override(layout: dict[str, Any], overrides: Any, where: str) -> None:
    if not isinstance(overrides, dict):
        raise InputError(f"{where} must be a mapping, such as 'default_value: 1'.")
    if "default_value" in layout:
        if "value" in overrides:
            raise InputError(f"{where} sets value. A template may only set default_value.")
        layout.update(overrides)
        return
    _check_keys(overrides, {*layout, "description", "visible_in_ui"}, (), where)
    for key, override in overrides.items():
        if isinstance(layout.get(key), dict):
            _override(layout[key], override, f"{where}.{key}")
        else:
            layout[key] = override


def _mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("must hold names with their values.")
    return value


def _entrypoints(value: object) -> EntryPoints:
    paths = _mapping(value)
    _check_keys(paths, [each.name for each in fields(EntryPoints)], ("base",), "entrypoints")
    return EntryPoints(**{key: as_type(str, path) for key, path in paths.items() if path is not None})


def _member(enum: type[Enum], value: object) -> Enum:
    return enum[as_option(enum.__members__, value)]


def _each(convert: Callable[[Any], Any], value: object) -> list[Any]:
    return [convert(member) for member in (value if isinstance(value, list) else [value])]


def _converter(kind: Any) -> Callable[[Any], Any]:
    """How a value from the file becomes the type that ModelTemplate declares for it."""
    if kind is Any:
        return lambda value: value
    if getattr(kind, "__origin__", None) is list:
        return partial(_each, _converter(kind.__args__[0]))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return partial(_member, kind)
    return partial(as_type, kind if kind in (int, float, bool) else str)


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    **{each.name: _converter(each.type) for each in fields(ModelTemplate) if each.name != "model_template_path"},
    "entrypoints": _entrypoints,
    "hyper_parameters": _mapping,
    "default_on": partial(_each, partial(as_option, ("CPU", "GPU"))),
}
