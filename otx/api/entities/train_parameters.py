"""What a host passes to `train`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from otx.api.entities.datasets import DatasetEntity

# Called with the percentage done, 0 to 100, and during training sometimes with `score` too.
UpdateProgressCallback = Callable[..., object]


def do_nothing(*_: object, **__: object) -> None:
    """The default of every callback."""


default_progress_callback = default_save_model_callback = do_nothing  # its names in OTX 1.6


@dataclass
class TrainParameters:
    resume: bool = False
    update_progress: UpdateProgressCallback = do_nothing
    save_model: Callable[[], object] = do_nothing
    update_curves: Callable[[int, dict[str, float]], object] = do_nothing
    callbacks: Sequence[Any] = ()  # each an `otx.training.job.TaskCallback`
    validation_sets: Mapping[str, DatasetEntity] = field(default_factory=dict)  # also scored after each epoch
    feature_cache: Path | None = None  # a folder that keeps the frozen backbone's features for later runs
