"""The parameters of both action tasks. Nothing here imports torch."""

from dataclasses import dataclass
from typing import ClassVar

from otx.algorithms.classification import parameters as classification
from otx.algorithms.detection import parameters as detection
from otx.algorithms.parameters import BackendParameters, ModelParameters
from otx.api.parameters import group, setting

VIDEO_NETWORKS = ("r2plus1d_18", "mc3_18", "r3d_18")


@dataclass(frozen=True)
class ClipModelParameters(ModelParameters):
    other_backbones: ClassVar[tuple[str, ...]] = VIDEO_NETWORKS  # beside timm's

    backbone: str = setting(
        "resnet18.a1_in1k",
        f"A timm model or DINOv2, which sees each frame, or a video network: {', '.join(VIDEO_NETWORKS)}.",
        affects="ARCHITECTURE",
    )
    clip_length: int = setting(8, "How many frames the network sees at once.", low=2, high=64, affects="ARCHITECTURE")
    frame_step: int = setting(
        0, "The network sees every n-th frame; 0 lets the task choose.", low=0, high=1000, affects="ARCHITECTURE"
    )


@dataclass(frozen=True)
class Windows:
    window_step: int = setting(
        0,
        "Frames from one prediction on a video to the next; 0 for a window's length.",
        low=0,
        high=100_000,
        affects="INFERENCE",
    )


@dataclass(frozen=True)
class ClassificationPostprocessing(Windows, classification.Postprocessing):
    pass


@dataclass(frozen=True)
class ActionClassificationParameters(classification.ClassificationParameters):
    model: ClipModelParameters = group(ClipModelParameters, "The network.")
    algo_backend: BackendParameters = group(BackendParameters, "The kind of training, and its memory.")
    postprocessing: ClassificationPostprocessing = group(ClassificationPostprocessing, "From scores to labels.")


@dataclass(frozen=True)
class ActionModelParameters(ClipModelParameters, detection.DetectorModelParameters):
    pass


@dataclass(frozen=True)
class DetectionPostprocessing(Windows, detection.Postprocessing):
    pass


@dataclass(frozen=True)
class ActionDetectionParameters(detection.DetectorParameters):
    model: ActionModelParameters = group(ActionModelParameters, "The network.")
    algo_backend: BackendParameters = group(BackendParameters, "The kind of training, and its memory.")
    postprocessing: DetectionPostprocessing = group(DetectionPostprocessing, "Which candidates are reported.")
