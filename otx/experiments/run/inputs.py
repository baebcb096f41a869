"""From a run's options to its template and starting model, refusing the options that would have no effect."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from otx.algorithms.common import adapted_backbones
from otx.algorithms.latency import INPUT_SCALE, INPUT_SIZE, Candidate, choose_within, plan_candidate
from otx.algorithms.model_files import FileModel
from otx.algorithms.parameters import INCREMENTAL, SELF_SUPERVISED, SEMI_SUPERVISED
from otx.algorithms.task_adapter import TrainingTask
from otx.api.entities.model_template import ModelCategory, ModelStatus, ModelTemplate
from otx.api.errors import InputError, OTXError
from otx.api.parameters import declared, flatten, values_of, with_values
from otx.api.plugins import add_code_directory
from otx.api.templates import default_template, find_template, installed_template, installed_templates, parse_task_type
from otx.api.utils.secrets import redacted
from otx.data.labelled import LabelledData
from otx.data.loading import detect_task
from otx.experiments.models import StoredFiles, model_file, read_model
from otx.experiments.outputs import Paths
from otx.experiments.remote import is_url, run_url
from otx.experiments.run.config import DATA_FIELDS, Layer, TrainConfig, flag_of
from otx.experiments.run.resume import EarlierRun
from otx.experiments.tuning.training import LARGER_INPUT, TEMPLATE
from otx.experiments.workspace import CONFIGURATION_FILE, Workspace, data_paths
from otx.training.devices import Devices
from otx.training.job import TrainingData

logger = logging.getLogger(__name__)

_CATEGORIES = ModelCategory.ACCURACY, ModelCategory.BALANCE, ModelCategory.SPEED
_LEAST_SHARE = 0.5  # of a template's usual sides, below which it is not worth a trial
_TRAIN_TYPE = "algo_backend.train_type"
_NEEDS = {
    "hpo_time_ratio": "enable_hpo",
    "hpo_config": "enable_hpo",
    "post_cross_validation_hook": "cross_validation",
    "tracker_project": "tracker",
    "regression_tolerance": "regression_test_folder",
}
_NEED_LABELS = ("val_data_roots", "train_ann_files", "val_ann_files", "test_fraction", "group_by")
_NEED_OTX_TASK = ("gpus", "processes", "resume_from", "teacher", "validation_set", "world_size")


def read_arguments(options: Mapping[str, Any], params: Mapping[str, object] | None, files: Paths = ()) -> TrainConfig:
    """The arguments of a call, without its settings files."""
    options = dict(options)
    options |= data_paths({name: options.get(name) for name in DATA_FIELDS}, options.get("data"), None)
    if is_url(options.get("resume_from")) and options.get("remote_dir") is None:
        options["remote_dir"] = run_url(options["resume_from"])
    listed = [files] if isinstance(files, str | os.PathLike) else files
    return replace(TrainConfig.from_arguments(options, params), files=tuple(Path(each).expanduser() for each in listed))


def add_files(config: TrainConfig) -> TrainConfig:
    if config.load_weights and not is_url(config.load_weights):
        config = replace(config, load_weights=str(model_file(config.load_weights).resolve()))
    for path in reversed(config.files):
        config = config.over(TrainConfig.read(path))
    return config


def add_stored(config: TrainConfig, earlier: EarlierRun | None, workspace: Workspace | None) -> TrainConfig:
    """With the lowest layer: the run that is resumed, or else the workspace."""
    if earlier and config.hpo_candidates is not None and not earlier.config.enable_hpo:
        # A job that is requeued after its search still has the settings from before it.
        config = replace(config.without_search(), template=None, layers=[])
    if earlier:
        config = config.over(earlier.config)
    elif workspace:
        config = config.over(_read_workspace(workspace, config))
    if config.extra_code_directory:
        add_code_directory(config.extra_code_directory)
    if config.teacher:
        if is_url(config.teacher):
            raise InputError(f"--teacher: {redacted(config.teacher)} is a URL. Download the model, and give its path.")
        config = replace(config, teacher=str(_find_weights(config.teacher, needed_to="teach").path.resolve()))
    return replace(config, seed=config.seed or 0, deterministic=bool(config.deterministic))


def read_starting_model(config: TrainConfig, earlier: EarlierRun | None, devices: Devices) -> FileModel | None:
    if config.load_weights is None or (earlier and earlier.checkpoint):
        return None
    stored = _find_weights(config.load_weights, needed_to="be trained")
    named = find_template(config.template, config.task) if config.template else None
    model = read_model(stored, named, devices=Devices() if config.submit else devices)
    model.source = redacted(config.load_weights)
    return model


def resolve_template(
    config: TrainConfig, start: FileModel | None, devices: Devices
) -> tuple[ModelTemplate, TrainConfig]:
    """The template to train, and the config with the task and the kind of training that follow from it."""
    template = _choose_template(config, start, devices)
    settings, stated = config.settings(template), config.stated(template)
    if adapted_backbones.is_self_supervised(settings):
        template, settings, stated = adapted_backbones.switch_to_self_supervised(template, settings, stated)
        values = {name: leaf.value for name, leaf in declared(settings).items() if name in stated}
        config = replace(config, layers=[Layer("the parameters", values)])
    elif config.has_unlabeled and _TRAIN_TYPE in declared(settings):
        if _TRAIN_TYPE in stated and settings.algo_backend.train_type == INCREMENTAL:
            raise InputError(f"--train-type {INCREMENTAL} uses no unlabelled images. Leave out one or the other.")
        config = config.with_parameters(
            {_TRAIN_TYPE: SEMI_SUPERVISED}, f"a {template.task_type} run with unlabelled images"
        )
    return template, replace(config, task=template.task_type.name)


def check_has_data(config: TrainConfig) -> None:
    if not (config.train_data_roots or (config.has_unlabeled and _is_self_supervised(config))):
        raise InputError("There is no training data. Give --train-data-roots, or run the command in a workspace.")


def check_options_apply(
    config: TrainConfig, given: TrainConfig, earlier: EarlierRun | None, template: ModelTemplate
) -> TrainConfig:
    """The config, unless one of its options would be ignored. `given` lacks the workspace and the resumed run."""
    idle = {name: f"without {flag_of(other)}" for name, other in _NEEDS.items() if not getattr(config, other)}
    if adapted_backbones.is_self_supervised(config.settings(template)):
        idle |= dict.fromkeys(_NEED_LABELS, "in self-supervised training")
    unset: dict[str, Any] = {}
    for name, reason in idle.items():
        value = getattr(config, name)
        if value in (None, "") or (earlier and value == getattr(earlier.config, name)):
            continue
        if name not in DATA_FIELDS or getattr(given, name):
            raise InputError(f"{flag_of(name)} has no effect {reason}. Leave it out.")
        unset[name] = None  # a workspace's data serves its other runs
    return replace(config, **unset)


def check_task_applies(task: TrainingTask, config: TrainConfig, given: TrainConfig) -> None:
    """A task of OTX 1.6 gets only what the signature of its `train` has."""
    if task.uses_trainer:
        return
    for name in _NEED_OTX_TASK:
        if getattr(config, name) is not None:
            raise InputError(f"{flag_of(name)} needs a task that is built on OTXTask. Leave it out.")
    is_saved = any(layer.marked is not None for layer in given.layers)  # a run saves its seed, stated or not
    seed = config.seed or (None if is_saved else given.seed)
    task.check_takes("train", seed=seed, deterministic=config.deterministic or None)


def fit_latency(config: TrainConfig, template: ModelTemplate, data: LabelledData) -> tuple[ModelTemplate, TrainConfig]:
    """The template and input size for `--max-latency`. A stated template, backbone or input size stays."""
    if not config.max_latency:
        return template, config
    is_self_supervised = adapted_backbones.is_self_supervised(config.settings(template))
    if config.load_weights or not template.entrypoints.pipeline or is_self_supervised:
        raise InputError("--max-latency chooses a new model, which this run does not make. Leave it out.")
    templates = [template]
    while templates[-1].lighter and not config.template and "model.backbone" not in config.stated(template):
        templates.append(find_template(templates[-1].lighter))
    candidates = [Candidate(each, config.settings(each)) for each in templates]
    template, size = choose_within(config.max_latency, candidates, TrainingData(data.schema, data.subsets["train"]))
    logger.info("For a latency of %g ms here, using %s at %s.", config.max_latency, template.model_template_id, size)
    return template, config.with_parameters({INPUT_SIZE: size}, "--max-latency")


def choose_model(config: TrainConfig, template: ModelTemplate, data: LabelledData) -> tuple[ModelTemplate, TrainConfig]:
    """The template and config that fit the latency, and that name the other models for a search to try."""
    first, fitted = fit_latency(config, template, data)
    is_new_search = config.enable_hpo and config.hpo_candidates is None
    if not (is_new_search and first.entrypoints.pipeline and "val" in data.subsets) or config.load_weights:
        return first, fitted
    leaves, images = declared(config.settings(template)), TrainingData(data.schema, data.subsets["train"])
    stated = {name: leaves[name].value for name in sorted(config.stated(template)) if not leaves[name].hpo}
    usual = plan_candidate(Candidate(first, fitted.settings(first)), images).pipeline.input_size
    candidates = _list_sizes(first, stated, images, config.max_latency, taken=usual)
    if not (config.template or config.teacher or any(name.startswith("model.") for name in stated)):
        sizes = {
            each.model_template_id: _list_sizes(each, stated, images, config.max_latency) for each in list_rivals(first)
        }
        # Each template comes once before any comes at its larger size.
        candidates += [{TEMPLATE: name} | each[at] for at in (0, 1) for name, each in sizes.items() if at < len(each)]
    return first, replace(fitted, hpo_candidates=candidates, hpo_stated=stated)


def list_rivals(template: ModelTemplate) -> list[ModelTemplate]:
    """The task's other templates that are recommended for some use, those for accuracy first."""
    others = (each for each in installed_templates() if each.model_template_id != template.model_template_id)
    usable = [each for each in others if each.task_type == template.task_type and each.entrypoints.pipeline]
    usable = [each for each in usable if each.model_status == ModelStatus.ACTIVE and not each.extra]
    return [each for category in _CATEGORIES for each in usable if each.model_category == category]


