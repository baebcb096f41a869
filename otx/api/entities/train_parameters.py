"""What a host passes to `train`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from otx.api.entities.datasets import DatasetEntity

# Called with the percentage done, 0 to 100, and during training sometimes with `score` too.
UpdateProgressCallback = Callable[..., object]


def default_progress_callback(progress: float, score: float | None = None) -> None:
    """Ignore the progress."""


def default_save_model_callback() -> None:
    """Ignore the news that there is a model to save."""


def default_curves_callback(epoch: int, values: dict[str, float]) -> None:
    """Ignore an epoch's points of the learning curves."""


@dataclass
class TrainParameters:
    resume: bool = False
    update_progress: UpdateProgressCallback = default_progress_callback
    save_model: Callable[[], object] = default_save_model_callback
    update_curves: Callable[[int, dict[str, float]], object] = default_curves_callback
    callbacks: Sequence[Any] = ()  # each an `otx.training.job.TaskCallback`
    validation_sets: Mapping[str, DatasetEntity] = field(default_factory=dict)  # also scored after each epoch
