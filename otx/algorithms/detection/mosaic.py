"""Mosaics: four crops in one example, each around an object.

A CPU has time for few steps, and most of a photo is background. A mosaic shows several times as many objects for
the same work, and shows rare classes more often.
"""

from collections.abc import Sequence

import numpy as np
import torch

from otx.algorithms.detection.planning import common_labels, counted
from otx.runtime.geometry.iou import boxes_of
from otx.runtime.items import Array, Item
from otx.training.learner import Example

Place = tuple[tuple[int, int], tuple[int, int]]  # the left and top, then the height and width

_LARGEST_OBJECT = 0.5  # of the input's sides, so that it fits a quarter
_FEWEST_FITTING = 0.5  # of a class's objects. With less, mosaics would teach the other classes at its cost.


class Anchors:
    """The objects that a crop can be centred on. False if too few of some class fit one."""

    def __init__(self, items: Sequence[Item], input_size: Sequence[int]) -> None:
        objects = [counted(item.truth) for item in items]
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


def quarters(input_size: Sequence[int]) -> list[Place]:
    height, width = input_size
    rows = [(0, height // 2), (height // 2, height - height // 2)]
    columns = [(0, width // 2), (width // 2, width - width // 2)]
    return [((left, top), (tall, wide)) for top, tall in rows for left, wide in columns]


def joined(
    parts: Sequence[Example], places: Sequence[Place], input_size: Sequence[int], random: np.random.Generator
) -> Example:
    """One example from those of `object_stream` that have the sizes of the places."""
    image = torch.empty((3, *input_size), dtype=torch.uint8)
    for part, ((left, top), (height, width)) in zip(parts, places, strict=True):
        image[:, top : top + height, left : left + width] = part.pop("image")
        for name in ("boxes", "ignored_boxes"):
            part[name] += torch.tensor([left, top, left, top])
        if "rectangles" in part:
            part["rectangles"][:, :2] += torch.tensor([left, top])
    targets = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    order = torch.from_numpy(random.permutation(len(targets["labels"])))  # a loss may take the first few
    by_object = {name: rows[order] for name, rows in targets.items() if not name.startswith("ignored_")}
    return {"image": image} | targets | by_object
