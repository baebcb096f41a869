"""Where a run stands: its counters, its best score and its clock."""

import time
from dataclasses import dataclass, field
from typing import Any

from otx.training.events import EpochResult, Progress
from otx.training.job import Job
from otx.training.parameters import TrainerParameters
from otx.training.ranks import Ranks
from otx.training.validation import Validation

CANCELLED = "cancelled"


@dataclass
class RunState:
    """Plain data. Checkpoints store these field names, so renaming one needs a migration in `otx.api.migrations`."""

    epoch: int = 0  # finished epochs
    step: int = 0  # finished steps of the current epoch
    examples_per_step: int = 0
    fine_tune_steps: int = 0  # over all epochs
    seconds: float = 0.0
    validation_seconds: float = 0.0
    first_model_seconds: float = 0.0  # when a model was saved before the end of the first epoch, if one was
    fine_tune_began: float = 0.0  # the value of `seconds` when fine-tuning began
    best_score: list[float] = field(default_factory=list)  # the monitored metric, then a tiebreak
    best_tiebreak: float | None = None  # of any epoch
    start_validation: dict[str, float] = field(default_factory=dict)  # the starting model's metrics, if it competes
    epochs_without_improvement: int = 0
    epoch_limit: int = 0
    losses: list[dict[str, float]] = field(default_factory=list)  # of each step of the current epoch
    history: list[dict[str, Any]] = field(default_factory=list)
    uses_replay: bool = False  # whether old classes without images are being kept
    doubts: list[dict[str, Any]] | None = None  # label issues, the likeliest first
    stop_reason: str = ""

    def __post_init__(self) -> None:
        self.best_validation: Validation | None = None  # for the report. It is no field, so no checkpoint holds it.

    def results(self) -> list[EpochResult]:
        return [EpochResult(**entry) for entry in self.history]

    def best_result(self) -> EpochResult:
        """Of the model that is kept. Epoch 0 is the starting model."""
        start = EpochResult(0, "start", 0.0, 0.0, {}, self.start_validation, is_best=True)
        return [result for result in (start, *self.results()) if result.is_best][-1]

    def add_losses(self, losses: dict[str, float] | None) -> None:
        """Record a step's losses; None for a skipped step."""
        if losses is not None:
            self.losses.append(losses)

    def update_best(self, score: list[float] | None, settings: TrainerParameters, warming_up: bool) -> bool:
        """Count a finished epoch, and return whether its model is the best. Without a score, the latest always is."""
        self.epoch += 1
        self.step = 0
        if score is None:
            return True
        is_best = not self.best_score or score > self.best_score
        # On few images the metric moves in jumps, so a gain of the smoother tiebreak counts as progress too.
        is_closer = self.best_tiebreak is not None and score[1] > self.best_tiebreak
        if self.best_tiebreak is None or is_closer:
            self.best_tiebreak = score[1]
        # Once the metric is perfect, a better tiebreak is worth keeping but not worth waiting for.
        if (is_best or is_closer) and (not self.best_score or self.best_score[0] < 1):
            self.epochs_without_improvement = 0
        elif self.epoch >= settings.early_stop_start and not warming_up:
            self.epochs_without_improvement += 1
        if is_best:
            self.best_score = score
        return is_best

    def reason_to_stop(self, settings: TrainerParameters, goal: float | None = None) -> str:
        """Empty if training should go on."""
        if goal is not None and self.best_score and self.best_score[0] >= goal:
            return "goal reached"
        if self.epoch >= settings.num_iters:
            return "epoch limit"
        if settings.enable_early_stopping and self.epochs_without_improvement >= max(1, settings.early_stop_patience):
            return "no gain on validation"
        return ""


class TimeBudget:
    """A run's clock. Each rank has its own, so the ranks must agree through `all_reduce_max` before they act on it."""

    def __init__(self, job: Job, state: RunState, ranks: Ranks) -> None:
        self.job, self.state, self.ranks = job, state, ranks
        self.limit = job.settings.time_budget  # in seconds; 0 for none
        self.seconds_before_resume = state.seconds
        self.closing = 0.0  # the work after the last epoch, in validations

    @property
    def seconds(self) -> float:
        return self.seconds_before_resume + time.time() - self.job.started

    def used(self, validations: int = 1) -> float:
        """The fraction of the budget that will be gone after that many more validations; 0 without a limit."""
        if not self.limit:
            return 0.0
        return (
            self.seconds + (validations and validations + self.closing) * self.state.validation_seconds
        ) / self.limit

    def used_of_fine_tuning(self) -> float:
        """The fraction that is gone of the time that was left when fine-tuning began; 0 without a limit."""
        if not self.limit:
            return 0.0
        available = self.limit - (1 + self.closing) * self.state.validation_seconds - self.state.fine_tune_began
        return (self.seconds - self.state.fine_tune_began) / max(available, 1e-6)

    def report_progress(self, activity: str, done: int, total: int, of_epoch: float, epochs: int | None = None) -> None:
        """Send a `Progress` event. The run's overall progress is by epochs or by time, whichever is further."""
        by_epochs = (self.state.epoch + of_epoch) / (epochs or self.job.settings.num_iters)
        self.ranks.overall = min(1.0, max(self.ranks.overall, by_epochs, self.used(validations=0)))
        left = self._estimate_seconds_left(total, by_epochs)
        self.ranks.listener(Progress(activity, done, total, self.ranks.overall, left))

    def _estimate_seconds_left(self, steps: int, by_epochs: float) -> float | None:
        """Only the clock and the steps of fine-tuning tell. A head's warm-up has parts of quite other paces."""
        state, of_budget = self.state, max(0.0, self.limit - self.seconds)
        if not state.step:
            return of_budget if self.used(validations=0) > by_epochs else None
        pace = (self.seconds - state.fine_tune_began) / state.fine_tune_steps
        left = pace * ((self.job.settings.num_iters - state.epoch) * steps - state.step) + state.validation_seconds
        return min(left, of_budget) if self.limit else left
