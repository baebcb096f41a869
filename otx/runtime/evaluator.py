"""How a task family is scored, and how its thresholds are chosen for a goal."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from otx.api.errors import InputError
from otx.runtime.items import Array, Item, Prediction
from otx.runtime.ranking_metrics import FALSE_ALARM_RATE, Scored

ENOUGH_EXAMPLES = 20  # for a threshold of one's own; with fewer it would mostly fit their noise
_ROUNDING = 1e-9
AnyPipeline = TypeVar("AnyPipeline")  # without a bound, since `Pipeline` imports this module

# From how often each item is drawn in each resample (resamples x items), to each one's main metric, or NaN.
WeightedScore = Callable[[Array], Array]


@dataclass(frozen=True)
class Goal:
    """The best F1, or a stated value of another of the rates that `Scored.at` gives."""

    rate: str = "F1"
    value: float | None = None

    def __str__(self) -> str:
        return "the best F1" if self.value is None else f"a {self.rate.lower()} of {self.value:g}"


class Choice(NamedTuple):
    """A label's new threshold, and the rates that it gives on the images that chose it."""

    label: str
    examples: int
    basis: str
    before: float
    after: float
    rates: dict[str, float]

    @classmethod
    def of(cls, label: str, scored: Scored, basis: str, before: float, after: float) -> "Choice":
        rates = {name: float(values[0]) for name, values in scored.at(np.array([after])).items()}
        return cls(label, int(scored.wanted), basis, float(before), float(after), rates)


@dataclass(frozen=True)
class Calibration:
    goal: Goal  # the one that was followed
    params: Mapping[str, Any]  # the model's parameters to change, by dotted name
    fields: Mapping[str, Any]  # those of its pipeline to change after that
    choices: Sequence[Choice]


def choose_threshold(scored: Scored, goal: Goal, subject: str) -> float:
    """The threshold that meets the goal at the least cost, halfway between two scores. An error names the `subject`.

    One that only just meets a rate on these images would mostly miss it on others. So it must also do so with one more
    mistake, as in conformal prediction. Where the examples are too few for that, the nearest is taken.
    """
    levels = np.unique(scored.scores)
    rates = scored.at(levels)
    if goal.rate not in rates:
        raise InputError(
            f"{subject}: there is no count of what is rightly passed over, so no false-alarm rate. Use --precision."
        )
    if not scored.right.any():
        raise InputError(f"{subject}: the model finds none in these images, at any threshold. Give other images.")
    reached = rates[goal.rate]
    precision, recall = np.nan_to_num(rates["Precision"]), rates["Recall"]
    if goal.value is None:
        allowed, preferred = recall > 0, [reached]
    elif goal.rate == FALSE_ALARM_RATE:
        allowed, preferred = (reached <= goal.value + _ROUNDING) & (recall > 0), [precision, recall]
    else:
        allowed = reached >= goal.value - _ROUNDING
        preferred = [precision, recall] if goal.rate == "Precision" else [recall, precision]
    if not allowed.any():
        nearest = (np.min if goal.rate == FALSE_ALARM_RATE else np.max)(reached[recall > 0])
        raise InputError(
            f"{subject}: no threshold gives {goal} on these images; the nearest is {nearest:.3f}. "
            "Ask for less, or improve the model."
        )
    if goal.value is not None:
        margin = _margin(scored, levels, goal.rate, goal.value)
        allowed &= margin >= min(0, margin[allowed].max()) - _ROUNDING
    cut = np.lexsort([-levels, *preferred, allowed])[-1]  # the last key decides first
    return (float(levels[cut]) + (float(levels[cut - 1]) if cut else 0.0)) / 2


def _margin(scored: Scored, thresholds: Array, rate: str, value: float) -> Array:
    """By how much each threshold would still meet the goal, if one more example went wrong."""
    right, false = scored.passing(thresholds)
    if rate == FALSE_ALARM_RATE:
        return value - (false + 1) / (scored.unwanted + 1)
    return right / (1 + (right + false if rate == "Precision" else scored.wanted)) - value


def choose_by_label(
    labels: Mapping[str, Scored], earlier: Mapping[str, float], goal: Goal
) -> tuple[float, list[Choice]]:
    """The threshold that suits all labels together, and each label's.

    A label with enough examples gets its own. The rare ones share one, and one without any keeps its earlier one.
    """
    present = {name: scored for name, scored in labels.items() if scored.wanted}
    if not present:
        raise InputError("These images have no example of a label that has a threshold. Give labelled data.")
    common = choose_threshold(Scored.joined(list(present.values())), goal, "All labels together")
    rare = [scored for scored in present.values() if scored.wanted < ENOUGH_EXAMPLES]
    shared = "all labels", common
    if len(rare) < len(present) and sum(scored.wanted for scored in rare) >= ENOUGH_EXAMPLES:
        shared = "the rare labels", choose_threshold(Scored.joined(rare), goal, "The rare labels together")
    choices = []
    for name, scored in labels.items():
        if scored.wanted >= ENOUGH_EXAMPLES:
            basis, threshold = "its own", choose_threshold(scored, goal, f"The label '{name}'")
        else:
            basis, threshold = shared if scored.wanted else ("none", earlier[name])
        choices.append(Choice.of(name, scored, basis, earlier[name], threshold))
    return common, choices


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
        """Return the main metric as a function of resamples, for its interval.

        Every run gives an interval, so the families override this to score many resamples at once.
        """
        metric = next(iter(self.score(truth, found)))
        return score_each_resample(
            metric, lambda drawn: self.score([truth[n] for n in drawn], [found[n] for n in drawn])
        )

    def condense(self, item: Item, found: Prediction) -> Prediction:
        """Keep only what this class and the reviewer need, so that a large set's predictions fit in memory."""
        return replace(found, feature_vector=None, embedding=None, saliency=None)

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


def score_each_resample(metric: str, score: Callable[[list[int]], Mapping[str, float]]) -> WeightedScore:
    """Score each resample on its own. `score` gives the metrics of the items at some positions."""

    def scores(counts: Array) -> Array:
        values = np.full(len(counts), np.nan)
        for number, row in enumerate(counts):
            with suppress(InputError):  # such as a resample without objects
                values[number] = score(np.repeat(np.arange(len(row)), row).tolist()).get(metric, np.nan)
        return values

    return scores
