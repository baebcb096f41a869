"""How far objects overlap, and non-maximum suppression. Only pairs that touch are measured, so crowds stay cheap."""

from collections.abc import Callable

import numpy as np
from pycocotools import mask as coco

from otx.runtime.geometry.rectangles import polygon_areas, shared_areas
from otx.runtime.items import Annotations, Array

# The IoU of each row of the first with the same row of the second. Against a crowd, it is the share of the first.
IoU = Callable[[Annotations, Annotations], Array]

_ROWS_AT_ONCE = 1024


def boxes_of(objects: Annotations) -> Array:
    return np.zeros((0, 4), np.float32) if objects.boxes is None else objects.boxes


def box_areas(boxes: Array) -> Array:
    sides = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return np.multiply(sides[..., 0], sides[..., 1], dtype=np.float64)


def clip_boxes(boxes: Array, window: Array) -> Array:
    return boxes.clip(window[..., [0, 1, 0, 1]], window[..., [2, 3, 2, 3]])


def box_iou(first: Annotations, second: Annotations) -> Array:
    own, other = boxes_of(first).astype(np.float64), boxes_of(second).astype(np.float64)
    return _ratio(box_areas(clip_boxes(own, other)), box_areas(own), box_areas(other), second.crowd)


def pairwise_iou(first: Array, second: Array, crowd: Array | None = None) -> Array:
    """N x M, for N and M upright boxes, of which the second may be crowds."""
    return _ratio(box_areas(clip_boxes(first[:, None], second)), box_areas(first)[:, None], box_areas(second), crowd)


def rotated_iou(first: Annotations, second: Annotations) -> Array:
    assert first.corners is not None and second.corners is not None
    areas = np.abs(polygon_areas(first.corners)), np.abs(polygon_areas(second.corners))
    return _ratio(shared_areas(first.corners, second.corners), *areas, second.crowd)


def mask_iou(first: Annotations, second: Annotations) -> Array:
    assert first.masks is not None and second.masks is not None
    pairs = zip(first.masks, second.masks, second.is_crowd.tolist(), strict=True)
    return np.array([coco.iou([own], [other], [many])[0, 0] for own, other, many in pairs])


def find_touching_pairs(first: Annotations, second: Annotations) -> tuple[Array, Array]:
    """The rows of every pair with one label whose boxes meet, ordered by the row of the first."""
    others = boxes_of(second).T
    cells = [np.zeros(0, np.int64)]  # of the table of all pairs. Searching it flat is ten times as fast.
    for start in range(0, len(first), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        x1, y1, x2, y2 = boxes_of(first)[rows].T[..., None]
        meet = (x1 < others[2]) & (x2 > others[0]) & (y1 < others[3]) & (y2 > others[1])
        cells.append(np.flatnonzero(meet & (first.labels[rows, None] == second.labels)) + start * len(second))
    return np.divmod(np.concatenate(cells), len(second))


def nms(ranked: Annotations, overlap: IoU, threshold: float) -> Array:
    """The rows that no better surviving object of the same label overlaps by more than `threshold`."""
    better, worse = find_touching_pairs(ranked, ranked)
    better, worse = better[better < worse], worse[better < worse]
    rivals = overlap(ranked[better], ranked[worse]) > threshold
    alive = np.ones(len(ranked), bool)
    for winner, loser in zip(better[rivals].tolist(), worse[rivals].tolist(), strict=True):
        if alive[winner]:
            alive[loser] = False
    return np.flatnonzero(alive)


def _ratio(shared: Array, own: Array, other: Array, crowd: Array | None) -> Array:
    union = own + other - shared
    return shared / np.maximum(union if crowd is None else np.where(crowd, own, union), 1e-12)
