"""Building a template's task, and the adapter for one that has or overrides methods of OTX 1.6. Imports no torch."""

import inspect
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import count
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias

from otx.algorithms.model_files import FileModel
from otx.algorithms.model_task import ModelTask, OnAnswer, SaliencyMaps, Scores, list_scores
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.explain_parameters import ExplainParameters
from otx.api.entities.inference_parameters import InferenceParameters
from otx.api.entities.model import ModelEntity
from otx.api.entities.result_media import ResultMediaEntity
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.subset import Subset
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError, OTXError
from otx.api.parameters import from_configurable, hyper_parameters
from otx.api.utils.importing import get_impl_class
from otx.data.entities.from_entities import read_prediction
from otx.data.entities.item_dataset import ItemDataset, PredictionDataset, Row
from otx.data.labels import label_names
from otx.data.records import annotation_kind
from otx.runtime.evaluator import score_each_resample
from otx.runtime.items import Item, Prediction
from otx.runtime.model import Answer, Model, Skip, answer_in_batches
from otx.runtime.model_metadata import ModelMetadata, ModelSpec
from otx.runtime.pipeline import Graphs, PlainPipeline
from otx.runtime.result import Result
from otx.training.job import TrainOptions

if TYPE_CHECKING:
    from otx.algorithms.exported_task import ExportedModelTask
    from otx.algorithms.optimizing_task import OptimizingTask
    from otx.algorithms.task import OTXTask
    from otx.training.devices import Gpus

Options = dict[str, object]
Task: TypeAlias = "ModelTask | TaskAdapter"
TrainingTask: TypeAlias = "OTXTask | TaskAdapter"

_INTERFACE_METHODS = ("train", "infer", "evaluate", "explain", "export", "optimize", "deploy")
_BATCH = 16  # items in one call of `infer` or `explain`


def create_base_task(environment: TaskEnvironment, output_path: PathLike[str] | None = None) -> TrainingTask:
    task_class = _import_task(environment, environment.model_template.entrypoints.base)
    options = _keep_accepted(task_class, {"output_path": str(output_path)} if output_path else {})
    return adapt(task_class(environment, **options), environment)


def create_exported_task(environment: TaskEnvironment) -> "ExportedModelTask | TaskAdapter":
    return adapt(_import_task(environment, environment.model_template.entrypoints.openvino)(environment), environment)


def create_optimizing_task(
    environment: TaskEnvironment, gpus: "Gpus", processes: int | None
) -> "OptimizingTask | TaskAdapter":
    task_class = _import_task(environment, environment.model_template.entrypoints.nncf)
    options = _keep_accepted(task_class, {"gpus": gpus, "processes": processes}, refused_by=task_class.__name__)
    return adapt(task_class(environment, **options), environment)


def create_task(stored: FileModel) -> Task:
    """The task that answers with a stored model."""
    return (create_exported_task if stored.is_export else create_base_task)(stored.environment())


def adapt(task: object, environment: TaskEnvironment) -> Any:
    """The task itself, unless a plugin's own methods must be called in place of the typed ones."""
    return TaskAdapter(task, environment) if any(_has_own(task, name) for name in _INTERFACE_METHODS) else task


