"""What a run does around its epochs. `build_callbacks` chooses the callbacks from the job, on every rank."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict

import torch

from otx.runtime.items import Item, Prediction
from otx.runtime.model_metadata import ModelMetadata
from otx.runtime.pipeline import Pipeline
from otx.runtime.pseudo_labels import Answers
from otx.training.checkpoints import StoredModel
from otx.training.events import EpochResult
from otx.training.hardware import OneDNNProducts, lay_out_channels_last, limited_gpu_memory, within_cpu_limit
from otx.training.head_warmup import HeadEpoch
from otx.training.job import Job
from otx.training.learner import Learner, Teacher
from otx.training.ranks import Ranks
from otx.training.seeding import deterministic_kernels, generator, seeded_torch
from otx.training.state import RunState
from otx.training.trainer import FINE_TUNE, HEAD, Callback, Trainer
from otx.training.validation import predict_on_ranks, validate

logger = logging.getLogger(__name__)

# Fractions of the time budget: for the first teacher's epoch, for its pseudo-labels, and for any later round of them.
_TEACHER_DEADLINE, _FIRST_ROUND_DEADLINE, _LAST_ROUND_DEADLINE = 0.4, 0.65, 0.95
_LABELLED_SHARE = 0.3  # of an epoch's examples, at the least
_MOST_LABELLED_NEIGHBOURS = 1000
_MOST_LABEL_ISSUES = 10_000
_UNLABELLED_PER_LABELLED = 3  # in an epoch, at the most


def build_callbacks(trainer: Trainer) -> list[Callback]:
    job = trainer.job
    callbacks: list[Callback] = []
    if job.start_metadata and job.val:
        callbacks.append(StartingModelValidation(job.start_metadata))
    if not trainer.has_gradients:
        return callbacks
    if job.remembered or trainer.state.uses_replay:
        callbacks.append(Replay())
    if job.finds_label_issues:
        callbacks.append(LabelIssueRanking())
    if job.build_teacher:
        callbacks.append(Distillation(job.build_teacher, trainer.images.wrap(job.unlabeled)))
    elif job.unlabeled:
        callbacks.append(PseudoLabelling(trainer.images.wrap(job.unlabeled)))  # after Replay, whose outcome it reads
    return callbacks


class StartingModelValidation(Callback):
    """Makes the starting model the first candidate for the best, so that training again cannot make it worse."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self.metadata = metadata

    def before_train(self, trainer: Trainer) -> None:
        if trainer.best is not None:  # a resumed run
            return
        validation = validate(trainer.learner, trainer.job.pipeline, trainer.val_items, trainer.ranks)
        trainer.state.best_score, trainer.state.start_validation = validation.score, validation.metrics
        trainer.keep_as_best(self.metadata, validation)
        logger.info("The starting model has %s %.4f on validation.", *next(iter(validation.metrics.items())))


class Replay(Callback):
    """Keeps old classes that have no training images. That needs a frozen backbone, so only the head is trained."""

    def before_train(self, trainer: Trainer) -> None:
        if trainer.state.epoch:
            return
        if trainer.head_epochs and trainer.learner.prepare_replay(trainer.job.remembered):
            trainer.state.uses_replay = True
            trainer.head_epochs[0].initialises_head = True
        else:
            logger.warning("This model cannot protect classes without images, and may forget them.")

    def reason_to_stop(self, trainer: Trainer) -> str:
        if trainer.state.uses_replay and trainer.state.epoch:
            return "fine-tuning would forget the classes without images"
        return ""


class LabelIssueRanking(Callback):
    """Ranks the labels by how much the model doubts them, into `state.doubts`.

    It does so after the first head warm-up, before fine-tuning memorises the wrong ones; without one, at the end.
    """

    def before_train(self, trainer: Trainer) -> None:
        if trainer.head_epochs and trainer.state.epoch == 1:  # that epoch's checkpoint was written before the ranking
            self._rank(trainer)

    def after_epoch(self, trainer: Trainer, result: EpochResult) -> None:
        if result.stage == HEAD:
            self._rank(trainer)

    def after_train(self, trainer: Trainer) -> None:
        self._rank(trainer)

    def _rank(self, trainer: Trainer) -> None:
        if trainer.state.doubts is not None:
            return
        with trainer.best_weights() as pipeline:
            answers = _predict(trainer, pipeline, [*trainer.train_items, *trainer.val_items], "Checking labels")
        issues = sorted(pipeline.pseudo_labeller().label_issues(answers), key=lambda issue: -issue.doubt)
        trainer.state.doubts = [asdict(issue) for issue in issues[:_MOST_LABEL_ISSUES]]