def _list_sizes(
    template: ModelTemplate,
    stated: Mapping[str, object],
    data: TrainingData,
    limit: float | None,
    taken: Sequence[int] = (),
) -> list[dict[str, object]]:
    """The values for a template's usual input, unless one is `taken`, and a larger one, within the latency."""
    found: list[dict[str, object]] = []
    try:
        settings = with_values(template.default_settings(), stated, "the parameters", quiet=True)
        for factor in [1] * (not taken) + [LARGER_INPUT] * declared(settings)[INPUT_SCALE].hpo:
            values: dict[str, object] = {INPUT_SCALE: round(factor * settings.model.input_scale)}
            candidate = Candidate(template, with_values(settings, values, "the parameters"))
            if limit:
                least_share = 1 / factor if taken else template.lighter_below or _LEAST_SHARE
                values = {INPUT_SIZE: choose_within(limit, [candidate], data, least_share)[1]}
            size = plan_candidate(candidate, data, str(values.get(INPUT_SIZE, ""))).pipeline.input_size
            if math.prod(size) > math.prod(taken):  # the data, or a stated size, may allow no larger one
                found, taken = [*found, values], size
    except OTXError as error:
        logger.info("The search leaves out %s%s. %s", "a larger " * bool(taken), template.model_template_id, error)
    return found


