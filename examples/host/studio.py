"""All that the host asks of otx, through its public API."""

import logging
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from forms import filled_form, hyper_parameters, in_form_terms
from guards import Refused, inside, is_inside
from pictures import answer, uploaded_item
from records import QuantizingRecord, TrainingRecord
from store import QUANTIZED, REPORT, TEST_REPORT, TRAINED, Store
from suitability import check_dataset, describe_dataset
from worker import Stopped, Worker

import otx
from otx.api.configuration.helper import create
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.inference_parameters import InferenceParameters
from otx.api.entities.metrics import NullPerformance
from otx.api.entities.model import ModelEntity
from otx.api.entities.model_template import ModelStatus, ModelTemplate, TaskType
from otx.api.entities.optimization_parameters import OptimizationParameters
from otx.api.entities.subset import Subset
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.entities.train_parameters import TrainParameters
from otx.api.errors import OTXError
from otx.api.parameters import flatten, values_of
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.api.templates import installed_templates
from otx.api.usecases.adapters.model_adapter import ModelAdapter
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.api.usecases.tasks.interfaces.optimization_interface import OptimizationType
from otx.api.utils.importing import get_impl_class
from otx.data import load_dataset

# These need a video or prompts, where the page offers one image.
_LEFT_OUT = (TaskType.ACTION_CLASSIFICATION, TaskType.ACTION_DETECTION, TaskType.VISUAL_PROMPTING)
REPORT_PAGE, _MISTAKES, _DOUBTS = "report.html", "mistakes.csv", "doubtful_labels.csv"