class TaskAdapter:
    """Gives a task the typed methods of `ModelTask`, by way of its `infer`, `evaluate` and `explain`.

    Any other method is the task's own. One that it lacks, or an option that it does not take, is an `InputError`.
    """

    def __init__(self, task: object, environment: TaskEnvironment) -> None:
        self.task, self.task_environment, self.name = task, environment, type(task).__name__
        self.uses_trainer = isinstance(task, ModelTask) and task.uses_trainer

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self.call, method)

    def call(self, method: str, *arguments: object, **options: object) -> Any:
        return self._method(method)(*arguments, **self.check_takes(method, **options))

    def check_takes(self, method: str, **options: object) -> Options:
        return _keep_accepted(self._method(method), options, refused_by=f"`{method}` of {self.name}")

    def train(self, dataset: DatasetEntity, output_model: ModelEntity, options: TrainOptions) -> None:
        known = _keep_accepted(self._method("train"), {"seed": options.seed, "deterministic": options.deterministic})
        self.call("train", dataset, output_model, options, **known)

    def inference_model(self) -> Model:
        return TaskModel(self) if _has_own(self.task, "infer") else self.call("inference_model")

    def saliency_maps(
        self, items: Iterable[Item], options: ExplainParameters, skip: Skip | None = None
    ) -> Generator[tuple[Item, SaliencyMaps], None, None]:
        for item, row in TaskModel(self).rows("explain", items, options, skip):
            data = (each.data for each in row.entity.get_metadata()) if row.entity else ()
            maps = (each for each in data if isinstance(each, ResultMediaEntity) and each.type == "saliency_map")
            yield item, [(each.label.name if each.label else None, each.numpy) for each in maps]

    def score(self, items: Sequence[Item], on_answer: OnAnswer) -> Scores:
        if not (_has_own(self.task, "infer") or _has_own(self.task, "evaluate")):
            return self.call("score", items, on_answer)
        model, rows, condensed = TaskModel(self), [], list[Prediction]()
        with closing(model.rows("infer", items, InferenceParameters(is_evaluation=True), skip=None)) as answers:
            for item, row in answers:
                if row.prediction is not None and row.is_unchanged:
                    condensed.append(model.pipeline.evaluator().condense(item, row.prediction))
                rows.append(row)
                on_answer(item, model.prediction_in(row))
        has_arrays = len(condensed) == len(items)

        def evaluate(positions: Sequence[int]) -> dict[str, float]:
            predictions = model.dataset_of([rows[position] for position in positions])
            predictions.condensed = [condensed[position] for position in positions] if has_arrays else None
            true_rows = (Row(items[position], Subset.TESTING) for position in positions)
            truth = ItemDataset(true_rows, predictions.schema, predictions.task)
            scored = self.task_environment.model or ModelEntity(truth, self.task_environment.get_model_configuration())
            self.call("evaluate", resultset := ResultSetEntity(scored, truth, predictions))
            return list_scores(resultset.performance)

        if not (metrics := evaluate(range(len(items)))):
            raise OTXError(f"{self.name}.evaluate has not set the result set's performance.")
        main_metric = next(iter(metrics.items()))
        through_task = partial(score_each_resample, main_metric[0], evaluate)
        if model.native is None or not has_arrays:
            return Scores(items, metrics, through_task)
        evaluator = model.pipeline.evaluator()
        is_evaluators = main_metric == next(iter(evaluator.score(items, condensed).items()))
        weighted = partial(evaluator.weighted_score, items, condensed) if is_evaluators else through_task
        return Scores(items, metrics, weighted, model.native, condensed, is_evaluators)

    def _method(self, name: str) -> Callable[..., object]:
        if (function := getattr(self.task, name, None)) is None:
            raise InputError(f"The task {self.name} has no method `{name}`, which this command calls.")
        return function


