"""Training examples for any detector: images or their tiles, with the objects moved as the pixels are."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from otx.algorithms.augment import Warp, augment_image, image_tensor, read_coarse_view
from otx.algorithms.detection.instance_pipeline import InstancePipeline
from otx.algorithms.detection.parameters import ObjectParameters
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.detection.planning import common_labels, objects_in_windows
from otx.algorithms.detection.rotated_pipeline import RotatedPipeline
from otx.runtime.geometry import masks
from otx.runtime.geometry.iou import box_areas, boxes_of, clip_boxes
from otx.runtime.geometry.rectangles import (
    bounds,
    box_corners,
    corners_of,
    enclosing_rectangle,
    part_within,
    polygon_areas,
)
from otx.runtime.geometry.tiling import View
from otx.runtime.items import Annotations, Array, Arrays, Item, Rle
from otx.training.learner import Example, Stream

MASK_TARGET_SIDE = 56
_LEAST_VISIBLE = 0.25  # a smaller remnant of an object is neither learned nor taken for background
_NEARLY_WHOLE = 0.8
_LEAST_SIDE = 0.5
_SHIFT = 0.05  # of the input's sides
_OUTLINE_POINTS = 64  # along each side of a mask: enough to box it closely

# From objects and a warp: their further targets, their boxes in the input, and the share of each that is in view.
Move = Callable[[Annotations, Warp], tuple[Arrays, Array, Array]]
Tile = tuple[Item, Array]
Place = tuple[tuple[int, int], tuple[int, int]]  # the left and top, then the height and width

_LARGEST_OBJECT = 0.5  # of the input's sides, so that it fits a quarter
_FEWEST_FITTING = 0.5  # of a class's objects. With less, mosaics would teach the other classes at its cost.


def object_stream(
    items: Sequence[Item], pipeline: DetectionPipeline, settings: ObjectParameters, move: Move | None = None
) -> Stream:
    """Examples with these keys beside "image", in pixels of the input. No box is empty or leaves the input.

    - "labels" (N) and "boxes" (N x 4: x1, y1, x2, y2)
    - "ignored_boxes" (M x 4): crowds and remnants, where finding an object is no mistake
    - "ignored_labels" (K): labels that the image was never checked for
    - "rectangles" (N x 5), for a RotatedPipeline
    - "masks" (N x MASK_TARGET_SIDE x MASK_TARGET_SIDE, 0 to 255, each spanning its box), for an InstancePipeline
    - what `move` gives, for another kind of object. Floats start with x and y along their last axis.
    """
    items = [replace(item, truth=pipeline.truth_of(item)) for item in items]
    if isinstance(pipeline, RotatedPipeline | InstancePipeline):
        move = _move_rectangles if isinstance(pipeline, RotatedPipeline) else _move_masks
    choices = _tile_choices(items, pipeline, settings.tiling_parameters.tile_sampling_ratio)

    anchors = Anchors(items, pipeline.input_size) if settings.augmentation.mosaic and not pipeline.tile_size else None

    def varied(item: Item, plain: Warp, warp: Warp, random: np.random.Generator) -> Example:
        pixels = read_coarse_view(pipeline, item, plain, settings.augmentation, random)
        image = augment_image(pixels, warp.for_pixels(pixels, item), settings.augmentation, random)
        item = replace(item, truth=item.truth[random.permutation(len(item.truth))])  # a loss may take the first few
        return {"image": image} | _targets(item, warp, move)

    def quarter(size: Sequence[int], random: np.random.Generator) -> Example:
        assert anchors is not None
        item, box = anchors.draw(random)
        plain = _plain_warp(View(pipeline.windows(item)[0], pipeline.input_size))
        warp = plain.jittered(settings.augmentation, random).showing(box, item, size, random)
        return varied(item, plain, warp, random)

    def example(index: int, random: np.random.Generator | None) -> Example:
        if random is not None and anchors and random.random() < settings.augmentation.mosaic:
            places = split_into_quarters(pipeline.input_size)
            return join_mosaic([quarter(size, random) for _, size in places], places, pipeline.input_size, random)
        item, window = choices[index][0 if random is None else random.integers(len(choices[index]))]
        view = View(window, pipeline.input_size)
        plain = _plain_warp(view)
        if random is None:
            return {"image": image_tensor(view.input(pipeline.view(item)))} | _targets(item, plain, move)
        warp = plain.jittered(settings.augmentation, random)
        warp = warp.shifted(random.uniform(-_SHIFT, _SHIFT, 2) * pipeline.input_size[::-1])
        return varied(item, plain, warp, random)

    return Stream(len(choices), example, lambda index: choices[index][0][0])


def _plain_warp(view: View) -> Warp:
    return Warp(np.column_stack([np.diag(view.zoom), -view.window[:2] * view.zoom]), view.input_size)


def _tile_choices(items: Sequence[Item], pipeline: DetectionPipeline, ratio: float) -> list[list[Tile]]:
    """For each example of an epoch, the tiles that it is drawn from."""
    if not pipeline.tile_size:
        return [[(item, pipeline.windows(item)[0])] for item in items]
    busy: list[Tile] = []
    empty: list[Tile] = []
    for item in items:
        windows = pipeline.windows(item)
        for window, count in zip(windows, objects_in_windows(item.truth, windows), strict=True):
            (busy if count else empty).append((item, window))
    # Where objects are sparse, nearly all tiles are empty. They take turns to fill at most half of an epoch.
    shares = [(busy, len(busy)), (empty, min(len(empty), len(busy) or len(empty)))]
    counts = [(tiles, math.ceil(share * ratio)) for tiles, share in shares]
    return [tiles[first::count] for tiles, count in counts for first in range(count)]


def _targets(item: Item, warp: Warp, move: Move | None) -> Example:
    frame = _frame(warp)
    whole = bounds(warp.points(box_corners(boxes_of(item.truth))))
    boxes = clip_boxes(whole, frame)
    in_view = box_areas(boxes) > 0
    truth, boxes = item.truth[in_view], boxes[in_view]
    shapes, boxes, visible = move(truth, warp) if move else ({}, boxes, box_areas(boxes) / box_areas(whole[in_view]))
    learned = (visible >= _LEAST_VISIBLE) & (boxes[:, 2:] - boxes[:, :2] >= _LEAST_SIDE).all(axis=1)
    learned &= ~truth.is_crowd
    targets = {name: value[learned] for name, value in shapes.items()} | {
        "labels": truth.labels[learned].astype(np.int64),
        "boxes": boxes[learned].astype(np.float32),
        "ignored_boxes": boxes[~learned].astype(np.float32),
        "ignored_labels": np.array(item.ignored_labels, np.int64),
    }
    return {name: torch.from_numpy(value) for name, value in targets.items()}


def _move_rectangles(truth: Annotations, warp: Warp) -> tuple[Arrays, Array, Array]:
    """Each rectangle, refitted to what is left of it if much is out of view."""
    assert truth.corners is not None
    rectangles, visible = np.zeros((len(truth), 5), np.float32), np.zeros(len(truth))
    for row, corners in enumerate(warp.points(truth.corners)):
        remnant = part_within(corners, _frame(warp))
        visible[row] = abs(polygon_areas(remnant)) / np.abs(polygon_areas(corners)).clip(1e-9)
        rectangles[row] = enclosing_rectangle(remnant if 0 < visible[row] < _NEARLY_WHOLE else corners)
    return {"rectangles": rectangles}, clip_boxes(bounds(corners_of(rectangles)), _frame(warp)), visible


def _move_masks(truth: Annotations, warp: Warp) -> tuple[Arrays, Array, Array]:
    boxes = clip_boxes(bounds(warp.points(box_corners(boxes_of(truth)))), _frame(warp))
    grids, visible = np.zeros((len(truth), MASK_TARGET_SIDE, MASK_TARGET_SIDE), np.uint8), np.zeros(len(truth))
    for row, mask in enumerate(truth.masks or []):
        boxes[row], grids[row], visible[row] = _moved_mask(mask, warp) or (boxes[row], 0, 0)
    return {"masks": grids}, boxes, visible


def _moved_mask(mask: Rle, warp: Warp) -> tuple[Array, Array, float] | None:
    """The box around what stays in view, the mask within that box, and the share that stays."""
    window, left, top = masks.crop(mask)
    if not window.size:
        return None
    local = warp.cropped(left, top)
    step = math.ceil(min(window.shape) / _OUTLINE_POINTS)
    points = local.points((np.argwhere(window[::step, ::step])[:, ::-1] + 0.5) * step)
    inside = points[((points >= 0) & (points < warp.size[::-1])).all(axis=1)]
    if not len(inside):
        return None
    half_pixel = np.abs(warp.matrix[:, :2]).sum(axis=1) * step / 2
    box = clip_boxes(bounds(inside) + np.concatenate([-half_pixel, half_pixel]), _frame(warp))
    to_box = local.shifted(-box[:2]).matrix * (MASK_TARGET_SIDE / (box[2:] - box[:2]))[:, None]
    target = Warp(to_box, (MASK_TARGET_SIDE, MASK_TARGET_SIDE)).coverage(window)
    return box, target, len(inside) / len(points)


def _frame(warp: Warp) -> Array:
    return np.array([0, 0, *warp.size[::-1]], np.float32)


class Anchors:
    """The objects that a crop can be centred on. False if too few of some class fit one."""

    def __init__(self, items: Sequence[Item], input_size: Sequence[int]) -> None:
        objects = [item.truth.without_crowds() for item in items]
        self._items = items
        self._owners = np.repeat(np.arange(len(items)), [len(rows) for rows in objects])
        self._boxes = np.concatenate([boxes_of(rows) for rows in objects])
        labels = np.concatenate([rows.labels for rows in objects])
        zooms = np.array([min(input_size[0] / item.height, input_size[1] / item.width) for item in items])
        sides = (self._boxes[:, 2:] - self._boxes[:, :2]) * zooms[self._owners, None]
        fits = (sides <= _LARGEST_OBJECT * np.array(input_size[::-1])).all(axis=1)
        # A class is drawn by the square root of its count: fully balanced, a few rare objects would be memorised.
        self._cumulative = np.cumsum(fits / np.sqrt(np.bincount(labels)[labels]))
        fitting_shares = [float(fits[labels == label].mean()) for label in common_labels(labels)]
        self._enough_fit = min(fitting_shares, default=0) >= _FEWEST_FITTING

    def __bool__(self) -> bool:
        return self._enough_fit

    def draw(self, random: np.random.Generator) -> tuple[Item, Array]:
        """An item, and the box of one of its objects."""
        row = np.searchsorted(self._cumulative, random.random() * self._cumulative[-1], side="right")
        return self._items[self._owners[row]], self._boxes[row]


def split_into_quarters(input_size: Sequence[int]) -> list[Place]:
    height, width = input_size
    rows = [(0, height // 2), (height // 2, height - height // 2)]
    columns = [(0, width // 2), (width // 2, width - width // 2)]
    return [((left, top), (tall, wide)) for top, tall in rows for left, wide in columns]


def join_mosaic(
    parts: Sequence[Example], places: Sequence[Place], input_size: Sequence[int], random: np.random.Generator
) -> Example:
    """One example from four of `object_stream`, each a crop around an object that has the size of its place.

    A CPU has time for few steps, and most of a photo is background. A mosaic shows several times as many objects for
    the same work, and shows rare classes more often.
    """
    image = torch.empty((3, *input_size), dtype=torch.uint8)
    for part, ((left, top), (height, width)) in zip(parts, places, strict=True):
        image[:, top : top + height, left : left + width] = part.pop("image")
        for name, rows in part.items():
            if name.endswith("boxes"):
                rows += torch.tensor([left, top, left, top])
            elif rows.is_floating_point():
                rows[..., :2] += torch.tensor([left, top])
    targets = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    order = torch.from_numpy(random.permutation(len(targets["labels"])))  # a loss may take the first few
    by_object = {name: rows[order] for name, rows in targets.items() if not name.startswith("ignored_")}
    return {"image": image} | targets | by_object
