"""A search within its time: starting trials, following them, and keeping the study on disk."""

import logging
import math
import shutil
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from otx.algorithms.preparing import CHECKPOINT_FILE
from otx.api.errors import OTXError
from otx.api.parameters import declared
from otx.api.templates import installed_template
from otx.experiments.tuning.pool import SCRATCH, Executor, Outcome, Pool
from otx.experiments.tuning.space import SearchSpace
from otx.experiments.tuning.study import COMPLETE, FAILED, PRUNED, RUNNING, Study, Trial, noise_margin
from otx.experiments.tuning.training import SEARCH_FILE, TEMPLATE, Checkpoint, Training, read_stage, write_stage
from otx.training.checkpoints import load_checkpoint
from otx.training.devices import Devices
from otx.training.events import EpochResult, Listener, Progress
from otx.training.job import Job

logger = logging.getLogger(__name__)
_LOOP = "learning_parameters."
_EPOCHS = f"{_LOOP}num_iters"
_AFTER_HEAD = {"learning_rate", "batch_size", "backbone_rate_factor", "learning_rate_warmup_iters", "weight_averaging"}
_FEWEST_TRIALS = 6  # after the first. They are shortened until this many fit.
_AMPLE_TIME = 1.5  # first trainings. With less left, even a planned trial gets a time budget.
_FAILURES_BEFORE_GIVING_UP = 5
_LEAST_HANG_SECONDS = 20
_SECONDS_BETWEEN_SAVES = 5


@dataclass(frozen=True)
class Found:
    training: Training  # with the best trial's template and values
    values: dict[str, object]  # by dotted name: over the run's own, or over those of another template
    checkpoint: Checkpoint | None = None  # of that trial, if it was the whole training


def run_trial(
    training: Training, devices: Devices, listener: Listener, cancelled: Callable[[], bool]
) -> dict[str, float]:
    _, state = training.run(devices, listener, cancelled)
    return state.best_result().validation if state else {}


