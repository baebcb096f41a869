"""The base task. A family adds `build_learner`, and gets everything else from here."""

import logging
import tempfile
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch

from otx.algorithms.common.adapted_backbones import is_self_supervised
from otx.algorithms.model_files import WEIGHTS_KEY, FileModel, stored_keys
from otx.algorithms.model_task import ModelTask, T
from otx.algorithms.parameters import SEMI_SUPERVISED
from otx.algorithms.preparing import CHECKPOINT_FILE, prepare_job
from otx.algorithms.torch_model import TorchModel
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.metrics import CurveMetric, LineChartInfo, LineMetricsGroup, Performance, ScoreMetric
from otx.api.entities.model import ModelEntity, ModelFormat, ModelPrecision
from otx.api.entities.subset import Subset
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.entities.train_parameters import TrainParameters
from otx.api.errors import InputError
from otx.api.serialization.label_mapper import label_schema_to_bytes
from otx.api.usecases.tasks.interfaces.export_interface import ExportType, IExportTask
from otx.api.usecases.tasks.interfaces.training_interface import ITrainingTask
from otx.data.labels import with_old_labels
from otx.data.unlabeled import without_held_out
from otx.exporting.formats import find_format
from otx.exporting.formats.base import SCHEMA_FILE
from otx.exporting.options import DEFAULT_OPSET, ExportOptions
from otx.runtime.files import write_csv
from otx.runtime.items import Annotations, Item
from otx.training.checkpoints import StoredModel, load_model
from otx.training.devices import Devices
from otx.training.distributed.launch import launch
from otx.training.events import EpochResult, Event, FirstModel, Listener
from otx.training.job import Job, TrainingData, TrainOptions
from otx.training.learner import Blueprint, Learner
from otx.training.ranks import Cancelled
from otx.training.state import CANCELLED
from otx.training.tracking import TensorBoardCurves

logger = logging.getLogger(__name__)
LABEL_ISSUES_FILE = "doubtful_labels.csv"


