"""What PatchCore and PaDiM share: a trained model takes more good images, and defects that it is to catch."""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeVar

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.anomaly.coreset import POOL_PATCHES, coreset
from otx.algorithms.anomaly.model import AnomalyLearner, SmoothMap, keep_region
from otx.algorithms.anomaly.parameters import OnePassParameters
from otx.algorithms.anomaly.thresholds import KNOWN_DEFECT_FACTOR
from otx.runtime.items import Item
from otx.training.learner import Batch, Blueprint, Example, Stream
from otx.training.ranks import Ranks

Settings = TypeVar("Settings", bound=OnePassParameters)

logger = logging.getLogger(__name__)

# These three are multiples of the image threshold.
_ACCEPTED_FROM = 0.6  # a good patch that is nearer than this is known well enough
_FIRST_LEVEL, _HIGHEST_LEVEL = 2.5, 20.0
_DEFECT_AREA, _FEWEST_DEFECT_PATCHES = 0.015, 4  # how much of a defective image is kept


class PatchScorer(nn.Module):
    """From feature maps to a map of distances, in which patches that resemble a known defect are raised."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.known_defects = KnownDefects(width)

    @abstractmethod
    def measure(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The patches as points, batch x patches x width, and their distances from the normal, in the same units."""

    @abstractmethod
    def accept(self, points: Tensor) -> None:
        """Count these points as normal from now on."""

    def forward(self, maps: list[Tensor]) -> Tensor:
        return on_grid(self.known_defects(*self.measure(maps)), maps)


class KnownDefects(nn.Module):
    points: Tensor
    levels: Tensor  # the distance that a copy of each is given

    def __init__(self, width: int) -> None:
        super().__init__()
        register_growing(self, "levels", points=torch.zeros(0, width))

    def forward(self, points: Tensor, distances: Tensor) -> Tensor:
        return raised(points, distances, self.points, self.levels) if len(self.points) else distances


