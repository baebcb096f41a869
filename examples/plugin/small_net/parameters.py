from dataclasses import dataclass

from otx.algorithms.classification.parameters import ClassificationParameters
from otx.algorithms.parameters import ModelParameters
from otx.api.parameters import group, setting


@dataclass(frozen=True)
class SmallNetModel(ModelParameters):
    width: int = setting(16, "Channels in each layer.", low=4, high=128, affects="ARCHITECTURE", hpo=True)


@dataclass(frozen=True)
class SmallNetParameters(ClassificationParameters):
    model: SmallNetModel = group(SmallNetModel, "The network.")
