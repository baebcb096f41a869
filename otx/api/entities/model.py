"""A model as bytes, with what is needed to use it."""

from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from datetime import UTC, datetime
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from otx.api.entities.id import ID, Identified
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


@dataclass(eq=False, repr=False)
class ModelEntity(Identified):
    """Named files of a model. A task fills an empty one; the host stores the bytes wherever it likes."""

    train_dataset: "DatasetEntity | None"
    configuration: ModelConfiguration
    _: KW_ONLY
    creation_date: datetime = field(default_factory=lambda: datetime.now(UTC))
    performance: Performance = field(default_factory=NullPerformance)
    previous_trained_revision: "ModelEntity | None" = None
    previous_revision: "ModelEntity | None" = None
    version: int = 1
    tags: list[str] = field(default_factory=list)
    model_format: ModelFormat = ModelFormat.OPENVINO
    training_duration: float = 0.0
    model_adapters: dict[str, Any] = field(default_factory=dict)  # ModelAdapters, and a bare bool under "resume"
    exportable_code_adapter: ExportableCodeAdapter | None = None
    precision: list[ModelPrecision] = field(default_factory=lambda: [ModelPrecision.FP32])
    latency: int = 0
    fps_throughput: int = 0
    target_device: TargetDevice = TargetDevice.CPU
    target_device_type: str | None = None
    optimization_type: ModelOptimizationType = ModelOptimizationType.NONE
    optimization_methods: list[OptimizationMethod] = field(default_factory=list)
    optimization_objectives: dict[str, str] = field(default_factory=dict)
    performance_improvement: dict[str, float] = field(default_factory=dict)
    model_size_reduction: float = 0.0
    has_xai: bool = False
    _id: ID | int = field(default_factory=ID)

    def __post_init__(self) -> None:
        for each in fields(self):  # OTX 1.6 takes None for a default
            if getattr(self, each.name) is None and each.default_factory is not MISSING:
                setattr(self, each.name, each.default_factory())
        self._id = ID(self._id)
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
