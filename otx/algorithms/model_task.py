"""The part of the entity API that needs only a loaded model, whichever runtime holds it. Imports no torch."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Generic, TypeVar

from otx.algorithms.model_files import FileModel
from otx.algorithms.parameters import TaskParameters
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.explain_parameters import ExplainParameters
from otx.api.entities.inference_parameters import InferenceParameters
from otx.api.entities.label import LabelEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.metadata import video_metadata
from otx.api.entities.metrics import MultiScorePerformance, NullPerformance, Performance, ScoreMetric
from otx.api.entities.result_media import ResultMediaEntity
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.subset import Subset
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.api.parameters import declared, find_stated, from_configurable, values_of
from otx.api.usecases.evaluation.metrics_helper import MetricsHelper
from otx.api.usecases.evaluation.performance_provider_interface import IPerformanceProvider
from otx.api.usecases.tasks.interfaces.evaluate_interface import IEvaluationTask
from otx.api.usecases.tasks.interfaces.explain_interface import IExplainTask
from otx.api.usecases.tasks.interfaces.inference_interface import IInferenceTask
from otx.api.usecases.tasks.interfaces.unload_interface import IUnload
from otx.data.digests import with_digests
from otx.data.entities.from_entities import (
    check_known_labels,
    item_of_each,
    items_from_entities,
    readable_only,
    without_learned,
)
from otx.data.entities.item_dataset import ItemDataset, PredictionDataset
from otx.data.entities.to_entities import attach
from otx.data.labelled import LabelledData
from otx.data.labels import label_names, relabel
from otx.data.records import CLIP_KINDS, WHOLE_IMAGE_KINDS, annotation_kind, kind_of
from otx.data.splitting.migration import seen_in_training_data
from otx.data.splitting.splits import SplitOptions, split_data
from otx.runtime.drawing.saliency import CLASS_WISE, chosen_maps, coloured, parse_method
from otx.runtime.evaluator import WeightedScore
from otx.runtime.items import Array, Item, Prediction
from otx.runtime.machine import release_memory
from otx.runtime.model import Answer, Model, Skip
from otx.runtime.seen_images import SeenImages
from otx.training.job import TrainingData

logger = logging.getLogger(__name__)

T = TypeVar("T")
AnyModel = TypeVar("AnyModel", bound=Model)
OnAnswer = Callable[[Item, Prediction], object]
Options = InferenceParameters | ExplainParameters
Answering = Callable[[list[Item]], Generator[Answer, None, None]]
SaliencyMaps = list[tuple[str | None, Array]]  # each with the name of its label, if it is for one
_METRICS: dict[TaskType, Callable[[ResultSetEntity], IPerformanceProvider]] = {
    TaskType.CLASSIFICATION: MetricsHelper.compute_accuracy,
    TaskType.ACTION_CLASSIFICATION: MetricsHelper.compute_accuracy,
    TaskType.SEGMENTATION: MetricsHelper.compute_dice_averaged_over_pixels,
    TaskType.VISUAL_PROMPTING: MetricsHelper.compute_dice_averaged_over_pixels,
    TaskType.ANOMALY_DETECTION: MetricsHelper.compute_anomaly_detection_scores,
    TaskType.ANOMALY_SEGMENTATION: MetricsHelper.compute_anomaly_segmentation_scores,
}


@dataclass(frozen=True)
class Scores:
    """How a task did on labelled items."""

    items: Sequence[Item]
    metrics: dict[str, float]  # the main one first
    weighted_score: Callable[[], WeightedScore]  # of the main metric
    model: Model | None = None  # that gave the `answers`; None where a plugin's own `infer` did
    answers: Sequence[Prediction] = ()  # condensed
    is_resampled: bool = True  # False if the main metric is a task's own, which the evaluator cannot compute


class ModelTask(IInferenceTask, IEvaluationTask, IExplainTask, IUnload, Generic[AnyModel]):
    """Commands call the methods on items. Hosts call those of OTX 1.6, which convert from and to entities."""

    uses_trainer = False  # whether `train` reports to callbacks, and stores a model that otx can read
    _model: AnyModel | None = None

    def __init__(self, task_environment: TaskEnvironment) -> None:
        self.task_environment = task_environment
        self.template = task_environment.model_template
        if self._has_model():
            self._model = self._load()

    @property
    def settings(self) -> TaskParameters:
        """The environment's parameters as they are now, as the family's dataclass."""
        return from_configurable(self.template.default_settings(), self.task_environment.get_hyper_parameters())

    @property
    def stated(self) -> frozenset[str]:
        """The parameters that the host has set."""
        return find_stated(self.template.default_settings(), self.task_environment.get_hyper_parameters())

    @property
    def config(self) -> dict[str, Any]:
        return values_of(self.settings)

    def loaded_model(self) -> Model:
        """The model that `infer` answers with, with the host's parameters applied."""
        return self._current_model()

    def inference_model(self) -> Model:
        """The model that commands and `otx.load` answer with. If `infer` is overridden, they use that instead."""
        return self.loaded_model()

    def score(self, items: Sequence[Item], on_answer: OnAnswer) -> Scores:
        """Measure the model on labelled items. `on_answer` gets each prediction as it comes."""
        model, answers = self.inference_model(), []
        evaluator = model.pipeline.evaluator()
        with closing(model.candidates(items)) as predictions:
            for item, found in predictions:
                answers.append(evaluator.condense(item, found))
                on_answer(item, found)
        weighted_score = partial(evaluator.weighted_score, items, answers)
        return Scores(items, evaluator.score(items, answers), weighted_score, model, answers)

    def saliency_maps(
        self, items: Iterable[Item], options: ExplainParameters, skip: Skip | None = None
    ) -> Generator[tuple[Item, SaliencyMaps], None, None]:
        """Yield each item with its maps. An unreadable item goes to `skip`, or raises without one."""
        model, method = self._current_model(), parse_method(options.explainer)
        labels = model.pipeline.labels
        for item, found in model.explanations(items, method, skip):
            maps = chosen_maps(found, len(labels), options.explain_predicted_classes, method)
            yield item, [(None if index is None else labels[index], saliency) for index, saliency in maps]

    def infer(self, dataset: DatasetEntity, inference_parameters: InferenceParameters | None = None) -> DatasetEntity:
        """Add the model's predictions to the items, and return the dataset that holds them.

        Args:
            dataset: Its annotations are ignored, except by visual prompting, which takes them as the prompts.
            inference_parameters: A progress callback, and whether to add saliency maps and feature vectors.
        """
        options, model = inference_parameters or InferenceParameters(), self.loaded_model()
        labels, schema = self._own_labels(model), self.task_environment.label_schema
        ellipses = getattr(getattr(model.spec.settings, "postprocessing", None), "use_ellipse_shapes", False)
        threshold = dataset.threshold if isinstance(dataset, PredictionDataset) else None
        answers = partial(model.candidates, with_features=not options.is_evaluation)

        def put_on(entity: DatasetItemEntity, candidates: Prediction) -> None:
            found = model.pipeline.apply_threshold(candidates, threshold)
            attach(entity, found, schema, self.task_environment.model, use_ellipses=ellipses, labels=labels)
            if found.saliency is not None and not options.is_evaluation:
                self._attach_saliency(entity, found, labels, options, CLASS_WISE)

        if isinstance(dataset, PredictionDataset) and (arrays := dataset.items()) is not None:
            dataset.set_predictions([found for _, found in answers(arrays)], put_on)
            return dataset
        if model.pipeline.needs_prompts:  # the given shapes are the prompts, so the answers go to new items
            items = self._prompting_items(dataset, labels)
            dataset = dataset.with_empty_annotations()
        else:
            items = self._items_to_answer(dataset)
        for entity, found in _pair_with_answers(dataset, items, answers, options):
            put_on(entity, found)
        return dataset

    def explain(self, dataset: DatasetEntity, explain_parameters: ExplainParameters | None = None) -> DatasetEntity:
        """Add saliency maps to the items as metadata, and return the dataset.

        Args:
            dataset: The images to explain.
            explain_parameters: The algorithm, which classes to explain, and whether to colour the maps.
        """
        options, model = explain_parameters or ExplainParameters(), self._current_model()
        labels, method = self._own_labels(model), parse_method(options.explainer)
        items, answers = self._items_to_answer(dataset), partial(model.explanations, method=method)
        for entity, found in _pair_with_answers(dataset, items, answers, options):
            self._attach_saliency(entity, found, labels, options, method)
        return dataset

    def evaluate(
        self,
        output_resultset: ResultSetEntity,
        evaluation_metric: str | None = None,
        *,
        include_training_images: bool = False,
    ) -> None:
        """Set the result set's performance, to the metric of OTX 1.6 for this task.

        Args:
            output_resultset: The ground truth, and the dataset that `infer` returned.
            evaluation_metric: Has no effect, as in OTX 1.6.
            include_training_images: Also score images that the model learned. A set of only TRAINING items always is.
        """
        if evaluation_metric:
            logger.warning("evaluation_metric '%s' has no effect: each task has its own metric.", evaluation_metric)
        results, task = output_resultset, self.template.task_type
        truth, predictions = results.ground_truth_dataset, results.prediction_dataset
        arrays = predictions if isinstance(predictions, PredictionDataset) else None  # as a `TaskAdapter` gives them
        if arrays and arrays.condensed is not None:
            items = arrays.items()
            if items is not None and isinstance(truth, ItemDataset) and truth.items() == items:
                metrics = self.loaded_model().pipeline.evaluator().score(items, arrays.condensed)
                first, *others = (ScoreMetric(name, value) for name, value in metrics.items())
                results.performance = MultiScorePerformance(first, others)
                return
        check_known_labels(truth, results.model.configuration.get_label_schema())
        seen = self._unconfigured_model().spec.metadata.seen_images if self._has_model() else None
        if seen and arrays is None:  # a command has left out the learned images already
            results = without_learned(results, seen, task, include_training_images)
        if kind_of(task) in CLIP_KINDS:
            results = _without_empty_frames(results, one_per_clip=annotation_kind(task) in WHOLE_IMAGE_KINDS)
        output_resultset.performance = _METRICS.get(task, MetricsHelper.compute_f_measure)(results).get_performance()

    def unload(self) -> None:
        self._model = None
        release_memory()

    @abstractmethod
    def _load(self) -> AnyModel:
        """The model of the environment."""

    @property
    def _source(self) -> object:
        """What messages call the model."""
        model = self.task_environment.model
        return model.source if isinstance(model, FileModel) else "task_environment.model"

    def _has_model(self) -> bool:
        return True  # only a task that trains can do without one

    def _unconfigured_model(self) -> AnyModel:
        self._model = self._model or self._load()
        return self._model

    def _current_model(self) -> AnyModel:
        model = self._unconfigured_model()
        model.configure(self._stated_for_inference(), "the hyper-parameters")
        return model

    def _stated_for_inference(self) -> dict[str, object]:
        """The values that the host has set, such as a threshold, which apply to a trained model."""
        stated = self.stated
        leaves = {name: leaf for name, leaf in declared(self.settings).items() if name in stated}
        return {name: leaf.value for name, leaf in leaves.items() if leaf.affects != "ARCHITECTURE" and not leaf.unused}

    def _own_labels(self, model: Model) -> list[LabelEntity]:
        """The environment's label objects, in the model's order. A label that was renamed is known by its id."""
        own = self.task_environment.get_labels(include_empty=False)
        stored = model.spec.schema.get_labels(include_empty=False)
        names = {label.name for label in stored}
        by_both = {(label.id_, label.name): label for label in own}
        by_name = {label.name: label for label in own}
        renamed = {label.id_: label for label in own if label.name not in names and not label.id_.isdecimal()}
        labels = []
        for label in stored:
            match = by_both.get((label.id_, label.name)) or by_name.get(label.name) or renamed.get(label.id_)
            if match is None:
                raise InputError(
                    f"The model predicts '{label.name}', which the environment's label schema lacks. "
                    "Use the schema that was saved with the model, or train on the new one first."
                )
            labels.append(match)
        return labels

    def _watch(self, members: Iterable[T]) -> list[T]:
        """The members as a list. A task that can be cancelled gives one that raises from then on."""
        return list(members)

    def _items(self, dataset: DatasetEntity) -> list[Item]:
        schema = self.task_environment.label_schema
        items = dataset.items(schema) if isinstance(dataset, ItemDataset) else None
        return items_from_entities(self._watch(dataset), schema, self.template.task_type) if items is None else items

    def _items_to_answer(self, dataset: DatasetEntity) -> Sequence[Item | None]:
        """The item of each entity, without its truth."""
        if isinstance(dataset, PredictionDataset) and (items := dataset.items()) is not None:
            return items
        entities = list(dataset.with_empty_annotations())
        return item_of_each(entities, self.task_environment.label_schema, self.template.task_type)

    def _prompting_items(self, dataset: DatasetEntity, labels: list[LabelEntity]) -> Sequence[Item | None]:
        items = self._items(dataset)
        if items and not any(len(item.truth) for item in items):
            raise InputError("There are no prompts. Give the items labelled shapes around the objects to outline.")
        return relabel(items, label_names(self.task_environment.label_schema), [label.name for label in labels])

    def _divided_items(self, dataset: DatasetEntity) -> list[Item] | None:
        """The items of a dataset that a command has checked and divided, and that nothing has changed since."""
        if isinstance(dataset, ItemDataset) and dataset.seen is not None:
            return dataset.items(self.task_environment.label_schema)
        return None

    def _usable(self, dataset: DatasetEntity) -> list[Item]:
        if (items := self._divided_items(dataset)) is not None:
            return items
        return with_digests(self._watch(readable_only(self._watch(self._items(dataset)))))

    def _split(self, dataset: DatasetEntity, schema: LabelSchemaEntity, seed: int, model: Model | None) -> TrainingData:
        """Training and validation items with the labels of `schema`, divided with regard to what `model` has seen."""
        train, val = (self._usable(dataset.get_subset(subset)) for subset in (Subset.TRAINING, Subset.VALIDATION))
        if isinstance(dataset, ItemDataset) and dataset.seen is not None and self._divided_items(dataset) is not None:
            set_aside = self._usable(dataset.get_subset(Subset.TESTING))
            return TrainingData(schema, train, val, seen=dataset.seen.extended(set_aside=set_aside))

        if model and schema is model.spec.schema:
            names = label_names(self.task_environment.label_schema), [label.name for label in self._own_labels(model)]
            train, val = relabel(train, *names), relabel(val, *names)
        subsets = {"train": train, "val": val} if val else {"train": train}
        data = LabelledData(self.template.task_type, "entities", schema, subsets)
        seen = seen_in_training_data(model, data) if model and train else SeenImages()
        if train:
            data = split_data(data, SplitOptions(seed, seen))
            data.raise_or_warn()
        return TrainingData(schema, data.subsets["train"], data.subsets.get("val", []), seen=seen)

    def _calibration_data(self, model: Model, dataset: DatasetEntity) -> TrainingData:
        """The items to calibrate and to judge an INT8 model on, with the model's own labels and split."""
        data = self._split(dataset, model.spec.schema, model.spec.metadata.seed, model)
        if not (data.train or data.val):
            raise InputError("There are no images to calibrate on. Give dataset items whose subset is TRAINING.")
        if data.train:
            model.adopt_images(data.seen)
        return replace(data, train=data.train or data.val)

    def _attach_saliency(
        self, entity: DatasetItemEntity, found: Prediction, labels: list[LabelEntity], options: Options, method: str
    ) -> None:
        for index, saliency in chosen_maps(found, len(labels), options.explain_predicted_classes, method):
            label = None if index is None else labels[index]
            picture = coloured(saliency, entity.height, entity.width) if options.process_saliency_maps else saliency
            name = label.name if label else "Saliency Map"
            media = ResultMediaEntity(name, "saliency_map", entity.annotation_scene, picture, entity.roi, label)
            entity.append_metadata_item(media, self.task_environment.model)