class TaskModel(Model):
    """Answers by a task's own `infer`. `native` is the model that otx has loaded, if the task is built on one."""

    def __init__(self, adapter: TaskAdapter) -> None:
        self._adapter, self._environment = adapter, adapter.task_environment
        self.native = adapter.task.loaded_model() if isinstance(adapter.task, ModelTask) else None
        self.device = getattr(self.native, "device", "the task's own")
        super().__init__(self.native.spec if self.native else _build_plain_spec(self._environment))

    def configure(self, params: Mapping[str, object], source: str = "params") -> None:
        self._require_native().configure(params, source)
        self.spec = self._require_native().spec
        layout = self.spec.template.hyper_parameters.data
        self._environment.set_hyper_parameters(hyper_parameters(layout, self.spec.settings))

    def graphs(self, *, with_features: bool = False, throughput: bool = False) -> Graphs:
        return self._require_native().graphs(with_features=with_features, throughput=throughput)

    def explaining_graphs(self, method: str) -> Graphs:
        return self._require_native().explaining_graphs(method)

    def batch_and_threads(self) -> tuple[int, int]:
        return _BATCH, 1  # the next batch runs while the caller writes this one

    def score(self, items: Sequence[Item], advance: Callable[[int], None] | None = None) -> dict[str, float]:
        done = count(1)
        return self._adapter.score(items, lambda *_: advance and advance(next(done))).metrics

    def predict_item(self, item: Item, threshold: float | None = None, *, throughput: bool = False) -> Result:
        ((_, found),) = self.candidates([item], threshold=threshold)
        return self.result(item, found, threshold)

    def candidates(
        self,
        items: Iterable[Item],
        *,
        with_features: bool = False,
        skip: Skip | None = None,
        threshold: float | None = None,
    ) -> Generator[Answer, None, None]:
        options = InferenceParameters(is_evaluation=not with_features)
        with closing(self.rows("infer", items, options, skip, threshold)) as rows:
            for item, row in rows:
                yield item, self.prediction_in(row)

    def rows(
        self, method: str, items: Iterable[Item], options: object, skip: Skip | None, threshold: float | None = None
    ) -> Generator[tuple[Item, Row], None, None]:
        """What `infer` or `explain` makes of each item."""

        def answer(batch: list[Item]) -> list[Row]:
            for item in batch:
                if not item.width:
                    item.source.read()  # raises the reason why its size is unknown
            given = self.dataset_of(Row(item, Subset.TESTING) for item in batch)
            given.threshold = threshold
            dataset = self._adapter.call(method, given, options)
            if not isinstance(dataset, DatasetEntity) or len(dataset) != len(batch):
                raise OTXError(f"The task's `{method}` must return a dataset with an item for each that it was given.")
            if isinstance(dataset, PredictionDataset) and [row.item for row in dataset.rows] == batch:
                return dataset.rows
            return [Row(item, Subset.TESTING, entity) for item, entity in zip(batch, dataset, strict=True)]

        return answer_in_batches(answer, items, *self.batch_and_threads(), skip)

    def dataset_of(self, rows: Iterable[Row]) -> PredictionDataset:
        return PredictionDataset(rows, self.spec.schema, self.spec.template.task_type)

    def prediction_in(self, row: Row) -> Prediction:
        if row.prediction is not None and row.is_unchanged:
            return row.prediction
        own = self._environment.get_labels()
        labels = [label for name in self.pipeline.labels for label in own if label.name == name]
        return read_prediction(self.dataset_of([]).entity(row), labels, self.spec.template.task_type)

    def _require_native(self) -> Model:
        if self.native is None:
            raise InputError(f"Only {self._adapter.name} can read this model. Use `predict`, or the entity API.")
        return self.native


def _build_plain_spec(environment: TaskEnvironment) -> ModelSpec:
    """For a model that only its own task can read."""
    template, schema, stored = environment.model_template, environment.label_schema, environment.model
    images = stored.seen.to_json() if isinstance(stored, FileModel) else None
    metadata = ModelMetadata(
        template_id=template.model_template_id, parameters={}, label_schema={}, pipeline={}, images=images
    )
    settings = from_configurable(template.default_settings(), environment.get_hyper_parameters())
    kind = annotation_kind(template.task_type)
    pipeline = PlainPipeline(labels=label_names(schema), has_background=kind.has_background)
    return ModelSpec(metadata, template, settings, schema, pipeline)


def _import_task(environment: TaskEnvironment, class_path: str | None) -> type:
    source = environment.model_template.model_template_path
    if class_path is None:
        raise InputError(f"{source}: names no task for this model. Add it under `entrypoints`.")
    try:
        return get_impl_class(class_path)
    except (ImportError, AttributeError) as error:
        raise InputError(f"{source}: its task {class_path} cannot be imported ({error}).") from error


def _has_own(task: object, method: str) -> bool:
    plugin_classes = (each for each in type(task).__mro__ if not each.__module__.startswith("otx."))
    return not isinstance(task, ModelTask) or any(method in vars(owner) for owner in (task, *plugin_classes))


def _keep_accepted(function: Callable[..., object], options: Options, refused_by: str = "") -> Options:
    """The options that the function takes. With `refused_by`, any other one that has a value is an error."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return options
    for name, value in options.items():
        if refused_by and value is not None and name not in parameters:
            raise InputError(f"The {refused_by} takes no {name}. Leave out --{name}.")
    return {name: value for name, value in options.items() if name in parameters}
