"""Whether a flip keeps the labels. A mirrored `turn_left` is a `turn_right`, and must not be learned as the former.

A ridge classifier learns the classes from plain crops, and must then tell every two of them apart in flipped crops.
Classes that mirror each other fail that, whether or not it sees their difference. So do classes that are merely too
alike for it, which costs them only the flip.
"""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import cv2
import numpy as np
import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.common.backbones import Backbone
from otx.data.cache import reduce_for_zoom
from otx.runtime.items import Array, Item
from otx.runtime.pipeline import Pipeline

logger = logging.getLogger(__name__)

FLIP_AXES = {"augmentation.horizontal_flip": 3, "augmentation.vertical_flip": 2}  # of a batch of images

_WHOLE_IMAGE = np.array([0.0, 0.0, 1.0, 1.0])
_CROP_SIDE = 84
_CONTEXT = 0.15  # of a box's sides, shown around it
_MOST_CROPS = 140
_FEWEST_EACH, _MOST_EACH = 5, 24  # crops that are sought of a class
_FEWEST_TO_JUDGE = 3
_MOST_MASKS = 80  # that are read in search of rare classes
_FOLDS, _RIDGE = 10, 0.1
_LEAST_AUROC = 0.72  # two standard errors above chance, with 15 crops a class


@dataclass(frozen=True)
class Region:
    image: int
    labels: tuple[int, ...]
    box: Array  # x1, y1, x2, y2, as shares of the image's sides


def find_unsafe_flips(learner: nn.Module, pipeline: Pipeline, items: Sequence[Item], flips: Sequence[str]) -> list[str]:
    """Those of the `flips`, which are keys of `FLIP_AXES`, that may turn one of the items' classes into another."""
    regions = _sample_regions(items, len(pipeline.labels)) if flips and len(pipeline.labels) > 1 else []
    if not regions:
        return []
    crops = torch.stack([_crop(pipeline, items[region.image], region.box) for region in regions])
    truth = torch.tensor([[label in region.labels for label in range(len(pipeline.labels))] for region in regions])
    folds = torch.tensor([region.image for region in regions]).unique(return_inverse=True)[1] % _FOLDS
    extract = _build_extractor(learner, pipeline.input_size)
    plain, unsafe = extract(crops), []
    for flip in flips:
        scores = _cross_predict(plain, extract(crops.flip(FLIP_AXES[flip])), truth, folds)
        if pair := _find_confused_pair(scores, truth):
            first, second = (pipeline.labels[label] for label in pair)
            logger.info("%s is off, since nothing shows that it keeps '%s' and '%s' apart.", flip, first, second)
            unsafe.append(flip)
    return unsafe


