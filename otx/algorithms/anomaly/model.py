"""What the anomaly methods share: examples of good images, and the way from distances to a smooth map."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.anomaly.parameters import AnomalyParameters
from otx.algorithms.anomaly.region import region_mask
from otx.algorithms.augment import load_whole_image
from otx.algorithms.common.backbones import Backbone, resize_maps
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
        return SmoothMap(self.pipeline.input_size, area, self.pipeline.region)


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

    def __init__(self, size: Sequence[int], score_area: float, region: str) -> None:
        super().__init__()
        self.size, self.region = size, region
        self.coarse_size = [side // _BLUR_STRIDE for side in size]
        self.scored_cells = math.ceil(score_area * float(keep_region(torch.ones(self.coarse_size), region).sum()))

    def forward(self, distances: Tensor) -> Tensor:
        smooth = self._blur(distances)
        if self.scored_cells > 1:
            smooth = smooth.minimum(self._average_top(smooth).view(-1, 1, 1, 1))
        return keep_region(resize_maps(smooth, self.size), self.region)

    def score(self, distances: Tensor) -> Tensor:
        """The peak alone, for each of a batch."""
        return self._average_top(self._blur(distances))

    def _blur(self, maps: Tensor) -> Tensor:
        bell = torch.exp(-torch.arange(-_BLUR_REACH, _BLUR_REACH + 1, device=maps.device).float().square() / 2)
        kernel = (bell[:, None] * bell / bell.sum().square())[None, None]
        padded = functional.pad(resize_maps(maps, self.coarse_size), [_BLUR_REACH] * 4, "replicate")
        return functional.conv2d(padded, kernel)

    def _average_top(self, smooth: Tensor) -> Tensor:
        return keep_region(smooth, self.region).flatten(1).topk(max(1, self.scored_cells), dim=1).values.mean(dim=1)


class FrozenBackbone(Backbone):
    """Evens out the exposure, and gives the maps of the image's tiles side by side. So exports tile by themselves."""

    def __init__(
        self, blueprint: Blueprint[Settings], stages: Sequence[int] = STAGES, blocks: Sequence[int] = BLOCKS
    ) -> None:
        pipeline = blueprint.pipeline
        self.tile_size = [side // count for side, count in zip(pipeline.input_size, pipeline.tiles, strict=True)]
        self.tiles, self.exposure, self._remembered = (1, 1), 0.0, dict[bytes, list[Tensor]]()  # the base tries a tile
        super().__init__(blueprint.settings.model, self.tile_size, blueprint.pretrained, stages, blocks)
        self.tiles, self.exposure, self.black = pipeline.tiles, pipeline.exposure, pipeline.black
        self.region, self.keeps_statistics = pipeline.learned_region, True
        self.requires_grad_(False)

    def remember(self, images: Tensor, maps: list[Tensor], rows: Iterable[int]) -> None:
        """Training keeps the maps of images that fitting, validation and the summary for novelty all read."""
        for row in rows:
            self._remembered[_as_bytes(images[row])] = [level[[row]].cpu() for level in maps]

    def forward(self, image: Tensor) -> list[Tensor]:
        known = [self._remembered.get(_as_bytes(one)) for one in image] if self._remembered else []
        if not any(known):
            return self._extract(image)
        maps = [found or self._extract(one[None]) for found, one in zip(known, image, strict=True)]
        return [torch.cat([part.to(image) for part in level]) for level in zip(*maps, strict=True)]

    def _extract(self, image: Tensor) -> list[Tensor]:
        if self.exposure:
            light = average_region(image, self.region).mean(dim=1, keepdim=True) - self.black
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


def _as_bytes(image: Tensor) -> bytes:
    return image.byte().cpu().numpy().tobytes()


def keep_region(maps: Tensor, region: str) -> Tensor:
    return maps * maps.new_tensor(region_mask(region, int(maps.shape[-2]), int(maps.shape[-1]))) if region else maps


def average_region(maps: Tensor, region: str) -> Tensor:
    """Each channel's mean in the region, as a map of one cell."""
    mean = keep_region(maps, region).mean(dim=(2, 3), keepdim=True)
    return mean / float(region_mask(region, *map(int, maps.shape[2:])).mean()) if region else mean


def patches(maps: Sequence[Tensor], pooled: bool = True) -> list[Tensor]:
    """The maps on the grid of the finest. If `pooled`, each place is averaged with its neighbours."""
    if pooled:
        maps = [functional.avg_pool2d(level, 3, 1, 1, count_include_pad=False) for level in maps]
    return [maps[0], *(resize_maps(level, maps[0].shape[2:]) for level in maps[1:])]


def directions(levels: Sequence[Tensor]) -> Tensor:
    """The levels joined at a length of 1, since the length mostly follows the local contrast and so the lighting."""
    return torch.cat([unit(level) for level in levels], dim=1) / len(levels) ** 0.5


def unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(dim=1, keepdim=True) + 1e-6).rsqrt()