class OTXTask(ModelTask[TorchModel], ITrainingTask, IExportTask):
    """Trains, infers with, evaluates, explains and exports a torch model.

    Args:
        task_environment: The template, its parameters, the labels, and any model to start from.
        output_path: For checkpoints and TensorBoard curves. Default: a temporary folder, which `cleanup` removes.
        gpus: One rank trains on each of these GPUs, such as "0,1".
        processes: This many ranks train on the CPU.
    """

    uses_trainer: Literal[True] = True

    def __init__(
        self,
        task_environment: TaskEnvironment,
        output_path: str | PathLike[str] | None = None,
        *,
        gpus: str | Sequence[int] | None = None,
        processes: int | None = None,
    ) -> None:
        if gpus is not None or processes is not None:
            self.devices = Devices.chosen(gpus, processes)
        self._output_path = None if output_path is None else Path(output_path)
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self._cancel = threading.Event()
        self._is_running = self._has_run = False
        self._newest: Path | None = None  # the best weights of this task's last or current run
        super().__init__(task_environment)

    @cached_property
    def devices(self) -> Devices:
        """The default is chosen at first use, because trying a GPU takes memory on it."""
        return Devices.chosen()

    @classmethod
    @abstractmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        """Return the family's network with its losses, built from the blueprint's parameters and pipeline."""

    def train(
        self,
        dataset: DatasetEntity,
        output_model: ModelEntity,
        train_parameters: TrainParameters | None = None,
        seed: int | None = None,
        deterministic: bool = False,
    ) -> None:
        """Learn from the dataset's subsets, and fill `output_model` with the best epoch's model and score.

        Args:
            dataset: Items of the subsets TRAINING, VALIDATION and UNLABELED. Without validation items it is split.
            output_model: Stays unfilled if the run is cancelled.
            train_parameters: Whether to resume, callbacks and further validation sets.
            seed: Determines every random choice. Default: 0.
            deterministic: Use only GPU kernels that repeat exactly.
        """
        options = TrainOptions.of(train_parameters)
        seed = options.seed if seed is None else seed
        options = replace(options, seed=seed, deterministic=deterministic or options.deterministic)
        self.devices = options.devices or self.devices
        with self._cancellable():
            job = self.prepare_job(dataset, options)
            for callback in options.callbacks:
                callback.on_start(job)
            if job.resume_from is None:
                job.checkpoint_path.unlink(missing_ok=True)  # an earlier run's must not be resumed as this one's
            state = launch(job, self.devices, self._listener(options, job.weights_path), self._cancel.is_set)
            self._model, self._newest = None, job.weights_path
            if state.stop_reason == CANCELLED:
                return

            self.save_model(output_model)
            if job.pipeline.labels:  # the schema may have gained the starting model's classes
                schema = self.task_environment.label_schema
                output_model.configuration = replace(output_model.configuration, label_schema=schema)
            if validation := state.best_result().validation:
                score = ScoreMetric(*next(iter(validation.items())))
                output_model.performance = Performance(score, _build_curves(state.results()))
            output_model.training_duration = state.seconds
            if state.doubts is not None:
                _write_label_issues((options.folder or self._folder()) / LABEL_ISSUES_FILE, state.doubts)
            for callback in options.callbacks:
                callback.on_end(state)
            options.update_progress(100)

    def prepare_job(self, dataset: DatasetEntity, options: TrainOptions) -> Job:
        """Check all that can be checked before the long work, and build the model. Nothing is written."""
        self._stop_if_cancelled()
        options = replace(options, folder=options.folder or self._folder(), devices=options.devices or self.devices)
        options = replace(options, resume_from=options.resume_from or self._checkpoint_to_resume(options))
        data = self.training_data(dataset, options)
        start = self._stored() if self._has_model() else None
        watched = replace(data, train=self._watch(data.train))
        job = prepare_job(self.template, self.settings, self.stated, watched, options, start, self._source)
        return replace(job, train=list(job.train))  # from here on, the trainer looks out for a cancel

    def training_data(self, dataset: DatasetEntity, options: TrainOptions) -> TrainingData:
        """The dataset's subsets as items, of which none is both learned and scored."""
        backend = self.settings.algo_backend
        if is_self_supervised(self.settings):
            return TrainingData(LabelSchemaEntity(), self._unlabeled(dataset, Subset.TRAINING, Subset.UNLABELED))

        start = self._unconfigured_model() if self._has_model() else None
        if start and not start.pipeline.labels:  # a self-supervised backbone
            start = None
        environment = self.task_environment
        if start and getattr(backend, "keep_old_classes", "Never") != "Never":
            old = start.spec.schema
            environment.label_schema = with_old_labels(environment.label_schema, old, self.template.task_type)
        data = self._split(dataset, environment.label_schema, options.seed, start)
        other_val = {name: self._usable(each) for name, each in options.validation_sets.items()}
        unlabeled = self._unlabeled(dataset, Subset.UNLABELED) if backend.train_type == SEMI_SUPERVISED else []
        held_out = [item for items in (data.val, *other_val.values()) for item in items]
        return replace(data, other_val=other_val, unlabeled=without_held_out(unlabeled, held_out))

    def cancel_training(self) -> None:
        """End the run under way, or this task's first if that is still to come. After a run it does nothing."""
        self._cancel.set()

    def save_model(self, output_model: ModelEntity) -> None:
        """Put the best model so far into `output_model`."""
        stored = self._stored()
        spec = stored.metadata.open(self._source, self.template)
        if spec.template is self.template:
            spec = spec.with_parameters(self._stated_for_inference(), "the hyper-parameters")
        output_model.set_data(WEIGHTS_KEY, replace(stored, metadata=spec.metadata).to_bytes())
        output_model.set_data(SCHEMA_FILE, label_schema_to_bytes(spec.schema))
        output_model.model_format = ModelFormat.BASE_FRAMEWORK
        output_model.precision = [ModelPrecision.FP32]

    def export(
        self,
        export_type: ExportType,
        output_model: ModelEntity,
        precision: ModelPrecision = ModelPrecision.FP32,
        dump_features: bool = True,
        *,
        opset: int = DEFAULT_OPSET,
    ) -> None:
        """Put the model into `output_model` as OpenVINO or ONNX files, which were checked against torch.

        Args:
            export_type: OpenVINO or ONNX.
            output_model: Gets the files.
            precision: FP32 or FP16, for the stored weights.
            dump_features: Add the outputs `feature_vector` and `saliency_map`.
            opset: The ONNX opset.
        """
        if precision not in (ModelPrecision.FP32, ModelPrecision.FP16):
            raise InputError(f"An export is FP32 or FP16, not {precision.name}. For INT8, optimize the exported model.")
        export_format = find_format(export_type.name)
        options = ExportOptions(export_format.name, precision is ModelPrecision.FP16, dump_features, opset)
        model = self._current_model()
        files = model.export(options) | model.pipeline.export_spec().extra_files(model.spec.settings)
        for key, content in files.items():
            output_model.set_data(key, content)
        output_model.model_format = export_format.model_format
        output_model.optimization_type = export_format.optimization_type
        output_model.precision = [precision]
        output_model.has_xai = dump_features

    def cleanup(self) -> None:
        """Remove the temporary folder. The model stays loaded."""
        if self._temporary is not None:
            if self._newest is not None:
                self._unconfigured_model()
            self._temporary.cleanup()
            self._temporary = self._newest = None

    def unload(self) -> None:
        self._newest = None
        self.cleanup()
        super().unload()
        if "devices" in vars(self) and self.devices.gpus:
            torch.cuda.empty_cache()

    @contextmanager
    def _cancellable(self) -> Iterator[None]:
        if self._has_run:
            self._cancel.clear()
        self._is_running = self._has_run = True
        try:
            with suppress(Cancelled):
                yield
        finally:
            self._is_running = False

    def _stop_if_cancelled(self) -> None:
        if self._is_running and self._cancel.is_set():
            raise Cancelled

    def _watch(self, members: Iterable[T]) -> list[T]:
        return _Watched(members, self._stop_if_cancelled)

    def _unlabeled(self, dataset: DatasetEntity, *subsets: Subset) -> list[Item]:
        own = dataset.get_combined_subset(subsets)
        if (items := self._divided_items(own)) is not None:
            return items
        usable = self._usable(own.with_empty_annotations())
        items = [replace(item, truth=Annotations(), index_map=None) for item in usable]
        held_out = dataset.get_combined_subset([Subset.VALIDATION, Subset.TESTING]).with_empty_annotations()
        return without_held_out(items, self._items(held_out))

    def _checkpoint_to_resume(self, options: TrainOptions) -> Path | None:
        model = self.task_environment.model
        if not (options.resume or (model is not None and model.model_adapters.get("resume") is True)):
            return None
        if (checkpoint := self._folder() / CHECKPOINT_FILE).is_file():
            return checkpoint
        if not self._has_model():
            raise InputError(f"There is nothing to resume: {checkpoint} does not exist, and the task has no model.")
        logger.warning("%s does not exist, so training goes on from the weights, with a new optimizer.", checkpoint)
        return None

    def _listener(self, options: TrainOptions, weights_path: Path) -> Listener:
        tensorboard = TensorBoardCurves((options.folder or self._folder()) / "logs")
        wanted = str(getattr(options.update_progress, "metric", "")).casefold()
        percent = 0.0

        def listen(event: Event) -> None:
            nonlocal percent
            if isinstance(event, EpochResult):
                logger.info("%s", event)
                tensorboard.add(event)
                options.update_curves(event.epoch, event.curves())
                scores = {name.casefold(): value for name, value in (event.curves() | event.validation).items()}
                options.update_progress(percent, **({"score": scores[wanted]} if wanted in scores else {}))
            else:
                percent = 100 * event.overall
                options.update_progress(percent)
            if isinstance(event, FirstModel) or (isinstance(event, EpochResult) and event.is_best):
                self._model, self._newest = None, weights_path
                options.save_model()
            for callback in options.callbacks:
                callback.on_event(event)

        return listen

    def _folder(self) -> Path:
        if self._output_path is not None:
            return self._output_path
        self._temporary = self._temporary or tempfile.TemporaryDirectory(prefix="otx-")
        return Path(self._temporary.name)

    @property
    def _source(self) -> object:
        return self._newest or super()._source

    def _has_model(self) -> bool:
        return bool(self._model or self._newest or WEIGHTS_KEY in stored_keys(self.task_environment.model))

    def _stored(self) -> StoredModel:
        """The model's metadata and weights, which need no network to be built."""
        if self._model:
            return self._model.stored()
        if self._newest:
            return load_model(self._newest, self._source)
        if (model := self.task_environment.model) is None or WEIGHTS_KEY not in stored_keys(model):
            raise InputError(
                f"The task has no model. Train it first, or put '{WEIGHTS_KEY}' in the environment's model."
            )
        return load_model(model.get_data(WEIGHTS_KEY), self._source)

    def _load(self) -> TorchModel:
        model = self.task_environment.model
        if not self._newest and isinstance(model, FileModel) and isinstance(model.loaded, TorchModel):
            return model.loaded
        return TorchModel.restored(self._stored(), self._source, self.template, self.devices)


class _Watched(list[Any]):
    """Calls `check` before giving out a member, so that whatever goes through a host's data can be cancelled."""

    def __init__(self, members: Iterable[object], check: Callable[[], None]) -> None:
        super().__init__(members)
        self._check = check

    def __getitem__(self, index: Any) -> Any:
        self._check()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[object]:
        return map(self.__getitem__, range(len(self)))


def _build_curves(results: Sequence[EpochResult]) -> list[LineMetricsGroup]:
    points: dict[str, dict[int, float]] = {}
    for result in results:
        for name, value in result.curves().items():
            points.setdefault(name, {})[result.epoch] = value
    return [
        LineMetricsGroup([CurveMetric(name, list(curve.values()), list(curve))], LineChartInfo(name, "Epoch", name))
        for name, curve in points.items()
    ]


def _write_label_issues(path: Path, doubts: list[dict[str, Any]]) -> None:
    rows = [[row["image"], row["doubt"], row["given"], row["suggested"], *(row["bbox"] or [""] * 4)] for row in doubts]
    write_csv(path, [["image", "doubt", "given", "suggested", "x", "y", "width", "height"], *rows])
    logger.info("The labels that are most likely wrong come first in %s.", path)