class Studio:
    def __init__(self, data_folder: Path, store: Store) -> None:
        self.data_folder, self.store, self.worker = data_folder.resolve(), store, Worker()
        self._loading = threading.Lock()  # requests hold one model in memory at a time

    def datasets(self) -> list[str]:
        folders = (path for path in self.data_folder.iterdir() if path.is_dir() and is_inside(self.data_folder, path))
        # JSON cannot carry a name that is not Unicode.
        names = (folder.name.encode(errors="replace").decode() for folder in folders)
        return sorted((name for name in names if not name.startswith(".")), key=str.casefold)

    def check(self, dataset: str) -> dict[str, Any]:
        """The dataset's tasks, counts and faults."""
        return describe_dataset(inside(self.data_folder, dataset))

    def templates(self) -> list[ModelTemplate]:
        return [
            template
            for template in installed_templates()
            if template.task_type not in _LEFT_OUT and template.model_template_id != "backbone-self-supervised"
        ]

    def usable_templates(self) -> list[ModelTemplate]:
        """Without the deprecated ones, and those that need a library which is not installed."""
        current = [template for template in self.templates() if template.model_status != ModelStatus.DEPRECATED]
        return [template for template in current if not template.extra or find_spec(template.extra)]

    def template(self, template_id: str) -> ModelTemplate:
        """By id alone: `find_template` would take a path too."""
        if found := next((each for each in self.templates() if each.model_template_id == template_id), None):
            return found
        raise Refused(f"There is no template '{template_id}'. Choose one from the list.", 404)

    def parameters(self, template_id: str, typed: Mapping[str, Any]) -> Any:
        return hyper_parameters(self.template(template_id), typed, self.data_folder)

    def train(self, dataset_name: str, template_id: str, typed: Mapping[str, Any]) -> None:
        template, root = self.template(template_id), inside(self.data_folder, dataset_name)
        parameters = self.parameters(template_id, typed)
        facts = {"dataset": dataset_name, "template": template_id, "parameters": typed}

        def job() -> None:
            try:
                self.worker.stage("Reading the dataset")
                dataset, schema = load_dataset(root, task=template.task_type)
                environment = TaskEnvironment(template, None, parameters, schema)
                with (
                    tempfile.TemporaryDirectory() as folder,
                    _task(template.entrypoints.base, environment, output_path=folder) as task,
                ):
                    self._train(task, environment, dataset, Path(folder), facts)
            except OTXError as error:
                raise Refused(in_form_terms(str(error), template)) from error

        self.worker.start(f"{template.name} on {dataset_name}", job)

    def _train(
        self, task: Any, environment: TaskEnvironment, dataset: DatasetEntity, folder: Path, facts: Mapping[str, Any]
    ) -> None:
        worker, model = self.worker, ModelEntity(dataset, environment.get_model_configuration())
        # At the level INFO, otx tells of a download of pretrained weights, which may take minutes.
        worker.stage("Preparing the model", on_cancel=task.cancel_training, shown_from=logging.INFO)
        record = TrainingRecord(on_start=lambda: worker.stage("Training", 0, on_cancel=task.cancel_training))
        options = TrainParameters(update_progress=worker.progress, update_curves=worker.add_points, callbacks=[record])
        task.train(dataset, model, options)

        was_cancelled, curves = not model.model_adapters, worker.state()["curves"]
        if was_cancelled:
            if not curves:
                raise Stopped
            task.save_model(model)  # the best epoch so far
            record.stopped("cancelled")
        results = {
            "created": datetime.now(UTC).isoformat(),
            "schema": LabelSchemaMapper.forward(environment.label_schema),
            "score": _score(model),
            "curves": curves,
        }
        model_id = self.store.add({**facts, **results, **record.facts}, _files(model))
        self._report(model_id, task, dataset.get_subset(Subset.VALIDATION), folder)
        worker.made(model_id, f"{record.facts.get('stopped', '')} Its best epoch is kept as model {model_id}.".strip())
        if was_cancelled:
            raise Stopped

    def _report(self, model_id: int, task: Any, validation: DatasetEntity, folder: Path) -> None:
        """The model is stored by now, so a failure here loses only the report."""
        self.worker.last_stage("Writing the report")
        try:
            if len(validation):
                self._write_report(model_id, task, validation, folder, "validation")
        except OTXError as error:
            self.worker.warn(f"The model has no report. {error}")
        self._keep_report(model_id, REPORT, folder, {})

    def _write_report(
        self, model_id: int, task: Any, items: DatasetEntity, folder: Path, part: str
    ) -> dict[str, float]:
        dataset_name = f"{self.store.facts(model_id)['dataset']}, its {part} part"
        return otx.write_report(task, items, folder, model_name=f"Model {model_id}", dataset_name=dataset_name)

    def _keep_report(self, model_id: int, kind: str, folder: Path, facts: Mapping[str, Any]) -> None:
        paths = (folder / name for name in (REPORT_PAGE, _MISTAKES, _DOUBTS))
        files = {path.name: path.read_bytes() for path in paths if path.exists()}
        self.store.extend(model_id, {**facts, kind: list(files)}, kind, files)

    def test(self, model_id: int) -> None:
        """Score the dataset's test part. Validation chose the model, and may lack the defects that matter."""
        dataset_name, worker = self.store.facts(model_id)["dataset"], self.worker
        root = inside(self.data_folder, dataset_name)

        def job() -> None:
            worker.stage("Reading the dataset")
            environment = self._environment(model_id, TRAINED)
            template = environment.model_template
            if "test" not in check_dataset(root, template.task_type.name)["subsets"]:
                raise Refused(f"'{dataset_name}' has no test part. Add a subset named test, of new images.")
            items, _ = load_dataset(test_data_roots=root, task=template.task_type, schema=environment.label_schema)
            worker.stage("Loading the model")
            with tempfile.TemporaryDirectory() as folder, _task(template.entrypoints.base, environment) as task:
                worker.last_stage("Scoring the test part", logging.WARNING)
                name, value = next(iter(self._write_report(model_id, task, items, Path(folder), "test").items()))
                self._keep_report(model_id, TEST_REPORT, Path(folder), {"test_score": {"name": name, "value": value}})
            worker.made(model_id, f"Model {model_id} has {name} {value:.3g} on the test part.")

        worker.start(f"Testing model {model_id}", job)

    def quantize(self, model_id: int) -> None:
        root, worker = inside(self.data_folder, self.store.facts(model_id)["dataset"]), self.worker

        def job() -> None:
            worker.stage("Reading the dataset")
            environment = self._environment(model_id, TRAINED)
            template, configuration = environment.model_template, environment.get_model_configuration()
            dataset, _ = load_dataset(root, task=template.task_type, schema=environment.label_schema)
            exported, quantized = ModelEntity(dataset, configuration), ModelEntity(dataset, configuration)
            worker.stage("Exporting")
            with _task(template.entrypoints.base, environment) as task:
                task.export(ExportType.OPENVINO, exported, dump_features=False)
            environment.model, record = exported, QuantizingRecord()
            worker.stage("Quantizing", 0)
            # `optimize` has no cancel method, but an exception from its callback ends it.
            options = OptimizationParameters(
                update_progress=lambda percent: worker.stage("Quantizing", percent), callbacks=[record]
            )
            with _task(template.entrypoints.openvino, environment) as task:
                task.optimize(OptimizationType.POT, dataset, quantized, options)
            facts = {"precision": quantized.precision[0].name, "latency_ms": quantized.latency}
            facts |= (_score(quantized) or {}) | record.facts
            self.store.extend(model_id, {QUANTIZED: facts}, QUANTIZED, _files(quantized))
            worker.made(model_id, f"Model {model_id} can now be downloaded as {facts['precision']}.")

        worker.start(f"Quantizing model {model_id}", job)

    def delete(self, model_id: int) -> None:
        self.worker.check_idle()
        self.store.delete(self.store.facts(model_id)["id"])
        self.worker.forget(model_id)

    def try_image(self, model_id: int, content: bytes) -> dict[str, Any]:
        with self._loading:
            item, environment = uploaded_item(content), self._environment(model_id, TRAINED)
            with _task(environment.model_template.entrypoints.base, environment) as task:
                task.infer(DatasetEntity([item]), InferenceParameters())
            return answer(item)

    def settings(self, model_id: int) -> list[dict[str, Any]]:
        """From the model itself: otx derives some values from the data, and a template's defaults may have changed."""
        with self._loading:
            environment, used = self._environment(model_id, TRAINED), {}
            with _task(environment.model_template.entrypoints.base, environment) as task:
                if hasattr(task, "loaded_model"):  # a task of OTX 1.x has no such method
                    model = task.loaded_model()
                    used = flatten(values_of(model.spec.settings))
                    used["learning_parameters.input_size"] = "x".join(map(str, model.pipeline.input_size))
        return filled_form(environment.model_template, used, self.store.facts(model_id)["parameters"])

    def report_file(self, model_id: int, kind: str, name: str) -> bytes:
        if kind not in (REPORT, TEST_REPORT) or name not in self.store.facts(model_id).get(kind, ()):
            raise Refused(f"Model {model_id} has no {name}.", 404)
        return self.store.files(model_id, kind)[name]

    def package(self, model_id: int) -> tuple[str, bytes]:
        """The quantized model's precision, and that model with the code that runs it."""
        if (facts := self.store.facts(model_id).get(QUANTIZED)) is None:
            raise Refused(f"Model {model_id} has no quantized version yet. Quantize it first.", 404)
        environment = self._environment(model_id, QUANTIZED)
        deployed = ModelEntity(None, environment.get_model_configuration())
        with _task(environment.model_template.entrypoints.openvino, environment) as task:
            task.deploy(deployed)
        return facts.get("precision", "INT8"), deployed.exportable_code

    def _environment(self, model_id: int, kind: str) -> TaskEnvironment:
        """From stored bytes alone. A model carries the parameters that it was trained with."""
        facts = self.store.facts(model_id)
        template, schema = self.template(facts["template"]), LabelSchemaMapper.backward(facts["schema"])
        environment = TaskEnvironment(template, None, create(template.hyper_parameters.data), schema)
        adapters = {key: ModelAdapter(data) for key, data in self.store.files(model_id, kind).items()}
        environment.model = ModelEntity(None, environment.get_model_configuration(), model_adapters=adapters)
        return environment


@contextmanager
def _task(entrypoint: str, environment: TaskEnvironment, **options: Any) -> Iterator[Any]:
    task = get_impl_class(entrypoint)(task_environment=environment, **options)
    try:
        yield task
    finally:
        task.unload()


def _files(model: ModelEntity) -> dict[str, bytes]:
    return {key: model.get_data(key) for key in model.model_adapters}


def _score(model: ModelEntity) -> dict[str, Any] | None:
    if isinstance(model.performance, NullPerformance):
        return None
    return {"name": model.performance.score.name, "value": model.performance.score.value}
