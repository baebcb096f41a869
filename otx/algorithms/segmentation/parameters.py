"""The parameters of semantic segmentation. Nothing here imports torch."""

from dataclasses import dataclass

from otx.algorithms import parameters as common
from otx.api.parameters import group, setting


@dataclass(frozen=True)
class SegmentationModelParameters(common.ModelParameters):
    input_scale: int = 320
    decoder_width: int = setting(
        32, "The decoder's channels at its finest level.", low=8, high=512, affects="ARCHITECTURE"
    )


@dataclass(frozen=True)
class SegmentationLearning(common.LearningParameters):
    batch_size: int = 8
    head_batch_size: int = 8
    early_stop_patience: int = 5
    enable_supcon: bool = setting(False, "There is no contrastive loss.", unused=True)


@dataclass(frozen=True)
class SegmentationAugmentation(common.AugmentationParameters):
    min_zoom: float = 0.85


@dataclass(frozen=True)
class SegmentationPostprocessing:
    soft_threshold: float = setting(
        0.0, "A pixel whose class is less probable than this becomes background.", low=0, high=1, affects="INFERENCE"
    )
    blur_strength: int = setting(1, "Probabilities are smooth as they are.", low=1, high=25, unused=True)


@dataclass(frozen=True)
class SegmentationTiling:
    enable_tiling: bool = setting(
        False, "Learn and predict on overlapping tiles, for fine detail in large images.", affects="INFERENCE"
    )
    enable_adaptive_params: bool = setting(
        True,
        "Size tiles by the regions of the training masks, or like the images that were learned whole.",
        affects="INFERENCE",
    )
    tile_size: int = setting(
        400,
        "The side of a tile, in pixels, unless it is chosen.",
        low=100,
        high=4096,
        affects="INFERENCE",
        turns_off="tiling_parameters.enable_adaptive_params",
    )
    tile_overlap: float = setting(
        0.2, "The share of a side that neighbouring tiles have in common.", low=0, high=0.9, affects="INFERENCE"
    )
    tile_sampling_ratio: float = setting(1.0, "The share of the tiles that an epoch draws.", low=1e-6, high=1)
    object_tile_ratio: float = setting(
        0.03, "The width of the finest class's regions, as a share of a chosen tile's side.", low=0.001, high=1
    )
    tile_max_number: int = setting(1500, "A mask has no limit on objects.", low=1, high=5000, unused=True)


@dataclass(frozen=True)
class SegmentationParameters(common.TaskParameters):
    model: SegmentationModelParameters = group(SegmentationModelParameters, "The network.")
    learning_parameters: SegmentationLearning = group(SegmentationLearning, "How the model is trained.")
    augmentation: SegmentationAugmentation = group(SegmentationAugmentation, "How training images are varied.")
    algo_backend: common.FewLabelsBackend = group(common.FewLabelsBackend, "The kind of training, and its memory.")
    postprocessing: SegmentationPostprocessing = group(SegmentationPostprocessing, "How probabilities become a mask.")
    tiling_parameters: SegmentationTiling = group(SegmentationTiling, "How large images are cut up.")