def list_scores(performance: Performance) -> dict[str, float]:
    """The main score first."""
    if isinstance(performance, NullPerformance):
        return {}
    scores = (performance.score, *getattr(performance, "additional_scores", ()))
    return {score.name: float(score.value) for score in scores}


def _pair_with_answers(
    dataset: DatasetEntity, items: Sequence[Item | None], answer: Answering, options: Options
) -> Iterator[tuple[DatasetItemEntity, Prediction]]:
    """An item that several entities share, as the frames of a clip do, is predicted once."""
    waiting = Counter(filter(None, items))
    held: dict[Item, Prediction] = {}
    with closing(answer(list(waiting))) as answers:
        for done, (entity, item) in enumerate(zip(dataset, items, strict=True), 1):
            if item is not None:
                if item not in held:
                    held[item] = next(answers)[1]
                waiting[item] -= 1
                yield entity, held[item] if waiting[item] else held.pop(item)
            options.update_progress(100 * done // len(dataset))


def _without_empty_frames(results: ResultSetEntity, one_per_clip: bool) -> ResultSetEntity:
    """With `one_per_clip`, consecutive frames of a video that have the same truth count once."""
    sides = results.ground_truth_dataset, results.prediction_dataset
    keys: dict[int, object] = {}
    for position, entity in enumerate(sides[0]):
        frame = video_metadata(entity)
        if not (frame and frame.is_empty_frame):
            keys[position] = (frame.video_id, entity.get_roi_labels()) if frame and one_per_clip else position
    kept = [next(run) for _, run in groupby(keys, keys.get)]
    truth, found = (DatasetEntity([side[position] for position in kept]) for side in sides)
    return ResultSetEntity(results.model, truth, found)
