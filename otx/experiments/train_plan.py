"""From the layers of a run's settings to a job for the loop."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from otx.algorithms.preparing import Request, prepare
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.templates import default_template, find_template, installed_template, parse_task_type
from otx.data import LabelledData, detect_task, load_training_data
from otx.experiments.models import is_torch_file, model_file
from otx.experiments.resuming import EarlierRun, data_fingerprint
from otx.experiments.train_config import DATA_FIELDS, TrainConfig
from otx.experiments.workspace import CONFIGURATION_FILE, Workspace
from otx.training.devices import Devices
from otx.training.job import Job
from otx.training.storage import StoredModel, load_model

logger = logging.getLogger(__name__)


class TrainPlan:
    """The layers of settings, resolved to one template, one set of parameters and the devices."""

    def __init__(self, stated: TrainConfig, earlier: EarlierRun | None, space: Workspace | None) -> None:
        config = stated.over(
            earlier.config if earlier else _workspace_config(space, stated) if space else TrainConfig()
        )
        if not config.train_data_roots:
            raise InputError("There is no training data. Give --train-data-roots, or run the command in a workspace.")
        self.earlier = earlier
        self.devices = Devices.chosen(config.gpus, config.processes)
        self.start_from = None if earlier and earlier.checkpoint else _starting_model(config.load_weights)
        self.template = self._template(config)
        self.settings = config.settings(self.template.default_settings())
        self.config = replace(
            config, task=self.template.task_type.name, seed=config.seed or 0, deterministic=bool(config.deterministic)
        )
        if earlier:
            earlier.check_same_run(self.config, self.template, self.settings)
        self.data_paths = {name: paths for name in DATA_FIELDS if (paths := getattr(config, name))}

    def job(self, folder: Path, started: float) -> tuple[Job, LabelledData]:
        config, seed = self.config, self.config.seed or 0
        assert config.train_data_roots is not None
        if seed < 0:
            raise InputError(f"--seed must not be negative, but is {seed}.")
        labelled = load_training_data(
            config.train_data_roots,
            config.val_data_roots,
            self.template.task_type,
            seed=seed,
            train_ann_files=config.train_ann_files,
            val_ann_files=config.val_ann_files,
        )
        labelled.raise_or_warn()
        train_items, val_items = labelled.subsets["train"], labelled.subsets["val"]
        fingerprint = data_fingerprint(train_items, val_items)
        if self.earlier:
            self.earlier.check_same_data(fingerprint)
        request = Request(
            template=self.template,
            settings=self.settings,
            schema=labelled.schema,
            train=train_items,
            val=val_items,
            folder=folder,
            devices=self.devices,
            seed=seed,
            deterministic=bool(config.deterministic),
            started=started,
            start_from=self.start_from,
            start_source=config.load_weights,
            resume_from=self.earlier.checkpoint if self.earlier else None,
        )
        job = prepare(request)
        entries = config.entries(self.template, self.settings) | job.card.parameters
        return replace(job, notes={"config": entries, "data": fingerprint}), labelled

    def _template(self, config: TrainConfig) -> ModelTemplate:
        if config.template is not None:
            return find_template(config.template, config.task)
        if self.start_from is not None:
            return find_template(installed_template(self.start_from.card.template_id).model_template_id, config.task)
        assert config.train_data_roots is not None
        task = parse_task_type(config.task) if config.task else detect_task(config.train_data_roots)
        template = default_template(task, self.devices.kind)
        logger.info(
            "Using the template %s, the default for %s on a %s.", template.model_template_id, task, self.devices.kind
        )
        return template


def _workspace_config(space: Workspace, stated: TrainConfig) -> TrainConfig:
    paths: dict[str, Any] = {name: value for name, value in space.data.items() if name in DATA_FIELDS}
    own = space.template
    if (
        stated.template
        and find_template(stated.template, stated.task or own.task_type).model_template_id != own.model_template_id
    ):
        logger.warning(
            "%s is for %s, so it does not apply to this run.", space.folder / CONFIGURATION_FILE, own.model_template_id
        )
        return TrainConfig(**paths, task=own.task_type.name)
    return TrainConfig(**paths, template=own.model_template_path, task=own.task_type.name).over(space.configuration())


def _starting_model(load_weights: str | None) -> StoredModel | None:
    if load_weights is None:
        return None
    path = model_file(load_weights)
    if not is_torch_file(path):
        raise InputError(f"{path}: is an export, which cannot be trained. Give the weights.pth that it was made from.")
    return load_model(path, path)
