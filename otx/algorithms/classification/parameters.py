"""The parameters of classification. Nothing here imports torch."""

from dataclasses import dataclass

from otx.algorithms.parameters import BackendParameters, FewLabelsBackend, LearningParameters, TaskParameters
from otx.api.parameters import group, setting


@dataclass(frozen=True)
class ClassificationLearning(LearningParameters):
    num_iters: int = 12
    head_steps: int = 400
    head_batch_size: int = 128
    label_smoothing: float = setting(0.1, "How much of each target is spread over the other labels.", low=0, high=0.9)
    head_l2: float = setting(
        0.01, "The L2 penalty on an image classifier's weights, for labels that exclude one another.", low=0, high=10
    )
    unlabeled_batch_size: int = setting(
        32, "Labelled and unlabelled images share each batch.", low=1, high=2048, unused=True
    )
    max_num_epochs: int = setting(200, "num_iters is the limit.", low=1, high=1000, unused=True)
    enable_supcon: bool = setting(False, "There is no contrastive loss.", unused=True)


@dataclass(frozen=True)
class Postprocessing:
    confidence_threshold: float = setting(
        0.5, "The score above which a label that excludes no other is predicted.", low=0, high=1, affects="INFERENCE"
    )


@dataclass(frozen=True)
class ClassificationParameters(TaskParameters):
    learning_parameters: ClassificationLearning = group(ClassificationLearning, "How the model is trained.")
    algo_backend: BackendParameters = group(FewLabelsBackend, "The kind of training, and its memory.")
    postprocessing: Postprocessing = group(Postprocessing, "From scores to labels.")
