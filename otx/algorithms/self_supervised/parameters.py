"""The parameters of self-supervised training. Nothing here imports torch."""

from dataclasses import dataclass

from otx.algorithms import parameters as common
from otx.api.parameters import group, setting


@dataclass(frozen=True)
class ContrastiveModel(common.ModelParameters):
    input_scale: int = 128
    trainable_fraction: float = 0.6


@dataclass(frozen=True)
class ContrastiveLearning(common.LearningParameters):
    num_iters: int = 20
    batch_size: int = 32
    learning_rate: float = 2e-3
    temperature: float = setting(
        0.2, "Lower values dwell on the images that are hardest to tell apart.", low=0.01, high=2
    )


@dataclass(frozen=True)
class ContrastiveAugmentation(common.AugmentationParameters):
    min_zoom: float = 1.0
    max_zoom: float = 2.0
    colour_jitter: float = 0.4


@dataclass(frozen=True)
class ContrastiveBackend(common.BackendParameters):
    train_type: str = setting(common.SELF_SUPERVISED, "No labels are used.", options=(common.SELF_SUPERVISED,))


@dataclass(frozen=True)
class SelfSupervisedParameters(common.TaskParameters):
    model: ContrastiveModel = group(ContrastiveModel, "The network.")
    learning_parameters: ContrastiveLearning = group(ContrastiveLearning, "How the model is trained.")
    augmentation: ContrastiveAugmentation = group(ContrastiveAugmentation, "How an image's two views differ.")
    algo_backend: ContrastiveBackend = group(ContrastiveBackend, "The kind of training, and its memory.")
