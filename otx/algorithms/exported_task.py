"""The one task for exported models, of every family. Imports no torch."""

from otx.algorithms.model_task import ModelTask, stored_files
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.metrics import Performance, ScoreMetric
from otx.api.entities.model import ModelEntity, ModelFormat, ModelOptimizationType, ModelPrecision, OptimizationMethod
from otx.api.entities.optimization_parameters import OptimizationParameters
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError
from otx.api.usecases.tasks.interfaces.deployment_interface import IDeploymentTask
from otx.api.usecases.tasks.interfaces.optimization_interface import IOptimizationTask, OptimizationType
from otx.exporting.deployment.package import package
from otx.exporting.quantize import RECIPES, Quantized, check_quantizable, quantize
from otx.runtime.exported import open_files
from otx.runtime.machine import release_memory
from otx.runtime.model import Model

_SOURCE = "task_environment.model"


class ExportedModelTask(ModelTask, IOptimizationTask, IDeploymentTask):
    """Infers with, evaluates, explains, quantizes and deploys the export in `task_environment.model`."""

    def __init__(self, task_environment: TaskEnvironment) -> None:
        super().__init__(task_environment)
        self._model = self._load()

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
        update_progress = (optimization_parameters or OptimizationParameters()).update_progress
        model = check_quantizable(self._current_model(), _SOURCE)
        train, val = self._subsets_for(model, dataset)
        activities = [""]

        def report(activity: str, done: int, total: int) -> None:
            if activity != activities[-1]:
                activities.append(activity)
            update_progress(int(100 * (len(activities) - 2 + done / total) / (2 * len(RECIPES) + 2)))

        max_drop = model.description.settings.nncf_optimization.maximal_accuracy_degradation / 100
        result = quantize(model, train, val, max_drop, report)
        fill_optimized(output_model, result, ModelOptimizationType.POT)
        self._model = result.model
        update_progress(100)

    def deploy(self, output_model: ModelEntity) -> None:
        output_model.exportable_code = package(self._current_model(), _SOURCE)

    def unload(self) -> None:
        super().unload()
        release_memory()

    def _load(self) -> Model:
        return open_files(stored_files(self.task_environment.model), _SOURCE, self.template)


def fill_optimized(output_model: ModelEntity, result: Quantized, kind: ModelOptimizationType) -> None:
    for key, content in result.files.items():
        output_model.set_data(key, content)
    before, after = result.report["before"], result.report["after"]
    output_model.model_format = ModelFormat.OPENVINO
    output_model.optimization_type = kind
    output_model.optimization_methods = [OptimizationMethod.QUANTIZATION]
    output_model.precision = [ModelPrecision.INT8]
    output_model.has_xai = result.model.description.card.has_features
    output_model.performance = Performance(ScoreMetric(*next(iter(after["metrics"].items()))))
    output_model.latency = round(after["latency_ms"])
    output_model.model_size_reduction = 1 - after["size_bytes"] / before["size_bytes"]
