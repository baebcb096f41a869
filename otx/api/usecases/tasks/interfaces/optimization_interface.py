from abc import ABC, abstractmethod
from enum import Enum

from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.optimization_parameters import OptimizationParameters


class OptimizationType(Enum):
    POT = 1  # after training
    NNCF = 2  # while training


class IOptimizationTask(ABC):
    @abstractmethod
    def optimize(
        self,
        optimization_type: OptimizationType,
        dataset: DatasetEntity,
        output_model: ModelEntity,
        optimization_parameters: OptimizationParameters | None = None,
    ) -> None:
        """Put an INT8 model into `output_model`, and infer with it from then on."""
