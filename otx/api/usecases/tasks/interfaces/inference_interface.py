from abc import ABC, abstractmethod

from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.inference_parameters import InferenceParameters


class IInferenceTask(ABC):
    @abstractmethod
    def infer(self, dataset: DatasetEntity, inference_parameters: InferenceParameters | None = None) -> DatasetEntity:
        """Add predictions to the given items, and return the same dataset."""