def _sample_regions(items: Sequence[Item], classes: int) -> list[Region]:
    """A few of each class, each from another image."""
    wanted = min(max(_MOST_CROPS // classes, _FEWEST_EACH), _MOST_EACH)
    order = np.random.default_rng(0).permutation(len(items)).tolist()
    counts: dict[int, int] = defaultdict(int)
    regions = []
    for image in order[:_MOST_MASKS] if items[0].index_map else order:
        for labels, box in dict(_list_regions(items[image])).items():
            if any(counts[label] < wanted for label in labels):
                regions.append(Region(image, labels, box))
                counts |= {label: counts[label] + 1 for label in labels}
    return regions


def _list_regions(item: Item) -> Iterator[tuple[tuple[int, ...], Array]]:
    """The whole image, or each object, or a square around the thickest part of each class in a mask."""
    sides = np.array([item.width, item.height] * 2)
    if item.index_map:
        indices = item.index_map()
        for index in np.unique(indices[indices > 0]).tolist():
            depth = cv2.distanceTransform(np.pad(indices == index, 1).view(np.uint8), cv2.DIST_L2, 3)
            _, radius, _, centre = cv2.minMaxLoc(depth)
            yield (index - 1,), (np.tile(centre, 2) - 0.5 + np.array([-2, -2, 2, 2]) * radius) / sides
    elif item.truth.boxes is None:
        yield tuple(item.truth.labels.tolist()), _WHOLE_IMAGE
    else:
        for label, box in zip(item.truth.labels.tolist(), item.truth.boxes, strict=True):
            yield (label,), box / sides


def _crop(pipeline: Pipeline, item: Item, box: Array) -> Tensor:
    extent = box[2:] - box[:2]
    zoom = _CROP_SIDE / max(1.0, float((extent * (item.width, item.height)).min()))
    pixels = pipeline.pixels(replace(item, source=reduce_for_zoom(item.source, zoom)))
    sides = np.array(pixels.shape[1::-1])
    x1, y1 = np.floor((box[:2] - _CONTEXT * extent) * sides).clip(0, sides - 1).astype(int)
    x2, y2 = np.ceil((box[2:] + _CONTEXT * extent) * sides).clip((x1 + 1, y1 + 1)).astype(int)
    crop = cv2.resize(pixels[y1:y2, x1:x2], (_CROP_SIDE, _CROP_SIDE), interpolation=cv2.INTER_AREA)
    return torch.from_numpy(crop).movedim(2, 0)


def _build_extractor(learner: nn.Module, input_size: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """A vector for each crop, from two thirds of the learner's backbone. Without a timm backbone, from the pixels."""
    found = next((module for module in learner.modules() if isinstance(module, Backbone)), None)
    if found is None:
        return lambda crops: functional.adaptive_avg_pool2d(crops.float(), 8).flatten(1)
    backbone = copy.deepcopy(found).eval()
    backbone.levels = [min(backbone.levels[-1], 2 * len(backbone.network.feature_info) // 3)]
    network, size = backbone.network, (_CROP_SIDE, _CROP_SIDE)
    if isinstance(network, VisionTransformer):
        patch = network.feature_info[-1]["reduction"]
        network.set_input_size(size := (patch * max(1, round(_CROP_SIDE / patch)),) * 2)
    elif network.pretrained_cfg.get("fixed_input_size"):
        size = (input_size[0], input_size[1])

    @torch.no_grad()
    def extract(crops: Tensor) -> Tensor:
        batches = (functional.interpolate(batch.float(), size, mode="bilinear") for batch in crops.split(16))
        found = [backbone.maps_and_tokens(batch) for batch in batches]
        return torch.cat([torch.cat([maps[0].mean((2, 3)), *tokens], dim=1) for maps, tokens in found])

    return extract


def _cross_predict(plain: Tensor, flipped: Tensor, truth: Tensor, folds: Tensor) -> Tensor:
    """Each flipped crop's score for each class, by a classifier of the other folds' plain crops."""
    centre, deviation = plain.mean(0), plain.std(0, correction=0)
    divisor = deviation.clamp(min=0.1 * float(deviation.mean()) + 1e-6) * len(deviation) ** 0.5
    plain, flipped, scores = (plain - centre) / divisor, (flipped - centre) / divisor, torch.zeros(truth.shape)
    for fold in folds.unique():
        known, wanted = plain[folds != fold], truth[folds != fold].float()
        weights = torch.linalg.solve(known @ known.T + _RIDGE * torch.eye(len(known)), wanted)
        scores[folds == fold] = flipped[folds == fold] @ known.T @ weights
    return scores


def _find_confused_pair(scores: Tensor, truth: Tensor) -> tuple[int, int] | None:
    """Two classes with a low AUROC, on the crops that have one and not the other."""
    for first, second in combinations(range(truth.shape[1]), 2):
        lead, has_first, has_second = scores[:, first] - scores[:, second], truth[:, first], truth[:, second]
        own, other = lead[has_first & ~has_second], lead[has_second & ~has_first]
        if min(len(own), len(other)) >= _FEWEST_TO_JUDGE and (own[:, None] > other).float().mean() < _LEAST_AUROC:
            return first, second
    return None
