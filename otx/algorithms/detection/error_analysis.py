"""Reviewing boxes and masks. A condensed prediction's `matches` holds the row of the true object that each found."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from otx.algorithms.detection.metrics import FALSE, HIT, IOU_LEVELS, Ranking, drop_suppressed, is_wanted, scores_of
from otx.runtime.error_analysis import FALSE_POSITIVE, MISSED, NOTHING, Findings, Mistake, Reviewer, more_detail
from otx.runtime.geometry.iou import box_areas, boxes_of, pairwise_iou
from otx.runtime.items import Annotations, Array, Item, Prediction
from otx.runtime.pipeline import Pipeline
from otx.runtime.ranking_metrics import THRESHOLDS, rates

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
        ranking = Ranking.of(truth, found, count)
        scored, wanted, passed = ranking.scored(), ranking.objects.sum(0), ranking.scores >= self.limits[ranking.labels]
        right = np.bincount(ranking.labels[passed & scored.right], minlength=count)
        false = np.bincount(ranking.labels[passed & scored.false], minlength=count)
        rule = "A prediction is right if it overlaps a true object of its label by an IoU of 0.5."
        if has_own_thresholds := self.thresholded and (self.limits != self.pipeline.threshold).any():
            rule += " Some labels have a threshold of their own, which this chart leaves aside."
        return Findings(
            unit="objects",
            labels=names,
            by_label={"Objects": wanted, "Missed": wanted - right, "False positives": false}
            | rates(right, false, wanted),
            confusion=Counter(cell for pair in zip(truth, found, strict=True) for cell in self._confusions(*pair)),
            curves={names[label]: own.scored() for label, own in ranking.by_label().items()},
            trade_off=scored.at(THRESHOLDS),
            threshold=self.pipeline.threshold if self.thresholded and not has_own_thresholds else None,
            rule=rule,
            advice=self._size_advice(truth, found) if self.thresholded else [],
        )

    def mistakes(self, item: Item, found: Prediction) -> list[Mistake]:
        """Each also names what the other side has in its place, which shows a wrong label or a second box."""
        found = drop_suppressed(self.pipeline, found)
        names, labels, scores = self.pipeline.labels, found.annotations.labels, scores_of(found.annotations)
        _, false, missed = self._judge(item, found)
        mistakes, given = [], found.annotations[self.passes(found)]
        for row in np.flatnonzero(false):
            box, score = boxes_of(found.annotations)[row], float(scores[row])
            true = self._label_at(box, item.truth)
            mistakes.append(Mistake(FALSE_POSITIVE, score, true, names[labels[row]], score, box.tolist()))
        too_unsure = dict(zip(found.tallies["matches"].tolist(), scores.tolist(), strict=True))
        for row in np.flatnonzero(missed):
            box, best = boxes_of(item.truth)[row], too_unsure.get(int(row))
            true = names[item.truth.labels[row]]
            mistakes.append(Mistake(MISSED, 1 - (best or 0), true, self._label_at(box, given), best, box.tolist()))
        return mistakes

    def passes(self, found: Prediction) -> Array:
        return scores_of(found.annotations) >= self.limits[found.annotations.labels]

    def _label_at(self, box: Array, objects: Annotations) -> str:
        overlaps = pairwise_iou(box[None], boxes_of(objects))[0]
        return self.pipeline.labels[objects.labels[overlaps.argmax()]] if (overlaps >= IOU_LEVELS[0]).any() else ""

    def _confusions(self, item: Item, found: Prediction) -> Iterator[tuple[str, str]]:
        """The true and given label of each object. A false prediction on a missed object of another label is one."""
        names, labels = self.pipeline.labels, found.annotations.labels
        right, false, missed = self._judge(item, found)
        yield from ((names[label], names[label]) for label in labels[right])
        ious = pairwise_iou(boxes_of(found.annotations)[false], boxes_of(item.truth))
        for label, own in zip(labels[false], ious, strict=True):
            overlaps = own * missed * (item.truth.labels != label)
            if (overlaps >= IOU_LEVELS[0]).any():
                missed[overlaps.argmax()] = False
                yield names[item.truth.labels[overlaps.argmax()]], names[label]
            else:
                yield NOTHING, names[label]
        yield from ((names[label], NOTHING) for label in item.truth.labels[missed])

    def _judge(self, item: Item, found: Prediction) -> tuple[Array, Array, Array]:
        """Which predictions pass and are right, which pass and are false, and which true objects are missed."""
        right, false = (self.passes(found) & (found.tallies[""][:, 0] == outcome) for outcome in (HIT, FALSE))
        missed = is_wanted(item)
        missed[found.tallies["matches"][right]] = False
        return right, false, missed

    def _size_advice(self, truth: Sequence[Item], found: Sequence[Prediction]) -> list[str]:
        """If objects that are small at the network's input are missed often, and twice as often as the others."""
        tile, input_size = self.pipeline.tile_size, np.array(self.pipeline.input_size)
        shrinking, sides, misses = [], [], []
        for item, one in zip(truth, found, strict=True):
            shrinking.append(float((np.minimum((item.height, item.width), tile or np.inf) / input_size).max()))
            sides.append(np.sqrt(box_areas(boxes_of(item.truth)))[is_wanted(item)] / shrinking[-1])
            misses.append(self._judge(item, one)[2][is_wanted(item)])
        is_small, missed = np.concatenate(sides) < _SMALL_SIDE, np.concatenate(misses)
        small, others = missed[is_small], missed[~is_small]
        if small.sum() < _FEWEST_SMALL_MISSES or small.mean() < max(0.2, 2 * others.sum() / max(1, len(others))):
            return []
        contrast = f", against {others.sum():,} of {len(others):,} larger ones" if len(others) else ""
        return [
            f"Show the network more detail. It misses {small.sum():,} of the {len(small):,} objects that are under "
            f"{_SMALL_SIDE} pixels at its input{contrast}. {more_detail(float(np.median(shrinking)), bool(tile))}"
        ]
