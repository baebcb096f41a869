"""How a task family is scored, and what it chooses on validation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from otx.api.errors import InputError
from otx.runtime.calibration import Calibration, Goal
from otx.runtime.items import Array, Item, Prediction

AnyPipeline = TypeVar("AnyPipeline")  # without a bound, since `Pipeline` imports this module

# From how often each item is drawn in each resample (resamples x items), to each one's main metric, or NaN.
WeightedScore = Callable[[Array], Array]


class Evaluator(ABC, Generic[AnyPipeline]):
    """Only `score` is required. In each method, `found` holds a condensed prediction for each item of `truth`."""

    def __init__(self, pipeline: AnyPipeline) -> None:
        self.pipeline = pipeline

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "score" in vars(cls) and "weighted_score" not in vars(cls):  # the parent's shortcut is for another metric
            cls.weighted_score = Evaluator.weighted_score  # type: ignore[method-assign]

    @abstractmethod
    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        """Return metrics from 0 to 1, the main one first."""

    def weighted_score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> WeightedScore:
        """Return the main metric as a function of resamples, for its interval. Override this only for speed."""
        metric = next(iter(self.score(truth, found)))
        return by_repeating(metric, lambda drawn: self.score([truth[n] for n in drawn], [found[n] for n in drawn]))

    def condense(self, item: Item, found: Prediction) -> Prediction:
        """Keep only what this class and the reviewer need, so that a large set's predictions fit in memory."""
        return replace(found, feature_vector=None, saliency=None)

    def monitored(self, metrics: Mapping[str, float]) -> float:
        """Return the score that chooses between models, from what `score` returned."""
        return next(iter(metrics.values()))

    def tiebreak(self, truth: Sequence[Item], found: Sequence[Prediction]) -> float:
        """Return what decides between two models with the same monitored score. Higher is better."""
        return 0.0

    def fit_thresholds(self, truth: Sequence[Item], found: Sequence[Prediction]) -> AnyPipeline:
        """Return the pipeline with thresholds that are chosen on these validation items."""
        return self.pipeline

    def calibrate(self, truth: Sequence[Item], found: Sequence[Prediction], goal: Goal) -> Calibration:
        """Return the changes that make the thresholds meet a goal on these items."""
        raise InputError("This task has no threshold that `otx calibrate` can choose. Use the model as it is.")

    def inherit_thresholds(self, earlier: AnyPipeline, labels: Sequence[str]) -> AnyPipeline:
        """Return the pipeline with an earlier model's thresholds for `labels`, which this data cannot choose again."""
        return self.pipeline

    def split(self, train: Sequence[Item], val: Sequence[Item], seed: int) -> tuple[Sequence[Item], Sequence[Item]]:
        """Return the items to learn from and to validate on, where the task needs another split than the user's."""
        return train, val


def by_repeating(metric: str, score: Callable[[list[int]], Mapping[str, float]]) -> WeightedScore:
    """Score each resample on its own. `score` gives the metrics of the items at some positions."""

    def scores(counts: Array) -> Array:
        values = np.full(len(counts), np.nan)
        for number, row in enumerate(counts):
            with suppress(InputError):  # such as a resample without objects
                values[number] = score(np.repeat(np.arange(len(row)), row).tolist()).get(metric, np.nan)
        return values

    return scores
