from abc import ABC, abstractmethod

from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.explain_parameters import ExplainParameters


class IExplainTask(ABC):
    @abstractmethod
    def explain(self, dataset: DatasetEntity, explain_parameters: ExplainParameters | None = None) -> DatasetEntity:
        """Add saliency maps to the items' metadata, and return the same dataset."""
