"""The input size, the tiles and the object limit that suit a set of training images."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from otx.api.errors import InputError
from otx.runtime.geometry.input_sizes import choose_input_size
from otx.runtime.geometry.iou import box_areas, boxes_of
from otx.runtime.geometry.tiling import tile_windows
from otx.runtime.items import Annotations, Array, Item

if TYPE_CHECKING:  # a package carries no parameters
    from otx.algorithms.detection.parameters import ObjectParameters, TilingParameters

logger = logging.getLogger(__name__)

COCO_OBJECT_LIMIT = 100
_AMPLE_SIDE = 18  # input pixels at which a small object is located well
_HOPELESS_SIDE = 6
_SCALE_RANGE = (0.9, 1.5)  # of `model.input_scale`
_MOST_MAGNIFICATION = 1.25
_SMALLEST_TILE, _LARGEST_TILE = 100, 4096


def plan_for_objects(settings: "ObjectParameters", items: Sequence[Item]) -> dict[str, object]:
    objects = [item.truth.without_crowds() for item in items]
    if not any(len(boxes_of(rows)) for rows in objects):
        raise InputError("None of the training images has an object. Give data with boxes, polygons or masks.")
    boxes = np.concatenate([boxes_of(rows) for rows in objects])
    labels = np.concatenate([rows.labels for rows in objects])
    sides, extents = np.sqrt(box_areas(boxes)), (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    counts = [len(rows) for rows in objects]

    tiling, tile_size = settings.tiling_parameters, 0
    seen = list(items)  # with the size of what the network sees at once
    if tiling.enable_tiling:
        adaptive = tiling.enable_adaptive_params
        tile_size = _tile_size(tiling, _small(sides, labels), extents) if adaptive else tiling.tile_size
        overlap = _tile_overlap(tile_size, extents) if adaptive and tiling.adaptive_overlap else tiling.tile_overlap
        seen = [replace(item, width=min(item.width, tile_size), height=min(item.height, tile_size)) for item in items]
        most = max(_most_in_a_tile(item, tile_size, overlap) for item in items)
    else:
        most = max(counts)
    shapes = np.repeat([(item.height, item.width) for item in seen], counts, axis=0)

    input_size = choose_input_size(settings, seen, _input_scale(settings, sides, labels, shapes))
    zooms = (np.array(input_size) / shapes).min(axis=1)
    small = _small(sides * zooms, labels)
    if small < _HOPELESS_SIDE:
        advice = "lower tiling_parameters.tile_size" if tile_size else "set tiling_parameters.enable_tiling"
        logger.warning(
            "At the input size %dx%d, small objects are %.0f pixels across, and many will be missed. "
            "Raise learning_parameters.input_size, or %s.",
            *(*input_size, small, advice),
        )
    limit = max(COCO_OBJECT_LIMIT, math.ceil(1.5 * most / 50) * 50)
    # Should tiling be turned on after training, tiles of this size show objects as large as the model learned them.
    fitting_size = tile_size or max(_SMALLEST_TILE, round(min(input_size) / float(np.median(zooms))))
    return {
        "input_size": input_size,
        "object_sides": [round(small, 1), round(float(np.percentile(extents * zooms, 99)), 1)],
        "planned_limit": min(limit, tiling.tile_max_number) if tile_size else limit,
        "planned_tile_size": fitting_size,
        "planned_tile_overlap": _tile_overlap(fitting_size, extents),
    }


def common_labels(labels: Array) -> Array:
    """The labels with enough objects to tell their sizes."""
    present, counts = np.unique(labels, return_counts=True)
    return present[counts >= min(10, counts.max(initial=0))]


def _small(sides: Array, labels: Array) -> float:
    """The lower quartile of the smallest class: a rare class counts as much in mAP as a common one."""
    return max(1e-3, min(float(np.percentile(sides[labels == label], 25)) for label in common_labels(labels)))


def _input_scale(settings: "ObjectParameters", sides: Array, labels: Array, shapes: Array) -> float:
    image_sides = np.sqrt(shapes.prod(axis=1))
    wanted = _AMPLE_SIDE / _small(sides / image_sides, labels)
    least, most = (settings.model.input_scale * factor for factor in _SCALE_RANGE)
    return min(max(wanted, least), most, _MOST_MAGNIFICATION * float(np.median(image_sides)))


def _tile_size(tiling: "TilingParameters", small: float, extents: Array) -> int:
    wanted = max(small / tiling.object_tile_ratio, 1.5 * float(np.percentile(extents, 95)))
    return int(np.clip(wanted, _SMALLEST_TILE, _LARGEST_TILE))


def _tile_overlap(size: int, extents: Array) -> float:
    """Most objects then lie whole in some tile. The others are joined from their pieces."""
    return round(float(np.clip(np.percentile(extents, 75) / size, 0.1, 0.5)), 2)


def _most_in_a_tile(item: Item, size: int, overlap: float) -> int:
    return int(objects_in_windows(item.truth, tile_windows(item.height, item.width, size, overlap)).max())


def objects_in_windows(truth: Annotations, windows: Array) -> Array:
    """How many objects have their centre in each window."""
    centres = boxes_of(truth.without_crowds()).reshape(-1, 2, 2).mean(axis=1)
    return np.array([((centres >= window[:2]) & (centres < window[2:])).all(axis=1).sum() for window in windows])
