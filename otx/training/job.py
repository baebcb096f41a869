"""What a task trains on and with, the job that it makes of that for the trainer, and what it tells its callbacks."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.train_parameters import TrainParameters
from otx.runtime.items import Item
from otx.runtime.model_metadata import ModelMetadata
from otx.runtime.pipeline import Pipeline
from otx.runtime.seen_images import SeenImages
from otx.training.events import Event, Listener
from otx.training.parameters import TrainerParameters

if TYPE_CHECKING:  # a task for exports knows this module, and imports no torch
    from torch import Tensor, nn

    from otx.training.devices import Devices
    from otx.training.learner import Learner

Result = TypeVar("Result")


@dataclass(frozen=True)
class RunInfo:
    """What a checkpoint keeps for the command that resumes it."""

    config: dict[str, Any] = field(default_factory=dict)  # the content of config.yaml
    data: str = ""  # the fingerprint of the items
    seen_before: dict[str, str] = field(default_factory=dict)  # the starting model's `SeenImages`
    scores_before: dict[str, float] = field(default_factory=dict)  # of the starting model


@dataclass(kw_only=True)
class RunOptions:
    """The options that a task hands on to the trainer as they are."""

    seed: int = 0
    deterministic: bool = False
    started: float = field(default_factory=time.time)  # the time budget counts from here
    resume_from: Path | None = None
    run_info: RunInfo = field(default_factory=RunInfo)
    shared_features: Path | None = None  # a feature cache for jobs with the same items and starting weights


@dataclass(kw_only=True)
class Job(RunOptions):
    """Everything that the trainer needs for one run. It is pickled to reach the ranks."""

    build: Callable[[], "Learner"]
    build_teacher: Callable[[], "Learner"] | None = None
    # From a frozen backbone and images to calibrate on, to a faster function in its place.
    build_int8_encoder: Callable[["nn.Module", "Tensor"], Callable[["Tensor"], list["Tensor"]]] | None = None
    settings: TrainerParameters
    pipeline: Pipeline
    metadata: ModelMetadata
    train: Sequence[Item]
    val: Sequence[Item]
    other_val: Mapping[str, Sequence[Item]] = field(default_factory=dict)  # scored after each epoch, and only reported
    unlabeled: Sequence[Item] = ()
    unlabeled_per_round: int = 0
    remembered: Sequence[int] = ()  # labels that the starting model knows, and that the training items lack
    finds_label_issues: bool = False  # whether to rank the labels by how likely they are wrong
    goal: float | None = None  # a value of the monitored metric that is good enough to stop at
    checkpoint_path: Path
    weights_path: Path  # holds the best model so far, from the first epoch on
    cache_bytes: int
    new_head: bool = True  # False when the learner starts from a trained model
    start_metadata: ModelMetadata | None = None  # if the starting weights are a whole model, which an epoch has to beat


@dataclass(frozen=True)
class TrainingData:
    """A dataset as the items that a task trains on."""

    schema: LabelSchemaEntity
    train: Sequence[Item]
    val: Sequence[Item] = ()
    unlabeled: Sequence[Item] = ()
    other_val: Mapping[str, Sequence[Item]] = field(default_factory=dict)  # scored, but they choose nothing
    seen: SeenImages = field(default_factory=SeenImages)  # by the starting model, with the images set aside now


@dataclass(kw_only=True)
class TrainOptions(TrainParameters, RunOptions):
    """What a command tells a task beyond a host's TrainParameters."""

    folder: Path | None = None  # for the checkpoint and the best weights; default: the task's `output_path`
    devices: "Devices | None" = None  # default: the task's own
    teacher: Path | None = None  # the weights.pth of a model to distil from
    start_competes: bool = True  # whether the starting model stays unless an epoch beats it

    @classmethod
    def of(cls, parameters: TrainParameters | None) -> Self:
        if isinstance(parameters, cls):
            return parameters
        return cls(**{each.name: getattr(parameters, each.name) for each in fields(TrainParameters) if parameters})


class TaskCallback(Generic[Result]):
    """Watches a task's `train` or `optimize`, in the thread that called it."""

    def on_start(self, job: Job) -> None:
        """Training has passed all checks, and has written nothing yet."""

    def on_event(self, event: Event) -> None:
        """A batch or an epoch has ended."""

    def on_end(self, result: Result) -> None:
        """Unless cancelled. The result is training's `RunState`, or optimizing's `Quantized`."""


class Recorder(TaskCallback[Result]):
    """Passes the events on to a listener, and keeps the job and the result."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.job: Job | None = None
        self.result: Result | None = None

    def on_start(self, job: Job) -> None:
        self.job = job

    def on_event(self, event: Event) -> None:
        self.listener(event)

    def on_end(self, result: Result) -> None:
        self.result = result
