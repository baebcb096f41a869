"""Everything that the trainer needs for one run. It is pickled to reach the ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otx.runtime.items import Item
from otx.runtime.model_metadata import ModelMetadata
from otx.runtime.pipeline import Pipeline
from otx.training.parameters import TrainerParameters

if TYPE_CHECKING:  # a task for exports knows this module, and imports no torch
    from torch import Tensor, nn

    from otx.training.learner import Learner


@dataclass(frozen=True)
class RunInfo:
    """What a checkpoint keeps for the command that resumes it."""

    config: dict[str, Any] = field(default_factory=dict)  # the content of config.yaml
    data: str = ""  # the fingerprint of the items
    seen_before: dict[str, str] = field(default_factory=dict)  # the starting model's `SeenImages`
    scores_before: dict[str, float] = field(default_factory=dict)  # of the starting model


@dataclass(frozen=True, kw_only=True)
class Job:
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
    validation_path: Path | None = None  # gets the best epoch's Validation, pickled, so its folder must be private
    cache_bytes: int
    seed: int
    deterministic: bool = False
    new_head: bool = True  # False when the learner starts from a trained model
    start_metadata: ModelMetadata | None = None  # if the starting weights are a whole model, which an epoch has to beat
    resume_from: Path | None = None
    shared_features: Path | None = None  # a feature cache for jobs with the same items and starting weights
    started: float  # `time.time()` from which the time budget counts
    run_info: RunInfo = field(default_factory=RunInfo)
