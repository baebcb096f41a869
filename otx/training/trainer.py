"""The training loop. It runs the same on every rank, and knows of a model only its examples and its losses.

It does not use `torch.compile`, which gains nothing on a CPU.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch

from otx.data.cache import ImageCache
from otx.runtime.items import Item
from otx.runtime.machine import chunks, map_ahead
from otx.runtime.model_metadata import ModelMetadata
from otx.runtime.pipeline import Pipeline
from otx.training.checkpoints import StoredModel, load_checkpoint, save_checkpoint
from otx.training.events import EpochResult, FirstModel
from otx.training.familiarity import Familiarity
from otx.training.features import FrozenBlockCache
from otx.training.hardware import lay_out_channels_last, loader_threads
from otx.training.head_warmup import HeadEpoch, HeadWarmup
from otx.training.job import Job
from otx.training.loaders import TrainData, collate, load_epoch, rank_batch_size, sample_stratified
from otx.training.optimizer import EMA, OptimizerWrapper, warmup_cosine
from otx.training.ranks import Cancelled, Ranks
from otx.training.seeding import seeded_torch
from otx.training.state import CANCELLED, RunState, TimeBudget
from otx.training.validation import Validation, evaluate, validate

logger = logging.getLogger(__name__)

HEAD, FINE_TUNE, COLLECT = "head", "fine-tune", "collect"  # the stages of an epoch
CHECKPOINT_SECONDS = 300  # between checkpoints within a long epoch
_FIRST_MODEL_IMAGES = 16


class Callback:
    """Work around the epochs. Each method is called on every rank at the same point, so it may make collective calls.

    A callback is built anew when a run resumes. What it needs then must be in `trainer.state`, or follow from it.
    """

    def before_train(self, trainer: "Trainer") -> None:
        """Called first, also in a resumed run. It may change the plan in `trainer.head_epochs`."""

    def reason_to_stop(self, trainer: "Trainer") -> str:
        """Asked before each epoch. Any text ends training, and is reported as the reason."""
        return ""

    def before_epoch(self, trainer: "Trainer") -> None:
        """Called before each epoch, whose stage is `trainer.stage`. It may call `trainer.set_train_items`."""

    def after_epoch(self, trainer: "Trainer", result: EpochResult) -> None:
        """Called once an epoch has been validated and its checkpoint written."""

    def after_train(self, trainer: "Trainer") -> None:
        """Called last, unless the run was cancelled or failed."""


class Trainer:
    """Trains one job: first the head warm-up, if the learner has a backbone, and then fine-tuning."""

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.job, self.ranks, self.settings = job, ranks, job.settings
        with seeded_torch(torch.device("cpu"), job.seed):
            self.learner = job.build().to(ranks.device)
        lay_out_channels_last(self.learner)
        self.has_gradients = any(weight.requires_grad for weight in self.learner.parameters())
        self.head_epochs: list[HeadEpoch] = []
        if self.learner.backbone is not None and self.settings.head_steps > 0:
            # An old head's answers, which keep the classes without images, are best on the plain image.
            first = 0 if self.settings.head_plain_view or job.remembered else 1
            views = range(first, first + self.settings.head_views)
            self.head_epochs.append(HeadEpoch(views, initialises_head=job.new_head))

        self.cache_bytes = job.cache_bytes // ranks.size // 2  # one half for images, the other for features
        self.images = ImageCache(self.cache_bytes)
        self.train_items, self.val_items = self.images.wrap(job.train), self.images.wrap(job.val)
        self.other_val = {name: self.images.wrap(items) for name, items in job.other_val.items()}
        if self.settings.evaluate_on_train and job.pipeline.labels:
            self.other_val["train"] = list(sample_stratified(self.train_items, self.settings.val_fraction, job.seed))
        self.set_train_items(self.train_items)
        self.loader_threads = loader_threads(self.settings, ranks.device)
        self.frozen_cache: FrozenBlockCache | None = None
        if ranks.device.type == "cpu":  # a GPU validates quickly, and has less memory to spare
            self.frozen_cache = FrozenBlockCache(self.learner, self.cache_bytes)

        self.familiarity = Familiarity(job, self.train_items, self.val_items, self.learner, ranks)
        self.state = RunState()
        self.best: StoredModel | None = None
        self.optimizer: OptimizerWrapper | None = None  # this and the EMA exist once fine-tuning has begun
        self.ema: EMA | None = None
        self._resumed_fine_tuning: dict[str, Any] | None = None  # their state in the checkpoint, until then
        if job.resume_from:
            self._load_checkpoint()
        self.state.epoch_limit = self.settings.num_iters
        self.budget = TimeBudget(job, self.state, ranks)
        if job.pipeline.can_judge_novelty:
            self.budget.closing = min(1, len(self.familiarity.train) / max(1, len(job.val)))
        self._saved_at = self.budget.seconds
        self._callbacks: Sequence[Callback] = ()

    def run(self, callbacks: Sequence[Callback] = ()) -> RunState:
        """Train until there is a reason to stop. The callbacks are called in the order given."""
        self._callbacks = callbacks
        try:
            for callback in callbacks:
                callback.before_train(self)
            while not (reason := self.reason_to_stop()):
                for callback in callbacks:
                    callback.before_epoch(self)
                result = self._run_epoch()
                for callback in callbacks:
                    callback.after_epoch(self, result)
            self.state.stop_reason = reason
            for callback in callbacks:
                callback.after_train(self)
            self._complete_familiarity()
        except Cancelled:
            self.state.stop_reason = CANCELLED
            if self.optimizer:
                self._save_checkpoint()
        if self.ranks.is_main_process:
            self._save_results()
        self.state.seconds = self.budget.seconds
        return self.state

    @property
    def stage(self) -> str:
        """The stage of the current epoch; between epochs, of the next."""
        if not self.has_gradients:
            return COLLECT
        return HEAD if self.state.epoch < len(self.head_epochs) else FINE_TUNE

    def reason_to_stop(self) -> str:
        """Empty if another epoch should run. A collective call."""
        if self.stage == COLLECT:
            return "one pass" if self.state.epoch else ""
        for callback in self._callbacks:
            if reason := callback.reason_to_stop(self):
                return reason
        if reason := self.state.reason_to_stop(self.settings, self.job.goal):
            return reason
        if self.stage == FINE_TUNE and self.state.epoch:
            # An epoch that could train for less time than it validates is not worth starting.
            (used,) = self.ranks.all_reduce_max(self.budget.used(validations=2))
            if used >= 1:
                return "time budget"
        return ""

    def set_train_items(self, items: Sequence[Item]) -> None:
        """Train on these items from now on. `train_items` remains the job's own."""
        self.data = TrainData(self.learner, items, self.settings.sampling)

    def keep_as_best(self, metadata: ModelMetadata, validation: Validation | None) -> None:
        """Make the learner's current weights the run's result."""
        if validation:
            pipeline = self.familiarity.fit(validation.pipeline, validation.embeddings)
            metadata = replace(metadata.with_pipeline(pipeline), validation=validation.metrics)
        self.best, self.state.best_validation = StoredModel(metadata, self._copy_weights()), validation
        if self.ranks.is_main_process:
            self.best.save(self.job.weights_path)

    @contextmanager
    def best_weights(self) -> Iterator[Pipeline]:
        """Within this, the learner holds the best weights so far. Yields the pipeline that goes with them."""
        assert self.best is not None
        current = self._copy_weights()
        self.learner.load_state_dict(self.best.weights)
        try:
            yield replace(self.job.pipeline, **self.best.metadata.pipeline)
        finally:
            self.learner.load_state_dict(current)

    def _complete_familiarity(self) -> None:
        if self.best is None or not self.job.pipeline.can_judge_novelty:
            return
        with self.best_weights() as pipeline:
            held_out = self.state.best_validation.embeddings if self.state.best_validation else None
            metadata = self.best.metadata.with_pipeline(self.familiarity.complete(pipeline, held_out))
        self.best = replace(self.best, metadata=metadata)
        if self.ranks.is_main_process:
            self.best.save(self.job.weights_path)

    def _run_epoch(self) -> EpochResult:
        if self.stage == HEAD:
            warmup = HeadWarmup(self.job, self.learner, self.data, self.state, self.budget, self.ranks)
            warmup.run(self.head_epochs[self.state.epoch], self.cache_bytes, self._save_first_model)
            return self._finish_epoch(HEAD, self.settings.head_learning_rate)
        if self.stage == FINE_TUNE:
            return self._fine_tune_epoch()
        return self._collect_epoch()

    def _save_first_model(self) -> None:
        """Its thresholds come from a sample of the validation images. The first epoch's model replaces it."""
        if self.best is not None:
            return
        items, ranks = self.val_items, self.ranks
        sample = sample_stratified(items, _FIRST_MODEL_IMAGES / max(1, len(items)), self.job.seed)
        ranks.broadcast(self.learner.buffers())
        validation = validate(self.learner, self.job.pipeline, sample, ranks) if sample else None
        self.keep_as_best(self.job.metadata, validation)
        self.state.first_model_seconds = self.budget.seconds
        logger.info("Saved a first model after %.0f s. Stopping from now on keeps it.", self.budget.seconds)
        ranks.listener(FirstModel("Saving a first model", 1, 1, ranks.overall))

    def _fine_tune_epoch(self) -> EpochResult:
        state, settings, ranks, data = self.state, self.settings, self.ranks, self.data
        optimizer = self.optimizer or self._begin_fine_tuning()
        batch = rank_batch_size(settings.batch_size, data.main.size, ranks)
        steps = math.ceil(data.main.size * settings.train_fraction / (batch * ranks.size))
        # A run that resumes with another batch size or rank count goes on from the same example.
        state.step = min(steps, state.step * state.examples_per_step // (batch * ranks.size))
        state.examples_per_step = batch * ranks.size
        epochs, epochs_done = settings.num_iters - len(self.head_epochs), state.epoch - len(self.head_epochs)
        warmup_steps = min(settings.learning_rate_warmup_iters, epochs * steps // 10)
        keys, learning_rate = (self.job.seed, state.epoch + 1), 0.0
        (time_done,) = ranks.all_reduce_max(self.budget.used_of_fine_tuning())

        remaining = range(state.step, steps)
        loading = load_epoch(data.streams, batch, remaining, ranks, keys, self.loader_threads, data.sampler)
        with closing(loading):
            for inputs in loading:
                # The schedule follows the epochs or the time, whichever is further. A tenth of either ends the warm-up.
                done = max((epochs_done + state.step / steps) / epochs, time_done)
                factor = warmup_cosine(state.fine_tune_steps, 0 if time_done > 0.1 else warmup_steps, done)
                learning_rate = settings.learning_rate * factor
                state.add_losses(optimizer.step(inputs, learning_rate, (*keys, state.step)))
                if self.ema:
                    self.ema.update(state.fine_tune_steps, horizon=steps)
                state.step += 1
                state.fine_tune_steps += 1

                self.budget.report_progress(f"Epoch {state.epoch + 1}", state.step, steps, 0.9 * state.step / steps)
                cancelled, time_done, unsaved_seconds = ranks.all_reduce_max(
                    ranks.cancel_requested(), self.budget.used_of_fine_tuning(), self.budget.seconds - self._saved_at
                )
                if cancelled:
                    raise Cancelled
                if time_done >= 1:
                    break
                if unsaved_seconds > CHECKPOINT_SECONDS:
                    self._save_checkpoint()
        return self._finish_epoch(FINE_TUNE, learning_rate, warming_up=state.fine_tune_steps <= warmup_steps)

    def _begin_fine_tuning(self) -> OptimizerWrapper:
        if self.images.is_full:
            self.images.clear()  # augmented views read large JPEGs at a reduced size, and many more of those fit
        self.optimizer = OptimizerWrapper(self.learner, self.settings, self.ranks)
        self.ema = EMA(self.learner) if self.settings.weight_averaging else None
        resumed, self._resumed_fine_tuning = self._resumed_fine_tuning, None
        if resumed is None:
            (self.state.fine_tune_began,) = self.ranks.all_reduce_max(self.budget.seconds)
        else:
            self.optimizer.load_state_dict(resumed["optimizer"])
            if self.ema and resumed["ema"]:
                self.ema.load(resumed["ema"])
        return self.optimizer

    def _collect_epoch(self) -> EpochResult:
        """Show each example exactly once to a learner without gradients, such as a memory bank."""
        data, ranks = self.data, self.ranks
        batches = list(chunks(range(ranks.rank, data.main.size, ranks.size), self.settings.batch_size))
        loading = map_ahead(lambda batch: [data.main.example(i, None) for i in batch], batches, self.loader_threads)
        with torch.no_grad(), closing(loading):
            for done, examples in enumerate(loading, 1):
                self.learner.eval()({data.main_name: collate(examples, ranks.device)})
                of_epoch = 0.7 * done / len(batches)
                self.budget.report_progress("Collecting features", done, len(batches), of_epoch, epochs=1)
                if ranks.cancel_requested():
                    break
        ranks.stop_if_cancelled()
        return self._finish_epoch(COLLECT, 0.0)

    def _finish_epoch(self, stage: str, learning_rate: float, warming_up: bool = False) -> EpochResult:
        """Validate, keep the model if it is the best, write the checkpoint, and tell the listener."""
        state, learner, ranks, began = self.state, self.learner, self.ranks, self.budget.seconds
        with torch.no_grad():
            learner.after_epoch(ranks)
        ranks.broadcast([*learner.buffers(), *(self.ema.values if self.ema else ())])
        pipeline = self.job.pipeline
        if stage == COLLECT:
            pipeline = learner.learn_from_validation(self.val_items, pipeline, ranks)
        with (
            self.ema.applied() if self.ema else nullcontext(),
            self.frozen_cache.applied() if self.frozen_cache else nullcontext(),
        ):
            validation = validate(learner, pipeline, self.val_items, ranks) if self.val_items else None
            pipeline = validation.pipeline if validation else pipeline
            others = {name: evaluate(learner, pipeline, items, ranks) for name, items in self.other_val.items()}
            is_best = state.update_best(validation.score if validation else None, self.settings, warming_up)
            if is_best:
                self.keep_as_best(self.job.metadata, validation)

        names = state.losses[0] if state.losses else ()
        losses = {name: sum(entry[name] for entry in state.losses) / len(state.losses) for name in names}
        metrics = validation.metrics if validation else {}
        result = EpochResult(state.epoch, stage, self.budget.seconds, learning_rate, losses, metrics, is_best, others)
        state.losses = []
        state.history.append(asdict(result))
        self._save_checkpoint()
        state.validation_seconds = self.budget.seconds - began
        ranks.overall = max(ranks.overall, state.epoch / self.settings.num_iters)
        ranks.listener(result)
        return result

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        return {name: value.detach().to("cpu", copy=True) for name, value in self.learner.state_dict().items()}

    def _save_results(self) -> None:
        if self.best is None:  # cancelled within the first epoch
            StoredModel(self.job.metadata, self._copy_weights()).save(self.job.weights_path)
        elif self.job.resume_from:  # the best epoch may have been written to another folder
            self.best.save(self.job.weights_path)

    def _save_checkpoint(self) -> None:
        self._saved_at = self.state.seconds = self.budget.seconds
        if not self.ranks.is_main_process:
            return
        fine_tuning = None
        if self.optimizer:
            fine_tuning = {"optimizer": self.optimizer.state_dict(), "ema": self.ema.values if self.ema else []}
        run = {
            "card": self.job.metadata.to_json(),
            "weights": self.learner.state_dict(),
            "state": asdict(self.state),
            "fine_tuning": fine_tuning,
            "notes": asdict(self.job.run_info),
        }
        save_checkpoint(self.job.checkpoint_path, self.best, run)

    def _load_checkpoint(self) -> None:
        assert self.job.resume_from is not None
        self.best, run = load_checkpoint(self.job.resume_from)
        self.learner.load_state_dict(run["weights"])
        self.state = RunState(**run["state"])
        self._resumed_fine_tuning = run["fine_tuning"]
        if self.settings.num_iters > self.state.epoch_limit:
            self.state.epochs_without_improvement = 0  # whoever raises the limit wants the run to go on
