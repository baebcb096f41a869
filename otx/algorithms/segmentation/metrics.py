"""IoU and Dice of classes, and the review of their mistakes, from a confusion matrix of pixels."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from otx.api.errors import InputError
from otx.runtime.error_analysis import FALSE_POSITIVE, MISSED, WRONG_LABEL, Findings, Mistake, Reviewer, more_detail
from otx.runtime.evaluator import Calibration, Choice, Evaluator, Goal, WeightedScore, choose_threshold
from otx.runtime.items import IGNORED, Array, Item, Prediction
from otx.runtime.pipeline import Pipeline
from otx.runtime.ranking_metrics import THRESHOLDS, Scored, mean_of_known, rates

_PIXELS_AT_ONCE = 1 << 22
_SAMPLED_PIXELS = 1 << 14
_LEVELS = 100
_SMALL_SHARE, _LOW_RECALL, _MUCH_SHRINKING = 0.02, 0.7, 1.5


class SegmentationEvaluator(Evaluator[Pipeline]):
    def condense(self, item: Item, found: Prediction) -> Prediction:
        """The cells of the image's confusion matrix that are not empty: true class, predicted class, pixels."""
        classes, predicted = len(self.pipeline.labels) + 1, self.pipeline.apply_threshold(found).index_map
        assert predicted is not None
        indices = true_indices(item)
        truth, predicted = indices.ravel(), predicted.ravel()
        counts = np.zeros((classes + 1) * classes, np.int64)
        for start in range(0, len(truth), _PIXELS_AT_ONCE):
            part = slice(start, start + _PIXELS_AT_ONCE)
            pairs = (truth[part].astype(int) - IGNORED) * classes + predicted[part]
            counts += np.bincount(pairs, minlength=len(counts))
        confusion = counts.reshape(-1, classes)[1:]
        # What looks like background may be a label that nobody looked for.
        confusion[0, [label + 1 for label in item.ignored_labels]] = 0
        cells = np.column_stack([*confusion.nonzero(), confusion[confusion > 0]])
        return Prediction(tallies={"confusion": cells, "levels": _confidence_levels(item, indices, found)})

    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        """Means are over the labels that occur. Background is not one, but a label painted on it is a mistake."""
        confusion = _sum_confusion(found, len(self.pipeline.labels) + 1)
        if not confusion[1:].any():
            raise InputError("None of the masks marks a class, so there is nothing to score. Give labelled data.")
        shared, total = confusion.diagonal(), confusion.sum(0) + confusion.sum(1)
        iou = shared / (total - shared).clip(1)
        occurring = np.intersect1d(np.flatnonzero(total), self._checked_classes(truth))
        scores = {
            "mIoU": iou[occurring].mean(),
            "Dice": (2 * shared[occurring] / total[occurring]).mean(),
            "Pixel accuracy": shared.sum() / confusion.sum(),
            "mIoU with background": iou[total > 0].mean(),
        }
        scores |= {f"IoU/{self.pipeline.labels[index - 1]}": iou[index] for index in occurring.tolist()}
        return {name: float(value) for name, value in scores.items()}

    def weighted_score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> WeightedScore:
        shared, union = np.zeros((2, len(found), len(self.pipeline.labels) + 1))
        for position, prediction in enumerate(found):
            true, predicted, pixels = prediction.tallies["confusion"].T
            np.add.at(shared[position], true, pixels * (true == predicted))
            np.add.at(union[position], true, pixels)
            np.add.at(union[position], predicted, pixels * (true != predicted))
        classes = self._checked_classes(truth)

        def mean_iou(counts: Array) -> Array:
            with np.errstate(invalid="ignore"):
                return mean_of_known(((counts @ shared) / (counts @ union))[:, classes])

        return mean_iou

    def calibrate(self, truth: Sequence[Item], found: Sequence[Prediction], goal: Goal) -> Calibration:
        """One threshold serves all classes."""
        scored = _scored_pixels(found)
        threshold = round(choose_threshold(scored, goal, "The pixels of all classes"), 2)
        choice = Choice.of("(pixels)", scored, "all labels", self.pipeline.threshold, threshold)
        return Calibration(goal, {"postprocessing.soft_threshold": threshold}, {}, [choice])

    def _checked_classes(self, truth: Sequence[Item]) -> Array:
        """The indices of the labels that some image was checked for. Any other could only score 0."""
        unchecked = set(range(len(self.pipeline.labels))).intersection(*(item.ignored_labels for item in truth))
        return np.array([label + 1 for label in range(len(self.pipeline.labels)) if label not in unchecked], int)


