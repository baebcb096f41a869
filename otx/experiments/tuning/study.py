"""A hyper-parameter study: it proposes the values of the next trial, and decides which trials to prune."""

import logging
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import optuna

from otx.api.entities.task_type import TaskType
from otx.experiments.tuning.space import SearchSpace
from otx.experiments.tuning.training import TEMPLATE

RUNNING, COMPLETE, PRUNED, FAILED = "running", "complete", "pruned", "failed"
_CLEARLY_WORSE = 0.02  # a smaller gap is within the noise of a few hundred validation images
_REPEATS_BEFORE_GIVING_UP = 50
_DISAGREEMENT = 0.05  # two equally good models differ on about this share of their answers


def noise_margin(images: int, task: TaskType) -> float:
    """The lead that the luckiest of several equally good trials seldom has, on that many validation images.

    It is two standard errors of a gap. An image with boxes or masks is taken to hold four answers.
    """
    answers = images if task.is_global else 4 * images
    return 2 * math.sqrt(_DISAGREEMENT / answers)


@dataclass
class Trial:
    number: int
    params: dict[str, Any]
    state: str = RUNNING
    score: float | None = None
    seconds: float = 0.0
    note: str = ""
    epochs: dict[str, float] = field(default_factory=dict)  # the score after each epoch


@dataclass
class Study:
    """The caller stores `trials`, and sets their states."""

    space: SearchSpace
    start: dict[str, object]
    trials: list[Trial]
    seed: int
    defaults: Mapping[str, object]  # the template's values
    noise: float = 0.0

    @property
    def planned(self) -> list[dict[str, object]]:
        """The usual budget allows a handful of trials, so the likeliest values come before those of the sampler."""
        usual = self.start | self._keep_inside(self.defaults)
        return [self.start, usual, *(each if TEMPLATE in each else usual | each for each in self.space.candidates)]

    @property
    def best(self) -> Trial | None:
        """The ended trial with the best score, where the starting values stay unless they trail by more than noise."""
        return max(
            self._scored, key=lambda each: self._merit(each) + self.noise * (each.params == self.start), default=None
        )

    def propose(self) -> Trial | None:
        """Add the next trial and return it, or None when there is nothing new to try."""
        tried = [trial.params for trial in self.trials]
        leader = max(self._scored, key=self._merit).params.get(TEMPLATE) if self._scored else None
        # A template that leads gets its larger input before the next template gets a trial.
        planned = sorted(self.planned, key=lambda params: params.get(TEMPLATE) != leader)
        for params in chain(planned, self._sample()):
            if params not in tried:
                self.trials.append(Trial(max((trial.number + 1 for trial in self.trials), default=0), params))
                return self.trials[-1]
        return None

    def report(self, trial: Trial, epoch: int, score: float) -> bool:
        """Record an epoch's score. Returns False if the trial is clearly behind the best, and below the median."""
        trial.epochs[key := str(epoch)] = score
        trial.score = max(trial.epochs.values(), key=self.space.merit)
        others = [other for other in self._scored if key in other.epochs and TEMPLATE not in other.params]
        if not (rivals := [self.space.merit(other.epochs[key]) for other in others if other.state == COMPLETE]):
            return True
        is_behind = self._merit(trial) < min(max(rivals) - _CLEARLY_WORSE, statistics.median(rivals))
        return epoch < self.space.minimum_resource or not is_behind

    @property
    def _scored(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.score is not None and trial.state in (COMPLETE, PRUNED)]

    def _merit(self, trial: Trial) -> float:
        return -math.inf if trial.score is None else self.space.merit(trial.score)

    def _keep_inside(self, params: Mapping[str, object]) -> dict[str, object]:
        return {
            name: params[name]
            for name, each in self.space.ranges.items()
            if name in params and each.holds(params[name])
        }

    def _sample(self) -> Iterator[dict[str, object]]:
        """What Optuna's sampler proposes for the run's own template. Each next one is asked for after a repeat."""
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=(self.seed + len(self.trials)) % 2**32)
        # Optuna prints a line for each new study, and its global verbosity belongs to the host.
        optuna_logger, quiet = logging.getLogger("optuna.storages._in_memory"), logging.Filter("nothing")
        optuna_logger.addFilter(quiet)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        optuna_logger.removeFilter(quiet)
        distributions = {name: each.distribution for name, each in self.space.ranges.items()}
        for trial in self._scored:
            if TEMPLATE not in trial.params:
                inside = self._keep_inside(trial.params)
                own = {name: distributions[name] for name in inside}
                study.add_trial(optuna.create_trial(params=inside, distributions=own, value=self._merit(trial)))
        for _ in range(_REPEATS_BEFORE_GIVING_UP):
            asked = study.ask(distributions)
            yield {name: self.space.ranges[name].value(drawn) for name, drawn in asked.params.items()}
            study.tell(asked, -math.inf)  # which leads the sampler away from there
