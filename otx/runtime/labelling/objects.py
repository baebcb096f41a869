"""Label help for boxes, rotated boxes and instance masks."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from otx.runtime.items import Array, Item, Prediction
from otx.runtime.labelling.labeller import Answers, Doubt, Labeller
from otx.runtime.objects.overlap import box_overlap, boxes_of, touching

if TYPE_CHECKING:
    from otx.runtime.objects.detection import DetectionPipeline

_UNSURE_FROM = 0.5  # of a label's threshold
_SAME_OBJECT = 0.5


class ObjectLabeller(Labeller):
    def __init__(self, pipeline: "DetectionPipeline") -> None:
        self.pipeline = pipeline

    def kept(self, item: Item, found: Prediction) -> Prediction:
        return Prediction(found.annotations[self._sureness(found) >= _UNSURE_FROM])

    def pseudo_labelled(self, known: Answers, unknown: Answers) -> list[Item]:
        """An object that falls short of its threshold becomes a crowd, which is neither learned nor background."""
        return [
            replace(item, truth=replace(found.annotations, scores=None, crowd=self._sureness(found) < 1))
            for item, found in unknown
        ]

    def doubts(self, known: Answers) -> list[Doubt]:
        return [doubt for answer in known if (doubt := self._worst(*answer))]

    def uncertainty(self, found: Prediction) -> float:
        """Grows with the number of candidates near their threshold."""
        return float(1 - np.exp(-(1 - 2 * np.abs(self._sureness(found) - 1)).clip(0).sum() / 4))

    def _sureness(self, found: Prediction) -> Array:
        assert found.annotations.scores is not None
        return found.annotations.scores / self.pipeline.thresholds()[found.annotations.labels].clip(1e-3)

    def _worst(self, item: Item, found: Prediction) -> Doubt | None:
        """A sure prediction without a true object of its label, or a true object that nothing was predicted on."""
        truth, rows, names = self.pipeline.truth_of(item), found.annotations, self.pipeline.labels
        assert rows.scores is not None
        overlap = np.zeros((len(rows), len(truth)))
        if len((pairs := touching(replace(rows, labels=rows.labels * 0), replace(truth, labels=truth.labels * 0)))[0]):
            overlap[pairs] = box_overlap(rows[pairs[0]], truth[pairs[1]])
        same = overlap >= _SAME_OBJECT
        agreed = same & (rows.labels[:, None] == truth.labels)
        options = []
        for row in np.flatnonzero(~agreed.any(1) & ~np.isin(rows.labels, item.ignored_labels)):
            given = names[truth.labels[overlap[row].argmax()]] if same[row].any() else ""
            support = (rows.scores[:, None] * agreed)[:, same[row]].max(initial=0)
            options.append((rows.scores[row] - support, given, names[rows.labels[row]], boxes_of(rows)[row]))
        for row in np.flatnonzero(~same.any(0) & (True if truth.crowd is None else ~truth.crowd)):
            options.append(
                (0.5, names[truth.labels[row]], "", boxes_of(truth)[row])
            )  # the model may be the one at fault
        if not options:
            return None
        doubt, given, suggested, box = max(options, key=lambda option: option[0])
        bbox = np.round([*box[:2], *(box[2:] - box[:2])]).tolist()
        return Doubt(item.name, max(0.0, float(doubt)), given, suggested, bbox)
