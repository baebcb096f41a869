"""What a task trains on, what a command tells it beyond a host's TrainParameters, and what it tells its callbacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.train_parameters import TrainParameters
from otx.runtime.items import Item
from otx.runtime.seen_images import SeenImages
from otx.training.events import Event
from otx.training.job import Job, RunInfo

if TYPE_CHECKING:
    from otx.training.devices import Devices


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
class TrainOptions(TrainParameters):
    folder: Path | None = None  # for the checkpoint and the best weights; default: the task's `output_path`
    devices: "Devices | None" = None  # default: the task's own
    seed: int = 0
    deterministic: bool = False
    started: float | None = None  # the `time.time()` from which the time budget counts; default: now
    resume_from: Path | None = None
    teacher: Path | None = None  # the weights.pth of a model to distil from
    run_info: RunInfo = field(default_factory=RunInfo)
    validation_path: Path | None = None  # gets the best epoch's predictions, for a report
    shared_features: Path | None = None  # a cache that the trials of a search share
    start_competes: bool = True  # off for a trial, which is to measure its parameters

    @classmethod
    def of(cls, parameters: TrainParameters | None) -> Self:
        if isinstance(parameters, cls):
            return parameters
        return cls(
            **{each.name: getattr(parameters or TrainParameters(), each.name) for each in fields(TrainParameters)}
        )


class TaskCallback:
    """Watches a task's `train` or `optimize`, in the thread that called it."""

    def on_start(self, job: Job) -> None:
        """Training has passed all checks, and has written nothing yet."""

    def on_event(self, event: Event) -> None:
        """A batch or an epoch has ended."""

    def on_end(self, result: Any) -> None:
        """Unless cancelled. The result is training's `RunState`, or optimizing's `Quantized`."""
