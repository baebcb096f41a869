"""Features of a clip, for both action tasks: from an image backbone with measured motion, or from a video network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import models, ops

from otx.algorithms.action.parameters import VIDEO_NETWORKS, ClipModelParameters
from otx.algorithms.common.backbones import Backbone, ClipBackbone
from otx.algorithms.common.pretrained import read_weights
from otx.api.errors import InputError

MOTION_WIDTH = 64
_REACH = 2  # cells that a patch is searched for, in each direction
_SHIFTS = (2 * _REACH + 1) ** 2
_STEP_WIDTH = 16
_MOTION_STAGE, _BLOCKS = -3, (-7, -4, -1)
_KINETICS_MEAN, _KINETICS_DEVIATION = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)


class FrameBackbone(ClipBackbone):
    """Motion is how alike each patch is to those around it in the next frame.

    That has no weights and does not depend on what moves, so a small head learns it from few clips.
    """

    def __init__(
        self, settings: ClipModelParameters, size: Sequence[int], pretrained: bool, stages: Sequence[int]
    ) -> None:
        super().__init__()
        self.body = Backbone(settings, size, pretrained, sorted({*stages, _MOTION_STAGE}), _BLOCKS)
        self.channels = self.body.channels[-len(stages) :]
        self.motion_steps = settings.clip_length - 1
        self._motion_level = int(self.body.strides[0] < 8 and len(self.body.strides) > 1)

    def forward(self, clip: Tensor) -> list[Tensor]:
        maps = self.body(clip.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last))
        maps = [level.reshape(-1, self.motion_steps + 1, *map(int, level.shape[1:])) for level in maps]
        return [*maps[-len(self.channels) :], _measure_motion(maps[self._motion_level])]


class VideoBackbone(ClipBackbone):
    """One of torchvision's video ResNets, pretrained on Kinetics-400."""

    def __init__(self, settings: ClipModelParameters, pretrained: bool, stages: Sequence[int]) -> None:
        super().__init__()
        network = models.get_model(settings.backbone)
        if pretrained and settings.pretrained:
            _load_kinetics_weights(network, settings)
        layers = [network.stem, network.layer1, network.layer2, network.layer3, network.layer4]
        for layer in layers[: len(layers) - round(len(layers) * settings.trainable_fraction)]:
            layer.requires_grad_(False)
        self.layers, self.keeps_statistics = nn.ModuleList(layers), settings.pretrained
        self.channels = [64, 128, 256, 512][-len(stages) :]
        self.mean = nn.Buffer(255 * torch.tensor(_KINETICS_MEAN).view(3, 1, 1, 1))
        self.deviation = nn.Buffer(255 * torch.tensor(_KINETICS_DEVIATION).view(3, 1, 1, 1))

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.keeps_statistics)  # BatchNorm is all that the mode changes

    def forward(self, clip: Tensor) -> list[Tensor]:
        maps = [(clip - self.mean) / self.deviation]
        for layer in self.layers:
            maps.append(layer(maps[-1]))
        return [level.transpose(1, 2) for level in maps[-len(self.channels) :]]


def build_clip_backbone(
    settings: ClipModelParameters, size: Sequence[int], pretrained: bool, stages: Sequence[int]
) -> ClipBackbone:
    if settings.backbone in VIDEO_NETWORKS:
        return VideoBackbone(settings, pretrained, stages)
    return FrameBackbone(settings, size, pretrained, stages)


class MotionHead(nn.Module):
    """Reads each step's motion with the same weights, then the steps together and in their order."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.each = ops.Conv2dNormActivation(_SHIFTS, _STEP_WIDTH)
        self.together = ops.Conv2dNormActivation(steps * _STEP_WIDTH, MOTION_WIDTH)

    def forward(self, motion: Tensor) -> Tensor:
        height, width = map(int, motion.shape[2:])
        each = self.each(motion.reshape(-1, _SHIFTS, height, width))
        return self.together(each.reshape(-1, self.steps * _STEP_WIDTH, height, width))


def _measure_motion(maps: Tensor) -> Tensor:
    """Batch x (steps x shifts) x h x w: the cosine to the next frame's neighbours, less that to the frame's own.

    The difference is 0 wherever nothing moves, whatever the texture there.
    """
    steps, channels, height, width = int(maps.shape[1]) - 1, *map(int, maps.shape[2:])
    maps = maps.detach().float()
    maps = maps * (maps.square().sum(dim=2, keepdim=True) + 1e-6).rsqrt()
    now = maps[:, :-1].reshape(-1, channels, height, width)
    change = functional.pad((maps[:, 1:] - maps[:, :-1]).reshape(-1, channels, height, width), [_REACH] * 4)
    offsets = range(2 * _REACH + 1)
    shifts = [(now * change[:, :, y : y + height, x : x + width]).sum(dim=1) for y in offsets for x in offsets]
    return torch.stack(shifts, dim=1).reshape(-1, steps * _SHIFTS, height, width)


def _load_kinetics_weights(network: nn.Module, settings: ClipModelParameters) -> None:
    if settings.pretrained_weights:
        weights = read_weights(Path(settings.pretrained_weights))
    else:
        published = models.get_model_weights(settings.backbone)["KINETICS400_V1"]
        try:
            weights = published.get_state_dict(progress=False, check_hash=True, weights_only=True)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"The weights of '{settings.backbone}' are not on this machine and could not be downloaded. Copy "
                f"{published.url} and name it with `params --model.pretrained_weights FILE`."
            ) from error
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{settings.pretrained_weights}: these are not weights of '{settings.backbone}'. Name the matching file."
        ) from error
