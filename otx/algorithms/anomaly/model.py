"""What the anomaly methods share: examples of good images, and the way from distances to a smooth map."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.anomaly.parameters import AnomalyParameters
from otx.algorithms.anomaly.region import region_mask
from otx.algorithms.augment import load_whole_image
from otx.algorithms.common.backbones import Backbone
from otx.runtime.items import Item
from otx.runtime.novelty import EMBEDDING
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.learner import Blueprint, Example, Learner, Stream

Settings = TypeVar("Settings", bound=AnomalyParameters)

# The last layers are specialised to their pretraining's classes, and see too coarsely for small defects.
STAGES, BLOCKS = (-3, -2), (-7, -4)
_BLUR_STRIDE, _BLUR_REACH = 4, 3  # a Gaussian of 4 input pixels
_MOST_GAIN = 2.0  # an image that is darker or brighter still is no matter of exposure


class AnomalyLearner(Learner[Settings]):
    """`extractor` gives feature maps, and `scorer` turns them into a map of distances from the normal."""

    extractor: nn.Module
    scorer: nn.Module

    def __init__(self, blueprint: Blueprint[Settings]) -> None:
        super().__init__()
        self.settings, self.pipeline = blueprint.settings, blueprint.pipeline

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        def example(index: int, random: np.random.Generator | None) -> Example:
            return {"image": load_whole_image(self.pipeline, items[index], self.settings.augmentation, random)}

        return {"good": Stream(len(items), example)}

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        """Model API allows no further output, so the feature vector is always hidden. The map is its own saliency."""
        return {MAIN_GRAPH: AnomalyGraph(self.extractor, self.scorer, self.smooth_map())}

    def smooth_map(self) -> "SmoothMap":
        """Built anew each time, since a trained model can be given another region."""
        area = self.settings.model.score_area / math.prod(self.pipeline.tiles)
        smooth = SmoothMap(self.pipeline.input_size, area, self.pipeline.region)
        return smooth.to(next(self.extractor.parameters()).device)


class AnomalyGraph(nn.Module):
    def __init__(self, extractor: nn.Module, scorer: nn.Module, decode: "SmoothMap") -> None:
        super().__init__()
        self.extractor, self.scorer, self.decode = extractor, scorer, decode
        self.float_layers = ("decode", *getattr(scorer, "float_parts", ["scorer"]))

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        maps = self.extractor(image)
        vector = torch.cat([level.mean((2, 3)) for level in maps], dim=1)
        return {"anomaly_map": self.draw_map(image, maps), EMBEDDING: vector}

    def draw_map(self, image: Tensor, maps: list[Tensor]) -> Tensor:
        return self.decode(self.scorer(maps))


class SmoothMap(nn.Module):
    """From the patches' distances to a map of the input's size, whose peak is the image's score.

    Model API takes the peak, so a score that is the mean of the highest values cuts the map off at that mean.
    """

    region: Tensor | None
    coarse_region: Tensor | None

    def __init__(self, size: Sequence[int], score_area: float, region: str) -> None:
        super().__init__()
        self.size = [int(side) for side in size]
        self.coarse_size = [side // _BLUR_STRIDE for side in self.size]
        for name, shape in {"region": self.size, "coarse_region": self.coarse_size}.items():
            self.register_buffer(name, torch.from_numpy(region_mask(region, *shape)) if region else None)
        cells = math.prod(self.coarse_size) if self.coarse_region is None else float(self.coarse_region.sum())
        self.scored_cells = math.ceil(score_area * cells)

    def forward(self, distances: Tensor) -> Tensor:
        smooth = blurred(resampled(distances, self.coarse_size))
        if self.scored_cells > 1:
            smooth = smooth.minimum(self._average_top(smooth).view(-1, 1, 1, 1))
        whole = resampled(smooth, self.size)
        return whole if self.region is None else whole * self.region

    def score(self, distances: Tensor) -> Tensor:
        """The peak alone, for each of a batch."""
        return self._average_top(blurred(resampled(distances, self.coarse_size)))

    def _average_top(self, smooth: Tensor) -> Tensor:
        counted = smooth if self.coarse_region is None else smooth * self.coarse_region
        return counted.flatten(1).topk(max(1, self.scored_cells), dim=1).values.mean(dim=1)


class RegionMean(nn.Module):
    """Each channel's mean over a region, as a map of one cell."""

    inside: Tensor | None

    def __init__(self, region: str) -> None:
        super().__init__()
        inside = torch.from_numpy(region_mask(region, 32, 32))[None, None] if region else None
        self.register_buffer("inside", inside, persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        if self.inside is None:
            return maps.mean(dim=(2, 3), keepdim=True)
        weights = resampled(self.inside, [int(side) for side in maps.shape[2:]]) + 1e-6
        return (maps * weights).sum(dim=(2, 3), keepdim=True) / weights.sum()


class TiledBackbone(Backbone):
    """Evens out the exposure, and gives the maps of the image's tiles side by side. So exports tile by themselves."""

    tiles: Sequence[int] = (1, 1)
    exposure = black = 0.0

    def __init__(self, blueprint: Blueprint[Settings], blocks: Sequence[int]) -> None:
        pipeline = blueprint.pipeline
        self.tile_size = [side // count for side, count in zip(pipeline.input_size, pipeline.tiles, strict=True)]
        super().__init__(blueprint.settings.model, self.tile_size, blueprint.pretrained, STAGES, blocks)
        self.tiles, self.exposure, self.black = pipeline.tiles, pipeline.exposure, pipeline.black
        self.average, self.keeps_statistics = RegionMean(pipeline.learned_region), True
        self.requires_grad_(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        if self.exposure:
            light = self.average(image).mean(dim=1, keepdim=True) - self.black
            gain = (max(self.exposure - self.black, 1) / light.clamp(min=1)).clamp(1 / _MOST_GAIN, _MOST_GAIN)
            image = (image - self.black) * gain + self.black
        if math.prod(self.tiles) == 1:
            return super().forward(image)
        (rows, columns), (height, width) = self.tiles, self.tile_size
        tiles = image.reshape(-1, 3, rows, height, columns, width).permute(0, 2, 4, 1, 3, 5)
        return [self._stitch(level) for level in super().forward(tiles.reshape(-1, 3, height, width))]

    def _stitch(self, level: Tensor) -> Tensor:
        (rows, columns), (channels, height, width) = self.tiles, map(int, level.shape[1:])
        grid = level.reshape(-1, rows, columns, channels, height, width).permute(0, 3, 1, 4, 2, 5)
        return grid.reshape(-1, channels, rows * height, columns * width)


def blurred(maps: Tensor) -> Tensor:
    offsets = torch.arange(-_BLUR_REACH, _BLUR_REACH + 1, device=maps.device).float()
    bell = torch.exp(-offsets.square() / 2)
    kernel = (bell[:, None] * bell / bell.sum().square())[None, None]
    return functional.conv2d(functional.pad(maps, [_BLUR_REACH] * 4, "replicate"), kernel)


def frozen_backbone(blueprint: Blueprint[Settings], stages: Sequence[int] = STAGES) -> Backbone:
    backbone = Backbone(blueprint.settings.model, blueprint.pipeline.input_size, blueprint.pretrained, stages, BLOCKS)
    backbone.keeps_statistics = True
    return backbone.requires_grad_(False)


def patches(maps: Sequence[Tensor], pooled: bool = True) -> list[Tensor]:
    """The maps on the grid of the finest. If `pooled`, each place is averaged with its neighbours."""
    size = [int(side) for side in maps[0].shape[2:]]
    if pooled:
        maps = [functional.avg_pool2d(level, 3, 1, 1, count_include_pad=False) for level in maps]
    return [maps[0], *(resampled(level, size) for level in maps[1:])]


def directions(levels: Sequence[Tensor]) -> Tensor:
    """The levels joined at a length of 1, since the length mostly follows the local contrast and so the lighting."""
    return torch.cat([unit(level) for level in levels], dim=1) / len(levels) ** 0.5


def unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(dim=1, keepdim=True) + 1e-6).rsqrt()


def resampled(maps: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(maps, list(size), mode="bilinear")
