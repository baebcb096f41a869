"""A feature pyramid from a plain vision transformer, whose maps are all too coarse for small objects and for edges."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.common.backbones import Backbone, resize_maps
from otx.algorithms.detection.network import conv_norm
from otx.algorithms.parameters import ModelParameters

_TOKEN_STRIDE = 16
_BLOCKS = (-10, -7, -4, -1)
_FINE_WIDTH = 24


class TokensAndPixels(Backbone):
    """Gives the image itself, and then four blocks' tokens. Whatever its patch, a token stands for 16 pixels."""

    def __init__(self, settings: ModelParameters, input_size: Sequence[int], pretrained: bool, patch: int) -> None:
        self.size = [patch * math.ceil(side / _TOKEN_STRIDE) for side in input_size]
        super().__init__(settings, self.size, pretrained, _BLOCKS)

    def forward(self, image: Tensor) -> list[Tensor]:
        return [(image - self.mean) / self.deviation, *super().forward(resize_maps(image, self.size))]


class TransformerPyramid(nn.Module):
    """A small convolutional branch on the pixels supplies strides 4 and 8, and the tokens supply 8, 16 and 32."""

    def __init__(self, token_widths: Sequence[int], width: int, stages: Sequence[int]) -> None:
        super().__init__()
        self.stages = stages
        self.channels = [(_FINE_WIDTH, width, sum(token_widths[-3:]), token_widths[-1])[stage] for stage in stages]
        self.finest = nn.Sequential(
            conv_norm(3, _FINE_WIDTH, 5, stride=4),
            nn.ReLU(),
            conv_norm(_FINE_WIDTH, _FINE_WIDTH, 3),
            nn.ReLU(),
        )
        self.fine = nn.Sequential(conv_norm(_FINE_WIDTH, width, 3, stride=2), nn.ReLU(), conv_norm(width, width, 3))
        # Early tokens still know what lies where within their patch.
        self.quarters = nn.Sequential(
            nn.Conv2d(sum(token_widths[:2]), 4 * width, 1, bias=False), nn.PixelShuffle(2), nn.BatchNorm2d(width)
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        pixels, *tokens = maps
        finest = self.finest(pixels)
        fine = self.fine(finest)
        fine = fine + resize_maps(self.quarters(torch.cat(tokens[:2], dim=1)), fine.shape[2:])
        levels = [finest, fine, torch.cat(tokens[-3:], dim=1), functional.avg_pool2d(tokens[-1], 2, ceil_mode=True)]
        return [levels[stage] for stage in self.stages]
