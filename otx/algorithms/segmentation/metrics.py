"""IoU and Dice of classes, from a confusion matrix of pixels."""

from collections.abc import Sequence

import numpy as np

from otx.algorithms.segmentation.error_analysis import confidence_levels, scored_pixels, sum_confusion
from otx.api.errors import InputError
from otx.runtime.evaluator import Calibration, Choice, Evaluator, Goal, WeightedScore, choose_threshold
from otx.runtime.items import IGNORED, Array, Item, Prediction
from otx.runtime.pipeline import Pipeline
from otx.runtime.ranking_metrics import mean_of_known

_PIXELS_AT_ONCE = 1 << 22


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
        return Prediction(tallies={"confusion": cells, "levels": confidence_levels(item, indices, found)})

    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        """Means are over the labels that occur. Background is not one, but a label painted on it is a mistake."""
        confusion = sum_confusion(found, len(self.pipeline.labels) + 1)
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
        scored = scored_pixels(found)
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
