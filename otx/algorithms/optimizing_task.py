"""The one task for quantization-aware training, which `entrypoints.nncf` names for every family."""

from otx.algorithms.exported_task import fill_optimized, precision_of
from otx.algorithms.model_files import WEIGHTS_KEY, stored_files
from otx.algorithms.preparing import CHECKPOINT_FILE
from otx.algorithms.qat import to_int8
from otx.algorithms.task import OTXTask
from otx.algorithms.training_options import TrainOptions
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.model import ModelEntity, ModelFormat, ModelOptimizationType, ModelPrecision
from otx.api.entities.optimization_parameters import OptimizationParameters
from otx.api.errors import InputError
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.api.usecases.tasks.interfaces.optimization_interface import IOptimizationTask, OptimizationType
from otx.exporting.options import DEFAULT_OPSET
from otx.exporting.packing import Files
from otx.runtime.engines.exported import open_files
from otx.runtime.model import Model
from otx.training.events import Event, Progress
from otx.training.learner import Blueprint, Learner

_TRAINING_PERCENT = 90


class OptimizingTask(OTXTask, IOptimizationTask):
    """An optimized model holds the INT8 OpenVINO files, which this task then infers with and exports.

    It also holds the weights that it was made from, as hosts of OTX 1.6 expect.
    """

    _files: Files | None = None
    _int8: Model | None = None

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
        files = self._int8_files()
        if not files or export_type is not ExportType.OPENVINO:
            raise InputError("This task exports an optimized model to OpenVINO. Otherwise, use entrypoints.base.")
        for key, content in files.items():
            output_model.set_data(key, content)
        output_model.model_format = ModelFormat.OPENVINO
        output_model.precision = [precision_of(self.loaded_model())]
        output_model.optimization_type, output_model.has_xai = ModelOptimizationType.NNCF, False

    def unload(self) -> None:
        self._files = self._int8 = None
        super().unload()

    def _int8_files(self) -> Files:
        stored = stored_files(self.task_environment.model)
        is_optimized = any(key.endswith(".xml") for key in stored)
        return self._files or {key: data for key, data in stored.items() if is_optimized and key != WEIGHTS_KEY}

    def loaded_model(self) -> Model:
        if self._int8 is None and (files := self._int8_files()):
            self._int8 = open_files(files, "task_environment.model", self.template)
        return self._configured(self._int8) if self._int8 else self._current_model()