class OnePassLearner(AnomalyLearner[Settings]):
    """Learns good images by `collect` and `fit`. With a starting model, the images are feedback.

    Then the good patches that the model finds strange are accepted one by one, so that a single false alarm is
    enough to end it. Of a defective image, the strangest patches are kept.
    """

    scorer: PatchScorer
    most_accepted: int  # in one round of feedback

    def __init__(self, blueprint: Blueprint[Settings]) -> None:
        super().__init__(blueprint)
        self._strange: list[Tensor] = []
        self._defects: list[tuple[list[Tensor], Tensor]] = []  # the feature maps and the mask of each

    @abstractmethod
    def collect(self, maps: list[Tensor], images: Tensor, positions: list[int]) -> None:
        """Take in a batch of good images, with their feature maps and their positions among the items."""

    @abstractmethod
    def fit(self, ranks: Ranks) -> None:
        """Update the scorer from what all ranks have collected."""

    def adopt(self, weights: Mapping[str, Tensor], labels: Sequence[str]) -> None:
        self.load_state_dict(weights)

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        images = super().streams(items)["good"]

        def example(index: int, random: np.random.Generator | None) -> Example:
            extra = {"defect": self._defect_mask(items[index]), "position": torch.tensor(index)}
            return images.example(index, random) | extra

        return {"images": Stream(len(items), example)}

    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        batch = batches["images"]
        maps, masks = self.extractor(batch["image"]), batch["defect"]
        good = [row for row, mask in enumerate(masks) if not mask.any()]
        self._defects += [([level[[row]] for level in maps], mask) for row, mask in enumerate(masks) if mask.any()]
        if good:
            maps = [level[good] for level in maps]
            self.collect(maps, batch["image"][good], [int(batch["position"][row]) for row in good])
            if self.pipeline.has_feedback:
                self._collect_strange(maps)
        return {}

    def after_epoch(self, ranks: Ranks) -> None:
        self.fit(ranks)
        if not self.pipeline.has_feedback:
            return
        known, smooth = self.scorer.known_defects, self.smooth_map()
        accepted = self._limited(gather_rows(ranks, self._limited(torch.cat([known.points[:0], *self._strange]))))
        self.scorer.accept(accepted)
        defects = [(known.points[:0], known.levels[:0])]
        for done, (maps, mask) in enumerate(self._defects, 1):
            defects.append(self._defect_patches(maps, mask, smooth))
            ranks.report("Learning defects", done, len(self._defects))
        points, levels = (gather_rows(ranks, torch.cat(parts)) for parts in zip(*defects, strict=True))
        known.points, known.levels = torch.cat([known.points, points]), torch.cat([known.levels, levels])
        self._strange, self._defects = [], []
        logger.info("The feedback adds %d good and %d defective patches to the model.", len(accepted), len(points))

    def _defect_mask(self, item: Item) -> Tensor:
        """Where the defect may be, at the input's size: nowhere in a good image, and anywhere if it has no mask."""
        height, width = self.pipeline.input_size
        is_defect = self.pipeline.is_defect(item)
        if is_defect and item.index_map and (marked := item.index_map() > 0).any():
            share = cv2.resize(marked.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
            return torch.from_numpy(share > 0)
        return torch.full((height, width), is_defect)

    def _collect_strange(self, maps: list[Tensor]) -> None:
        points, distances = self.scorer.measure(maps)
        is_strange = self.scorer.known_defects(points, distances) > _ACCEPTED_FROM * self.pipeline.image_threshold
        self._strange.append(points[is_strange])
        if sum(map(len, self._strange)) > self.most_accepted + POOL_PATCHES:
            self._strange = [self._limited(torch.cat(self._strange))]

    def _limited(self, points: Tensor) -> Tensor:
        return points[coreset(points, self.most_accepted)]

    def _defect_patches(self, maps: list[Tensor], mask: Tensor, smooth: SmoothMap) -> tuple[Tensor, Tensor]:
        """The patches that stand for one defect, at the lowest level that flags its image by a margin."""
        points, distances = self.scorer.measure(maps)
        threshold, grid = self.pipeline.image_threshold, on_grid(distances, maps)
        counted = keep_region(mask.float(), smooth.region)
        if not counted.any():
            logger.warning("A defect lies outside postprocessing.region_mask, so it is not learned.")
            return points[0, :0], distances[0, :0]

        chosen = points[0, _strangest_cells(grid, counted)]
        levels = torch.full_like(chosen[:, 0], _FIRST_LEVEL * threshold)
        while levels[0] < _HIGHEST_LEVEL * threshold:
            if smooth(on_grid(raised(points, distances, chosen, levels), maps)).max() > KNOWN_DEFECT_FACTOR * threshold:
                break
            levels *= 1.2
        else:
            logger.warning("A defect looks just like images that the model learned as good, so it may still pass.")
        return chosen, levels


def _strangest_cells(distances: Tensor, mask: Tensor) -> Tensor:
    """The flat positions of the patches under a mask that are furthest from the normal, with their neighbours."""
    count = min(max(_FEWEST_DEFECT_PATCHES, math.ceil(_DEFECT_AREA * distances.numel())), distances.numel())
    allowed = functional.adaptive_max_pool2d(mask[None, None], distances.shape[2:])
    while allowed.sum() < count:
        allowed = functional.max_pool2d(allowed, 3, 1, 1)
    around = functional.avg_pool2d(distances, 3, 1, 1, count_include_pad=False)
    return ((distances + around) * allowed).flatten().topk(count).indices


def raised(points: Tensor, distances: Tensor, defects: Tensor, levels: Tensor) -> Tensor:
    """Only a patch that is nearer to a defect than to the normal rises, and only a copy reaches the defect's level."""
    own = distances[..., None]
    likeness = (1 - distances_between(points, defects) / own).clamp(min=0)
    return distances + (likeness * (levels - own).clamp(min=0)).amax(dim=2)


def distances_between(points: Tensor, others: Tensor) -> Tensor:
    """From each point to each of the others, in operators that every exporter has."""
    products = functional.linear(points, others)
    return root(points.square().sum(dim=-1, keepdim=True) + others.square().sum(dim=1) - 2 * products)


def root(squares: Tensor) -> Tensor:
    """The constant keeps rounding from being magnified near 0."""
    return (squares.clamp(min=0) + 1e-3).sqrt()


def on_grid(values: Tensor, maps: list[Tensor]) -> Tensor:
    """Batch x patches as batch x 1 x h x w."""
    return values.reshape(-1, 1, *map(int, maps[0].shape[2:]))


def register_growing(module: nn.Module, *empty: str, **initial: Tensor) -> None:
    """Add buffers that load from weights in which they have grown, or which were stored before they existed."""
    buffers = {name: torch.zeros(0) for name in empty} | initial
    for name, value in buffers.items():
        module.register_buffer(name, value)
    module.register_load_state_dict_pre_hook(partial(_fit_shapes, list(buffers)))


def _fit_shapes(names: Sequence[str], module: nn.Module, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name in names:
        own = module.get_buffer(name)
        stored = weights.setdefault(prefix + name, own)
        if stored.shape != own.shape:  # a width that is known must still fit
            setattr(module, name, own.new_empty((*stored.shape[:1], *(own.shape[1:] or stored.shape[1:]))))


def gather_rows(ranks: Ranks, rows: Tensor) -> Tensor:
    return rows if ranks.is_alone else torch.cat(ranks.gather(rows.cpu())).to(rows)
