"""COCO's average precision for any measure of overlap, and the F1 score that thresholds are chosen by."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from otx.algorithms.detection.thresholds import ALWAYS, AUTO, SURVIVES, survives_across_labels
from otx.api.errors import InputError
from otx.runtime.evaluator import Calibration, Evaluator, Goal, WeightedScore, choose_by_label
from otx.runtime.geometry.iou import IoU, box_iou, boxes_of, find_touching_pairs
from otx.runtime.items import Annotations, Array, Item, Prediction
from otx.runtime.kinds import BOXES, kinds_in
from otx.runtime.pipeline import Pipeline, Settings
from otx.runtime.ranking_metrics import Scored, mean_of_known

IOU_LEVELS = np.linspace(0.5, 0.95, 10)
FALSE, HIT, IGNORED_MATCH = 0, 1, -1
UNMATCHED = -1

_RECALL_LEVELS = np.linspace(0, 1, 101)
_THRESHOLDS = np.arange(1, 40) / 40


def is_scored(truth: Annotations) -> Array:
    return [BOXES, *kinds_in(truth)][-1].is_scored(truth)


def outcomes(matched: Array, truth: Annotations) -> Array:
    """For each of `matches`: HIT, FALSE, or IGNORED_MATCH for an object that does not count, such as a crowd."""
    return np.append(np.where(is_scored(truth), HIT, IGNORED_MATCH), FALSE).astype(np.int8)[matched]


def matches(ranked: Annotations, truth: Annotations, overlap: IoU, pairs: Sequence[Array] | None = None) -> Array:
    """For each prediction and each of IOU_LEVELS: the row of the object that it found, or UNMATCHED."""
    result = np.full((len(ranked), len(IOU_LEVELS)), UNMATCHED, np.int32)
    rows, targets = pairs or find_touching_pairs(ranked, truth)
    if not len(rows):
        return result
    ious = overlap(ranked[rows], truth[targets])
    crowd, free = truth.is_crowd, np.ones((len(truth), len(IOU_LEVELS)), bool)
    # Each prediction in turn takes its closest free object; as in COCO, the later of equals, and a crowd last.
    order = np.lexsort((-targets, -ious, ~is_scored(truth)[targets], rows))
    for pair in order[ious[order] >= IOU_LEVELS[0]]:
        row, target = rows[pair], targets[pair]
        levels = (ious[pair] >= IOU_LEVELS) & free[target] & (result[row] == UNMATCHED)
        result[row, levels] = target
        free[target, levels] = crowd[target]
    return result


@dataclass(frozen=True)
class Ranking:
    """The predictions of a whole set, by falling score."""

    labels: Array
    scores: Array
    outcomes: Array
    objects: Array  # how many of each label there are to find
    images: Array  # the position of each prediction's image

    @classmethod
    def of(cls, found: Sequence[Annotations], judged: Sequence[Array], objects: Array) -> Self:
        scores = np.concatenate([np.zeros(0) if rows.scores is None else rows.scores for rows in found])
        order = np.argsort(-scores, kind="stable")
        labels = np.concatenate([rows.labels for rows in found])
        images = np.repeat(np.arange(len(found)), [len(rows) for rows in found])
        return cls(labels[order], scores[order], np.concatenate(judged)[order], objects, images[order])

    def of_labels(self, labels: Sequence[int]) -> Self:
        rows, objects = np.isin(self.labels, labels), self.objects * np.isin(np.arange(len(self.objects)), labels)
        return type(self)(self.labels[rows], self.scores[rows], self.outcomes[rows], objects, self.images[rows])

    def scored(self) -> Scored:
        """At IoU 0.5."""
        return Scored(self.scores, self.outcomes[:, 0] == HIT, self.outcomes[:, 0] == FALSE, self.objects.sum())

    def average_precisions(self, counts: Array, objects: Array) -> Array:
        """Resamples x IOU_LEVELS, of one label.

        Args:
            counts: Resamples x images: how often each is drawn.
            objects: How many each image has to find.
        """
        weights, totals = counts[:, self.images], counts @ objects
        given, columns = weights.cumsum(1), []
        for judged in self.outcomes.T:
            places, ignored = np.flatnonzero(judged == HIT), judged == IGNORED_MATCH
            hits = weights[:, places].cumsum(1)
            answers = (given - (weights * ignored).cumsum(1) if ignored.any() else given)[:, places]
            envelope = np.maximum.accumulate((hits / answers.clip(1))[:, ::-1], axis=1)[:, ::-1]
            levels_reached = np.searchsorted(_RECALL_LEVELS, hits / totals.clip(1)[:, None], side="right")
            columns.append((envelope * np.diff(levels_reached, prepend=0)).sum(1))
        return np.where(totals[:, None] > 0, np.column_stack(columns) / len(_RECALL_LEVELS), np.nan)

    def f1(self, thresholds: Array | float) -> float:
        """At IoU 0.5, over all objects, with one threshold or one for each label."""
        limits = np.broadcast_to(thresholds, self.objects.shape)[self.labels]
        passed = self.outcomes[self.scores >= limits, 0]
        return float(2 * np.sum(passed == HIT) / max(1, np.sum(passed != IGNORED_MATCH) + self.objects.sum()))

    def best_threshold(self) -> float | None:
        """The middle one of those with the best F1, which leaves room on both sides. None if nothing is found."""
        curve = np.array([self.f1(threshold) for threshold in _THRESHOLDS])
        best = _THRESHOLDS[curve == curve.max()]
        return float(best[len(best) // 2]) if curve.any() else None


@dataclass(frozen=True, kw_only=True)
class ObjectThresholds(Pipeline[Settings]):
    """The part of the pipeline that scoring needs: what is true of an image, and which candidates are reported."""

    nms_threshold: float = 0.5
    prefers_agnostic_nms: bool = False  # on validation
    stated_agnostic_nms: str = AUTO
    fixed_threshold: bool = False
    inherited_thresholds: Mapping[str, float] = field(default_factory=dict)  # of old classes that had no new data

    # What predictions are scored by, under the prefix of the metrics' names. The first is the task's own.
    ious: ClassVar[dict[str, IoU]] = {"": box_iou}

    @classmethod
    def truth_of(cls, item: Item) -> Annotations:
        """The item's objects, with the geometry that this task learns and scores."""
        return replace(item.truth, boxes=boxes_of(item.truth))

    @property
    def class_agnostic_nms(self) -> bool:
        return self.prefers_agnostic_nms if self.stated_agnostic_nms == AUTO else self.stated_agnostic_nms == ALWAYS

    def thresholds(self) -> Array:
        by_name = {**({} if self.fixed_threshold else self.inherited_thresholds), **self.class_thresholds}
        return np.array([by_name.get(name, self.threshold) for name in self.labels])

    def apply_threshold(self, found: Prediction, threshold: float | None = None) -> Prediction:
        if self.class_agnostic_nms:
            objects = found.annotations
            found = replace(found, annotations=objects[survives_across_labels(objects, self.nms_threshold)])
        return super().apply_threshold(found, threshold)

    def evaluator(self) -> "DetectionEvaluator":
        return DetectionEvaluator(self)


