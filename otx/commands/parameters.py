"""`params --help`: which template a command line means, and which of its parameters the command can use."""

from collections.abc import Mapping
from typing import Any

from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.parameters import Declaration, declared
from otx.api.templates import default_template, find_template, parse_task_type
from otx.data.loading import detect_task
from otx.experiments.tasks import open_model
from otx.experiments.workspace import Workspace


def parameters_of(arguments: Mapping[str, Any], for_training: bool) -> tuple[ModelTemplate, dict[str, Declaration]]:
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
