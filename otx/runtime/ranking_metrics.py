"""Metrics of how well scores rank positives above negatives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from otx.runtime.items import Array

FALSE_ALARM_RATE = "False-alarm rate"
THRESHOLDS = np.arange(1, 100) / 100  # at which a report shows the rates


@dataclass(frozen=True)
class Scored:
    """Scores, with how many right and false answers have each."""

    scores: Array
    right: Array
    false: Array
    wanted: float  # how many there are to find
    unwanted: float = 0  # how many there are to pass over, where that can be counted

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*((part.scores, part.right, part.false) for part in parts), strict=True)
        scores, right, false = map(np.concatenate, columns)
        return cls(scores, right, false, sum(part.wanted for part in parts), sum(part.unwanted for part in parts))

    def passing(self, thresholds: Array) -> tuple[Array, Array]:
        """How many right and false answers there are, if scores from each threshold on are accepted."""
        order = np.argsort(self.scores)
        first = np.searchsorted(self.scores[order], thresholds)
        right, false = (np.append(np.cumsum(each[order][::-1])[::-1], 0)[first] for each in (self.right, self.false))
        return right, false

    def at(self, thresholds: Array) -> dict[str, Array]:
        """The rates that each threshold gives."""
        right, false = self.passing(thresholds)
        return rates(right, false, self.wanted) | ({FALSE_ALARM_RATE: false / self.unwanted} if self.unwanted else {})

    def curve(self) -> tuple[Array, Array]:
        """Recall and precision, at up to a hundred scores that divide the right answers evenly."""
        rows = np.flatnonzero(self.right)
        if not len(rows):
            return np.zeros(1), np.zeros(1)
        rows = rows[np.argsort(-self.scores[rows])]
        so_far = np.cumsum(self.right[rows])
        points = self.at(self.scores[rows[np.unique(so_far.searchsorted(np.linspace(0, so_far[-1], 101)))]])
        return np.append(0, points["Recall"]), np.append(points["Precision"][0], points["Precision"])


def rates(right: Array, false: Array, wanted: Array | float) -> dict[str, Array]:
    """NaN where a rate has nothing to be a share of."""
    with np.errstate(invalid="ignore", divide="ignore"):
        given = right + false
        return {"Precision": right / given, "Recall": right / wanted, "F1": 2 * right / (given + wanted)}


def auroc(positives: Array, negatives: Array) -> float:
    """From how many positives and negatives have each score, in rising order of score. A tie counts half."""
    below = np.cumsum(negatives) - negatives / 2
    return float(positives @ below / positives.sum() / negatives.sum())


def f1_by_cut(positives: Array, negatives: Array) -> Array:
    """For each of those scores, the F1 of calling it and all higher ones positive."""
    hits, false = (np.cumsum(counts[::-1])[::-1] for counts in (positives, negatives))
    return 2 * hits / (hits + false + positives.sum()).clip(1)


def weighted_auroc(positive: Array, scores: Array, counts: Array) -> Array:
    """`auroc` for each row of `counts`, which says how often each score occurs. NaN for a row of one kind."""
    positives, negatives = _by_score(positive, scores, counts)
    below = negatives.cumsum(1) - negatives / 2
    with np.errstate(invalid="ignore"):
        return (positives * below).sum(1) / positives.sum(1) / negatives.sum(1)


def weighted_average_precision(positive: Array, scores: Array, counts: Array) -> Array:
    """For each such row, the precision at each distinct score, weighted by the recall gained there, or NaN."""
    positives, negatives = _by_score(positive, -scores, counts)
    precision = positives.cumsum(1) / (positives + negatives).cumsum(1).clip(1)
    with np.errstate(invalid="ignore"):
        return (positives * precision).sum(1) / positives.sum(1)


def mean_of_known(values: Array) -> Array:
    """Each row's mean without its NaNs, and with no warning for a row that has nothing else."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=1) / np.isfinite(values).sum(1)


def _by_score(positive: Array, scores: Array, counts: Array) -> tuple[Array, Array]:
    """For each row, how many positives and negatives have each distinct score, in rising order."""
    order = np.argsort(scores, kind="stable")
    _, starts = np.unique(scores[order], return_index=True)
    positives, all_kinds = (np.add.reduceat(each[:, order], starts, axis=1) for each in (counts * positive, counts))
    return positives, all_kinds - positives
