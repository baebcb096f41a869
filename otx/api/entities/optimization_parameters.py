"""What a host passes to `optimize`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otx.api.entities.train_parameters import UpdateProgressCallback, do_nothing


@dataclass
class OptimizationParameters:
    resume: bool = False
    update_progress: UpdateProgressCallback = do_nothing
    save_model: Callable[[], object] = do_nothing
    callbacks: Sequence[Any] = ()  # each an `otx.training.job.TaskCallback`
    checkpoint_folder: Path | None = None  # of quantization-aware training; default: nncf in the task's `output_path`
