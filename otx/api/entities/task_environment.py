"""Everything that a task is built from."""

from dataclasses import dataclass

from otx.api.configuration import ConfigurableParameters
from otx.api.entities.label import LabelEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.model import ModelConfiguration, ModelEntity
from otx.api.entities.model_template import ModelTemplate


@dataclass(eq=False, repr=False)
class TaskEnvironment:
    """A template, parameters and labels, and the model to start from if there is one."""

    model_template: ModelTemplate
    model: ModelEntity | None
    hyper_parameters: ConfigurableParameters
    label_schema: LabelSchemaEntity

    def get_labels(self, include_empty: bool = False) -> list[LabelEntity]:
        return self.label_schema.get_labels(include_empty)

    def get_hyper_parameters(self, instance_of: type | None = None) -> ConfigurableParameters:
        """The parameters themselves, not a copy. `instance_of` only names the type that the caller expects."""
        return self.hyper_parameters

    def set_hyper_parameters(self, hyper_parameters: ConfigurableParameters) -> None:
        if not isinstance(hyper_parameters, ConfigurableParameters):
            raise ValueError(f"Expected ConfigurableParameters, not {type(hyper_parameters).__name__}.")
        self.hyper_parameters = hyper_parameters

    def get_model_configuration(self) -> ModelConfiguration:
        return ModelConfiguration(self.hyper_parameters, self.label_schema)

    def __repr__(self) -> str:
        return f"TaskEnvironment(model_template={self.model_template.model_template_id}, model={self.model})"
