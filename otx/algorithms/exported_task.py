"""The one task for exported models, of every family. Imports no torch."""

from otx.algorithms.model_files import FileModel, stored_files
from otx.algorithms.model_task import ModelTask
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.metrics import Performance, ScoreMetric
from otx.api.entities.model import ModelEntity, ModelOptimizationType, ModelPrecision, OptimizationMethod
from otx.api.entities.optimization_parameters import OptimizationParameters
from otx.api.errors import InputError
from otx.api.usecases.tasks.interfaces.deployment_interface import IDeploymentTask
from otx.api.usecases.tasks.interfaces.optimization_interface import IOptimizationTask, OptimizationType
from otx.exporting.deployment.package import package
from otx.exporting.end_to_end.checking import check_end_to_end, pack_end_to_end
from otx.exporting.formats import format_of, open_files
from otx.exporting.formats.base import Files
from otx.exporting.quantize import Quantized, check_quantizable, quantize
from otx.exporting.recipes import INT8_WEIGHTS, RECIPES
from otx.runtime.engines import ExportedModel
from otx.training.events import Progress


class ExportedModelTask(ModelTask[ExportedModel], IOptimizationTask, IDeploymentTask):
    """Infers with, evaluates, explains, quantizes and deploys the export in `task_environment.model`."""

    def optimize(
        self,
        optimization_type: OptimizationType,
        dataset: DatasetEntity,
        output_model: ModelEntity,
        optimization_parameters: OptimizationParameters | None = None,
    ) -> None:
        if optimization_type is not OptimizationType.POT:
            raise InputError(
                "An exported model is quantized after training. Pass OptimizationType.POT, or use entrypoints.nncf."
            )
        options = optimization_parameters or OptimizationParameters()
        check_quantizable(model := self._current_model(), self._source)
        data = self._calibration_data(model, dataset)
        activities = [""]

        def report(activity: str, done: int, total: int) -> None:
            if activity != activities[-1]:
                activities.append(activity)
            options.update_progress(int(100 * (len(activities) - 2 + done / total) / (2 * len(RECIPES) + 2)))
            for callback in options.callbacks:
                callback.on_event(Progress(activity, done, total))

        result = quantize(model, data.train, data.val, report)
        if result.model.spec.metadata.end_to_end:
            check_end_to_end(result.files, open_files(result.files, "The INT8 model", self.template))
        fill_optimized(output_model, result, ModelOptimizationType.POT, options)
        self._model = result.model

    def export_end_to_end(self, output_model: ModelEntity) -> None:
        """Put the model into `output_model` as one graph, from an image of any size to final answers.

        Args:
            output_model: Gets the files, in the format and precision of this task's model.
        """
        model = self._current_model()
        fill_export(output_model, pack_end_to_end(model), model)

    def deploy(self, output_model: ModelEntity) -> None:
        output_model.exportable_code = package(self._current_model())

    def _load(self) -> ExportedModel:
        model = self.task_environment.model
        if isinstance(model, FileModel) and isinstance(model.loaded, ExportedModel):
            return model.loaded
        return open_files(stored_files(model), self._source, self.template)


def fill_export(output_model: ModelEntity, files: Files, model: ExportedModel) -> None:
    """Put files into a ModelEntity, with the format and precision of the model that they hold."""
    for key, content in files.items():
        output_model.set_data(key, content)
    precision = model.spec.metadata.precision
    output_model.model_format = format_of(model).model_format
    output_model.precision = [ModelPrecision.INT8 if precision == INT8_WEIGHTS else ModelPrecision[precision]]


def fill_optimized(
    output_model: ModelEntity, result: Quantized, kind: ModelOptimizationType, options: OptimizationParameters
) -> None:
    fill_export(output_model, result.files, result.model)
    before, after = result.report["before"], result.report["after"]
    output_model.optimization_type = kind
    output_model.optimization_methods = [OptimizationMethod.QUANTIZATION]
    output_model.has_xai = result.model.spec.metadata.has_features
    output_model.performance = Performance(ScoreMetric(*next(iter(after["metrics"].items()))))
    output_model.latency = round(after["latency_ms"])
    output_model.model_size_reduction = 1 - after["size_bytes"] / before["size_bytes"]
    for callback in options.callbacks:
        callback.on_end(result)
    options.update_progress(100)
