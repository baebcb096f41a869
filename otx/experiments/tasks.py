"""A stored model as its template's task, which is how every command reaches a model."""

import inspect
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from otx.algorithms.model_files import FileModel
from otx.algorithms.model_task import ModelTask
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.inference_parameters import InferenceParameters
from otx.api.entities.metrics import NullPerformance, Performance
from otx.api.entities.model import ModelConfiguration
from otx.api.entities.model_template import ModelTemplate
from otx.api.entities.subset import Subset
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError, OTXError
from otx.api.parameters import declared, flatten, hyper_parameters, with_values
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.api.templates import find_template, installed_template
from otx.api.utils.image_files import UnreadableImage
from otx.api.utils.importing import get_impl_class
from otx.data.entities.item_dataset import PredictionDataset, Row
from otx.data.entities.predictions import prediction_on
from otx.data.labels import label_names
from otx.data.records import Kind, annotation_kind
from otx.experiments import models
from otx.experiments.outputs import PathLike
from otx.experiments.workspace import Workspace
from otx.runtime.items import Item, Prediction
from otx.runtime.model import Answer, Model, Skip
from otx.runtime.pipeline import Pipeline
from otx.runtime.plain import PlainPipeline
from otx.runtime.seen_images import SeenImages
from otx.runtime.threads import map_ahead

if TYPE_CHECKING:
    from otx.training.devices import Devices, Gpus

# What one call of `infer` gets at most, so that memory stays flat.
_CHUNK_ITEMS, _CHUNK_PIXELS = 64, 1 << 24


def create_task(class_path: str | None, environment: TaskEnvironment, **options: Any) -> Any:
    """Build a template's task class, with those of the options that its constructor takes."""
    template = environment.model_template
    if class_path is None:
        raise InputError(f"{template.model_template_path}: names no task for this model. Add it under `entrypoints`.")
    try:
        task_class = get_impl_class(class_path)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{template.model_template_path}: its task {class_path} cannot be imported ({error})."
        ) from error
    return task_class(environment, **_accepted(task_class, options))


def call(task: object, method: str, *arguments: Any, **options: Any) -> Any:
    """Call a public method of a task, with those of the options that it takes."""
    if (function := getattr(task, method, None)) is None:
        raise InputError(f"The task {type(task).__name__} has no method `{method}`, which this command calls.")
    return function(*arguments, **_accepted(function, options))


def check_takes(task: object, method: str, **flags: object) -> None:
    """Refuse a flag that was given, and that the task's method has no argument for."""
    for name, value in flags.items():
        if value is not None and hasattr(task, method) and not _takes(getattr(task, method), name):
            raise InputError(f"The `{method}` of {type(task).__name__} takes no {name}. Leave out --{name}.")


