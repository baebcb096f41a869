from abc import ABC, abstractmethod

from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.train_parameters import TrainParameters


class ITrainingTask(ABC):
    @abstractmethod
    def train(
        self,
        dataset: DatasetEntity,
        output_model: ModelEntity,
        train_parameters: TrainParameters | None = None,
        seed: int | None = None,
        deterministic: bool = False,
    ) -> None:
        """Learn from a dataset that holds all subsets, and fill `output_model` and its performance."""

    @abstractmethod
    def save_model(self, output_model: ModelEntity) -> None:
        """Put the best model so far into `output_model`."""

    @abstractmethod
    def cancel_training(self) -> None:
        """From any thread, end the current `train`, or else the task's first. Its output model stays unfilled."""
