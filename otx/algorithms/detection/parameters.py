"""The parameters of detection, rotated detection and instance segmentation. Nothing here imports torch."""

from dataclasses import dataclass

from otx.algorithms.detection.metrics import ALWAYS, AUTO, NEVER, checked_class_thresholds
from otx.algorithms.parameters import (
    AugmentationParameters,
    BackendParameters,
    FewLabelsBackend,
    LearningParameters,
    ModelParameters,
    TaskParameters,
)
from otx.api.parameters import group, setting


@dataclass(frozen=True)
class ObjectLearningParameters(LearningParameters):
    inference_batch_size: int = setting(
        4, "The most images or tiles that go through the network at once.", low=1, high=512, affects="NONE"
    )


@dataclass(frozen=True)
class ObjectAugmentation(AugmentationParameters):
    min_zoom: float = setting(0.8, "The smallest random magnification.", low=0.1, high=4)
    max_zoom: float = setting(1.25, "The largest random magnification.", low=0.1, high=4)
    mosaic: float = setting(0.0, "The share of examples that join four crops around objects.", low=0, high=1)


@dataclass(frozen=True)
class Postprocessing:
    confidence_threshold: float = setting(
        0.35,
        "The least score of a reported object. Unless stated, validation chooses it.",
        low=0,
        high=1,
        affects="INFERENCE",
        turns_off="postprocessing.result_based_confidence_threshold",
    )
    result_based_confidence_threshold: bool = setting(
        True, "Use the threshold with the best F1 on the validation data.", affects="INFERENCE"
    )
    class_thresholds: str = setting(
        "",
        "Thresholds of single labels, such as cat=0.4,dog=0.65. They win over the common one.",
        affects="INFERENCE",
        parse=checked_class_thresholds,
    )
    nms_iou_threshold: float = setting(
        0.5, "Of two objects of a label with a higher IoU, the weaker goes.", low=0, high=1, affects="INFERENCE"
    )
    class_agnostic_nms: str = setting(
        AUTO,
        "Whether that holds for objects of different labels too. Auto lets validation choose. Not for rotated boxes.",
        options=(AUTO, ALWAYS, NEVER),
        affects="INFERENCE",
    )
    max_num_detections: int = setting(
        0, "The most objects in an image or tile; 0 to follow the data.", low=0, high=10000, affects="INFERENCE"
    )
    use_ellipse_shapes: bool = setting(False, "The entity API gives each object as an ellipse.", affects="INFERENCE")


@dataclass(frozen=True)
class TilingParameters:
    enable_tiling: bool = setting(
        False, "Cut images into tiles. For large images with small objects.", affects="INFERENCE"
    )
    enable_adaptive_params: bool = setting(
        True, "Choose tile_size and tile_overlap from the sizes of the objects.", affects="INFERENCE"
    )
    tile_size: int = setting(
        400,
        "A tile's side in pixels of the image, unless it is adaptive.",
        low=100,
        high=4096,
        affects="INFERENCE",
        turns_off="tiling_parameters.enable_adaptive_params",
    )
    tile_overlap: float = setting(
        0.2,
        "The share of a side that neighbours have in common.",
        low=0,
        high=0.9,
        affects="INFERENCE",
        turns_off="tiling_parameters.adaptive_overlap",
    )
    adaptive_overlap: bool = setting(True, "Off, adaptive tiles keep tile_overlap.", affects="INFERENCE")
    tile_max_number: int = setting(1500, "The highest object limit to choose for a tile.", low=1, high=5000)
    tile_sampling_ratio: float = setting(1.0, "The share of the tiles that an epoch trains on.", low=1e-6, high=1)
    object_tile_ratio: float = setting(
        0.03, "The side of a small object, as a share of an adaptive tile's side.", low=0.001, high=1
    )
    enable_tile_classifier: bool = setting(False, "Every tile goes through the detector.", unused=True)
    tile_ir_scale_factor: float = setting(1.0, "Exports see the tiles that training saw.", low=1, high=4, unused=True)


@dataclass(frozen=True)
class ObjectParameters(TaskParameters):
    """What the object pipelines and `object_stream` read, whichever network finds the objects."""

    learning_parameters: ObjectLearningParameters = group(ObjectLearningParameters, "How the model is trained.")
    augmentation: ObjectAugmentation = group(ObjectAugmentation, "How training images are varied.")
    algo_backend: BackendParameters = group(FewLabelsBackend, "The kind of training, and its memory.")
    postprocessing: Postprocessing = group(Postprocessing, "Which candidates are reported.")
    tiling_parameters: TilingParameters = group(TilingParameters, "How large images are cut up.")


@dataclass(frozen=True)
class DetectorModelParameters(ModelParameters):
    head_width: int = setting(64, "Channels of the pyramid and the head.", low=16, high=512, affects="ARCHITECTURE")
    head_depth: int = setting(2, "Convolutions that all pyramid levels share.", low=1, high=8, affects="ARCHITECTURE")
    adaptive_depth: bool = setting(
        True, "Leave out the backbone's last stage when no object is large.", affects="ARCHITECTURE"
    )


@dataclass(frozen=True)
class DetectorParameters(ObjectParameters):
    model: DetectorModelParameters = group(DetectorModelParameters, "The network.")
