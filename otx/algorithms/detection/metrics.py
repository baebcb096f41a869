"""COCO's average precision for any measure of overlap, and the F1 score that thresholds are chosen by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from otx.algorithms.detection.planning import drop_crowds
from otx.algorithms.detection.thresholds import ALWAYS, AUTO, SURVIVES, survives_across_labels
from otx.api.errors import InputError
from otx.runtime.calibration import Calibration, Goal, choose_by_label
from otx.runtime.evaluator import Evaluator, WeightedScore
from otx.runtime.geometry.iou import IoU, box_iou, boxes_of, find_touching_pairs
from otx.runtime.items import Annotations, Array, Item, Prediction
from otx.runtime.pipeline import Pipeline, Settings
from otx.runtime.ranking_metrics import Scored, mean_of_known

IOU_LEVELS = np.linspace(0.5, 0.95, 10)
FALSE, HIT, IGNORED_MATCH = 0, 1, -1
UNMATCHED = -1

_RECALL_LEVELS = np.linspace(0, 1, 101)
_THRESHOLDS = np.arange(1, 40) / 40


def outcomes(matched: Array, truth: Annotations) -> Array:
    """For each of `matches`: HIT, FALSE, or IGNORED_MATCH within a crowd."""
    by_row = np.full(len(truth), HIT) if truth.crowd is None else np.where(truth.crowd, IGNORED_MATCH, HIT)
    return np.append(by_row, FALSE).astype(np.int8)[matched]


def matches(ranked: Annotations, truth: Annotations, overlap: IoU) -> Array:
    """For each prediction and each of IOU_LEVELS: the row of the object that it found, or UNMATCHED."""
    result = np.full((len(ranked), len(IOU_LEVELS)), UNMATCHED, np.int32)
    rows, targets = find_touching_pairs(ranked, truth)
    if not len(rows):
        return result
    ious = overlap(ranked[rows], truth[targets])
    crowd = np.zeros(len(truth), bool) if truth.crowd is None else truth.crowd
    free = np.ones((len(truth), len(IOU_LEVELS)), bool)
    # Each prediction in turn takes its closest free object; as in COCO, the later of equals, and a crowd last.
    order = np.lexsort((-targets, -ious, crowd[targets], rows))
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

    def average_precisions(self) -> dict[int, Array]:
        """At each of IOU_LEVELS, for each label that has objects."""
        return {
            label: np.array([_average_precision(level, count) for level in self.outcomes[self.labels == label].T])
            for label, count in enumerate(self.objects.tolist())
            if count
        }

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


def _average_precision(judged: Array, objects: int) -> float:
    hits = np.cumsum(judged[judged != IGNORED_MATCH])
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope[np.searchsorted(hits / objects, _RECALL_LEVELS)].mean())


def _weighted_average_precision(ranking: Ranking, counts: Array, objects: Array) -> Array:
    """One label's AP over all IOU_LEVELS, for each row of `counts`, in which it has so many `objects`."""
    weights = counts[:, ranking.images]
    given, total = weights.cumsum(1), np.zeros(len(counts))
    for judged in ranking.outcomes.T:
        places, ignored = np.flatnonzero(judged == HIT), judged == IGNORED_MATCH
        hits = weights[:, places].cumsum(1)
        answers = (given - (weights * ignored).cumsum(1) if ignored.any() else given)[:, places]
        envelope = np.maximum.accumulate((hits / answers.clip(1))[:, ::-1], axis=1)[:, ::-1]
        levels_reached = np.searchsorted(_RECALL_LEVELS, hits / objects.clip(1)[:, None], side="right")
        total += (envelope * np.diff(levels_reached, prepend=0)).sum(1)
    return np.where(objects > 0, total / len(_RECALL_LEVELS) / len(IOU_LEVELS), np.nan)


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
        if len(item.truth) and item.truth.boxes is None:
            raise InputError(f"{item.name}: has labels for the whole image, but no objects. Give data with shapes.")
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
        matched = {prefix: matches(ranked, truth, overlap) for prefix, overlap in self.pipeline.ious.items()}
        judged = {prefix: outcomes(rows, truth) for prefix, rows in matched.items()}
        survives = survives_across_labels(ranked, self.pipeline.nms_threshold)
        return reviewable(ranked, matched[""], judged | {SURVIVES: survives})

    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        scores: dict[str, float] = {}
        for prefix in self.pipeline.ious:
            by_label = self._ranking(truth, found, prefix).average_precisions()
            if not by_label:
                raise InputError("None of the images has an object, so there is nothing to score. Give labelled data.")
            by_level = np.mean(list(by_label.values()), axis=0)
            scores |= {f"{prefix}mAP": by_level.mean(), f"{prefix}AP50": by_level[0], f"{prefix}AP75": by_level[5]}
            if not prefix:
                per_class = {f"AP/{self.pipeline.labels[label]}": levels.mean() for label, levels in by_label.items()}
        scores["F1"] = self._reported(truth, found).f1(self.pipeline.thresholds())
        return {name: float(value) for name, value in (scores | per_class).items()}

    def weighted_score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> WeightedScore:
        ranking, objects = self._ranking(truth, found), self._objects(truth)
        by_label = {label: ranking.of_labels([label]) for label in np.flatnonzero(ranking.objects).tolist()}

        def mean_precision(counts: Array) -> Array:
            columns = [
                _weighted_average_precision(own, counts, counts @ objects[:, label]) for label, own in by_label.items()
            ]
            return mean_of_known(np.column_stack(columns))

        return mean_precision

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

    def _ranking(self, truth: Sequence[Item], found: Sequence[Prediction], prefix: str = "") -> Ranking:
        objects = self._objects(truth).sum(0)
        return Ranking.of([one.annotations for one in found], [one.tallies[prefix] for one in found], objects)

    def _reported(self, truth: Sequence[Item], found: Sequence[Prediction]) -> Ranking:
        return self._ranking(truth, [drop_suppressed(self.pipeline, one) for one in found])

    def _objects(self, truth: Sequence[Item]) -> Array:
        """Images x labels: how many there are to find."""
        objects = np.zeros((len(truth), len(self.pipeline.labels)), np.int32)
        for row, item in zip(objects, truth, strict=True):
            np.add.at(row, drop_crowds(item.truth).labels, 1)
            row[list(item.ignored_labels)] = 0
        return objects


def reviewable(ranked: Annotations, matches: Array, tallies: dict[str, Array]) -> Prediction:
    """A condensed prediction, from the result of `matches`."""
    return Prediction(replace(ranked, corners=None, masks=None), tallies=tallies | {"matches": matches[:, 0].copy()})


def drop_suppressed(pipeline: Pipeline, condensed: Prediction) -> Prediction:
    """A condensed prediction without the rows that the pipeline suppresses across labels."""
    if not (isinstance(pipeline, ObjectThresholds) and pipeline.class_agnostic_nms and SURVIVES in condensed.tallies):
        return condensed
    rows = condensed.tallies[SURVIVES]
    tallies = {name: values[rows] for name, values in condensed.tallies.items()}
    return replace(condensed, annotations=condensed.annotations[rows], tallies=tallies)
