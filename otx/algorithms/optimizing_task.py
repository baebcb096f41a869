"""The one task for quantization-aware training, which `entrypoints.nncf` names for every family."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from otx.algorithms.common.quantized_backbones import add_quantizers, can_train_quantized
from otx.algorithms.exported_task import fill_export, fill_optimized
from otx.algorithms.model_files import WEIGHTS_KEY, FileModel, stored_files
from otx.algorithms.parameters import INCREMENTAL
from otx.algorithms.preparing import CHECKPOINT_FILE, WEIGHTS_FILE, build_job
from otx.algorithms.task import OTXTask
from otx.algorithms.torch_model import TorchModel, restore_learner
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.model import ModelEntity, ModelOptimizationType, ModelPrecision
from otx.api.entities.optimization_parameters import OptimizationParameters
from otx.api.errors import InputError
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.api.usecases.tasks.interfaces.optimization_interface import IOptimizationTask, OptimizationType
from otx.exporting.export import convert_quantized_networks
from otx.exporting.formats import GRAPH_SUFFIXES, format_of, open_files
from otx.exporting.formats.base import Files
from otx.exporting.options import DEFAULT_OPSET, ExportOptions
from otx.exporting.quantize import Quantized, quantize
from otx.runtime.engines import ExportedModel
from otx.runtime.model import Model
from otx.runtime.model_metadata import ModelMetadata
from otx.runtime.output import Output
from otx.training.checkpoints import StoredModel, load_checkpoint, load_model
from otx.training.distributed.launch import launch
from otx.training.events import EpochResult, Event, Listener, Progress
from otx.training.job import TrainingData, TrainOptions
from otx.training.learner import Blueprint, Learner
from otx.training.state import CANCELLED

logger = logging.getLogger(__name__)

_TRAINING_PERCENT = 90
_TRAINING_FILES = (WEIGHTS_FILE.as_posix(), CHECKPOINT_FILE.as_posix())


class OptimizingTask(OTXTask, IOptimizationTask):
    """An optimized model holds the INT8 OpenVINO files, which this task then infers with and exports.

    It also holds the weights that it was made from, as hosts of OTX 1.6 expect.
    """

    _files: Files | None = None
    _int8: ExportedModel | None = None

    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        raise InputError("This task only optimizes. Name the family's own as the template's entrypoints.base.")

    def optimize(
        self,
        optimization_type: OptimizationType,
        dataset: DatasetEntity,
        output_model: ModelEntity,
        optimization_parameters: OptimizationParameters | None = None,
    ) -> None:
        if optimization_type is not OptimizationType.NNCF:
            raise InputError("This task takes OptimizationType.NNCF. For POT, use entrypoints.openvino on an export.")
        options, model = optimization_parameters or OptimizationParameters(), self._torch_model()
        data = self._calibration_data(model, dataset)
        folder, percent = options.checkpoint_folder or self._folder() / "nncf", 0.0
        checkpoint = folder / CHECKPOINT_FILE
        resume_from = checkpoint if options.resume and checkpoint.exists() else None
        training = TrainOptions(
            folder=folder, devices=self.devices, seed=model.spec.metadata.seed, resume_from=resume_from
        )

        def listen(event: Event) -> None:
            nonlocal percent
            if isinstance(event, Progress):
                options.update_progress(percent := max(percent, _TRAINING_PERCENT * event.overall))
            for callback in options.callbacks:
                callback.on_event(event)

        with self._cancellable():
            if result := to_int8(model, data, training, listen, self._cancel.is_set):
                self._files, self._int8 = result.files, result.model
                output_model.set_data(WEIGHTS_KEY, model.stored().to_bytes())
                fill_optimized(output_model, result, ModelOptimizationType.NNCF, options)

    def export(
        self,
        export_type: ExportType,
        output_model: ModelEntity,
        precision: ModelPrecision = ModelPrecision.FP32,
        dump_features: bool = True,
        *,
        opset: int = DEFAULT_OPSET,
    ) -> None:
        model = self.loaded_model()
        if not isinstance(model, ExportedModel) or export_type is not format_of(model).export_type:
            raise InputError("This task exports an optimized model to OpenVINO. Otherwise, use entrypoints.base.")
        fill_export(output_model, self._int8_files(), model)
        output_model.optimization_type, output_model.has_xai = ModelOptimizationType.NNCF, False

    def _load(self) -> TorchModel:
        if isinstance(model := self.task_environment.model, FileModel) and model.loaded is None:
            raise InputError(
                f"{model.path}: can be read only by its own task. Name one that optimizes it as entrypoints.nncf."
            )
        return super()._load()

    def unload(self) -> None:
        self._files = self._int8 = None
        super().unload()

    def _int8_files(self) -> Files:
        stored = stored_files(self.task_environment.model)
        is_optimized = any(key.endswith(GRAPH_SUFFIXES) for key in stored)
        return self._files or {key: data for key, data in stored.items() if is_optimized and key != WEIGHTS_KEY}

    def loaded_model(self) -> Model:
        if self._int8 is None and (files := self._int8_files()):
            self._int8 = open_files(files, "task_environment.model", self.template)
        return self._configured(self._int8) if self._int8 else self._current_model()


def to_int8(
    model: TorchModel,
    data: TrainingData,
    options: TrainOptions,
    listener: Listener,
    cancelled: Callable[[], bool],
) -> Quantized | None:
    """Train with quantizers on the shared loop, or else use the post-training recipes. None if cancelled.

    The options' folder holds the checkpoint until it has served.
    """
    exported = open_files(model.export(ExportOptions()), "The export", model.spec.template)
    calibrate = partial(
        quantize,
        exported,
        data.train,
        data.val,
        lambda activity, done, total: listener(Progress(activity, done, total)),
    )
    if obstacle := _find_obstacle(model, data):
        logger.info("There is no quantization-aware training, since %s.", obstacle)
        return calibrate(None)
    assert options.folder is not None
    with Output(options.folder, "optimize", True, () if options.resume_from else _TRAINING_FILES) as output:
        if not options.resume_from:
            output.remove(_TRAINING_FILES)
        output.manifest.claim(*_TRAINING_FILES)
        if (learner := _train_quantized(model, data, options, listener, cancelled)) is None:
            return None
        result = calibrate(convert_quantized_networks(learner, model.pipeline))
        output.remove(_TRAINING_FILES)
    with suppress(OSError):
        options.folder.rmdir()
    return result


def _find_obstacle(model: TorchModel, data: TrainingData) -> str:
    shown = {label for item in data.train for label in item.truth.labels.tolist()}
    if not model.spec.settings.nncf_optimization.max_epochs:
        return "nncf_optimization.max_epochs is 0"
    if not data.val:
        return "there are no validation images to choose an epoch"
    if not can_train_quantized(model.learner):
        return "this model has no timm backbone or learns without gradients"
    if len(shown) < len(model.pipeline.labels) and not model.spec.template.task_type.is_anomaly:
        return "it would forget the classes that have no training images"
    return ""


def _train_quantized(
    model: TorchModel, data: TrainingData, options: TrainOptions, listener: Listener, cancelled: Callable[[], bool]
) -> Learner | None:
    settings, template = model.spec.settings, model.spec.template
    assert options.folder is not None and options.devices is not None
    values = {
        "learning_parameters.head_steps": 0,
        "learning_parameters.num_iters": settings.nncf_optimization.max_epochs,
        "learning_parameters.learning_rate": min(
            1.0, max(1e-7, settings.learning_parameters.learning_rate * settings.nncf_optimization.learning_rate_factor)
        ),
        "learning_parameters.enable_early_stopping": False,
        "learning_parameters.time_budget": 0,
        "learning_parameters.mixed_precision": False,  # bfloat16 rounds as coarsely as the INT8 that is simulated
        "algo_backend.train_type": INCREMENTAL,
    }
    origin = model.spec.metadata.validation
    if options.resume_from:
        run = load_checkpoint(options.resume_from)[1]
        metadata = ModelMetadata.from_json(run["card"], options.resume_from)
        if metadata.validation != origin:
            raise InputError(f"{options.resume_from}: was made from another model. Leave out --resume.")
        learner = restore_learner(StoredModel(metadata, run["weights"]), options.resume_from, template)
    else:
        learner = restore_learner(model.stored(), "The model", template)
        train, _ = model.pipeline.evaluator().split(data.train, data.val, options.seed)
        calibration = settings.pot_parameters
        order = np.random.default_rng(options.seed).permutation(len(train))[: calibration.stat_subset_size]
        add_quantizers(learner, model.pipeline, [train[index] for index in order], calibration.clip_activations)
    job = build_job(model.spec.with_parameters(values, "nncf_optimization"), learner, data, options)
    job = replace(job, goal=model.pipeline.evaluator().monitored(origin) if origin else None, finds_label_issues=False)

    def listen(event: Event) -> None:
        if isinstance(event, EpochResult):
            logger.info("%s", event)
        listener(event)

    if launch(job, options.devices, listen, cancelled).stop_reason == CANCELLED:
        return None
    return restore_learner(load_model(job.weights_path, job.weights_path), job.weights_path, template)
