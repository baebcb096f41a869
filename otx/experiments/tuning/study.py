"""A hyper-parameter study: it proposes the values of the next trial, and decides which trials to prune."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.distributions import IntDistribution
from optuna.trial import TrialState

from otx.api.entities.task_type import TaskType
from otx.experiments.tuning.space import INPUT_SCALE, SearchSpace

RUNNING, COMPLETE, PRUNED, FAILED = "running", "complete", "pruned", "failed"
_STATES = {COMPLETE: TrialState.COMPLETE, PRUNED: TrialState.PRUNED, FAILED: TrialState.FAIL}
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


class Study:
    """The caller stores `trials`. Optuna's study lives in memory, and is rebuilt from them on resuming."""

    def __init__(
        self,
        space: SearchSpace,
        start: Mapping[str, object],
        trials: list[Trial],
        seed: int,
        defaults: Mapping[str, object],
        noise: float = 0.0,
    ) -> None:
        self.space, self.start, self.trials, self.noise = space, dict(start), trials, noise
        held = {name: value for name, value in defaults.items() if space.ranges[name].holds(value)}
        self.defaults = self.start | held  # the template's values, as far as the space allows them
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=(seed + len(trials)) % 2**32)
        pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=space.minimum_resource)
        # Optuna prints a line for each new study, and its global verbosity belongs to the host.
        optuna_logger, quiet = logging.getLogger("optuna.storages._in_memory"), logging.Filter("nothing")
        optuna_logger.addFilter(quiet)
        self._study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        optuna_logger.removeFilter(quiet)
        self._asked: dict[int, optuna.Trial] = {}
        for trial in trials:
            self._asked[trial.number] = self._ask_for(trial.params)
            for epoch, score in trial.epochs.items():
                self._asked[trial.number].report(space.merit(score), int(epoch))
            self.finish(trial, trial.state)

    @property
    def best(self) -> Trial | None:
        """The trial with the best score, where the starting values stay unless they trail by more than noise."""
        scored = [trial for trial in self.trials if trial.score is not None and trial.state != FAILED]
        return max(
            scored, key=lambda trial: self._merit(trial) + self.noise * (trial.params == self.start), default=None
        )

    @property
    def with_largest_input(self) -> dict[str, object]:
        """The template's values with the largest input of the space. Of all parameters, its size matters most."""
        sizes = self.space.ranges[INPUT_SCALE].distribution if INPUT_SCALE in self.space.ranges else None
        return self.defaults | {INPUT_SCALE: sizes.high} if isinstance(sizes, IntDistribution) else self.defaults

    def propose(self) -> Trial | None:
        """Add the next trial and return it, or None when there is nothing new to try."""
        tried = [trial.params for trial in self.trials]
        number = max((trial.number + 1 for trial in self.trials), default=0)
        # The usual budget allows a handful of trials, so the likeliest values come before those of the sampler.
        params = next(
            (each for each in (self.start, self.defaults, self.with_largest_input) if each not in tried), None
        )
        for _ in range(_REPEATS_BEFORE_GIVING_UP):
            if params is not None:
                asked, values = self._ask_for(params), params
            else:
                asked = self._study.ask({name: each.distribution for name, each in self.space.ranges.items()})
                values = {name: self.space.ranges[name].value(drawn) for name, drawn in asked.params.items()}
            if values not in tried:
                self._asked[number] = asked
                self.trials.append(Trial(number, values))
                return self.trials[-1]
            self._tell(asked, self.trials[tried.index(values)])
        return None

    def report(self, trial: Trial, epoch: int, score: float) -> bool:
        """Record an epoch's score. Returns False if the trial should be pruned."""
        trial.epochs[str(epoch)] = score
        trial.score = max(trial.epochs.values(), key=self.space.merit)
        self._asked[trial.number].report(self.space.merit(score), epoch)
        rivals = [self.space.merit(other.epochs[str(epoch)]) for other in self.trials if str(epoch) in other.epochs]
        return self._merit(trial) > max(rivals) - _CLEARLY_WORSE or not self._asked[trial.number].should_prune()

    def finish(self, trial: Trial, state: str) -> None:
        trial.state = state
        self._tell(self._asked.pop(trial.number), trial)

    def _tell(self, asked: optuna.Trial, like: Trial) -> None:
        state = TrialState.FAIL if like.score is None else _STATES.get(like.state, TrialState.FAIL)
        self._study.tell(asked, self._merit(like) if state == TrialState.COMPLETE else None, state)

    def _merit(self, trial: Trial) -> float:
        return -math.inf if trial.score is None or trial.state == FAILED else self.space.merit(trial.score)

    def _ask_for(self, params: Mapping[str, object]) -> optuna.Trial:
        """An Optuna trial with these values. Starting values that lie outside the space are left out."""
        inside = {name: value for name, value in params.items() if self.space.ranges[name].holds(value)}
        self._study.enqueue_trial(inside)
        return self._study.ask({name: self.space.ranges[name].distribution for name in inside})
