"""A run's clock: how much of its time budget is gone, and how far it has come."""

import time

from otx.training.job import Job
from otx.training.ranks import Ranks
from otx.training.state import RunState


class Pace:
    def __init__(self, job: Job, state: RunState, ranks: Ranks) -> None:
        self.job, self.settings, self.state, self.ranks = job, job.settings, state, ranks
        self.earlier_seconds = state.seconds

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.time() - self.job.started

    def budget_used(self, validations: int = 1) -> float:
        """The fraction of the time budget that will be gone once the validation still to come is done."""
        budget = self.settings.time_budget
        return (self.seconds + validations * self.state.validation_seconds) / budget if budget else 0.0

    def tuning_time_used(self) -> float:
        if not self.settings.time_budget:
            return 0.0
        available = self.settings.time_budget - self.state.validation_seconds - self.state.tuning_began
        return (self.seconds - self.state.tuning_began) / max(available, 1e-6)

    def report(self, activity: str, done: int, total: int, of_epoch: float, epochs: int | None = None) -> None:
        by_epochs = (self.state.epoch + of_epoch) / (epochs or self.settings.num_iters)
        self.ranks.overall = min(1.0, max(self.ranks.overall, by_epochs, self.budget_used(validations=0)))
        self.ranks.report(activity, done, total)
