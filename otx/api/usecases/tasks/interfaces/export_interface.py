from abc import ABC, abstractmethod
from enum import Enum

from otx.api.entities.model import ModelEntity, ModelPrecision


class ExportType(Enum):
    OPENVINO = 1
    ONNX = 2


class IExportTask(ABC):
    @abstractmethod
    def export(
        self,
        export_type: ExportType,
        output_model: ModelEntity,
        precision: ModelPrecision = ModelPrecision.FP32,
        dump_features: bool = True,
    ) -> None:
        """Put the exported files into `output_model`. `dump_features` adds saliency and feature outputs."""