class Search:
    """The first trial has all devices, as the training will. How long it takes is the measure of the budget."""

    def __init__(self, training: Training, job: Job, space: SearchSpace, ratio: float) -> None:
        self.training, self.space, self.ratio = training, space, ratio
        self.settings = training.used_settings(job)
        self.path = training.folder / SEARCH_FILE
        self.shared = self.path.with_name(SCRATCH)  # for cached features, and the checkpoints of whole trials
        self.stamp = training.hash_config(job, sorted(space.ranges), space.metric, space.mode)
        stored = read_stage(self.path, self.stamp)
        ended = (entry for entry in stored.get("trials", ()) if entry["state"] != RUNNING)
        trials = [Trial(**{key: entry[key] for key in entry if key != "rung"}) for entry in ended]  # which 0.2 stored
        if all(trial.state == FAILED for trial in trials):  # whatever ailed them all may have been mended
            trials = []
        start, defaults = (
            {name: declared(settings)[name].value for name in space.ranges}
            for settings in (self.settings, training.environment.model_template.default_settings())
        )
        noise = noise_margin(len(job.val), training.environment.model_template.task_type)
        self.study = Study(space, start, trials, job.seed, defaults, noise)
        self.training_seconds: float | None = stored.get("training_seconds")
        self.head_seconds: float = stored.get("head_seconds", 0.0)
        self.has_same_head = not space.candidates and {name.removeprefix(_LOOP) for name in space.ranges} <= _AFTER_HEAD
        # A first trial that was killed measured nothing, so its time is not counted either.
        self._began = time.monotonic() - (stored["seconds"] if self.training_seconds else 0.0)
        self._saved = -math.inf
        self._started: dict[int, tuple[Trial, float]] = {}
        self._quickest_epoch, self._patience = math.inf, space.hang_timeout

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def budget(self) -> float:
        return self.ratio * self.training_seconds if self.training_seconds else math.inf

    def run(self, executor: Executor, progress: Listener) -> Found:
        if (done := read_stage(self.path)).get("is_finished"):
            return self._apply(next(each["params"] for each in done["trials"] if each["number"] == done["best_trial"]))
        with closing(Pool(executor)) as pool:
            while self.seconds < self.budget and (self._start_trials(pool) or len(pool)):
                for number, event in pool.poll():
                    if isinstance(event, Outcome):
                        self._finish(number, event, pool)
                    elif not self._goes_on(self._started[number][0], event):
                        self._started[number][0].note = f"It was behind after epoch {event.epoch}."
                        pool.cancel(number)
                total = 0 if self.training_seconds is None else math.ceil(self.budget)
                progress(Progress("Searching, in seconds", int(self.seconds), total))
                if self.seconds - self._saved > _SECONDS_BETWEEN_SAVES:
                    self._save()
        for number, (trial, _) in list(self._started.items()):
            trial.note = trial.note or "The search's time was up."
            self._finish(number, Outcome(), pool)
        best = self.study.best
        kept = self._whole_folder(best) / CHECKPOINT_FILE if best and best.state == COMPLETE else None
        checkpoint = load_checkpoint(kept) if kept and kept.is_file() else None
        shutil.rmtree(self.shared, ignore_errors=True)
        self._save(is_finished=best is not None)
        if best is None:
            cause = self.study.trials[0].note
            raise OTXError(f"Every trial failed. The first: {cause} Their logs are in {self.path.parent}.")
        logger.info("Trial %d is the best, after %.0f s: %s.", best.number, self.seconds, _format_values(best.params))
        return replace(self._apply(best.params), checkpoint=checkpoint)

    def _apply(self, params: dict[str, object]) -> Found:
        training, values = self.training, dict(params)
        if template := values.pop(TEMPLATE, None):
            training = training.with_template(installed_template(str(template)))
            values = {**self.space.stated, **values}
        return Found(training.with_parameters(values), values)

    def _whole_folder(self, trial: Trial) -> Path:
        return self.shared / f"trial_{trial.number}"

    def _start_trials(self, pool: Pool) -> bool:
        alone = self.training_seconds is None
        while pool.has_room and not (alone and len(pool)):
            most = min(self.space.max_trials, _FAILURES_BEFORE_GIVING_UP if alone else self.space.max_trials)
            too_late = self.budget - self.seconds < self._quickest_epoch < math.inf
            if len(self.study.trials) >= most or too_late or (trial := self.study.propose()) is None:
                return False
            self._started[trial.number] = trial, self.seconds
            folder = self.path.with_name(f"trial_{trial.number}")
            work = partial(run_trial, self._prepare(trial, folder, pool.executor.slots))
            # Another template has other pauses, and may have weights to download.
            patience = self.space.hang_timeout if TEMPLATE in trial.params else self._patience
            pool.start(trial.number, work, folder, alone, patience)
        return True

    def _prepare(self, trial: Trial, folder: Path, slots: int) -> Training:
        """Unless it is cut short, a trial is just the training that its values ask for, and need not be repeated."""
        training, limits = self._apply(trial.params).training, dict[str, object]()
        if most := self.space.maximum_resource:
            limits[_EPOCHS] = min(most, trial.params.get(_EPOCHS, self.settings.learning_parameters.num_iters))
        if first := self.training_seconds:
            left = self.budget - self.seconds
            share = math.inf if self._runs_whole(trial) else (self.budget - first) * slots / _FEWEST_TRIALS
            if not self._runs_whole(trial) or left < _AMPLE_TIME * first:
                stated = training.settings.learning_parameters.time_budget or math.inf
                limits[f"{_LOOP}time_budget"] = max(min(self.head_seconds + share, left, stated), 0.1)
        shutil.rmtree(whole := self._whole_folder(trial), ignore_errors=True)  # of a search that was killed
        options = replace(training.options, folder=folder / SCRATCH if limits else whole, resume_from=None)
        return replace(training.with_parameters(limits), options=replace(options, shared_features=self.shared))

    def _goes_on(self, trial: Trial, epoch: EpochResult) -> bool:
        score = self.space.score(epoch.validation)
        if self.has_same_head and epoch.stage == "head":  # the same in every trial, so it would hide their differences
            self.head_seconds = epoch.seconds
            return True
        if trial.note or math.isnan(score):
            return True
        if not trial.epochs and self.training_seconds:
            self._quickest_epoch = min(self._quickest_epoch, self.seconds - self._started[trial.number][1])
        return self.study.report(trial, epoch.epoch, score) or self._runs_whole(trial)

    def _runs_whole(self, trial: Trial) -> bool:
        """A good learning rate falls behind before it gains, so a short trial would reject even the template's own."""
        return self.training_seconds is None or trial.params in self.study.planned

    def _finish(self, number: int, outcome: Outcome, pool: Pool) -> None:
        trial, began = self._started.pop(number)
        trial.seconds = self.seconds - began
        trial.state = state = FAILED if outcome.error else PRUNED if trial.note else COMPLETE
        trial.note = outcome.error or trial.note
        if state == COMPLETE and trial.score is None and outcome.result:  # it ended before fine-tuning
            trial.score = self.space.score(outcome.result)
        for other in self.study.trials:
            if other.state != RUNNING and other is not self.study.best:
                shutil.rmtree(self._whole_folder(other), ignore_errors=True)
        if state == COMPLETE and self.training_seconds is None:
            self.training_seconds = trial.seconds
            patience = max(_LEAST_HANG_SECONDS, 5 * pool.longest_silence * pool.executor.slots)
            self._patience = min(self._patience, patience)
            logger.info("One training takes %.0f s, so the search has %.0f s.", trial.seconds, self.budget)
        score = "no score" if trial.score is None else f"{trial.score:.4f}"
        level = logging.WARNING if state == FAILED else logging.INFO
        logger.log(level, "Trial %d, %s: %s, %s. %s", number, _format_values(trial.params), state, score, trial.note)
        self._save()

    def _save(self, is_finished: bool = False) -> None:
        best, self._saved = self.study.best, self.seconds
        state = {
            "is_finished": is_finished,
            "time_ratio": self.ratio,
            "best_trial": best and best.number,
            "seconds": self.seconds,
            "budget_seconds": self.training_seconds and self.budget,
            "training_seconds": self.training_seconds,
            "head_seconds": self.head_seconds,
            "trials": [asdict(trial) for trial in self.study.trials],
        }
        write_stage(self.path, self.stamp, state)


def _format_values(params: dict[str, object]) -> str:
    shown = {
        name.removeprefix(_LOOP): f"{value:.3g}" if isinstance(value, float) else value
        for name, value in params.items()
    }
    return ", ".join(f"{name} {value}" for name, value in shown.items())
