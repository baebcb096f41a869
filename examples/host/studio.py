"""All that the host asks of otx, through its public API."""

import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from forms import hyper_parameters
from guards import Refused, inside, is_inside
from pictures import answer, uploaded_item
from store import INT8, TRAINED, Store
from worker import Stopped, Worker

import otx
from otx.api.configuration.helper import create
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.inference_parameters import InferenceParameters
from otx.api.entities.model import ModelEntity
from otx.api.entities.model_template import ModelTemplate, TaskType
from otx.api.entities.optimization_parameters import OptimizationParameters
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.entities.train_parameters import TrainParameters
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.api.templates import installed_templates
from otx.api.usecases.adapters.model_adapter import ModelAdapter
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.api.usecases.tasks.interfaces.optimization_interface import OptimizationType
from otx.api.utils.importing import get_impl_class
from otx.data import load_dataset

# These need a video or prompts, where the page offers one image.
_LEFT_OUT = (TaskType.ACTION_CLASSIFICATION, TaskType.ACTION_DETECTION, TaskType.VISUAL_PROMPTING)


class Studio:
    def __init__(self, data_folder: Path, store: Store) -> None:
        self.data_folder, self.store, self.worker = data_folder.resolve(), store, Worker()
        self._trying = threading.Lock()  # each try loads a model

    def datasets(self) -> list[str]:
        folders = (path for path in self.data_folder.iterdir() if path.is_dir() and is_inside(self.data_folder, path))
        # JSON cannot carry a name that is not Unicode.
        names = (folder.name.encode(errors="replace").decode() for folder in folders)
        return sorted((name for name in names if not name.startswith(".")), key=str.casefold)

    def check(self, dataset: str) -> dict[str, Any]:
        """The dataset's task, counts and faults."""
        with tempfile.TemporaryDirectory() as scratch:
            return otx.check(inside(self.data_folder, dataset), output=scratch)

    def templates(self) -> list[ModelTemplate]:
        return [
            template
            for template in installed_templates()
            if template.task_type not in _LEFT_OUT and template.model_template_id != "backbone-self-supervised"
        ]

    def template(self, template_id: str) -> ModelTemplate:
        """By id alone: `find_template` would take a path too."""
        if found := next((each for each in self.templates() if each.model_template_id == template_id), None):
            return found
        raise Refused(f"There is no template '{template_id}'. Choose one from the list.", 404)

    def train(self, dataset_name: str, template_id: str, values: Mapping[str, Any]) -> None:
        template, root, worker = self.template(template_id), inside(self.data_folder, dataset_name), self.worker
        parameters = hyper_parameters(template, values, self.data_folder)

        def job() -> None:
            worker.stage("Reading the dataset")
            dataset, schema = load_dataset(root, task=template.task_type)
            environment = TaskEnvironment(template, None, parameters, schema)
            model = ModelEntity(dataset, environment.get_model_configuration())
            with _task(template.entrypoints.base, environment) as task:
                worker.stage("Training", on_cancel=task.cancel_training)
                task.train(
                    dataset, model, TrainParameters(update_progress=worker.progress, update_curves=worker.add_points)
                )
                was_cancelled, curves = not model.model_adapters, worker.state()["curves"]
                if was_cancelled and curves:
                    task.save_model(model)  # the best epoch so far
            if model.model_adapters:
                facts = {
                    "dataset": dataset_name,
                    "template": template_id,
                    "created": datetime.now(UTC).isoformat(),
                    "parameters": values,
                    "schema": LabelSchemaMapper.forward(schema),
                    "score": None if was_cancelled else _score(model),
                    "curves": curves,
                }
                worker.made(self.store.add(facts, _files(model)))
            if was_cancelled:
                raise Stopped

        worker.start(f"{template.name} on {dataset_name}", job)

    def quantize(self, model_id: int) -> None:
        root, worker = inside(self.data_folder, self.store.facts(model_id)["dataset"]), self.worker

        def job() -> None:
            worker.stage("Reading the dataset")
            environment = self._environment(model_id, TRAINED)
            template, configuration = environment.model_template, environment.get_model_configuration()
            dataset, _ = load_dataset(root, task=template.task_type, schema=environment.label_schema)
            exported, int8 = ModelEntity(dataset, configuration), ModelEntity(dataset, configuration)
            worker.stage("Exporting")
            with _task(template.entrypoints.base, environment) as task:
                task.export(ExportType.OPENVINO, exported, dump_features=False)
            environment.model = exported
            worker.stage("Quantizing")
            # `optimize` has no cancel method, but an exception from its callback ends it.
            options = OptimizationParameters(update_progress=lambda percent: worker.stage("Quantizing", percent))
            with _task(template.entrypoints.openvino, environment) as task:
                task.optimize(OptimizationType.POT, dataset, int8, options)
            self.store.add_int8(model_id, {"int8": _score(int8) | {"latency_ms": int8.latency}}, _files(int8))
            worker.made(model_id)

        worker.start(f"INT8 for model {model_id}", job)

    def try_image(self, model_id: int, content: bytes) -> dict[str, Any]:
        with self._trying:
            item, environment = uploaded_item(content), self._environment(model_id, TRAINED)
            with _task(environment.model_template.entrypoints.base, environment) as task:
                task.infer(DatasetEntity([item]), InferenceParameters())
            return answer(item)

    def package(self, model_id: int) -> bytes:
        """The INT8 model with the code that runs it."""
        if "int8" not in self.store.facts(model_id):
            raise Refused(f"Model {model_id} has no INT8 version yet. Quantize it first.", 404)
        environment = self._environment(model_id, INT8)
        deployed = ModelEntity(None, environment.get_model_configuration())
        with _task(environment.model_template.entrypoints.openvino, environment) as task:
            task.deploy(deployed)
        return deployed.exportable_code

    def _environment(self, model_id: int, kind: str) -> TaskEnvironment:
        """From stored bytes alone. A model carries the parameters that it was trained with."""
        facts = self.store.facts(model_id)
        template, schema = self.template(facts["template"]), LabelSchemaMapper.backward(facts["schema"])
        environment = TaskEnvironment(template, None, create(template.hyper_parameters.data), schema)
        adapters = {key: ModelAdapter(data) for key, data in self.store.files(model_id, kind).items()}
        environment.model = ModelEntity(None, environment.get_model_configuration(), model_adapters=adapters)
        return environment


@contextmanager
def _task(entrypoint: str, environment: TaskEnvironment) -> Iterator[Any]:
    task = get_impl_class(entrypoint)(task_environment=environment)
    try:
        yield task
    finally:
        task.unload()


def _files(model: ModelEntity) -> dict[str, bytes]:
    return {key: model.get_data(key) for key in model.model_adapters}


def _score(model: ModelEntity) -> dict[str, Any]:
    return {"name": model.performance.score.name, "value": model.performance.score.value}