class PseudoLabelling(Callback):
    """Semi-supervised training: whenever there is a new best model, it labels the unlabelled items as the teacher.

    A checkpoint holds the best model, so a resumed run gets the same pseudo-labels without having stored them.
    """

    def __init__(self, unlabeled: Sequence[Item]) -> None:
        self.unlabeled = unlabeled
        self.teacher: StoredModel | None = None  # the model whose pseudo-labels are in use

    def before_train(self, trainer: Trainer) -> None:
        """Add a second head warm-up, on pseudo-labels too."""
        if not trainer.head_epochs:
            return
        if trainer.settings.num_iters > 1 and not trainer.state.uses_replay:
            trainer.head_epochs[0].deadline = _TEACHER_DEADLINE
        # Labels that are a model's own answers for the plain view would teach it nothing there.
        first = 0 if trainer.job.pipeline.pseudo_labeller().uses_features else 1
        trainer.head_epochs.append(HeadEpoch(views=range(first, first + trainer.settings.head_views)))

    def before_epoch(self, trainer: Trainer) -> None:
        if trainer.stage == HEAD:
            if trainer.state.epoch == 1:
                self._relabel(trainer, _FIRST_ROUND_DEADLINE)
        elif trainer.job.pipeline.pseudo_labeller().fine_tunes or not trainer.head_epochs:
            self._relabel(trainer, _LAST_ROUND_DEADLINE)
        else:
            trainer.set_train_items(trainer.train_items)

    def after_train(self, trainer: Trainer) -> None:
        if self.teacher is None and not trainer.job.resume_from:
            logger.warning("The run ended before it used the unlabelled images: %s.", trainer.state.stop_reason)

    def _relabel(self, trainer: Trainer, deadline: float) -> None:
        if trainer.best is self.teacher or (self.teacher and not self._has_time(trainer, deadline)):
            return
        with trainer.best_weights() as pipeline:
            guessed = self._pseudo_label(trainer, pipeline, deadline)
        logger.info("The model labelled %d of %d unlabelled images.", len(guessed), len(self.unlabeled))
        self.teacher = trainer.best
        repeats = round(len(guessed) * _LABELLED_SHARE / (1 - _LABELLED_SHARE) / len(trainer.train_items))
        trainer.set_train_items([*trainer.train_items] * max(1, repeats) + guessed)

    def _has_time(self, trainer: Trainer, deadline: float) -> bool:
        """A round that the time budget would cut short is worse than keeping the current pseudo-labels."""
        budget = trainer.budget
        if not budget.limit:
            return True
        count = min(len(self.unlabeled), trainer.job.unlabeled_per_round)
        seconds = trainer.state.validation_seconds * count / max(1, len(trainer.val_items))
        (used_after,) = trainer.ranks.all_reduce_max(budget.used() + 3 * seconds / budget.limit)
        return used_after <= deadline

    def _pseudo_label(self, trainer: Trainer, pipeline: Pipeline, deadline: float) -> list[Item]:
        labeller, activity = pipeline.pseudo_labeller(), "Labelling unlabelled images"
        random = generator(trainer.job.seed, sum(result.is_best for result in trainer.state.results()))

        def sample(items: Sequence[Item], count: int) -> list[Item]:
            return [items[index] for index in random.permutation(len(items))[:count]]

        known: Answers = [(item, Prediction()) for item in trainer.train_items]
        if labeller.uses_features:
            known = _predict(trainer, pipeline, sample(trainer.train_items, _MOST_LABELLED_NEIGHBOURS), activity)
        chosen = sample(self.unlabeled, trainer.job.unlabeled_per_round)
        unknown = _predict(trainer, pipeline, chosen, activity, lambda: trainer.budget.used() < deadline)
        return labeller.pseudo_labelled(known, unknown)


def _predict(
    trainer: Trainer,
    pipeline: Pipeline,
    items: Sequence[Item],
    activity: str,
    should_continue: Callable[[], bool] = lambda: True,
) -> Answers:
    """Predictions, reduced to what the pipeline's labeller needs."""
    labeller, learner, ranks = pipeline.pseudo_labeller(), trainer.learner, trainer.ranks
    return predict_on_ranks(
        learner, pipeline, items, ranks, labeller.kept, activity, labeller.uses_features, should_continue
    )


class Distillation(Callback):
    """Knowledge distillation: a trained model sees the student's augmented views, and its outputs are the targets.

    It also adds unlabelled items, for which those outputs are the only loss.
    """

    def __init__(self, build_teacher: Callable[[], Learner], unlabeled: Sequence[Item]) -> None:
        self.build_teacher, self.unlabeled = build_teacher, unlabeled

    def before_train(self, trainer: Trainer) -> None:
        with seeded_torch(torch.device("cpu"), trainer.job.seed):
            teacher = self.build_teacher().to(trainer.ranks.device)
        lay_out_channels_last(teacher)
        trainer.learner.teacher = Teacher(teacher.eval().requires_grad_(False))

    def before_epoch(self, trainer: Trainer) -> None:
        if trainer.stage != FINE_TUNE or not self.unlabeled:
            return
        order = generator(trainer.job.seed, trainer.state.epoch).permutation(len(self.unlabeled))
        drawn = order[: _UNLABELLED_PER_LABELLED * len(trainer.train_items)]
        labeller, labels = trainer.job.pipeline.pseudo_labeller(), len(trainer.job.pipeline.labels)
        unknown = [labeller.unknown(self.unlabeled[index], labels) for index in drawn]
        trainer.set_train_items([*trainer.train_items, *unknown])


def run_job(job: Job, ranks: Ranks) -> RunState:
    with (
        deterministic_kernels(ranks.device, job.deterministic),
        limited_gpu_memory(ranks.device, job.settings.gpu_memory_fraction),
        within_cpu_limit(),
        torch.enable_grad(),
    ):
        trainer = Trainer(job, ranks)
        with nullcontext() if trainer.has_gradients else OneDNNProducts():
            return trainer.run(build_callbacks(trainer))
