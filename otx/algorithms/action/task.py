"""The classifier and the detector, on what a clip shows and on how that moves.

They extend the models for still images, since only the backbone's input differs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.action.backbones import MOTION_WIDTH, ClipBackbone, MotionHead, build_clip_backbone, convolution
from otx.algorithms.action.parameters import ActionClassificationParameters, ActionDetectionParameters
from otx.algorithms.classification.network import Head
from otx.algorithms.classification.task import MEMORY_KEY, Classifier
from otx.algorithms.common.backbones import resize_maps
from otx.algorithms.detection.model import Detector, DetectorGraph
from otx.algorithms.task import OTXTask
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.learner import Blueprint, Learner

_STAGES = (-2, -1)
_APPEARANCE_DROPOUT = 0.5  # the scenery is quickly learned by heart; without it, the motion has to tell


class ActionClassificationTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return ActionClassifier(blueprint)


class ActionDetectionTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return ActionDetector(blueprint)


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
        return {MAIN_GRAPH: ActionGraph(self, with_features)}


class PooledClip(nn.Module):
    """Gives a vector of the mean appearance and of how it changes from the first half to the second, and the motion."""

    def __init__(self, body: ClipBackbone) -> None:
        super().__init__()
        self.body = body

    def forward(self, clip: Tensor) -> list[Tensor]:
        return self.pool(self.body(clip))

    def pool(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = [level.mean(dim=(3, 4)) for level in maps[: len(self.body.channels)]]
        halves = [(int(level.shape[1]) + 1) // 2 for level in levels]
        changes = [
            level[:, -half:].mean(1) - level[:, :half].mean(1) for level, half in zip(levels, halves, strict=True)
        ]
        return [torch.cat([level.mean(1) for level in levels] + changes, dim=1), *maps[len(levels) :]]


class MotionClassifier(nn.Module):
    def __init__(self, steps: int, labels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(MotionHead(steps), convolution(MOTION_WIDTH, MOTION_WIDTH, stride=2))
        self.linear = nn.Linear(2 * MOTION_WIDTH, labels)

    def forward(self, motion: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the map that they are pool from. The maximum finds one small thing that moves."""
        hidden = self.layers(motion)
        return self.linear(torch.cat([hidden.mean((2, 3)), hidden.amax((2, 3))], dim=1)), hidden


class ActionGraph(nn.Module):
    def __init__(self, learner: ActionClassifier, with_features: bool) -> None:
        super().__init__()
        self.backbone, self.with_features = learner.backbone, with_features
        self.decode = ActionOutputs(learner.head, learner.motion_head)
        self.logit_labels = learner.pipeline.logit_labels.tolist()

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        maps = self.backbone.body(image[:, 0])
        features = self.backbone.pool(maps)
        shown = [level.mean(1) for level in maps[: len(self.backbone.body.channels)]] if self.with_features else []
        outputs = {name: value[:, self.logit_labels] for name, value in self.decode(features, shown).items()}
        return outputs | {"feature_vector": features[0]} if self.with_features else outputs


class ActionOutputs(nn.Module):
    def __init__(self, head: Head, motion_head: MotionClassifier | None) -> None:
        super().__init__()
        self.head, self.motion_head = head, motion_head

    def forward(self, features: list[Tensor], maps: list[Tensor]) -> dict[str, Tensor]:
        outputs = self.head(features[0], maps)
        if self.motion_head is None:
            return outputs
        logits, hidden = self.motion_head(features[1])
        outputs["logits"] = outputs["logits"] + logits
        if maps:
            of_mean, of_peak = self.motion_head.linear.weight.chunk(2, dim=1)
            shares = functional.conv2d(hidden, (of_mean + of_peak)[..., None, None])
            outputs["saliency_map"] = outputs["saliency_map"] + resize_maps(shares, maps[0].shape[2:])
        return outputs


class ActionDetector(Detector[ActionDetectionParameters]):
    def build_backbone(self, blueprint: Blueprint[ActionDetectionParameters], stages: Sequence[int]) -> list[int]:
        body = build_clip_backbone(self.settings.model, self.pipeline.input_size, blueprint.pretrained, stages)
        self.backbone, self.neck = KeyFrame(body), WithMotion(body.motion_steps)
        return [count + MOTION_WIDTH * bool(body.motion_steps) for count in body.channels]

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        return {MAIN_GRAPH: ActionDetectorGraph(self, with_features)}


class KeyFrame(nn.Module):
    def __init__(self, body: ClipBackbone) -> None:
        super().__init__()
        self.body = body

    def forward(self, clip: Tensor) -> list[Tensor]:
        maps, count = self.body(clip), len(self.body.channels)
        return [level[:, int(level.shape[1]) // 2] for level in maps[:count]] + maps[count:]


class WithMotion(nn.Module):
    """Appends what the motion head finds to each of the key frame's maps."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.motion_head = MotionHead(steps) if steps else None

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        if self.motion_head is None:
            return maps
        motion = self.motion_head(maps[-1])
        return [torch.cat([level, resize_maps(motion, level.shape[2:])], dim=1) for level in maps[:-1]]


class ActionDetectorGraph(DetectorGraph):
    def forward(self, image: Tensor) -> dict[str, Tensor]:
        return super().forward(image[:, 0])
