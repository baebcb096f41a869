"""COCO's average precision for any measure of overlap, and the thresholds and the NMS that F1 chooses.

Class-agnostic NMS leaves one label on an object, after NMS within each label. mAP ranks all candidates, as COCO's does.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from otx.api.errors import InputError
from otx.runtime.evaluator import Calibration, Evaluator, Goal, WeightedScore, choose_by_label
from otx.runtime.geometry.iou import IoU, box_iou, boxes_of, find_touching_pairs, nms
from otx.runtime.items import Annotations, Array, Arrays, Item, Prediction
from otx.runtime.kinds import BOXES, kinds_in
from otx.runtime.pipeline import Pipeline, Settings
from otx.runtime.ranking_metrics import Scored, mean_of_known

IOU_LEVELS = np.linspace(0.5, 0.95, 10)
FALSE, HIT, IGNORED_MATCH = 0, 1, -1  # the last is on an object that does not count, such as a crowd
UNMATCHED = -1

_RECALL_LEVELS = np.linspace(0, 1, 101)
_THRESHOLDS = np.arange(1, 40) / 40
AUTO, ALWAYS, NEVER = "Auto", "Always", "Never"
SURVIVES = "survives"  # the key of `survives_across_labels` in a condensed prediction's tallies


def is_scored(truth: Annotations) -> Array:
    return [BOXES, *kinds_in(truth)][-1].is_scored(truth)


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
    images: Array  # the position of each prediction's image
    objects: Array  # images x labels: how many there are to find

    @classmethod
    def of(cls, truth: Sequence[Item], found: Sequence[Prediction], label_count: int, prefix: str = "") -> Self:
        """From condensed predictions, by the measure of overlap that has this prefix."""
        scores = np.concatenate([scores_of(one.annotations) for one in found])
        labels = np.concatenate([one.annotations.labels for one in found])
        outcomes = np.concatenate([one.tallies[prefix] for one in found])
        images = np.repeat(np.arange(len(found)), [len(one.annotations) for one in found])
        objects = np.array([np.bincount(item.truth.labels[is_wanted(item)], minlength=label_count) for item in truth])
        order = np.argsort(-scores, kind="stable")
        return cls(labels[order], scores[order], outcomes[order], images[order], objects)

    def by_label(self) -> dict[int, Self]:
        """Of each label that has objects."""
        return {label: self.of_labels([label]) for label in np.flatnonzero(self.objects.any(0)).tolist()}

    def of_labels(self, labels: Sequence[int]) -> Self:
        rows, objects = np.isin(self.labels, labels), self.objects[:, labels]
        return type(self)(self.labels[rows], self.scores[rows], self.outcomes[rows], self.images[rows], objects)

    def scored(self) -> Scored:
        """At IoU 0.5."""
        return Scored(self.scores, self.outcomes[:, 0] == HIT, self.outcomes[:, 0] == FALSE, self.objects.sum())

    def average_precisions(self, counts: Array) -> Array:
        """Resamples x IOU_LEVELS, of one label. `counts` is resamples x images: how often each is drawn."""
        weights, totals = counts[:, self.images], counts @ self.objects[:, 0]
        given, columns = weights.cumsum(1), []
        for judged in self.outcomes.T:
            places, ignored = np.flatnonzero(judged == HIT), judged == IGNORED_MATCH
            hits = weights[:, places].cumsum(1)
            answers = (given - (weights * ignored).cumsum(1) if ignored.any() else given)[:, places]
            envelope = np.maximum.accumulate((hits / answers.clip(1))[:, ::-1], axis=1)[:, ::-1]
            levels_reached = np.searchsorted(_RECALL_LEVELS, hits / totals.clip(1)[:, None], side="right")
            columns.append((envelope * np.diff(levels_reached, prepend=0)).sum(1))
        return np.where(totals[:, None] > 0, np.column_stack(columns) / len(_RECALL_LEVELS), np.nan)

    def f1(self, thresholds: Array) -> float:
        """At IoU 0.5, over all objects, with a threshold for each label."""
        passed = self.outcomes[self.scores >= thresholds[self.labels], 0]
        return float(2 * np.sum(passed == HIT) / max(1, np.sum(passed != IGNORED_MATCH) + self.objects.sum()))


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
            survives = survives_across_labels(found.annotations, self.nms_threshold)
            found = replace(found, annotations=found.annotations[survives])
        return super().apply_threshold(found, threshold)

    def evaluator(self) -> "DetectionEvaluator":
        return DetectionEvaluator(self)


class DetectionEvaluator(Evaluator[ObjectThresholds]):
    def condense(self, item: Item, found: Prediction) -> Prediction:
        truth, ranked = self.pipeline.truth_of(item), found.annotations
        ranked = ranked[~np.isin(ranked.labels, item.ignored_labels)]
        pairs = self.find_pairs(ranked, truth)
        matched = {prefix: matches(ranked, truth, overlap, pairs) for prefix, overlap in self.pipeline.ious.items()}
        survives = survives_across_labels(ranked, self.pipeline.nms_threshold)
        return reviewable(ranked, truth, matched, {SURVIVES: survives})

    def find_pairs(self, ranked: Annotations, truth: Annotations) -> tuple[Array, ...]:
        """The rows of the predictions and of the true objects that could match."""
        return find_touching_pairs(ranked, truth)

    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        scores: dict[str, float] = {}
        names, once = self.pipeline.labels, np.ones((1, len(truth)), int)
        for prefix in self.pipeline.ious:
            rankings = Ranking.of(truth, found, len(names), prefix).by_label()
            by_label = {names[label]: own.average_precisions(once) for label, own in rankings.items()}
            if not by_label:
                raise InputError("None of the images has an object, so there is nothing to score. Give labelled data.")
            by_level = np.concatenate(list(by_label.values())).mean(axis=0)
            scores |= {f"{prefix}mAP": by_level.mean(), f"{prefix}AP50": by_level[0], f"{prefix}AP75": by_level[5]}
            if not prefix:
                per_class = {f"AP/{name}": levels.mean() for name, levels in by_label.items()}
        scores["F1"] = self._reported(truth, found).f1(self.pipeline.thresholds())
        return {name: float(value) for name, value in (scores | per_class).items()}

    def weighted_score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> WeightedScore:
        rankings = Ranking.of(truth, found, len(self.pipeline.labels)).by_label().values()
        return lambda counts: mean_of_known(np.array([own.average_precisions(counts).mean(1) for own in rankings]).T)

    def calibrate(self, truth: Sequence[Item], found: Sequence[Prediction], goal: Goal) -> Calibration:
        """The thresholds are stored as validation's are, so a stated one wins, and training chooses them again."""
        ranking, names = self._reported(truth, found), self.pipeline.labels
        labels = {name: ranking.of_labels([label]).scored() for label, name in enumerate(names)}
        common, choices = choose_by_label(labels, dict(zip(names, self.pipeline.thresholds(), strict=True)), goal)
        params = {"postprocessing.result_based_confidence_threshold": True, "postprocessing.class_thresholds": ""}
        fields = {"threshold": common, "inherited_thresholds": {choice.label: choice.after for choice in choices}}
        return Calibration(goal, params, fields, choices)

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
        """The middle one of those with the best F1, which leaves room on both sides."""
        with_own = self.pipeline.inherited_thresholds.keys() | self.pipeline.class_thresholds.keys()
        sharing = [label for label, name in enumerate(self.pipeline.labels) if name not in with_own]
        curve = np.nan_to_num(self._reported(truth, found).of_labels(sharing).scored().at(_THRESHOLDS)["F1"])
        if self.pipeline.fixed_threshold or not curve.any():
            return self.pipeline
        best = _THRESHOLDS[curve == curve.max()]
        return replace(self.pipeline, threshold=float(best[len(best) // 2]))

    def _reported(self, truth: Sequence[Item], found: Sequence[Prediction]) -> Ranking:
        return Ranking.of(truth, [drop_suppressed(self.pipeline, one) for one in found], len(self.pipeline.labels))


def is_wanted(item: Item) -> Array:
    """Which true objects count as missed if nothing finds them."""
    return is_scored(item.truth) & ~np.isin(item.truth.labels, item.ignored_labels)


def reviewable(ranked: Annotations, truth: Annotations, matched: Arrays, tallies: Arrays) -> Prediction:
    """A condensed prediction. `matched` holds the result of `matches` by prefix, and the tallies gain its outcomes."""
    outcomes = np.append(np.where(is_scored(truth), HIT, IGNORED_MATCH), FALSE).astype(np.int8)
    judged = {prefix: outcomes[rows] for prefix, rows in matched.items()} | {"matches": matched[""][:, 0].copy()}
    return Prediction(Annotations(ranked.labels, ranked.scores, ranked.boxes), tallies=tallies | judged)


def scores_of(objects: Annotations) -> Array:
    return np.zeros(0) if objects.scores is None else objects.scores


def drop_suppressed(pipeline: Pipeline, condensed: Prediction) -> Prediction:
    """A condensed prediction without the rows that the pipeline suppresses across labels."""
    if not (isinstance(pipeline, ObjectThresholds) and pipeline.class_agnostic_nms and SURVIVES in condensed.tallies):
        return condensed
    rows = condensed.tallies[SURVIVES]
    tallies = {name: values[rows] for name, values in condensed.tallies.items()}
    return replace(condensed, annotations=condensed.annotations[rows], tallies=tallies)


def survives_across_labels(found: Annotations, threshold: float) -> Array:
    """For each row, whether no better surviving box of any label overlaps it by more than `threshold`."""
    order = np.argsort(-scores_of(found), kind="stable")
    as_one_label = Annotations(np.zeros(len(found), np.int64), boxes=boxes_of(found))[order]
    return np.isin(np.arange(len(found)), order[nms(as_one_label, box_iou, threshold)])


def parse_class_thresholds(text: str) -> dict[str, float]:
    """From text such as `cat=0.4, dog=0.65`, which fits a flag and a form field. A name may hold spaces and commas."""
    thresholds, rest = {}, text.strip()
    while rest:
        entry = re.match(r"(.+?)\s*=\s*(\d*\.?\d+)\s*(?:,\s*|$)", rest)
        if entry is None or float(entry[2]) > 1:
            raise ValueError(f"'{rest}' is not LABEL=THRESHOLD with a threshold from 0 to 1, such as cat=0.4,dog=0.65")
        thresholds[entry[1]] = float(entry[2])
        rest = rest[entry.end() :]
    return thresholds


def checked_class_thresholds(text: str) -> str:
    parse_class_thresholds(text)
    return text
