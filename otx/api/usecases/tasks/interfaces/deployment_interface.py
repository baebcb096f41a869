from abc import ABC, abstractmethod

from otx.api.entities.model import ModelEntity


class IDeploymentTask(ABC):
    @abstractmethod
    def deploy(self, output_model: ModelEntity) -> None:
        """Put a zip of the model and code that runs it into `output_model.exportable_code`."""
