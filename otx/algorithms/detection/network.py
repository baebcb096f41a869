"""The feature pyramid and the dense head of the anchor-free detector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIDES = (4, 8, 16, 32)  # those of a convolutional backbone's last stages

_CELLS_ACROSS_SMALL = 2  # the finest level gives a small object about this many cells a side
_LARGE_SIDE = 160  # input pixels; beyond this, an object needs the last stage's field of view
_PRIOR_SCORE = 0.01


def choose_strides(object_sides: Sequence[float], adaptive_depth: bool) -> list[int]:
    """Fine levels cost the most and the last stage holds most weights, so each is used only if objects need it."""
    small, large = object_sides
    finest = 8 if small >= 8 * _CELLS_ACROSS_SMALL else 4
    coarsest = 16 if adaptive_depth and large <= _LARGE_SIDE else 32
    return [stride for stride in STRIDES if finest <= stride <= coarsest]


class Grid(nn.Module):
    """The cells of all pyramid levels, numbered from fine to coarse and row by row."""

    centres: Tensor  # cells x 2: x and y in input pixels
    strides: Tensor  # cells x 1
    limits: Tensor  # levels x 1 x 2: the columns and rows
    sides: Tensor  # the input's width and height

    def __init__(self, input_size: Sequence[int], strides: Sequence[int]) -> None:
        super().__init__()
        self.input_size = height, width = input_size
        self.shapes = [(math.ceil(height / stride), math.ceil(width / stride)) for stride in strides]
        centres = [
            torch.cartesian_prod(
                (torch.arange(rows) + 0.5) * height / rows, (torch.arange(columns) + 0.5) * width / columns
            )
            for rows, columns in self.shapes
        ]
        sizes = torch.cat(
            [torch.full((len(level), 1), float(stride)) for level, stride in zip(centres, strides, strict=True)]
        )
        self.register_buffer("centres", torch.cat(centres).flip(1), persistent=False)
        self.register_buffer("strides", sizes, persistent=False)
        self.register_buffer("limits", torch.tensor(self.shapes).flip(1)[:, None], persistent=False)
        self.register_buffer("sides", torch.tensor([width, height]), persistent=False)

    def around(self, points: Tensor, reach: int) -> tuple[Tensor, Tensor]:
        """For each point, the square of cells around it on every level, and which of them exist."""
        steps = torch.arange(-reach, reach + 1, device=points.device)
        own = (points[:, None, None] * self.limits / self.sides).long().clamp(min=0).minimum(self.limits - 1)
        places = own + torch.cartesian_prod(steps, steps)  # points x levels x square x 2
        exist = ((places >= 0) & (places < self.limits)).all(dim=3)
        counts = self.limits.prod(dim=2)
        cells = counts.cumsum(0) - counts + places[..., 1] * self.limits[..., 0] + places[..., 0]
        return (cells * exist).flatten(1), exist.flatten(1)


@dataclass(frozen=True)
class Dense:
    """The head's maps, one for each pyramid level."""

    logits: list[Tensor]
    codes: list[Tensor]  # what a Geometry turns into shapes
    features: list[Tensor]
    detail: Tensor  # the finest level of the pyramid, before the head


def by_cell(levels: Sequence[Tensor]) -> Tensor:
    """Batch x cells x channels."""
    return torch.cat([level.flatten(2).transpose(1, 2) for level in levels], dim=1).float()


class Head(nn.Module):
    """A top-down pyramid, then convolutions that all levels share, each level with its own normalization.

    Layers are named by stride, so that weights carry over to a model that has other levels.
    """

    def __init__(self, channels: dict[int, int], width: int, depth: int, classes: int, code_size: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleDict({str(stride): conv_norm(count, width, 1) for stride, count in channels.items()})
        self.blends = nn.ModuleDict({str(stride): conv_norm(width, width, 3) for stride in channels})
        self.tower = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(depth))
        self.norms = nn.ModuleDict(
            {str(stride): nn.ModuleList(nn.BatchNorm2d(width) for _ in range(depth)) for stride in channels}
        )
        self.classifier = nn.Conv2d(width, classes, 1)
        self.regressor = nn.Conv2d(width, code_size, 1)
        for layer, bias in ((self.classifier, math.log(_PRIOR_SCORE / (1 - _PRIOR_SCORE))), (self.regressor, 0)):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.bias, bias)

    def forward(self, maps: Sequence[Tensor], shapes: Sequence[tuple[int, int]]) -> Dense:
        features: list[Tensor] = []
        above = None
        for name, level, shape in reversed(list(zip(self.laterals, maps[-len(shapes) :], shapes, strict=True))):
            merged = self.laterals[name](level)
            if merged.shape[2:] != shape:  # a plain transformer's maps all have one stride
                merged = functional.interpolate(merged, shape, mode="bilinear")
            if above is not None:
                merged = merged + functional.interpolate(above, shape, mode="nearest")
            above = hidden = self.blends[name](merged).relu()
            for convolution, norm in zip(self.tower, self.norms[name].children(), strict=True):
                hidden = norm(convolution(hidden)).relu()
            features.insert(0, hidden)
        assert above is not None
        return Dense(list(map(self.classifier, features)), list(map(self.regressor, features)), features, above)


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))
