"""Label help for boxes, rotated boxes and instance masks."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from otx.algorithms.detection.metrics import ObjectThresholds, scores_of
from otx.runtime.geometry.iou import boxes_of, pairwise_iou
from otx.runtime.items import Array, Item, Prediction
from otx.runtime.pseudo_labels import Answers, LabelIssue, PseudoLabeller

_UNSURE_FROM = 0.5  # of a label's threshold
_LOWEST_BAR = 0.3  # likewise
_SAME_OBJECT = 0.5


class ObjectLabeller(PseudoLabeller):
    def __init__(self, pipeline: ObjectThresholds) -> None:
        self.pipeline = pipeline

    def kept(self, item: Item, found: Prediction) -> Prediction:
        return Prediction(found.annotations[self._sureness(found) >= _UNSURE_FROM * _LOWEST_BAR])

    def pseudo_labelled(self, known: Answers, unknown: Answers) -> list[Item]:
        """An object that falls short of its label's bar becomes a crowd, which is neither learned nor background."""
        bars, items = self._bars([item for item, _ in known], [found for _, found in unknown]), []
        for item, found in unknown:
            sureness = self._sureness(found) / bars[found.annotations.labels]
            truth = replace(found.annotations, scores=None, crowd=sureness < 1)
            items.append(replace(item, truth=truth[sureness >= _UNSURE_FROM]))
        return items

    def label_issues(self, known: Answers) -> list[LabelIssue]:
        return [doubt for answer in known if (doubt := self._worst(*answer))]

    def uncertainty(self, found: Prediction) -> float:
        """Grows with the number of candidates near their threshold."""
        return float(1 - np.exp(-(1 - 2 * np.abs(self._sureness(found) - 1)).clip(0).sum() / 4))

    def _sureness(self, found: Prediction) -> Array:
        return scores_of(found.annotations) / self.pipeline.thresholds()[found.annotations.labels].clip(1e-3)

    def _bars(self, labelled: list[Item], found: list[Prediction]) -> Array:
        """Each label's threshold is lowered until its objects are as frequent as in the labelled images.

        The common threshold suits the commonest label. Rare ones score lower, and would be learned as background.
        """
        labels = np.concatenate([one.annotations.labels for one in found])
        sureness, bars = np.concatenate([self._sureness(one) for one in found]), np.ones(len(self.pipeline.labels))
        counts = np.bincount(np.concatenate([item.truth.labels for item in labelled]), minlength=len(bars))
        unchecked = Counter(label for item in labelled for label in item.ignored_labels)
        for label in np.flatnonzero(counts).tolist():
            expected = math.ceil(counts[label] * len(found) / max(1, len(labelled) - unchecked[label]))
            surest = np.sort(sureness[labels == label])[-expected:]
            bars[label] = np.clip(surest.min(initial=1), _LOWEST_BAR, 1)
        return bars

    def _worst(self, item: Item, found: Prediction) -> LabelIssue | None:
        """A sure prediction without a true object of its label, or a true object that nothing was predicted on."""
        truth, names = self.pipeline.truth_of(item), self.pipeline.labels
        rows = found.annotations[self._sureness(found) >= _UNSURE_FROM]
        scores, overlap = scores_of(rows), pairwise_iou(boxes_of(rows), boxes_of(truth), truth.crowd)
        same = overlap >= _SAME_OBJECT
        agreed = same & (rows.labels[:, None] == truth.labels)
        options = []
        for row in np.flatnonzero(~agreed.any(1) & ~np.isin(rows.labels, item.ignored_labels)):
            given = names[truth.labels[overlap[row].argmax()]] if same[row].any() else ""
            support = (scores[:, None] * agreed)[:, same[row]].max(initial=0)
            options.append((scores[row] - support, given, names[rows.labels[row]], boxes_of(rows)[row]))
        for row in np.flatnonzero(~same.any(0) & ~truth.is_crowd):  # here the model may be the one at fault
            options.append((0.5, names[truth.labels[row]], "", boxes_of(truth)[row]))
        if not options:
            return None
        doubt, given, suggested, box = max(options, key=lambda option: option[0])
        bbox = np.round([*box[:2], *(box[2:] - box[:2])]).tolist()
        return LabelIssue(item.name, max(0.0, float(doubt)), given, suggested, bbox)
