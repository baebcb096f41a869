"""What can be chosen about an export. Checked before any model is loaded."""

from dataclasses import dataclass

from otx.api.errors import InputError, nearest_hint

EXPORT_TYPES = ("openvino", "onnx")
OPSETS = range(14, 21)
DEFAULT_OPSET = 17


@dataclass(frozen=True)
class ExportOptions:
    export_type: str = "openvino"
    half_precision: bool = False
    dump_features: bool = False
    opset: int = DEFAULT_OPSET

    def __post_init__(self) -> None:
        if self.export_type not in EXPORT_TYPES:
            raise InputError(
                f"There is no export type '{self.export_type}'. {nearest_hint(self.export_type, EXPORT_TYPES)}"
            )
        if self.opset not in OPSETS:
            raise InputError(f"--opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {self.opset}.")