def _find_weights(location: str, needed_to: str) -> StoredFiles:
    stored = StoredFiles.at(location)
    if stored.is_export:
        raise InputError(
            f"{stored.path}: is an export, which cannot {needed_to}. Give the weights.pth that it was made from."
        )
    return stored


def _choose_template(config: TrainConfig, start: FileModel | None, devices: Devices) -> ModelTemplate:
    if config.template is not None:
        return find_template(config.template, config.task)
    start_id = start.template.model_template_id if start else None
    if start_id and (start_id != adapted_backbones.TEMPLATE_ID or _is_self_supervised(config)):
        return find_template(installed_template(start_id).model_template_id, config.task)
    if _is_self_supervised(config) and not config.task:
        return installed_template(adapted_backbones.TEMPLATE_ID)
    if not (config.task or config.train_data_roots):
        raise InputError("There is no template. Name one, or give --task or --train-data-roots.")
    task = parse_task_type(config.task) if config.task else detect_task(config.train_data_roots or ())
    template = default_template(task, devices.kind)
    if start and start.loaded:  # an adapted backbone: any template of the task that is built on it comes first
        backbone = start.loaded.spec.settings.model.backbone
        others = (each for each in installed_templates() if each.model_template_id != start_id)
        for each in (each for each in (template, *others) if each.task_type == task):
            if flatten(values_of(each.default_settings())).get("model.backbone") == backbone:
                template = each
                break
    logger.info("Using the template %s, the default for %s on a %s.", template.model_template_id, task, devices.kind)
    return template


def _is_self_supervised(config: TrainConfig) -> bool:
    """Known before there is a template to read the parameters with."""
    stated = [flatten(layer.values).get(_TRAIN_TYPE) for layer in config.layers]
    named = str(next(filter(None, reversed(stated)), "")).casefold() == SELF_SUPERVISED.casefold()
    return named or config.template == adapted_backbones.TEMPLATE_ID


def _read_workspace(workspace: Workspace, stated: TrainConfig) -> TrainConfig:
    paths: dict[str, Any] = {name: value for name, value in workspace.data.items() if name in DATA_FIELDS}
    own = workspace.template
    named = find_template(stated.template, stated.task or own.task_type) if stated.template else own
    if named.model_template_id != own.model_template_id:
        path = workspace.folder / CONFIGURATION_FILE
        logger.warning("%s is for %s, so it does not apply to this run.", path, own.model_template_id)
        return TrainConfig(**paths, task=own.task_type.name)
    return TrainConfig(**paths, template=own.model_template_path, task=own.task_type.name).over(
        workspace.configuration()
    )