def true_indices(item: Item) -> Array:
    """The item's index map, in which the labels that it was never checked for are ignored."""
    if item.index_map is None:
        raise InputError(f"{item.name}: has no mask. Semantic segmentation needs masks or polygons.")
    indices = item.index_map()
    if item.ignored_labels:
        return np.where(np.isin(indices, np.add(item.ignored_labels, 1)), IGNORED, indices)
    return indices


class PixelReviewer(Reviewer[Pipeline]):
    def findings(self, truth: Sequence[Item], found: Sequence[Prediction]) -> Findings:
        names = self.pipeline.reported_labels()
        confusion = _sum_confusion(found, len(names))
        right, wanted = confusion.diagonal(), confusion.sum(1)
        cells = np.argwhere(confusion).tolist()
        return Findings(
            unit="pixels",
            labels=names,
            background=names[0],
            by_label={"Pixels": wanted} | rates(right, confusion.sum(0) - right, wanted),
            confusion=Counter({(names[true], names[given]): int(confusion[true, given]) for true, given in cells}),
            trade_off=_scored_pixels(found).at(THRESHOLDS),
            threshold=self.pipeline.threshold,
            rule="A less probable pixel becomes background. The rates are of the other classes, on a grid of pixels.",
            advice=self._advise_on_resolution(truth, confusion),
        )

    def mistakes(self, item: Item, found: Prediction) -> list[Mistake]:
        names, cells = self.pipeline.reported_labels(), found.tallies["confusion"].tolist()
        scored = sum(pixels for *_, pixels in cells)
        mistakes = []
        for true, given, pixels in (cell for cell in cells if cell[0] != cell[1]):
            kind = WRONG_LABEL if true and given else MISSED if true else FALSE_POSITIVE
            mistakes.append(Mistake(kind, pixels / scored, names[true], names[given], pixels=pixels))
        return mistakes

    def _advise_on_resolution(self, truth: Sequence[Item], confusion: Array) -> list[str]:
        """If the images are shrunk much, and a class that covers little of them is often missed."""
        seen = np.minimum([(item.width, item.height) for item in truth], self.pipeline.tile_size or np.inf)
        shrinking = float(np.median(np.sqrt(seen.prod(1) / math.prod(self.pipeline.input_size))))
        wanted = confusion.sum(1)
        is_lost = (wanted < _SMALL_SHARE * wanted.sum()) & (confusion.diagonal() < _LOW_RECALL * wanted)
        names = [name for name, lost in zip(self.pipeline.labels, is_lost[1:], strict=True) if lost]
        if shrinking < _MUCH_SHRINKING or not names:
            return []
        return [
            f"Show the network more detail. It sees the images {shrinking:.1f} times smaller, and misses much of "
            f"'{names[0]}', which covers little of them. {more_detail(shrinking, bool(self.pipeline.tile_size))}"
        ]


def _sum_confusion(found: Sequence[Prediction], classes: int) -> Array:
    """The pixels of all images, by true and predicted class."""
    confusion = np.zeros((classes, classes), np.int64)
    for prediction in found:
        true, predicted, pixels = prediction.tallies["confusion"].T
        confusion[true, predicted] += pixels
    return confusion


def _scored_pixels(found: Sequence[Prediction]) -> Scored:
    """The pixels of all classes but background. Each level's score is its middle."""
    right, false, wanted = sum((prediction.tallies["levels"] for prediction in found), np.zeros((3, _LEVELS)))
    return Scored((np.arange(_LEVELS) + 0.5) / _LEVELS, right, false, wanted.sum())


def _confidence_levels(item: Item, truth: Array, found: Prediction) -> Array:
    """For each level of confidence, about how many labelled pixels are right, false and there to be found."""
    assert found.index_map is not None
    step = math.ceil(math.sqrt(truth.size / _SAMPLED_PIXELS))
    true, given = truth[::step, ::step], found.index_map[::step, ::step]
    sure = np.ones(true.shape) if found.confidence_map is None else found.confidence_map[::step, ::step].astype(float)
    levels = np.minimum(sure * _LEVELS, _LEVELS - 1).astype(int)
    unchecked = (true == IGNORED) | (true == 0) & np.isin(given, np.add(item.ignored_labels, 1))
    kinds = (given == true) & (true > 0), (given != true) & (given > 0) & ~unchecked, true > 0
    return np.array([np.bincount(levels[kind], minlength=_LEVELS) * step**2 for kind in kinds], np.float32)
