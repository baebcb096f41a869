"""A template names a model's classes and their parameters. Reading one imports none of the classes."""

import logging
import os
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from otx.api.configuration.helper import convert, create
from otx.api.entities.id import NamedEnum
from otx.api.entities.task_type import TargetDevice as TargetDevice
from otx.api.entities.task_type import TaskType as TaskType
from otx.api.entities.task_type import task_type_to_label_domain as task_type_to_label_domain
from otx.api.errors import InputError
from otx.api.migrations import migrate_class_path
from otx.api.parameters import describe, from_configurable, make_parameters_class, with_values
from otx.api.utils.importing import get_impl_class
from otx.api.utils.settings_files import read_settings
from otx.api.utils.values import JsonObject, as_type, check_keys, naming, read_fields

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
OPTIMIZING_TASK = "otx.algorithms.optimizing_task.OptimizingTask"
EXPORTED_MODEL_TASK = "otx.algorithms.exported_task.ExportedModelTask"
# These keys of OTX 1.6 ask for some behaviour. Its other keys only describe the model to a host.
_WITHOUT_EFFECT = ("base_model_path", "dependencies", "exportable_code_paths", "grpc_address", "hpo", "initial_weights")


class TaskFamily(NamedEnum):
    VISION = 1
    FLOW_CONTROL = 2
    DATASET = 3


class InstantiationType(NamedEnum):
    NONE = 1
    CLASS = 2


class ModelCategory(NamedEnum):
    SPEED = 1
    BALANCE = 2
    ACCURACY = 3
    OTHER = 4


class ModelStatus(NamedEnum):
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


@dataclass
class HyperParameterData:
    """A template's parameters: `values` over those of a dataclass, or in OTX 1.6 a file with overrides."""

    template: "ModelTemplate" = field(repr=False, compare=False)
    values: dict[str, Any] = field(default_factory=dict)
    base_path: str | None = None
    parameter_overrides: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def data(self) -> JsonObject:
        """The layout of configuration.yaml, without any `value`. A caller may edit it before passing it to `create`."""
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
    default_on: list[Literal["CPU", "GPU"]] = field(default_factory=list)  # where `otx train` picks this template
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
        """The dataclass that `entrypoints` names, or else the task's `Parameters`, with this template's values."""
        named, base = self.entrypoints.parameters, self.entrypoints.base
        try:
            parameters = get_impl_class(named) if named else getattr(get_impl_class(base), "Parameters", None)
        except (ImportError, AttributeError) as error:
            raise InputError(f"Cannot load the parameters that {self.model_template_path} names: {error}.") from error
        if self.hyper_parameters.base_path is not None:
            layout = create(self.hyper_parameters.data)
            return from_configurable((parameters or make_parameters_class(layout))(), layout)
        values = self.hyper_parameters.values
        return with_values((parameters or make_parameters_class(values))(), values, self.model_template_path)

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
    keys = [each.name for each in fields(ModelTemplate) if each.name != "model_template_path"]
    check_keys(entries, keys, f"In {path}, the template", required=("name", "task_type", "entrypoints"))
    values = read_fields(ModelTemplate, entries, lambda key: f"In {path}, {key}")
    check_keys(values["entrypoints"], EntryPoints.__annotations__, f"In {path}, entrypoints", required=("base",))
    classes = read_fields(EntryPoints, values.pop("entrypoints"), lambda key: f"In {path}, entrypoints.{key}")
    if unused := tuple(key for key in _WITHOUT_EFFECT if values.get(key)):
        _warn_once(path, unused)
    with naming(f"In {path}, hyper_parameters"):
        parameters = as_type(dict[str, object], values.pop("hyper_parameters", {}))
    classes = {key: migrate_class_path(class_path) for key, class_path in classes.items()}
    values.setdefault("model_template_id", values["name"].replace(" ", "_"))
    template = ModelTemplate(model_template_path=path, entrypoints=EntryPoints(**classes), **values)
    if is_native:
        template.entrypoints.openvino = template.entrypoints.openvino or EXPORTED_MODEL_TASK
        template.entrypoints.nncf = template.entrypoints.nncf or OPTIMIZING_TASK
        template.hyper_parameters.values = parameters
    else:
        where = f"In {path}, which has no format_version and so is read as in OTX 1.6, hyper_parameters"
        check_keys(parameters, ("base_path", "parameter_overrides"), where, required=("base_path",))
        template.hyper_parameters.base_path = str(parameters["base_path"])
        template.hyper_parameters.parameter_overrides = parameters.get("parameter_overrides") or {}
        _ = template.hyper_parameters.data  # OTX 1.6 reports faulty overrides while it parses
    return template


@cache  # a command reads its templates several times
def _warn_once(path: str, keys: tuple[str, ...]) -> None:
    logger.warning("In %s, these keys of OTX 1.6 have no effect here: %s", path, ", ".join(keys))


def _without_values(layout: dict[str, object]) -> dict[str, object]:
    if "default_value" in layout:
        return {key: entry for key, entry in layout.items() if key != "value"}
    return {key: _without_values(entry) if isinstance(entry, dict) else entry for key, entry in layout.items()}


def _override(layout: JsonObject, overrides: object, where: str) -> None:
    if not isinstance(overrides, dict):
        raise InputError(f"{where} must be a mapping, such as 'default_value: 1'.")
    if "default_value" in layout:
        if "value" in overrides:
            raise InputError(f"{where} sets value. A template may only set default_value.")
        layout.update(overrides)
        return
    check_keys(overrides, {*layout, "description", "visible_in_ui"}, where)
    for key, override in overrides.items():
        if isinstance(layout.get(key), dict):
            _override(layout[key], override, f"{where}.{key}")
        else:
            layout[key] = override
