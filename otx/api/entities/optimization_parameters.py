"""What a host passes to `optimize`."""

from collections.abc import Callable
from dataclasses import dataclass

from otx.api.entities.train_parameters import (
    UpdateProgressCallback,
    default_progress_callback,
    default_save_model_callback,
)


@dataclass
class OptimizationParameters:
    resume: bool = False
    update_progress: UpdateProgressCallback = default_progress_callback
    save_model: Callable[[], object] = default_save_model_callback