def _takes(function: Any, name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _accepted(function: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if _takes(function, name)}


def scores_in(performance: Performance) -> dict[str, float]:
    """The main score first."""
    if isinstance(performance, NullPerformance):
        return {}
    return {
        score.name: float(score.value) for score in (performance.score, *getattr(performance, "additional_scores", ()))
    }


def open_model(
    stored: models.StoredFiles,
    template: ModelTemplate | None,
    params: Mapping[str, Any] | None = None,
    workspace: Workspace | None = None,
    devices: "Devices | None" = None,
    device: str | None = None,
) -> tuple[ModelTemplate, FileModel]:
    """The model's own template, and the model with its parameters as `params` and the workspace change them.

    `template` serves a model whose own is not installed.
    """
    loaded: Model | None = None
    if stored.is_foreign:
        if device is not None:
            raise InputError(f"{stored.path}: is run by its own task, which chooses the device. Leave out --device.")
        listed = stored.listed
        if template is None or template.model_template_id != listed["template_id"]:
            template = installed_template(listed["template_id"])
        trained = with_values(template.default_settings(), listed["parameters"], str(stored.path), quiet=True)
        settings = with_values(trained, _stated_in(workspace, template) | flatten(params or {}), "params")
        models.check_only_inference_changes(trained, settings)
        schema, seen = LabelSchemaMapper.backward(listed["label_schema"]), SeenImages.from_json(listed["images"] or {})
    else:
        loaded = models.load_native(stored.path, template, devices, device)
        template = loaded.spec.template
        models.configure(loaded, _stated_in(workspace, template) | flatten(params or {}))
        settings, schema = loaded.spec.settings, loaded.spec.schema
        seen = loaded.spec.metadata.seen_images or SeenImages()
    used = [name for name, leaf in declared(settings).items() if not leaf.unused]
    configuration = ModelConfiguration(hyper_parameters(template.hyper_parameters.data, settings, used), schema)
    return template, FileModel(
        stored.path, stored.files(loaded), configuration, template.model_template_id, seen, loaded
    )


def _stated_in(workspace: Workspace | None, template: ModelTemplate) -> dict[str, Any]:
    """What the user stated in the workspace, of the parameters that still matter after training."""
    if workspace is None or workspace.template.model_template_id != template.model_template_id:
        return {}
    config = workspace.configuration()
    stated, leaves = config.stated(workspace.template), declared(config.settings(workspace.template))
    return {
        name: leaf.value
        for name, leaf in leaves.items()
        if name in stated and not models.is_fixed_by_training(leaf.affects)
    }


def open_environment(
    weights: PathLike | None,
    template: PathLike | None,
    workspace: Workspace | None,
    params: Mapping[str, Any] | None,
    device: str | None = None,
    gpus: "Gpus" = None,
    processes: int | None = None,
) -> tuple[TaskEnvironment, models.StoredFiles]:
    """For the model that a command names, or else the workspace's latest.

    A .pth is loaded on `device`, or else where `gpus` or `processes` would train.
    """
    if weights is None:
        if workspace is None:
            raise InputError("There is no model to use. Give --load-weights, or run the command in a workspace.")
        weights = workspace.latest_model()
    stored, named = models.StoredFiles.at(weights), None if template is None else find_template(template)
    devices = None
    if not stored.is_export and (gpus is not None or processes is not None):
        from otx.training.devices import Devices

        devices = Devices.chosen(gpus, processes)
    actual, model = open_model(
        stored, named or (workspace.template if workspace else None), params, workspace, devices, device
    )
    if named and named.model_template_id != actual.model_template_id:
        raise InputError(
            f"{stored.path}: is a {actual.model_template_id} model, not {named.model_template_id}. "
            "Leave the template out."
        )
    configuration = model.configuration
    return TaskEnvironment(actual, model, configuration.configurable_parameters, configuration.label_schema), stored


@dataclass
class TaskPredictor:
    """Gives a task's `infer` an input of any length, in chunks, and reads its answers as arrays."""

    task: Any
    environment: TaskEnvironment
    path: Path = Path()  # of the model's file
    threshold: float | None = None

    @classmethod
    def open(
        cls,
        weights: PathLike | None,
        template: PathLike | None,
        workspace: Workspace | None,
        params: Mapping[str, Any] | None,
        device: str | None = None,
    ) -> Self:
        environment, stored = open_environment(weights, template, workspace, params, device)
        entrypoints = environment.model_template.entrypoints
        return cls(
            create_task(entrypoints.openvino if stored.is_export else entrypoints.base, environment),
            environment,
            stored.path,
        )

    @property
    def model(self) -> Model | None:
        """None for a task that only implements the interfaces."""
        return self.task.loaded_model() if isinstance(self.task, ModelTask) else None

    @property
    def pipeline(self) -> Pipeline:
        if model := self.model:
            return model.pipeline
        is_semantic = annotation_kind(self.environment.model_template.task_type) is Kind.PIXELS
        return PlainPipeline(labels=label_names(self.environment.label_schema), has_background=is_semantic)

    @property
    def labels(self) -> list[str]:
        return self.pipeline.reported_labels()

    def dataset_of(self, items: Iterable[Item]) -> PredictionDataset:
        rows = (Row(item, Subset.TESTING) for item in items)
        schema = model.spec.schema if (model := self.model) else self.environment.label_schema
        dataset = PredictionDataset(rows, schema, self.environment.model_template.task_type)
        dataset.threshold = self.threshold
        return dataset

    def candidates(
        self, items: Iterable[Item], *, with_features: bool = False, skip: Skip | None = None
    ) -> Generator[Answer, None, None]:
        """Each item with its prediction, in order. An unreadable item goes to `skip`, or raises without one."""
        options = InferenceParameters(is_evaluation=not with_features)
        with closing(self.rows(items, "infer", options, skip)) as rows:
            for row in rows:
                assert row.item is not None
                yield row.item, self.prediction_in(row)

    def rows(
        self, items: Iterable[Item], method: str, options: Any, skip: Skip | None = None
    ) -> Generator[Row, None, None]:
        """What `infer` or `explain` makes of each item. The next chunk runs while the caller writes this one."""

        def answer(chunk: Sequence[Item]) -> list[Row]:
            try:
                for item in chunk:
                    if not item.width:
                        item.source.read()  # raises the reason why its size is unknown
                return _rows_in(call(self.task, method, self.dataset_of(chunk), options), chunk, method)
            except UnreadableImage as error:
                if skip is None:
                    raise
                if len(chunk) > 1:
                    return answer(chunk[: len(chunk) // 2]) + answer(chunk[len(chunk) // 2 :])
                skip(chunk[0], error)
                return []

        with closing(map_ahead(answer, _chunks(items), threads=1)) as chunks:
            for rows in chunks:
                yield from rows

    def prediction_in(self, row: Row) -> Prediction:
        if row.prediction is not None and row.is_unchanged:
            return row.prediction
        assert row.item is not None
        entity = row.entity or self.dataset_of([row.item])[0]
        labels = [
            label for name in self.pipeline.labels for label in self.environment.get_labels() if label.name == name
        ]
        return prediction_on(entity, labels, self.environment.model_template.task_type)


def _rows_in(dataset: DatasetEntity, items: Sequence[Item], method: str) -> list[Row]:
    if not isinstance(dataset, DatasetEntity) or len(dataset) != len(items):
        raise OTXError(f"The task's `{method}` must return a dataset with an item for each that it was given.")
    if isinstance(dataset, PredictionDataset) and [row.item for row in dataset.rows] == list(items):
        return dataset.rows
    return [Row(item, Subset.TESTING, entity) for item, entity in zip(items, dataset, strict=True)]


def _chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    """The first are short, so that the first answers come at once."""
    chunk: list[Item] = []
    most, pixels = 4, 0
    for item in items:
        if chunk and (len(chunk) >= most or pixels + item.width * item.height > _CHUNK_PIXELS):
            yield chunk
            chunk, most, pixels = [], min(2 * most, _CHUNK_ITEMS), 0
        chunk.append(item)
        pixels += item.width * item.height
    if chunk:
        yield chunk
