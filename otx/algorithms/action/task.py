"""The classifier and the detector, on what a clip shows and on how that moves.

They extend the models for still images, since only the backbone's input differs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import Conv2dNormActivation

from otx.algorithms.action.backbones import MOTION_WIDTH, ClipBackbone, MotionHead, build_clip_backbone
from otx.algorithms.action.parameters import ActionClassificationParameters, ActionDetectionParameters
from otx.algorithms.classification.network import ClassifierGraph, Head
from otx.algorithms.classification.task import MEMORY_KEY, Classifier
from otx.algorithms.common.backbones import resize_maps
from otx.algorithms.detection.model import Detector
from otx.algorithms.task import OTXTask
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.learner import Blueprint

_STAGES = (-2, -1)
_APPEARANCE_DROPOUT = 0.5  # the scenery is quickly learned by heart; without it, the motion has to tell


class ActionClassifier(Classifier[ActionClassificationParameters]):
    backbone: "PooledClip"

    def __init__(self, blueprint: Blueprint[ActionClassificationParameters]) -> None:
        super().__init__(blueprint)
        body = build_clip_backbone(blueprint.settings.model, self.pipeline.input_size, blueprint.pretrained, _STAGES)
        self.backbone = PooledClip(body)
        self.head = Head(2 * sum(body.channels), len(self.pipeline.labels))
        self.motion_head = MotionClassifier(body.motion_steps, len(self.pipeline.labels)) if body.motion_steps else None

    def logits(self, features: list[Tensor]) -> Tensor:
        logits = super().logits(features)
        if self.motion_head is None:
            return logits
        kept = functional.dropout(logits.new_ones(len(logits), 1), _APPEARANCE_DROPOUT, self.training)
        return logits * kept.clamp(max=1) + self.motion_head(features[1])[0]

    def load_state_dict(self, state_dict: Mapping[str, object], strict: bool = True, assign: bool = False) -> Any:
        """Action models of format version 1 also stored a feature memory, which nothing reads."""
        weights = {name: value for name, value in state_dict.items() if name != MEMORY_KEY}
        return super().load_state_dict(weights, strict, assign)

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        heads = ActionOutputs(self.head, self.motion_head) if self.motion_head else self.head
        return {MAIN_GRAPH: ClassifierGraph(self.backbone, heads, self.pipeline.logit_labels, with_features)}


class PooledClip(nn.Module):
    """Gives a vector of the mean appearance and of how it changes from the first half to the second, and the motion."""

    def __init__(self, body: ClipBackbone) -> None:
        super().__init__()
        self.body = body

    def forward(self, clip: Tensor) -> list[Tensor]:
        return self.maps_and_features(clip[:, None])[1]

    def maps_and_features(self, image: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        maps, count = self.body(image[:, 0]), len(self.body.channels)
        levels = [level.mean(dim=(3, 4)) for level in maps[:count]]
        halves = [(int(level.shape[1]) + 1) // 2 for level in levels]
        changes = [each[:, -half:].mean(1) - each[:, :half].mean(1) for each, half in zip(levels, halves, strict=True)]
        vector = torch.cat([level.mean(1) for level in levels] + changes, dim=1)
        return [level.mean(1) for level in maps[:count]], [vector, *maps[count:]]


class MotionClassifier(nn.Module):
    def __init__(self, steps: int, labels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(MotionHead(steps), Conv2dNormActivation(MOTION_WIDTH, MOTION_WIDTH, stride=2))
        self.linear = nn.Linear(2 * MOTION_WIDTH, labels)

    def forward(self, motion: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the map that they are pooled from. The maximum finds one small thing that moves."""
        hidden = self.layers(motion)
        return self.linear(torch.cat([hidden.mean((2, 3)), hidden.amax((2, 3))], dim=1)), hidden


class ActionOutputs(nn.Module):
    def __init__(self, head: Head, motion_head: MotionClassifier) -> None:
        super().__init__()
        self.head, self.motion_head = head, motion_head

    def forward(self, vector: Tensor, motion: Tensor, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        outputs = self.head(vector, maps)
        logits, hidden = self.motion_head(motion)
        outputs["logits"] = outputs["logits"] + logits
        if maps:
            of_mean, of_peak = self.motion_head.linear.weight.chunk(2, dim=1)
            shares = functional.conv2d(hidden, (of_mean + of_peak)[..., None, None])
            outputs["saliency_map"] = outputs["saliency_map"] + resize_maps(shares, maps[0].shape[2:])
        return outputs


class ActionDetector(Detector[ActionDetectionParameters]):
    def build_backbone(self, blueprint: Blueprint[ActionDetectionParameters], stages: Sequence[int]) -> list[int]:
        body = build_clip_backbone(self.settings.model, self.pipeline.input_size, blueprint.pretrained, stages)
        self.backbone, self.neck = KeyFrame(body), WithMotion(body.motion_steps) if body.motion_steps else nn.Identity()
        return [count + MOTION_WIDTH * bool(body.motion_steps) for count in body.channels]


class KeyFrame(nn.Module):
    def __init__(self, body: ClipBackbone) -> None:
        super().__init__()
        self.body = body

    def forward(self, clip: Tensor) -> list[Tensor]:
        maps, count = self.body(clip[:, 0] if clip.ndim == 6 else clip), len(self.body.channels)  # 6 in a graph
        return [level[:, int(level.shape[1]) // 2] for level in maps[:count]] + maps[count:]


class WithMotion(nn.Module):
    """Appends what the motion head finds to each of the key frame's maps."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.motion_head = MotionHead(steps)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        motion = self.motion_head(maps[-1])
        return [torch.cat([level, resize_maps(motion, level.shape[2:])], dim=1) for level in maps[:-1]]


class ActionClassificationTask(OTXTask):
    build_learner = ActionClassifier


class ActionDetectionTask(OTXTask):
    build_learner = ActionDetector
