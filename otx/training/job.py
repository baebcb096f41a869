"""Everything that the loop needs for one run. It is pickled to reach the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from otx.runtime.card import ModelCard
from otx.runtime.items import Item
from otx.runtime.pipeline import Pipeline
from otx.training.learner import Learner
from otx.training.parameters import LoopParameters


@dataclass(frozen=True, kw_only=True)
class Job:
    build: Callable[[], Learner]
    settings: LoopParameters
    pipeline: Pipeline
    card: ModelCard
    train: Sequence[Item]
    val: Sequence[Item]
    checkpoint_path: Path
    weights_path: Path  # holds the best model so far, from the first epoch on
    cache_bytes: int
    seed: int
    deterministic: bool = False
    new_head: bool = True  # False when the learner starts from a trained model
    resume_from: Path | None = None
    started: float  # `time.time()` from which the time budget counts
    notes: dict[str, Any] = field(default_factory=dict)  # plain data that the checkpoint keeps for the caller
