"""The parameters of the anomaly tasks. Nothing here imports torch."""

from dataclasses import dataclass
from typing import ClassVar

from otx.algorithms.anomaly.region import parse_region
from otx.algorithms.parameters import (
    FAST,
    GRADIENT_PARAMETERS,
    THOROUGH,
    AugmentationParameters,
    LearningParameters,
    ModelParameters,
    TaskParameters,
)
from otx.api.parameters import group, old_name, setting
from otx.exporting.options import QuantizationParameters


def _parse_blocks(text: str) -> str:
    blocks = text.replace(",", " ").split()
    if not blocks or not all(block.isdecimal() and 1 <= int(block) <= 12 for block in blocks):
        raise ValueError(f"'{text}' is not a list of numbers from 1 to 12, such as 7,4")
    return ",".join(blocks)


@dataclass(frozen=True)
class AnomalyModel(ModelParameters):
    input_scale: int = 256
    score_area: float = setting(
        0.0,
        "An image's score is the mean of this share of its map, the highest values first. 0 takes the peak.",
        low=0,
        high=1,
        affects="ARCHITECTURE",
    )


@dataclass(frozen=True)
class PatchCoreModel(AnomalyModel):
    memory_size: int = setting(
        5000,
        "How many patches of the good images are kept. Each round of feedback adds at most as many.",
        low=16,
        high=200_000,
        affects="ARCHITECTURE",
        hpo=True,
    )
    max_tiles: int = setting(
        16, "An image above a megapixel is cut into at most this many tiles.", low=1, high=64, affects="ARCHITECTURE"
    )
    feature_blocks: str = setting(
        "7,4",
        "The blocks of a transformer whose outputs are compared, counted back from the last, which is 1.",
        affects="ARCHITECTURE",
        parse=_parse_blocks,
    )
    pool_neighbours: bool = setting(
        True, "Average each patch with those around it, which suits convolutional networks.", affects="ARCHITECTURE"
    )


@dataclass(frozen=True)
class PadimModel(AnomalyModel):
    feature_channels: int = setting(
        100, "How many channels each position's Gaussian has.", low=2, high=1024, affects="ARCHITECTURE", hpo=True
    )


@dataclass(frozen=True)
class EarlyStopping:
    metric: str = setting("image_F1Score", "The main metric decides.", unused=True)
    patience: int = old_name("learning_parameters.early_stop_patience", 0)


@dataclass(frozen=True)
class AnomalyLearning(LearningParameters):
    batch_size: int = 8
    train_batch_size: int = old_name("learning_parameters.batch_size", 0)
    backbone: str = old_name("model.backbone", "")
    lr: float = old_name("learning_parameters.learning_rate", 0.0)
    max_epochs: int = old_name("learning_parameters.num_iters", 0)
    momentum: float = setting(0.9, "The optimizer is AdamW.", low=0, high=1, unused=True)
    early_stopping: EarlyStopping = group(EarlyStopping, "The names of OTX 1.6.")


@dataclass(frozen=True)
class AnomalyAugmentation(AugmentationParameters):
    """Milder than usual, since a mirrored or magnified part could look defective."""

    horizontal_flip: bool = False
    min_zoom: float = 1.0
    max_zoom: float = 1.05


@dataclass(frozen=True)
class Loading:
    num_workers: int = old_name("learning_parameters.num_workers", -1)


@dataclass(frozen=True)
class AnomalyPostprocessing:
    false_alarm_rate: float = setting(
        0.01,
        "The share of good images that may be called anomalous. If stated, it sets the threshold.",
        low=1e-6,
        high=0.5,
        affects="INFERENCE",
        turns_off="postprocessing.result_based_confidence_threshold",
    )
    result_based_confidence_threshold: bool = setting(
        True, "Let the defects of validation choose the threshold.", affects="INFERENCE"
    )
    region_mask: str = setting(
        "",
        "An image that is white where defects count, and black elsewhere. The model keeps a copy.",
        affects="INFERENCE",
        parse=parse_region,
    )


@dataclass(frozen=True)
class AnomalyQuantization(QuantizationParameters):
    clip_activations: bool = False  # a rare good pattern would be distorted, and so raise an alarm


@dataclass(frozen=True)
class AnomalyParameters(TaskParameters):
    takes_feedback: ClassVar[bool] = False  # whether a starting model is extended by every new image

    model: AnomalyModel = group(AnomalyModel, "The network.")
    learning_parameters: AnomalyLearning = group(AnomalyLearning, "How the model is trained.")
    augmentation: AnomalyAugmentation = group(AnomalyAugmentation, "How STFPM's training images are varied.")
    pot_parameters: AnomalyQuantization = group(AnomalyQuantization, "How the INT8 model is made.")
    postprocessing: AnomalyPostprocessing = group(AnomalyPostprocessing, "From scores to verdicts.")
    dataset: Loading = group(Loading, "The names of OTX 1.6.")

    @property
    def most_tiles(self) -> int:
        """0 for a method that neither tiles nor evens out the exposure."""
        return 0

    @property
    def tile_side(self) -> float:
        """Effort halves or doubles the area that the network sees. A GPU does not, since the device would pay."""
        return self.model.input_scale * {FAST: 0.5, THOROUGH: 2}.get(self.learning_parameters.effort, 1) ** 0.5


@dataclass(frozen=True)
class OnePassParameters(AnomalyParameters):
    """PatchCore and PaDiM see each good image once, unchanged."""

    takes_feedback: ClassVar[bool] = True
    without_effect = GRADIENT_PARAMETERS


@dataclass(frozen=True)
class PatchCoreParameters(OnePassParameters):
    without_effect = tuple(name for name in GRADIENT_PARAMETERS if name != "learning_parameters.effort")

    model: PatchCoreModel = group(PatchCoreModel, "The network.")

    @property
    def most_tiles(self) -> int:
        return self.model.max_tiles


@dataclass(frozen=True)
class PadimParameters(OnePassParameters):
    model: PadimModel = group(PadimModel, "The network.")
