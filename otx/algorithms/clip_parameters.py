"""The parameters that both action tasks add to their family's. Nothing here imports torch."""

from dataclasses import dataclass

from otx.algorithms.parameters import ModelParameters
from otx.api.parameters import setting

VIDEO_NETWORKS = ("r2plus1d_18", "mc3_18", "r3d_18")


@dataclass(frozen=True)
class ClipModelParameters(ModelParameters):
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
