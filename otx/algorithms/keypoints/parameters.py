"""The parameters of keypoint detection. Nothing here imports torch."""

from dataclasses import dataclass

from otx.algorithms.detection.parameters import DetectorParameters, ObjectAugmentation
from otx.api.parameters import group, setting


@dataclass(frozen=True)
class KeypointAugmentation(ObjectAugmentation):
    max_rotation: float = setting(
        10.0, "The largest random turn, in degrees.", low=0, high=180, turns_off="augmentation.adaptive_rotation"
    )
    adaptive_rotation: bool = setting(True, "Turn images by any angle if their objects face every way.")


@dataclass(frozen=True)
class KeypointParameters(DetectorParameters):
    augmentation: KeypointAugmentation = group(
        KeypointAugmentation, "How training images are varied. Flips need points that are known as left and right."
    )
