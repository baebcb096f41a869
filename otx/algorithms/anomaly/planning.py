"""What PatchCore takes from the data before it learns: how finely to look, and the usual exposure."""

import math
import statistics
from collections.abc import Sequence
from typing import TypeVar

import cv2
import numpy as np

from otx.algorithms.anomaly.region import region_mask
from otx.runtime.items import Item
from otx.runtime.pipeline import LARGEST_UNREDUCED, Pipeline

T = TypeVar("T")

_USUAL_SHRINKING = 4
_DEFECT_SIDE = 8  # input pixels, which a small defect should keep
_MEASURED_IMAGES, _FEWEST_MASKS = 24, 3


def pick_evenly(values: Sequence[T], most: int) -> list[T]:
    return [values[at * len(values) // most] for at in range(most)] if len(values) > most else list(values)


def choose_tiles(size: Sequence[int], defects: Sequence[Item], side: int, most: int) -> tuple[int, int]:
    """Rows and columns of tiles with about this side, in which the smaller of the masked defects can be seen."""
    height, width = size
    if height * width <= LARGEST_UNREDUCED:
        return 1, 1
    masks = [item.index_map for item in defects if item.index_map]
    shares = [share for read in pick_evenly(masks, _MEASURED_IMAGES) if (share := np.mean(read() > 0))]
    shrinking = _USUAL_SHRINKING
    if len(shares) >= _FEWEST_MASKS:
        shrinking = max(1, round(math.sqrt(np.quantile(shares, 0.2) * height * width) / _DEFECT_SIDE))
    count = min(max(1, height * width / (shrinking * side) ** 2), most)
    rows = min(max(1, round(math.sqrt(count * height / width))), int(count))
    return rows, min(round(count / rows), most // rows)


def measure_exposure(pipeline: Pipeline, good: Sequence[Item], region: str) -> float:
    """The median over the images of their mean level in the region."""
    levels = []
    for item in pick_evenly(good, _MEASURED_IMAGES):
        pixels = pipeline.view(item)
        inside = region_mask(region, *pixels.shape[:2]).astype(np.uint8) if region else None
        levels.append(statistics.mean(cv2.mean(pixels, inside)[:3]))
    return statistics.median(levels or [0])
