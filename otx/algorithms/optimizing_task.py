"""The one task for quantization-aware training, which `entrypoints.nncf` names for every family."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from otx.algorithms.common.quantized_backbones import add_quantizers, can_train_quantized
from otx.algorithms.exported_task import fill_export, fill_optimized
from otx.algorithms.model_files import WEIGHTS_KEY, FileModel, stored_files, stored_keys
from otx.algorithms.parameters import INCREMENTAL
from otx.algorithms.preparing import CHECKPOINT_FILE, WEIGHTS_FILE, build_job, load_running_model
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
from otx.exporting.quantize import quantize
from otx.runtime.engines import ExportedModel
from otx.runtime.model import Model
from otx.runtime.output import Output
from otx.training.checkpoints import load_model
from otx.training.distributed.launch import launch
from otx.training.events import EpochResult, Event, Listener, Progress
from otx.training.job import TrainingData, TrainOptions
from otx.training.learner import Blueprint, Learner
from otx.training.ranks import Cancelled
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
        options, model = optimization_parameters or OptimizationParameters(), self._current_model()
        data, percent = self._calibration_data(model, dataset), 0.0

        def listen(event: Event) -> None:
            nonlocal percent
            if isinstance(event, Progress):
                options.update_progress(percent := max(percent, _TRAINING_PERCENT * event.overall))
            elif isinstance(event, EpochResult):
                logger.info("%s", event)
            for callback in options.callbacks:
                callback.on_event(event)

        with self._cancellable():
            exported = open_files(model.export(ExportOptions()), "The export", model.spec.template)
            calibrate = partial(quantize, exported, data.train, data.val, lambda *step: listen(Progress(*step)))
            if obstacle := _find_obstacle(model, data):
                logger.info("There is no quantization-aware training, since %s.", obstacle)
                result = calibrate()
            else:
                folder = options.checkpoint_folder or self._folder() / "nncf"
                with _hold_training_files(folder, options.resume) as checkpoint:
                    learner = self._train_quantized(model, data, folder, checkpoint, listen)
                    result = calibrate(convert_quantized_networks(learner, model.pipeline))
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
        fill_export(output_model, self._files or {}, model)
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

    def loaded_model(self) -> Model:
        stored = self.task_environment.model
        if self._int8 is None and any(key.endswith(GRAPH_SUFFIXES) for key in stored_keys(stored)):
            self._files = {key: data for key, data in stored_files(stored).items() if key != WEIGHTS_KEY}
            self._int8 = open_files(self._files, "task_environment.model", self.template)
        model = self._int8 or self._unconfigured_model()
        model.configure(self._stated_for_inference(), "the hyper-parameters")
        return model

    def _train_quantized(
        self, model: TorchModel, data: TrainingData, folder: Path, checkpoint: Path | None, listener: Listener
    ) -> Learner:
        """Fine-tune with quantizers on the shared loop, and return the best epoch's learner."""
        settings, template, origin = model.spec.settings, model.spec.template, model.spec.metadata.validation
        evaluator, seed = model.pipeline.evaluator(), model.spec.metadata.seed
        if checkpoint:
            stored = load_running_model(checkpoint)
            if stored.metadata.validation != origin:
                raise InputError(f"{checkpoint}: was made from another model. Leave out --resume.")
            learner = restore_learner(stored, checkpoint, template)
        else:
            learner = restore_learner(model.stored(), "The model", template)
            train, _ = evaluator.split(data.train, data.val, seed)
            calibration = settings.pot_parameters
            order = np.random.default_rng(seed).permutation(len(train))[: calibration.stat_subset_size]
            add_quantizers(learner, model.pipeline, [train[index] for index in order], calibration.clip_activations)

        rate = settings.learning_parameters.learning_rate * settings.nncf_optimization.learning_rate_factor
        values = {
            "learning_parameters.head_steps": 0,
            "learning_parameters.num_iters": settings.nncf_optimization.max_epochs,
            "learning_parameters.learning_rate": min(1.0, max(1e-7, rate)),
            "learning_parameters.enable_early_stopping": False,
            "learning_parameters.time_budget": 0,
            "learning_parameters.mixed_precision": False,  # bfloat16 rounds as coarsely as the INT8 that is simulated
            "algo_backend.train_type": INCREMENTAL,
        }
        options = TrainOptions(folder=folder, devices=self.devices, seed=seed, resume_from=checkpoint)
        job = build_job(model.spec.with_parameters(values, "nncf_optimization"), learner, data, options)
        job = replace(job, goal=evaluator.monitored(origin) if origin else None, finds_label_issues=False)
        if launch(job, self.devices, listener, self._cancel.is_set).stop_reason == CANCELLED:
            raise Cancelled
        return restore_learner(load_model(job.weights_path, job.weights_path), job.weights_path, template)


@contextmanager
def _hold_training_files(folder: Path, resume: bool) -> Iterator[Path | None]:
    """Gives the checkpoint to resume from, if any. The files stay until the block has ended without an error."""
    checkpoint = folder / CHECKPOINT_FILE if resume and (folder / CHECKPOINT_FILE).exists() else None
    with Output(folder, "optimize", True, () if checkpoint else _TRAINING_FILES) as output:
        if not checkpoint:
            output.remove(_TRAINING_FILES)
        output.manifest.claim(*_TRAINING_FILES)
        yield checkpoint
        output.remove(_TRAINING_FILES)
    with suppress(OSError):
        folder.rmdir()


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
