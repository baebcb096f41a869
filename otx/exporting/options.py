"""The options of an export. They are checked before any model is loaded."""

from dataclasses import dataclass

from otx.api.errors import InputError
from otx.api.parameters import setting

OPSETS = range(14, 21)
DEFAULT_OPSET = FIRST_DYNAMO_OPSET = 18


@dataclass(frozen=True)
class ExportOptions:
    export_type: str = "openvino"  # the name of a format
    half_precision: bool = False  # stores the weights as FP16; inputs and outputs stay FP32
    dump_features: bool = False  # adds the outputs `feature_vector` and `saliency_map`, where the task has them
    opset: int = DEFAULT_OPSET  # one below 18 selects torch's deprecated TorchScript exporter, for OpenVINO too

    def __post_init__(self) -> None:
        if self.opset not in OPSETS:
            raise InputError(f"--opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {self.opset}.")


@dataclass(frozen=True)
class QuantizationParameters:
    preset: str = setting(
        "Performance", "Mixed allows asymmetric activations.", options=("Performance", "Mixed"), affects="NONE"
    )
    stat_subset_size: int = setting(100, "The most images that calibrate INT8.", low=1, high=1000, affects="NONE")
    clip_activations: bool = setting(
        True,
        "INT8 covers a typical image's activations. Off, it covers those of all that calibrate it.",
        affects="NONE",
    )
    stat_requests_number: int = setting(0, "OpenVINO chooses this.", low=0, high=200, unused=True)


@dataclass(frozen=True)
class OptimizationLimits:
    maximal_accuracy_degradation: float = setting(
        1.0,
        "How far INT8 may lower the main metric, in points out of 100.",
        low=0,
        high=100,
        affects="NONE",
        turns_off="nncf_optimization.allow_one_image",
    )
    allow_one_image: bool = setting(
        True, "Raise that limit to the share of one validation image, unless it is stated.", affects="NONE"
    )
    max_epochs: int = setting(
        5, "The most epochs of quantization-aware training; 0 for none.", low=0, high=1000, affects="NONE"
    )
    learning_rate_factor: float = setting(
        0.5, "Its learning rate, as a multiple of fine-tuning's.", low=1e-4, high=100, affects="NONE"
    )
    enable_quantization: bool = setting(True, "Optimizing always quantizes.", unused=True)
    enable_pruning: bool = setting(False, "There is no pruning.", unused=True)
    pruning_supported: bool = setting(False, "There is no pruning.", unused=True)
