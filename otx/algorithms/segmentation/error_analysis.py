"""Reviewing semantic masks."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from otx.runtime.error_analysis import (
    FALSE_POSITIVE,
    MISSED,
    THRESHOLDS,
    WRONG_LABEL,
    Findings,
    Mistake,
    Reviewer,
    more_detail,
)
from otx.runtime.items import IGNORED, Array, Item, Prediction
from otx.runtime.pipeline import Pipeline
from otx.runtime.ranking_metrics import Scored, rates

_SAMPLED_PIXELS = 1 << 14
_LEVELS = 100
_SMALL_SHARE, _LOW_RECALL, _MUCH_SHRINKING = 0.02, 0.7, 1.5


class PixelReviewer(Reviewer[Pipeline]):
    def findings(self, truth: Sequence[Item], found: Sequence[Prediction]) -> Findings:
        names = self.pipeline.reported_labels()
        confusion = sum_confusion(found, len(names))
        right, wanted = confusion.diagonal(), confusion.sum(1)
        cells = np.argwhere(confusion).tolist()
        return Findings(
            unit="pixels",
            labels=names,
            background=names[0],
            by_label={"Pixels": wanted} | rates(right, confusion.sum(0) - right, wanted),
            confusion=Counter({(names[true], names[given]): int(confusion[true, given]) for true, given in cells}),
            trade_off=scored_pixels(found).at(THRESHOLDS),
            threshold=self.pipeline.threshold,
            rule="A less probable pixel becomes background. The rates are of the other classes, on a grid of pixels.",
            advice=self._advise_on_resolution(truth, confusion),
        )

    def mistakes(self, item: Item, found: Prediction) -> list[Mistake]:
        names, cells = self.pipeline.reported_labels(), found.tallies["confusion"].tolist()
        scored = sum(pixels for *_, pixels in cells)
        return [
            Mistake(kind, pixels / scored, names[true], names[given], pixels=pixels)
            for true, given, pixels in cells
            if true != given
            for kind in [WRONG_LABEL if true and given else MISSED if true else FALSE_POSITIVE]
        ]

    def _advise_on_resolution(self, truth: Sequence[Item], confusion: Array) -> list[str]:
        """If the images are shrunk much, and a class that covers little of them is often missed."""
        shrinking = float(np.median([self._measure_shrinking(item) for item in truth]))
        wanted = confusion.sum(1)
        is_lost = (wanted < _SMALL_SHARE * wanted.sum()) & (confusion.diagonal() < _LOW_RECALL * wanted)
        names = [name for name, lost in zip(self.pipeline.labels, is_lost[1:], strict=True) if lost]
        if shrinking < _MUCH_SHRINKING or not names:
            return []
        return [
            f"Show the network more detail. It sees the images {shrinking:.1f} times smaller, and misses much of "
            f"'{names[0]}', which covers little of them. {more_detail(shrinking, bool(self.pipeline.tile_size))}"
        ]

    def _measure_shrinking(self, item: Item) -> float:
        tile = self.pipeline.tile_size or math.inf
        return math.sqrt(min(item.width, tile) * min(item.height, tile) / math.prod(self.pipeline.input_size))


def sum_confusion(found: Sequence[Prediction], classes: int) -> Array:
    """The pixels of all images, by true and predicted class."""
    confusion = np.zeros((classes, classes), np.int64)
    for prediction in found:
        true, predicted, pixels = prediction.tallies["confusion"].T
        confusion[true, predicted] += pixels
    return confusion


def scored_pixels(found: Sequence[Prediction]) -> Scored:
    """The pixels of all classes but background. Each level's score is its middle."""
    right, false, wanted = sum((prediction.tallies["levels"] for prediction in found), np.zeros((3, _LEVELS)))
    return Scored((np.arange(_LEVELS) + 0.5) / _LEVELS, right, false, wanted.sum())


def confidence_levels(item: Item, truth: Array, found: Prediction) -> Array:
    """For each level of confidence, about how many labelled pixels are right, false and there to be found."""
    assert found.index_map is not None
    step = math.ceil(math.sqrt(truth.size / _SAMPLED_PIXELS))
    true, given = truth[::step, ::step], found.index_map[::step, ::step]
    sure = np.ones(true.shape) if found.confidence_map is None else found.confidence_map[::step, ::step].astype(float)
    levels = np.minimum(sure * _LEVELS, _LEVELS - 1).astype(int)
    unchecked = (true == IGNORED) | (true == 0) & np.isin(given, np.add(item.ignored_labels, 1))
    kinds = (given == true) & (true > 0), (given != true) & (given > 0) & ~unchecked, true > 0
    return np.array([np.bincount(levels[kind], minlength=_LEVELS) * step**2 for kind in kinds], np.float32)
