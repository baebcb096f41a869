"""The options of an export. They are checked before any model is loaded."""

from dataclasses import dataclass

from otx.api.errors import InputError, choices_hint

EXPORT_TYPES = ("openvino", "onnx")
OPSETS = range(14, 21)
DEFAULT_OPSET = 18


@dataclass(frozen=True)
class ExportOptions:
    """How to export a model.

    Attributes:
        export_type: "openvino" or "onnx".
        half_precision: Store the weights as FP16. Inputs and outputs stay FP32.
        dump_features: Add the outputs `feature_vector` and `saliency_map`, where the task has them.
        opset: The ONNX opset. One below 18 selects torch's deprecated TorchScript exporter, for OpenVINO too.
    """

    export_type: str = "openvino"
    half_precision: bool = False
    dump_features: bool = False
    opset: int = DEFAULT_OPSET

    def __post_init__(self) -> None:
        if self.export_type not in EXPORT_TYPES:
            raise InputError(
                f"There is no export type '{self.export_type}'. {choices_hint(self.export_type, EXPORT_TYPES)}"
            )
        if self.opset not in OPSETS:
            raise InputError(f"--opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {self.opset}.")
