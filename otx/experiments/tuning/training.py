"""What a search and the folds share: one training that can be sent to a worker process, and the stage's state file.

That file is replaced whole, so a kill or an upload never catches it half written.
"""

import copy
import hashlib
import json
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from otx.algorithms.model_files import FileModel, stored_files
from otx.algorithms.parameters import TaskParameters
from otx.algorithms.task_adapter import TrainingTask, create_base_task
from otx.api import __version__
from otx.api.configuration.helper import create
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.model_template import ModelTemplate
from otx.api.entities.subset import Subset
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError
from otx.api.parameters import assign, declared, from_configurable, with_values
from otx.api.utils.values import JsonObject
from otx.data.entities.item_dataset import ItemDataset, Row
from otx.experiments.settings import read_stored_json
from otx.runtime.files import write_json
from otx.training.checkpoints import StoredModel
from otx.training.devices import Devices
from otx.training.events import Event, Listener
from otx.training.job import Job, Recorder, RunInfo, TrainingData, TrainOptions
from otx.training.state import RunState

logger = logging.getLogger(__name__)

SEARCH_FILE, FOLDS_FILE = Path("hpo/study.json"), Path("cross_validation/metrics.json")
SPACE_FILE = "hpo_config.yaml"
FORMAT_VERSION = 1
TEMPLATE = "template"  # among a trial's values, the id of another template than the run's
LARGER_INPUT = 1.4  # times the usual sides
Checkpoint = tuple[StoredModel | None, JsonObject]  # as `load_checkpoint` gives it


@dataclass(frozen=True)
class Training:
    environment: TaskEnvironment
    data: TrainingData
    options: TrainOptions  # without callbacks

    @classmethod
    def of(cls, environment: TaskEnvironment, dataset: DatasetEntity, options: TrainOptions) -> Self:
        data = _create_task(environment, options.folder).training_data(dataset, options)
        environment = copy.copy(environment)
        if (model := environment.model) and not isinstance(model, FileModel):  # a host's may hold its whole dataset
            environment.model = ModelEntity(None, environment.get_model_configuration())
            for key, content in stored_files(model).items():
                environment.model.set_data(key, content)
        return cls(environment, data, options)

    @property
    def settings(self) -> TaskParameters:
        template = self.environment.model_template
        return from_configurable(template.default_settings(), self.environment.get_hyper_parameters())

    @property
    def folder(self) -> Path:
        assert self.options.folder is not None
        return self.options.folder.absolute()

    def with_parameters(self, values: Mapping[str, object]) -> Self:
        return replace(self, environment=with_hyper_parameters(self.environment, values))

    def with_template(self, template: ModelTemplate) -> Self:
        """With that template's own values."""
        parameters = create(template.hyper_parameters.data)
        return replace(self, environment=TaskEnvironment(template, None, parameters, self.environment.label_schema))

    def job(self) -> Job:
        return _create_task(self.environment, self.options.folder).prepare_job(self._dataset(), self.options)

    def used_settings(self, job: Job) -> TaskParameters:
        """With the values that the task derives, which are those that a resumed run reads from its config.yaml."""
        return with_values(self.settings, job.metadata.parameters, "the parameters", quiet=True)

    def hash_config(self, job: Job, *others: object) -> str:
        """Of all that a stage's results depend on."""
        # Only what differs from the dataclass, so that a parameter of a later release changes no stamp.
        leaves = declared(self.used_settings(job)).items()
        changed = {name: leaf.value for name, leaf in leaves if leaf.affects != "NONE" and leaf.value != leaf.default}
        changed.pop("learning_parameters.effort", None)  # it counts through the values that it scales
        content = [changed, self.options.run_info.data, job.seed, *others]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def check_tunable(self, job: Job) -> None:
        if not (job.val and job.pipeline.labels):
            raise InputError("A search and folds compare validation scores, but this run has none. Leave them out.")

    def run(
        self, devices: Devices, listener: Listener, cancelled: Callable[[], bool]
    ) -> tuple[TrainingTask, RunState | None]:
        """Gives the task, and how its run ended unless that was cancelled."""
        task, dataset = _create_task(self.environment, self.options.folder), self._dataset()

        def listen(event: Event) -> None:
            listener(event)
            if cancelled():
                task.cancel_training()

        relay = Recorder[RunState](listen)
        options = replace(self.options, devices=devices, started=time.time(), run_info=RunInfo(), callbacks=[relay])
        model = ModelEntity(dataset, self.environment.get_model_configuration())
        task.train(dataset, model, options)
        return task, relay.result

    def _dataset(self) -> ItemDataset:
        data = self.data
        subsets = {Subset.TRAINING: data.train, Subset.VALIDATION: data.val, Subset.UNLABELED: data.unlabeled}
        rows = (Row(item, subset) for subset, items in subsets.items() for item in items)
        return ItemDataset(rows, data.schema, self.environment.model_template.task_type, data.seen)


def with_hyper_parameters(environment: TaskEnvironment, values: Mapping[str, object]) -> TaskEnvironment:
    other = copy.copy(environment)
    other.set_hyper_parameters(copy.deepcopy(environment.get_hyper_parameters()))
    assign(other.get_hyper_parameters(), values)
    return other


def _create_task(environment: TaskEnvironment, folder: Path | None) -> TrainingTask:
    template = environment.model_template
    task = create_base_task(environment, folder)
    if not task.uses_trainer:
        raise InputError(
            f"A search, folds and jobs need a task that is built on OTXTask, which {template.name} is not."
        )
    return task


def read_stage(path: Path, stamp: str | None = None) -> JsonObject:
    """Empty if the stage has not begun."""
    state = read_stored_json(path, FORMAT_VERSION, "Remove its folder to do that stage again.", ["stamp"])
    stored, release = state.pop("stamp", stamp), state.pop("otx_version", None)
    if stamp not in (None, stored) and release != __version__:  # it may derive other values from the same settings
        logger.warning("%s was begun by an earlier release. The rest is trained by the rules of this one.", path)
    elif stamp not in (None, stored):
        raise InputError(
            f"{path}: was made with other settings or data. Resume with those, or remove its folder to start it anew."
        )
    return state


def write_stage(path: Path, stamp: str, state: Mapping[str, object]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, "otx_version": __version__, "stamp": stamp, **state})
