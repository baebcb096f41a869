"""The parameters that every family has. Nothing here imports torch."""

from dataclasses import dataclass, fields
from typing import ClassVar

from otx.api.parameters import group, setting
from otx.exporting.options import OptimizationLimits, QuantizationParameters
from otx.runtime.geometry.input_sizes import parse_input_size
from otx.runtime.machine import parse_size
from otx.runtime.media.intensity import check_intensity_range
from otx.training.parameters import TrainerParameters

INCREMENTAL, SEMI_SUPERVISED, SELF_SUPERVISED = "Incremental", "Semisupervised", "Selfsupervised"
BY_DEVICE, FAST, STANDARD, THOROUGH = "Auto", "Fast", "Standard", "Thorough"


@dataclass(frozen=True)
class ModelParameters:
    backbone: str = setting(
        "resnet18.a1_in1k", "A timm model, or facebook/dinov2-small, -base or -large.", affects="ARCHITECTURE"
    )
    pretrained: bool = setting(True, "Start from pretrained weights. Without them, all layers train from the start.")
    pretrained_weights: str = setting("", "A file with the pretrained weights, in place of the download.")
    trainable_fraction: float = setting(
        1.0, "The share of the backbone's layers, counted from its output, that fine-tuning changes.", low=0, high=1
    )
    input_scale: int = setting(
        224,
        "An input size that is chosen from the data has about the area of a square with this side.",
        low=32,
        high=4096,
        affects="ARCHITECTURE",
        hpo=True,
    )
    intensity_range: str = setting(
        "",
        "The values of 16-bit or float images that mean black and white, as LOW,HIGH. Empty to measure them.",
        affects="INFERENCE",
        parse=check_intensity_range,
    )


@dataclass(frozen=True)
class LearningParameters(TrainerParameters):
    effort: str = setting(
        BY_DEVICE,
        "Fast does a quarter of the standard work, and Thorough up to six times it. Auto is Thorough on a GPU.",
        options=(BY_DEVICE, FAST, STANDARD, THOROUGH),
    )
    input_size: str = setting(
        "Default",
        "HEIGHTxWIDTH, such as 256x256. Default and Auto choose it from the data.",
        affects="ARCHITECTURE",
        parse=parse_input_size,
    )
    megapixels: int = setting(
        0,
        "Millions of input pixels to train on. It lowers head_views and num_iters, unless they are stated.",
        low=0,
        high=10**9,
    )
    min_epochs: int = setting(4, "The fewest epochs that megapixels leaves, the head's included.", low=1, high=1000)
    early_stop_iteration_patience: int = setting(0, "Patience is counted in epochs.", low=0, high=1000, unused=True)
    use_adaptive_interval: bool = setting(True, "Every epoch is validated.", unused=True)


@dataclass(frozen=True)
class AugmentationParameters:
    horizontal_flip: bool = setting(
        True, "Mirror half of the images. Unless stated, only where the data shows that this keeps the labels."
    )
    vertical_flip: bool = setting(False, "Turn half of the images upside down. Suits aerial and microscope images.")
    min_zoom: float = setting(0.9, "The smallest random magnification.", low=0.1, high=4)
    max_zoom: float = setting(1.4, "The largest random magnification.", low=0.1, high=4)
    max_rotation: float = setting(0.0, "The largest random turn, in degrees.", low=0, high=180)
    colour_jitter: float = setting(0.2, "How far brightness, contrast and saturation vary.", low=0, high=0.9)


@dataclass(frozen=True)
class BackendParameters:
    train_type: str = setting(INCREMENTAL, "How labels are used.", options=(INCREMENTAL,))
    mem_cache_size: int = setting(
        1_000_000_000,
        "Bytes of decoded images and backbone features to keep in memory, over all ranks of a machine.",
        low=0,
        high=2**50,
        parse=parse_size,
        affects="NONE",
    )
    storage_cache_scheme: str = setting(
        "NONE",
        "Images are read where they are.",
        options=("NONE", "AS-IS", "JPEG/75", "JPEG/95", "PNG", "TIFF"),
        unused=True,
    )
    enable_noisy_label_detection: bool = setting(False, "Labels are not ranked.", unused=True)


@dataclass(frozen=True)
class FewLabelsBackend(BackendParameters):
    """For the families that have a labeller."""

    train_type: str = setting(
        INCREMENTAL,
        "Semisupervised also learns from unlabelled images. Selfsupervised adapts the backbone to them alone.",
        options=(INCREMENTAL, SEMI_SUPERVISED, SELF_SUPERVISED),
    )
    keep_old_classes: str = setting(
        "Auto",
        "A starting model's classes stay where the data lacks them, unless this is Never.",
        options=("Auto", "Always", "Never"),
    )
    unlabeled_per_round: int = setting(
        2000, "The most unlabelled images that the model labels at a time.", low=1, high=20_000
    )
    enable_noisy_label_detection: bool = setting(False, "List the training labels that are most likely wrong.")


@dataclass(frozen=True)
class TaskParameters:
    """A family subclasses this, and redeclares the groups that it extends."""

    # Inherited parameters that the family does not offer. Stored models and settings that hold them still open.
    without_effect: ClassVar[tuple[str, ...]] = ()

    model: ModelParameters = group(ModelParameters, "The network.")
    learning_parameters: LearningParameters = group(LearningParameters, "How the model is trained.")
    augmentation: AugmentationParameters = group(AugmentationParameters, "How training images are varied.")
    algo_backend: BackendParameters = group(BackendParameters, "The kind of training, and its memory.")
    pot_parameters: QuantizationParameters = group(QuantizationParameters, "How the INT8 model is made.")
    nncf_optimization: OptimizationLimits = group(OptimizationLimits, "What the INT8 model may lose.")


_FOR_ANY_METHOD = (
    *("batch_size", "input_size", "val_fraction", "evaluate_on_train", "time_budget"),
    *("gpu_memory_fraction", "num_workers", "auto_num_workers"),
)
# The `without_effect` of a method that learns in one pass, without gradients.
GRADIENT_PARAMETERS = (
    *(f"learning_parameters.{each.name}" for each in fields(LearningParameters) if each.name not in _FOR_ANY_METHOD),
    *(f"augmentation.{each.name}" for each in fields(AugmentationParameters)),
    *("model.trainable_fraction", "nncf_optimization.max_epochs", "nncf_optimization.learning_rate_factor"),
)
