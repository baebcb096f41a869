"""From a run's options to what its task is built from: the template, the starting model and the dataset."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from otx.algorithms.common import adapted_backbones
from otx.algorithms.model_files import FileModel
from otx.algorithms.parameters import INCREMENTAL, SELF_SUPERVISED, SEMI_SUPERVISED, TaskParameters
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.parameters import declared, flatten
from otx.api.plugins import add_code_directory
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.api.templates import default_template, find_template, installed_template, installed_templates, parse_task_type
from otx.api.utils.secrets import redacted
from otx.data.adapter import DatasetAdapter
from otx.data.incremental import EarlierLabels
from otx.data.labelled import LabelledData
from otx.data.loading import detect_task, has_test_subset, read_training_data
from otx.data.splitting.feedback import split_feedback
from otx.data.splitting.seen_v1 import seen_in_training_data
from otx.data.splitting.splits import SplitOptions, split_data
from otx.data.splitting.splits_v1 import split_data_v1
from otx.data.unlabeled import load_unlabeled, without_held_out
from otx.experiments.models import StoredFiles, model_file
from otx.experiments.outputs import Paths
from otx.experiments.remote import is_url, run_url
from otx.experiments.run.config import DATA_FIELDS, Layer, TrainConfig
from otx.experiments.run.resume import EarlierRun
from otx.experiments.run.validation_sets import USUAL, with_validation_sets
from otx.experiments.tasks import read_model
from otx.experiments.workspace import CONFIGURATION_FILE, Workspace, data_paths
from otx.runtime.seen_images import SeenImages
from otx.training.devices import Devices

logger = logging.getLogger(__name__)

_TRAIN_TYPE = "algo_backend.train_type"


def given_config(options: Mapping[str, Any], params: Mapping[str, Any] | None, files: Paths = ()) -> TrainConfig:
    """The arguments of a call, without its settings files."""
    options = dict(options)
    options |= data_paths({name: options.get(name) for name in DATA_FIELDS}, options.get("data"), None)
    if is_url(options.get("resume_from")) and options.get("remote_dir") is None:
        options["remote_dir"] = run_url(options["resume_from"])
    listed = [files] if isinstance(files, str | os.PathLike) else files
    return replace(TrainConfig.from_arguments(options, params), files=tuple(Path(each).expanduser() for each in listed))


def over_files(config: TrainConfig) -> TrainConfig:
    if config.load_weights and not is_url(config.load_weights):
        config = replace(config, load_weights=str(model_file(config.load_weights).resolve()))
    for path in reversed(config.files):
        config = config.over(TrainConfig.read(path))
    return config


def over_stored(config: TrainConfig, earlier: EarlierRun | None, workspace: Workspace | None) -> TrainConfig:
    """With the lowest layer: the run that is resumed, or else the workspace."""
    if earlier:
        config = config.over(earlier.config)
    elif workspace:
        config = config.over(_workspace_config(workspace, config))
    if config.extra_code_directory:
        add_code_directory(config.extra_code_directory)
    if config.teacher:
        config = replace(config, teacher=str(_teacher_file(config.teacher)))
    return replace(config, seed=config.seed or 0, deterministic=bool(config.deterministic))


def starting_model(config: TrainConfig, earlier: EarlierRun | None, devices: Devices) -> FileModel | None:
    if config.load_weights is None or (earlier and earlier.checkpoint):
        return None
    stored = _trained_weights(config.load_weights, needed_to="be trained")
    named = find_template(config.template, config.task) if config.template else None
    model = read_model(stored, named, devices=Devices() if config.submit else devices)
    model.source = redacted(config.load_weights)
    return model


def resolve_template(
    config: TrainConfig, start: FileModel | None, devices: Devices
) -> tuple[ModelTemplate, TrainConfig]:
    """The template to train, and the config with the task and the kind of training that follow from it."""
    template = _template(config, start, devices)
    settings, stated = config.settings(template), config.stated(template)
    if adapted_backbones.is_self_supervised(settings):
        template, settings, stated = adapted_backbones.for_its_backbone(template, settings, stated)
        values = {name: leaf.value for name, leaf in declared(settings).items() if name in stated}
        config = replace(config, layers=[Layer("the parameters", values)])
    elif _has_unlabeled(config) and _TRAIN_TYPE in declared(settings):
        if _TRAIN_TYPE in stated and settings.algo_backend.train_type == INCREMENTAL:
            raise InputError(f"--train-type {INCREMENTAL} uses no unlabelled images. Leave out one or the other.")
        config = config.with_parameters(
            {_TRAIN_TYPE: SEMI_SUPERVISED}, f"a {template.task_type} run with unlabelled images"
        )
    return template, replace(config, task=template.task_type.name)


def get_dataset_adapter(
    config: TrainConfig, template: ModelTemplate, start: FileModel | None, earlier: EarlierRun | None
) -> DatasetAdapter:
    """The data, checked and divided. Faults in it are raised here."""
    settings, task = config.settings(template), template.task_type
    if adapted_backbones.is_self_supervised(settings):
        folders = [*(config.train_data_roots or ()), *(config.unlabeled_data_roots or ())]
        data = load_unlabeled(folders, config.unlabeled_file_list, task)
        data, seen = replace(data, subsets={"train": data.subsets["unlabeled"]}), SeenImages()
    else:
        data = read_training_data(
            config.train_data_roots or (),
            config.val_data_roots,
            task,
            train_ann_files=config.train_ann_files,
            val_ann_files=config.val_ann_files,
            earlier=_earlier_labels(config, settings, start, earlier),
            skip_unlabeled=bool(config.skip_unlabeled_images),
        )
        if _is_feedback(config, settings, start):
            seen = start.seen if start else _seen_before(config, data, start, earlier)
            data = split_feedback(data, seen, config.test_fraction or 0)
        else:
            if data.has_errors:
                data.raise_or_warn()
            seen = _seen_before(config, data, start, earlier)
            data = _with_unlabeled(config, _split(config, data, seen))
    data, other_val = with_validation_sets(data, config, seen)
    data.raise_or_warn()
    if "unlabeled" in data.subsets and config.validation_set:
        held_out = [item for items in (data.subsets[USUAL], *other_val.values()) for item in items]
        data.subsets["unlabeled"] = without_held_out(data.subsets["unlabeled"], held_out)
    return DatasetAdapter(data, seen, other_val)


def check_has_data(config: TrainConfig) -> None:
    if not (config.train_data_roots or (_has_unlabeled(config) and _is_self_supervised(config))):
        raise InputError("There is no training data. Give --train-data-roots, or run the command in a workspace.")


def _teacher_file(location: str) -> Path:
    if is_url(location):
        raise InputError(f"--teacher: {redacted(location)} is a URL. Download the model, and give its path.")
    return _trained_weights(location, needed_to="teach").path.resolve()


def _trained_weights(location: str, needed_to: str) -> StoredFiles:
    stored = StoredFiles.at(location)
    if stored.is_export:
        raise InputError(
            f"{stored.path}: is an export, which cannot {needed_to}. Give the weights.pth that it was made from."
        )
    return stored


def _is_feedback(config: TrainConfig, settings: TaskParameters, start: FileModel | None) -> bool:
    if not getattr(settings, "takes_feedback", False) or config.split_version == 1:
        return False
    # A resumed run has no `start`, and a backbone has no labels.
    return bool(start.configuration.label_schema.get_groups() if start else config.load_weights)


def _seen_before(
    config: TrainConfig, data: LabelledData, start: FileModel | None, earlier: EarlierRun | None
) -> SeenImages:
    if earlier and earlier.checkpoint:
        return earlier.seen_before
    # What a teacher learned reaches its student, so it cannot validate or test that either.
    teacher = read_model(StoredFiles.at(config.teacher), None, devices=Devices()) if config.teacher else None
    seen = SeenImages()
    for model in (start, teacher):
        if model and model.configuration.label_schema.get_groups():  # a backbone has learned no labels
            seen |= seen_in_training_data(model.loaded, data) if model.loaded else model.seen
    return replace(seen, set_aside=frozenset()) if config.test_fraction == 0 else seen


def _split(config: TrainConfig, data: LabelledData, seen: SeenImages) -> LabelledData:
    seed, validates = config.seed or 0, USUAL not in (config.skip_validation or ())
    if config.split_version == 1:
        data = split_data_v1(data, seed)
        if data.is_split and not validates:
            data.subsets["train"] += data.subsets[USUAL]
        return data
    if config.test_fraction and has_test_subset(config.train_data_roots or ()):
        raise InputError("The data has a test subset already. Leave out --test-fraction.")
    return split_data(data, SplitOptions(seed, seen, config.group_by, config.test_fraction or 0, validates))


def _with_unlabeled(config: TrainConfig, data: LabelledData) -> LabelledData:
    if not _has_unlabeled(config):
        return data
    roots = [*(config.train_data_roots or ()), *(config.val_data_roots or ())]
    more = load_unlabeled(config.unlabeled_data_roots, config.unlabeled_file_list, data.task, data, roots)
    return replace(
        data,
        subsets=data.subsets | more.subsets,
        skipped=data.skipped | more.skipped,
        problems=data.problems + more.problems,
    )


def _earlier_labels(
    config: TrainConfig, settings: TaskParameters, start: FileModel | None, earlier: EarlierRun | None
) -> EarlierLabels | None:
    keep = _value_of(settings, "algo_backend.keep_old_classes")
    if not (keep and config.load_weights):
        return None
    if start:
        schema = start.configuration.label_schema
    else:  # a resumed run has the labels that it began with, whichever way they were chosen
        assert earlier is not None and earlier.metadata is not None
        schema, keep = LabelSchemaMapper.backward(earlier.metadata.label_schema), "Always"
    return EarlierLabels(schema, keep) if schema.get_groups() else None


def _template(config: TrainConfig, start: FileModel | None, devices: Devices) -> ModelTemplate:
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
        fitting = (each for each in (template, *others) if each.task_type == task)
        template = next(
            (each for each in fitting if _value_of(each.default_settings(), "model.backbone") == backbone), template
        )
    logger.info("Using the template %s, the default for %s on a %s.", template.model_template_id, task, devices.kind)
    return template


def _has_unlabeled(config: TrainConfig) -> bool:
    return bool(config.unlabeled_data_roots or config.unlabeled_file_list)


def _is_self_supervised(config: TrainConfig) -> bool:
    """Known before there is a template to read the parameters with."""
    stated = [flatten(layer.values).get(_TRAIN_TYPE) for layer in config.layers]
    named = str(next(filter(None, reversed(stated)), "")).casefold() == SELF_SUPERVISED.casefold()
    return named or config.template == adapted_backbones.TEMPLATE_ID


def _workspace_config(workspace: Workspace, stated: TrainConfig) -> TrainConfig:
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


def _value_of(settings: TaskParameters, name: str) -> Any:
    """None for a parameter that the template lacks."""
    leaf = declared(settings).get(name)
    return leaf and leaf.value