class DetectionEvaluator(Evaluator[ObjectThresholds]):
    def condense(self, item: Item, found: Prediction) -> Prediction:
        truth, ranked = self.pipeline.truth_of(item), found.annotations
        ranked = ranked[~np.isin(ranked.labels, item.ignored_labels)]
        pairs = self.find_pairs(ranked, truth)
        matched = {prefix: matches(ranked, truth, overlap, pairs) for prefix, overlap in self.pipeline.ious.items()}
        judged = {prefix: outcomes(rows, truth) for prefix, rows in matched.items()}
        survives = survives_across_labels(ranked, self.pipeline.nms_threshold)
        return reviewable(ranked, matched[""], judged | {SURVIVES: survives})

    def find_pairs(self, ranked: Annotations, truth: Annotations) -> tuple[Array, ...]:
        """The rows of the predictions and of the true objects that could match."""
        return find_touching_pairs(ranked, truth)

    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        scores: dict[str, float] = {}
        for prefix in self.pipeline.ious:
            by_label = self._precisions(truth, found, prefix)(np.ones((1, len(truth)), int))
            if not by_label:
                raise InputError("None of the images has an object, so there is nothing to score. Give labelled data.")
            by_level = np.concatenate(list(by_label.values())).mean(axis=0)
            scores |= {f"{prefix}mAP": by_level.mean(), f"{prefix}AP50": by_level[0], f"{prefix}AP75": by_level[5]}
            if not prefix:
                per_class = {f"AP/{name}": levels.mean() for name, levels in by_label.items()}
        scores["F1"] = self._reported(truth, found).f1(self.pipeline.thresholds())
        return {name: float(value) for name, value in (scores | per_class).items()}

    def weighted_score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> WeightedScore:
        precisions = self._precisions(truth, found)
        return lambda counts: mean_of_known(np.column_stack([own.mean(1) for own in precisions(counts).values()]))

    def calibrate(self, truth: Sequence[Item], found: Sequence[Prediction], goal: Goal) -> Calibration:
        """The thresholds are stored as validation's are, so a stated one wins, and training chooses them again."""
        ranking, names = self._reported(truth, found), self.pipeline.labels
        labels = {name: ranking.of_labels([label]).scored() for label, name in enumerate(names)}
        common, choices = choose_by_label(labels, dict(zip(names, self.pipeline.thresholds(), strict=True)), goal)
        return Calibration(
            goal,
            {"postprocessing.result_based_confidence_threshold": True, "postprocessing.class_thresholds": ""},
            {"threshold": common, "inherited_thresholds": {choice.label: choice.after for choice in choices}},
            choices,
        )

    def fit_thresholds(self, truth: Sequence[Item], found: Sequence[Prediction]) -> ObjectThresholds:
        """Also chooses between NMS within and across labels, unless some labels have no validation data."""
        if self.pipeline.inherited_thresholds:
            return self._with_best_threshold(truth, found)
        options = [
            replace(self.pipeline, prefers_agnostic_nms=agnostic).evaluator()._with_best_threshold(truth, found)
            for agnostic in (False, True)
        ]
        return max(options, key=lambda option: option.evaluator()._reported(truth, found).f1(option.thresholds()))

    def inherit_thresholds(self, earlier: Pipeline, labels: Sequence[str]) -> ObjectThresholds:
        chosen = dict(zip(earlier.labels, replace(earlier, class_thresholds={}).thresholds().tolist(), strict=True))
        threshold = self.pipeline.threshold if self.pipeline.fixed_threshold else earlier.threshold
        return replace(
            self.pipeline,
            threshold=threshold,
            inherited_thresholds={name: chosen[name] for name in labels},
            prefers_agnostic_nms=isinstance(earlier, ObjectThresholds) and earlier.prefers_agnostic_nms,
        )

    def _with_best_threshold(self, truth: Sequence[Item], found: Sequence[Prediction]) -> ObjectThresholds:
        if self.pipeline.fixed_threshold:
            return self.pipeline
        with_own = self.pipeline.inherited_thresholds.keys() | self.pipeline.class_thresholds.keys()
        sharing = [label for label, name in enumerate(self.pipeline.labels) if name not in with_own]
        best = self._reported(truth, found).of_labels(sharing).best_threshold()
        return self.pipeline if best is None else replace(self.pipeline, threshold=best)

    def _precisions(
        self, truth: Sequence[Item], found: Sequence[Prediction], prefix: str = ""
    ) -> Callable[[Array], dict[str, Array]]:
        """From resamples to the `average_precisions` of each label that has objects."""
        ranking, objects, names = self._ranking(truth, found, prefix), self._objects(truth), self.pipeline.labels
        by_label = {label: ranking.of_labels([label]) for label in np.flatnonzero(ranking.objects).tolist()}
        return lambda counts: {names[n]: own.average_precisions(counts, objects[:, n]) for n, own in by_label.items()}

    def _ranking(self, truth: Sequence[Item], found: Sequence[Prediction], prefix: str = "") -> Ranking:
        objects = self._objects(truth).sum(0)
        return Ranking.of([one.annotations for one in found], [one.tallies[prefix] for one in found], objects)

    def _reported(self, truth: Sequence[Item], found: Sequence[Prediction]) -> Ranking:
        return self._ranking(truth, [drop_suppressed(self.pipeline, one) for one in found])

    def _objects(self, truth: Sequence[Item]) -> Array:
        """Images x labels: how many there are to find."""
        count = len(self.pipeline.labels)
        return np.array([np.bincount(item.truth.labels[is_wanted(item)], minlength=count) for item in truth])


def is_wanted(item: Item) -> Array:
    """Which true objects count as missed if nothing finds them."""
    return is_scored(item.truth) & ~np.isin(item.truth.labels, item.ignored_labels)


def reviewable(ranked: Annotations, matches: Array, tallies: dict[str, Array]) -> Prediction:
    """A condensed prediction, from the result of `matches`."""
    boxes = Annotations(ranked.labels, ranked.scores, ranked.boxes)
    return Prediction(boxes, tallies=tallies | {"matches": matches[:, 0].copy()})


def drop_suppressed(pipeline: Pipeline, condensed: Prediction) -> Prediction:
    """A condensed prediction without the rows that the pipeline suppresses across labels."""
    if not (isinstance(pipeline, ObjectThresholds) and pipeline.class_agnostic_nms and SURVIVES in condensed.tallies):
        return condensed
    rows = condensed.tallies[SURVIVES]
    tallies = {name: values[rows] for name, values in condensed.tallies.items()}
    return replace(condensed, annotations=condensed.annotations[rows], tallies=tallies)
