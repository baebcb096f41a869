"""Reviewing boxes and masks. A condensed prediction's `matches` holds the row of the true object that each found."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from otx.algorithms.detection.metrics import IOU_LEVELS, UNMATCHED, drop_suppressed, is_wanted
from otx.runtime.error_analysis import (
    FALSE_POSITIVE,
    MISSED,
    NOTHING,
    THRESHOLDS,
    Findings,
    Mistake,
    Reviewer,
    more_detail,
)
from otx.runtime.geometry.iou import box_areas, boxes_of, pairwise_iou
from otx.runtime.items import Annotations, Array, Item, Prediction
from otx.runtime.pipeline import Pipeline
from otx.runtime.ranking_metrics import Scored, rates

_SMALL_SIDE = 24  # in pixels of the network's input
_FEWEST_SMALL_MISSES = 5


class ObjectReviewer(Reviewer[Pipeline]):
    """Without `thresholded`, every prediction counts, however unsure."""

    def __init__(self, pipeline: Pipeline, thresholded: bool = True) -> None:
        super().__init__(pipeline)
        self.thresholded = thresholded
        self.limits = pipeline.thresholds() if thresholded else np.full(len(pipeline.labels), -np.inf)

    def findings(self, truth: Sequence[Item], found: Sequence[Prediction]) -> Findings:
        names, count = self.pipeline.labels, len(self.pipeline.labels)
        found = [drop_suppressed(self.pipeline, one) for one in found]
        judged = (_judge_predictions(item, one) for item, one in zip(truth, found, strict=True))
        labels, scores, right, false = map(np.concatenate, zip(*judged, strict=True))
        wanted = np.bincount(np.concatenate([item.truth.labels[is_wanted(item)] for item in truth]), minlength=count)
        passed = scores >= self.limits[labels]
        counts = [np.bincount(labels[passed & kind], minlength=count) for kind in (right, false)]
        rule = "A prediction is right if it overlaps a true object of its label by an IoU of 0.5."
        if has_own_thresholds := self.thresholded and (self.limits != self.pipeline.threshold).any():
            rule += " Some labels have a threshold of their own, which this chart leaves aside."
        return Findings(
            unit="objects",
            labels=names,
            by_label={"Objects": wanted, "Missed": wanted - counts[0], "False positives": counts[1]}
            | rates(counts[0], counts[1], wanted),
            confusion=Counter(cell for pair in zip(truth, found, strict=True) for cell in self._confusions(*pair)),
            curves={
                names[label]: Scored(scores[own], right[own], false[own], wanted[label])
                for label in np.flatnonzero(wanted).tolist()
                for own in [labels == label]
            },
            trade_off=Scored(scores, right, false, wanted.sum()).at(THRESHOLDS),
            threshold=self.pipeline.threshold if self.thresholded and not has_own_thresholds else None,
            rule=rule,
            advice=self._size_advice(truth, found) if self.thresholded else [],
        )

    def mistakes(self, item: Item, found: Prediction) -> list[Mistake]:
        """Each also names what the other side has in its place, which shows a wrong label or a second box."""
        found = drop_suppressed(self.pipeline, found)
        names, matches = self.pipeline.labels, found.tallies["matches"]
        labels, scores, right, false = _judge_predictions(item, found)
        passed = scores >= self.limits[labels]
        mistakes, given, missed = [], found.annotations[passed], self._missed(item, found)
        for row in np.flatnonzero(passed & false):
            box, score = boxes_of(found.annotations)[row], float(scores[row])
            true = self._label_at(box, item.truth)
            mistakes.append(Mistake(FALSE_POSITIVE, score, true, names[labels[row]], score, box.tolist()))
        too_unsure = dict(zip(matches[right].tolist(), scores[right].tolist(), strict=True))
        for row in np.flatnonzero(missed):
            box, best = boxes_of(item.truth)[row], too_unsure.get(int(row))
            true = names[item.truth.labels[row]]
            mistakes.append(Mistake(MISSED, 1 - (best or 0), true, self._label_at(box, given), best, box.tolist()))
        return mistakes

    def _label_at(self, box: Array, objects: Annotations) -> str:
        overlaps = pairwise_iou(box[None], boxes_of(objects))[0]
        return self.pipeline.labels[objects.labels[overlaps.argmax()]] if (overlaps >= IOU_LEVELS[0]).any() else ""

    def _confusions(self, item: Item, found: Prediction) -> Iterator[tuple[str, str]]:
        """The true and given label of each object. A false prediction on a missed object of another label is one."""
        names, boxes = self.pipeline.labels, boxes_of(item.truth)
        labels, scores, right, false = _judge_predictions(item, found)
        passed, missed = scores >= self.limits[labels], self._missed(item, found)
        yield from ((names[label], names[label]) for label in labels[passed & right])
        rows = np.flatnonzero(passed & false)
        for row, ious in zip(rows, pairwise_iou(boxes_of(found.annotations)[rows], boxes), strict=True):
            overlaps = ious * missed * (item.truth.labels != labels[row])
            if (overlaps >= IOU_LEVELS[0]).any():
                missed[overlaps.argmax()] = False
                yield names[item.truth.labels[overlaps.argmax()]], names[labels[row]]
            else:
                yield NOTHING, names[labels[row]]
        yield from ((names[label], NOTHING) for label in item.truth.labels[missed])

    def _missed(self, item: Item, found: Prediction) -> Array:
        """Which true objects have no prediction that passes its threshold."""
        labels, scores, right, _ = _judge_predictions(item, found)
        missed = is_wanted(item)
        missed[found.tallies["matches"][right & (scores >= self.limits[labels])]] = False
        return missed

    def _size_advice(self, truth: Sequence[Item], found: Sequence[Prediction]) -> list[str]:
        """If objects that are small at the network's input are missed often, and twice as often as the others."""
        tile, input_size = self.pipeline.tile_size, np.array(self.pipeline.input_size)
        shrinking, sides, misses = [], [], []
        for item, one in zip(truth, found, strict=True):
            shrinking.append(float((np.minimum((item.height, item.width), tile or np.inf) / input_size).max()))
            sides.append(np.sqrt(box_areas(boxes_of(item.truth)))[is_wanted(item)] / shrinking[-1])
            misses.append(self._missed(item, one)[is_wanted(item)])
        is_small, missed = np.concatenate(sides) < _SMALL_SIDE, np.concatenate(misses)
        small, others = missed[is_small], missed[~is_small]
        if small.sum() < _FEWEST_SMALL_MISSES or small.mean() < max(0.2, 2 * others.sum() / max(1, len(others))):
            return []
        contrast = f", against {others.sum():,} of {len(others):,} larger ones" if len(others) else ""
        return [
            f"Show the network more detail. It misses {small.sum():,} of the {len(small):,} objects that are under "
            f"{_SMALL_SIDE} pixels at its input{contrast}. {more_detail(float(np.median(shrinking)), bool(tile))}"
        ]


def _judge_predictions(item: Item, found: Prediction) -> tuple[Array, Array, Array, Array]:
    """Each prediction's label and score, and whether it is right or false. One within a crowd is neither."""
    rows, matches = found.annotations, found.tallies["matches"]
    right = np.append(is_wanted(item), False)[matches]
    return rows.labels, np.zeros(0) if rows.scores is None else rows.scores, right, matches == UNMATCHED
