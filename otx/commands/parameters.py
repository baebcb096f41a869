"""A template's parameters for a form or a command line: which there are, and their faults that need no data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from otx.algorithms.parameters import ModelParameters, TaskParameters
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.parameters import Declaration, declared, flatten, with_values
from otx.api.templates import default_template, find_template, parse_task_type
from otx.data.loading import detect_task
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike
from otx.experiments.workspace import Workspace

_MIN_ZOOM, _MAX_ZOOM, _BACKBONE = "augmentation.min_zoom", "augmentation.max_zoom", "model.backbone"


class CheckedParameters(NamedTuple):
    """Both are by dotted name.

    Attributes:
        values: Each value that could be read, as its parameter's type: a time budget of "10m" is 600.0.
        problems: What is wrong, as the rest of a sentence that starts with the parameter's name.
    """

    values: dict[str, Any]
    problems: dict[str, str]


def check_parameters(template: PathLike | ModelTemplate, params: Mapping[str, object]) -> CheckedParameters:
    """Read parameters as `otx train` does, and list every fault, so that a form can show each beside its field.

    Args:
        template: A template, or its id, name or path.
        params: The values that a user chose, by dotted name. Each may be text, as it was typed.

    Raises:
        InputError: If the template has no parameter of one of these names.
    """
    template = template if isinstance(template, ModelTemplate) else find_template(template)
    defaults = template.default_settings()
    known, values, problems = declared(defaults), {}, {}
    for name, value in flatten(params).items():
        if name not in known:
            values[name] = value  # `with_values` refuses it, with the nearest name
            continue
        try:
            values[name] = known[name].converted(value)
        except ValueError as error:
            problems[name] = str(error)
    settings = with_values(defaults, values, "params", quiet=True)
    return CheckedParameters(values, _find_problems(template, settings) | problems)


def check_settings(template: ModelTemplate, settings: TaskParameters) -> None:
    """For a new run. A stored model or checkpoint opens whatever its values are."""
    if problems := _find_problems(template, settings):
        raise InputError("\n".join(f"{name} {problem}" for name, problem in problems.items()))


def _find_problems(template: ModelTemplate, settings: TaskParameters) -> dict[str, str]:
    values = {name: leaf.value for name, leaf in declared(settings).items() if not leaf.unused}
    defaults = template.default_settings()
    problems = {}
    if _MIN_ZOOM in values and _MAX_ZOOM in values and (low := values[_MIN_ZOOM]) > (high := values[_MAX_ZOOM]):
        if low == defaults.augmentation.min_zoom:
            problems[_MAX_ZOOM] = f"must be at least the minimum zoom, {low:g}, not {high:g}."
        else:
            problems[_MIN_ZOOM] = f"must be at most the maximum zoom, {high:g}, not {low:g}."
    if _BACKBONE in values and (problem := _check_backbone(template, settings.model, defaults.model)):
        problems[_BACKBONE] = f"is not valid: {problem}"
    return problems


def _check_backbone(template: ModelTemplate, model: ModelParameters, default: ModelParameters) -> str:
    """What a name means to a plugin's task, or among the checkpoints of transformers, shows only when it is built."""
    is_shipped = template.entrypoints.base.startswith("otx.algorithms.")
    if not is_shipped or model.backbone in (default.backbone, *getattr(model, "other_backbones", ())):
        return ""
    from otx.algorithms.common.backbones import name_problem  # which imports torch

    takes_timm_names = not name_problem(default.backbone)
    return name_problem(model.backbone) if takes_timm_names else ""


def list_offered(arguments: Mapping[str, Any], for_training: bool) -> tuple[ModelTemplate, dict[str, Declaration]]:
    named, task = arguments.get("template") or arguments.get("model"), arguments.get("task")
    if weights := arguments.get("load_weights"):
        stored = open_model(weights, None, None, None, processes=1)
        template, settings = stored.template, stored.settings
    elif named:
        template = find_template(named, task)
        settings = template.default_settings()
    elif workspace := Workspace.find(arguments.get("workspace")):
        template = workspace.template
        settings = workspace.configuration().settings(template)
    elif task or arguments.get("train_data_roots"):
        from otx.training.devices import Devices

        task_type = parse_task_type(task) if task else detect_task(arguments["train_data_roots"])
        template = default_template(task_type, Devices.chosen(arguments.get("gpus"), arguments.get("processes")).kind)
        settings = template.default_settings()
    else:
        raise InputError("Parameters belong to a template. Name one, or give --task or --load-weights.")
    in_use = {name: leaf for name, leaf in declared(settings).items() if not (leaf.unused or leaf.stands_for)}
    return template, {name: leaf for name, leaf in in_use.items() if for_training or not leaf.is_fixed_by_training}
