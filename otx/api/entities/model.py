"""A model as bytes, with what is needed to use it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from otx.api.entities.id import Identified
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.metrics import NullPerformance, Performance
from otx.api.entities.task_type import TargetDevice
from otx.api.usecases.adapters.model_adapter import ExportableCodeAdapter, IDataSource, ModelAdapter

if TYPE_CHECKING:
    from otx.api.configuration import ConfigurableParameters
    from otx.api.entities.datasets import DatasetEntity


class ModelPrecision(IntEnum):
    INT4 = 1
    INT8 = 2
    FP16 = 3
    FP32 = 4


class ModelFormat(IntEnum):
    OPENVINO = 1
    BASE_FRAMEWORK = 2
    ONNX = 3


class ModelOptimizationType(IntEnum):
    NONE = 1
    MO = 2
    NNCF = 3
    POT = 4
    ONNX = 5


class OptimizationMethod(IntEnum):
    FILTER_PRUNING = 1
    QUANTIZATION = 2


@dataclass
class ModelConfiguration:
    """The parameters and labels that a model was made with."""

    configurable_parameters: "ConfigurableParameters"
    label_schema: LabelSchemaEntity

    def get_label_schema(self) -> LabelSchemaEntity:
        return self.label_schema


class ModelEntity(Identified):
    """Named files of a model. A task fills an empty one; the host stores the bytes wherever it likes."""

    def __init__(
        self,
        train_dataset: "DatasetEntity | None",
        configuration: ModelConfiguration,
        *,
        creation_date: datetime | None = None,
        performance: Performance | None = None,
        previous_trained_revision: "ModelEntity | None" = None,
        previous_revision: "ModelEntity | None" = None,
        version: int = 1,
        tags: list[str] | None = None,
        model_format: ModelFormat = ModelFormat.OPENVINO,
        training_duration: float = 0.0,
        model_adapters: dict[str, Any] | None = None,  # ModelAdapters, and a bare bool under "resume"
        exportable_code_adapter: ExportableCodeAdapter | None = None,
        precision: list[ModelPrecision] | None = None,
        latency: int = 0,
        fps_throughput: int = 0,
        target_device: TargetDevice = TargetDevice.CPU,
        target_device_type: str | None = None,
        optimization_type: ModelOptimizationType = ModelOptimizationType.NONE,
        optimization_methods: list[OptimizationMethod] | None = None,
        optimization_objectives: dict[str, str] | None = None,
        performance_improvement: dict[str, float] | None = None,
        model_size_reduction: float = 0.0,
        has_xai: bool = False,
        _id: str | None = None,
    ) -> None:
        super().__init__("" if _id is None else _id)
        self.train_dataset = train_dataset
        self.configuration = configuration
        self.creation_date = creation_date or datetime.now(UTC)
        self.performance = performance or NullPerformance()
        self.previous_trained_revision = previous_trained_revision
        self.previous_revision = previous_revision
        self.version = version
        self.tags = tags or []
        self.model_format = model_format
        self.training_duration = training_duration
        self.model_adapters = {} if model_adapters is None else model_adapters
        self.exportable_code_adapter = exportable_code_adapter
        self.precision = [ModelPrecision.FP32] if precision is None else precision
        self.latency = latency
        self.fps_throughput = fps_throughput
        self.target_device = target_device
        self.target_device_type = target_device_type
        self.optimization_type = optimization_type
        self.optimization_methods = optimization_methods or []
        self.optimization_objectives = optimization_objectives or {}
        self.performance_improvement = performance_improvement or {}
        self.model_size_reduction = model_size_reduction
        self.has_xai = has_xai
        self.model_adapters_to_delete: list[ModelAdapter] = []

    def get_data(self, key: str) -> bytes:
        return self.model_adapters[key].data

    def set_data(self, key: str, data: bytes | IDataSource, skip_deletion: bool = False) -> None:
        if not skip_deletion:
            self.delete_data(key)
        self.model_adapters[key] = ModelAdapter(data)

    def delete_data(self, key: str) -> None:
        """Forget a file. One in the host's storage is listed in `model_adapters_to_delete`, for the host to remove."""
        adapter = self.model_adapters.pop(key, None)
        if isinstance(adapter, ModelAdapter) and adapter.from_file_storage:
            self.model_adapters_to_delete.append(adapter)

    @property
    def exportable_code(self) -> bytes | None:
        return self.exportable_code_adapter.data if self.exportable_code_adapter else None

    @exportable_code.setter
    def exportable_code(self, data: bytes | IDataSource) -> None:
        self.exportable_code_adapter = ExportableCodeAdapter(data)

    def is_optimized(self) -> bool:
        return self.optimization_type != ModelOptimizationType.NONE

    def __repr__(self) -> str:
        return f"ModelEntity({self.model_format.name}, files={list(self.model_adapters)})"
