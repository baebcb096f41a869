"""The parameters of visual prompting. Nothing here imports torch."""

from dataclasses import dataclass

from otx.algorithms import parameters as common
from otx.api.parameters import group, old_name, setting
from otx.exporting.options import QuantizationParameters


@dataclass(frozen=True)
class PromptingModel(common.ModelParameters):
    backbone: str = setting(
        "facebook/sam2.1-hiera-tiny", "A SAM 2 checkpoint of transformers, by name or folder.", affects="ARCHITECTURE"
    )
    pretrained_weights: str = setting("", "A folder with a copy of the checkpoint, in place of the download.")
    trainable_fraction: float = setting(1.0, "The encoder stays as it is.", low=0, high=1, unused=True)
    trainable_decoder: bool = setting(True, "Fine-tune the mask decoder. Without this, SAM is only validated.")
    input_scale: int = setting(
        1024, "The largest input side that is chosen from the data.", low=64, high=2048, affects="ARCHITECTURE"
    )


@dataclass(frozen=True)
class Trainer:
    max_epochs: int = old_name("learning_parameters.num_iters", 0)


@dataclass(frozen=True)
class Optimizer:
    lr: float = old_name("learning_parameters.head_learning_rate", 0.0)


@dataclass(frozen=True)
class Loading:
    train_batch_size: int = old_name("learning_parameters.head_batch_size", 0)
    use_mask: bool = setting(False, "Masks and polygons are both learned.", unused=True)


@dataclass(frozen=True)
class PromptingLearning(common.LearningParameters):
    """The decoder is the head, so the first epoch fine-tunes it on cached embeddings."""

    num_iters: int = 1
    batch_size: int = 2
    learning_rate: float = 1e-4
    weight_decay: float = 0.01
    head_steps: int = 200
    head_batch_size: int = 2
    head_learning_rate: float = 2e-4
    prompts_per_image: int = setting(4, "How many of an image's objects a step learns from.", low=1, high=64)
    trainer: Trainer = group(Trainer, "The names of OTX 1.6.")
    optimizer: Optimizer = group(Optimizer, "The names of OTX 1.6.")
    dataset: Loading = group(Loading, "The names of OTX 1.6.")


@dataclass(frozen=True)
class PromptingBackend(common.BackendParameters):
    train_type: str = setting(
        "Incremental",
        "Zeroshot trains nothing, and finds in new images what the training masks mark.",
        options=("Incremental", "Zeroshot"),
        affects="ARCHITECTURE",
    )


@dataclass(frozen=True)
class PromptingQuantization(QuantizationParameters):
    stat_subset_size: int = 16


@dataclass(frozen=True)
class PromptingPostprocessing:
    prompt_type: str = setting(
        "Box",
        "How a labelled object prompts the model: by its box, or by its innermost point.",
        options=("Box", "Point"),
        affects="INFERENCE",
    )
    confidence_threshold: float = setting(
        0.4, "Zero-shot: how like the reference a reported object must be.", low=0, high=1, affects="INFERENCE"
    )
    max_num_detections: int = setting(
        100, "Zero-shot: the most places of an image that are tried.", low=1, high=10000, affects="INFERENCE"
    )


@dataclass(frozen=True)
class PromptingParameters(common.TaskParameters):
    model: PromptingModel = group(PromptingModel, "The network.")
    learning_parameters: PromptingLearning = group(PromptingLearning, "How the model is trained.")
    algo_backend: PromptingBackend = group(PromptingBackend, "The kind of training, and its memory.")
    pot_parameters: PromptingQuantization = group(PromptingQuantization, "How the INT8 model is made.")
    postprocessing: PromptingPostprocessing = group(PromptingPostprocessing, "How masks are asked for and kept.")


@dataclass(frozen=True)
class ZeroShotParameters(PromptingParameters):
    """Zero-shot prompting sees each reference image once, unchanged."""

    without_effect = (*common.GRADIENT_PARAMETERS, "model.trainable_decoder", "learning_parameters.prompts_per_image")
