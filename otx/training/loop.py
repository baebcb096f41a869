"""The training loop. It runs the same on every rank and knows nothing about task families."""

import logging
import math
import time
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch

from otx.data.cache import ImageCache
from otx.runtime.threads import chunks, map_ahead
from otx.training.averaging import WeightAverage
from otx.training.events import EpochResult
from otx.training.features import FeatureStore, StoredFeatures, fill_store, planned_views
from otx.training.job import Job
from otx.training.loading import collate, epoch_draws, rank_batch_size, shuffled
from otx.training.ranks import Cancelled, Ranks
from otx.training.seeding import deterministic_kernels, generator, seeded_torch
from otx.training.state import CANCELLED, RunState, rate_factor
from otx.training.stepping import Stepper
from otx.training.storage import StoredModel, load_checkpoint, save_checkpoint
from otx.training.validation import validate

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 300  # within a long epoch
_FEATURES_SHARE, _HEAD_SHARE = 0.6, 0.95  # of the time budget, the most that may be spent when each ends


def run_job(job: Job, ranks: Ranks) -> RunState:
    with deterministic_kernels(ranks.device, job.deterministic), torch.enable_grad():
        return Loop(job, ranks).run()


class Loop:
    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.job, self.ranks, self.settings = job, ranks, job.settings
        with seeded_torch(torch.device("cpu"), job.seed):
            self.learner = job.build().to(ranks.device)
        self.cache_share = job.cache_bytes // ranks.size // 2  # one half for images, the other for features
        images = ImageCache(self.cache_share)
        self.streams = self.learner.streams(images.wrap(job.train))
        self.val = images.wrap(job.val)
        self.main_name, self.main = next(iter(self.streams.items()))
        self.has_head_stage = self.learner.backbone is not None and self.settings.head_steps > 0
        self.state = RunState()
        self.best: StoredModel | None = None
        self.stepper: Stepper | None = None
        self.average: WeightAverage | None = None
        self.tuning_state: dict[str, Any] | None = None  # from a checkpoint, until fine-tuning goes on
        if job.resume_from:
            self._restore()
        self.state.epoch_limit = self.settings.num_iters
        self.earlier_seconds = self.state.seconds
        self.saved_at = self.seconds

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.time() - self.job.started

    def run(self) -> RunState:
        try:
            if not any(weight.requires_grad for weight in self.learner.parameters()):
                self.state.stop_reason = self._collect()
            else:
                if self.has_head_stage and self.state.epoch == 0:
                    self._fit_head()
                self.state.stop_reason = self._fine_tune()
        except Cancelled:
            self.state.stop_reason = CANCELLED
            if self.stepper:
                self._save_checkpoint()
        if self.ranks.is_first and (self.best is None or self.job.resume_from):
            (self.best or self._snapshot()).save(self.job.weights_path)
        self.state.seconds = self.seconds
        return self.state

    def _collect(self) -> str:
        """One pass for a learner without gradients, in which each example is seen exactly once."""
        if self.state.epoch == 0:
            own = range(self.ranks.rank, self.main.size, self.ranks.size)
            groups = list(chunks(own, self.settings.batch_size))
            loading = map_ahead(lambda group: [self.main.example(i, None) for i in group], groups, self._threads)
            with torch.no_grad(), closing(loading):
                for done, examples in enumerate(loading, 1):
                    self.learner.eval()({self.main_name: collate(examples, self.ranks.device)})
                    self._report("Collecting features", done, len(groups), 0.7 * done / len(groups), epochs=1)
                    if self.ranks.cancel_requested():
                        break
            self.ranks.stop_if_cancelled()
            self._finish_epoch("collect", 0.0)
        return "one pass"

    def _fit_head(self) -> None:
        assert self.learner.backbone is not None
        frozen = [weight for weight in self.learner.backbone.parameters() if weight.requires_grad]
        self.job.checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
        with closing(FeatureStore(self.cache_share, self.job.checkpoint_path.parent)) as store:
            self._cache_features(store)
            if self.job.new_head:
                self.learner.before_head_fit(StoredFeatures(store), self.ranks)
            self.learner.backbone.requires_grad_(False)
            self._step_head(store)
            for weight in frozen:
                weight.requires_grad_(True)
        self._finish_epoch("head", self.settings.head_learning_rate)

    def _cache_features(self, store: FeatureStore) -> None:
        settings, began = self.settings, self.seconds
        usable = settings.head_steps * settings.head_batch_size  # the head would never see more than these
        pairs = planned_views(self.main.size, settings.head_views, usable, self.ranks, self.job.seed)

        def go_on(done: int) -> bool:
            self._report("Computing features", done, len(pairs), 0.6 * done / len(pairs))
            self.state.validation_seconds = (self.seconds - began) / done * len(self.val) / self.ranks.size
            # A first view of every image is worth more than anything else that the budget could buy.
            share = _FEATURES_SHARE if pairs[min(done, len(pairs) - 1)][0] else _HEAD_SHARE - 0.05
            return self._budget_used() < share and not self.ranks.cancel_requested()

        assert self.learner.backbone is not None
        fill_store(
            store, self.learner.backbone, self.main, pairs, self.ranks.device, self.job.seed, self._threads, go_on
        )
        self.ranks.stop_if_cancelled()
        if len(store) < len(pairs) and pairs[len(store)][0] == 0:
            logger.warning("The time budget lets the head see only %d%% of the images.", 100 * len(store) / len(pairs))

    def _step_head(self, store: FeatureStore) -> None:
        steps, ranks = self.settings.head_steps, self.ranks
        batch = rank_batch_size(self.settings.head_batch_size, self.main.size * self.settings.head_views, ranks)
        order = shuffled(len(store), steps * batch, generator(self.job.seed, 0, ranks.rank)).reshape(steps, batch)
        stepper = Stepper(self.learner, self.settings, ranks)
        (began,) = ranks.largest(self._budget_used())
        by_clock = 0.0
        for step, indices in enumerate(order):
            factor = rate_factor(step, steps // 20, max(step / steps, by_clock))
            draw = {self.main_name: [store[index] for index in indices]}
            self._note(stepper.step(draw, self.settings.head_learning_rate * factor, (self.job.seed, 0, step)))
            self._report("Fitting the head", step + 1, steps, 0.6 + 0.25 * (step + 1) / steps)
            cancelled, used = ranks.largest(ranks.cancel_requested(), self._budget_used())
            if cancelled:
                raise Cancelled
            by_clock = (used - began) / max(_HEAD_SHARE - began, 0.05)
            if by_clock >= 1:
                break

    def _fine_tune(self) -> str:
        state, settings = self.state, self.settings
        batch = rank_batch_size(settings.batch_size, self.main.size, self.ranks)
        steps = math.ceil(self.main.size / (batch * self.ranks.size))
        # A run that resumes with another batch size or rank count goes on from the same example.
        state.step = min(steps, state.step * state.examples_per_step // (batch * self.ranks.size))
        state.examples_per_step = batch * self.ranks.size
        while not (reason := state.reason_to_stop(settings)):
            # An epoch that could train for less time than it validates is not worth starting.
            if state.epoch and self.ranks.largest(self._budget_used(validations=2))[0] >= 1:
                return "time budget"
            if self.stepper is None:
                self._begin_tuning(steps)
            self._tune_epoch(batch, steps)
        return reason

    def _begin_tuning(self, steps: int) -> None:
        self.stepper = Stepper(self.learner, self.settings, self.ranks)
        self.average = WeightAverage(self.learner, steps) if self.settings.weight_averaging else None
        if self.tuning_state is None:
            self.state.tuning_began = self.ranks.largest(self.seconds)[0]
            return
        self.stepper.load_state_dict(self.tuning_state["stepper"])
        if self.average and self.tuning_state["average"]:
            self.average.load(self.tuning_state["average"])
        self.tuning_state = None

    def _tune_epoch(self, batch: int, steps: int) -> None:
        state, settings, ranks = self.state, self.settings, self.ranks
        assert self.stepper is not None
        epochs = settings.num_iters - self.has_head_stage
        warmup = min(settings.learning_rate_warmup_iters, epochs * steps // 10)
        keys = (self.job.seed, state.epoch + 1)
        rate, by_clock = 0.0, ranks.largest(self._tuning_time_used())[0]
        with closing(epoch_draws(self.streams, batch, range(state.step, steps), ranks, keys, self._threads)) as draws:
            for draw in draws:
                done = max((state.epoch - self.has_head_stage + state.step / steps) / epochs, by_clock)
                shortened_warmup = 0 if by_clock > 0.1 else warmup
                rate = settings.learning_rate * rate_factor(state.tuning_steps, shortened_warmup, done)
                self._note(self.stepper.step(draw, rate, (*keys, state.step)))
                if self.average:
                    self.average.update(state.tuning_steps)
                state.step += 1
                state.tuning_steps += 1
                self._report(f"Epoch {state.epoch + 1}", state.step, steps, 0.9 * state.step / steps)
                cancelled, by_clock, unsaved = ranks.largest(
                    ranks.cancel_requested(), self._tuning_time_used(), self.seconds - self.saved_at
                )
                if cancelled:
                    raise Cancelled
                if by_clock >= 1:
                    break
                if unsaved > CHECKPOINT_SECONDS:
                    self._save_checkpoint()
        self._finish_epoch("fine-tune", rate, warming_up=state.tuning_steps <= warmup)

    def _finish_epoch(self, stage: str, learning_rate: float, warming_up: bool = False) -> None:
        state, began = self.state, self.seconds
        with torch.no_grad():
            self.learner.after_epoch(self.ranks)
        self.ranks.copy_from_first([*self.learner.buffers(), *(self.average.values if self.average else ())])
        with self.average.applied() if self.average else nullcontext():
            result = validate(self.learner, self.job.pipeline, self.val, self.ranks) if self.val else None
            is_best = state.judge(result.merit if result else None, self.settings, warming_up)
            if is_best and self.ranks.is_first:
                self.best = self._snapshot()
                if result:
                    card = replace(self.job.card.with_pipeline(result.pipeline), validation=result.metrics)
                    self.best = replace(self.best, card=card)
                self.best.save(self.job.weights_path)
        names = state.losses[0] if state.losses else ()
        losses = {name: sum(entry[name] for entry in state.losses) / len(state.losses) for name in names}
        metrics = result.metrics if result else {}
        epoch = EpochResult(state.epoch, stage, self.seconds, learning_rate, losses, metrics, is_best)
        state.losses = []
        state.history.append(asdict(epoch))
        self._save_checkpoint()
        state.validation_seconds = self.seconds - began
        self.ranks.overall = max(self.ranks.overall, state.epoch / self.settings.num_iters)
        self.ranks.listener(epoch)

    def _budget_used(self, validations: int = 1) -> float:
        """The fraction of the time budget that will be gone once the validation still to come is done."""
        budget = self.settings.time_budget
        return (self.seconds + validations * self.state.validation_seconds) / budget if budget else 0.0

    def _tuning_time_used(self) -> float:
        if not self.settings.time_budget:
            return 0.0
        available = self.settings.time_budget - self.state.validation_seconds - self.state.tuning_began
        return (self.seconds - self.state.tuning_began) / max(available, 1e-6)

    @property
    def _threads(self) -> int:
        return self.settings.num_workers

    def _note(self, losses: dict[str, float] | None) -> None:
        if losses is not None:
            self.state.losses.append(losses)

    def _report(self, activity: str, done: int, total: int, of_epoch: float, epochs: int | None = None) -> None:
        by_epochs = (self.state.epoch + of_epoch) / (epochs or self.settings.num_iters)
        self.ranks.overall = min(1.0, max(self.ranks.overall, by_epochs, self._budget_used(validations=0)))
        self.ranks.report(activity, done, total)

    def _snapshot(self) -> StoredModel:
        weights = {name: value.detach().to("cpu", copy=True) for name, value in self.learner.state_dict().items()}
        return StoredModel(self.job.card, weights)

    def _save_checkpoint(self) -> None:
        self.saved_at = self.state.seconds = self.seconds
        if not self.ranks.is_first:
            return
        tuning = self.stepper and {
            "stepper": self.stepper.state_dict(),
            "average": self.average.values if self.average else [],
        }
        run = {
            "card": self.job.card.to_json(),
            "weights": self.learner.state_dict(),
            "state": asdict(self.state),
            "tuning": tuning,
            "notes": self.job.notes,
        }
        save_checkpoint(self.job.checkpoint_path, self.best, run)

    def _restore(self) -> None:
        assert self.job.resume_from is not None
        self.best, run = load_checkpoint(self.job.resume_from)
        self.learner.load_state_dict(run["weights"])
        self.state = RunState(**run["state"])
        self.tuning_state = run["tuning"]
        if self.settings.num_iters > self.state.epoch_limit:
            self.state.stale_epochs = 0  # whoever raises the limit wants the run to go on
