"""Refusing the options of a run that would have no effect."""

from dataclasses import replace
from typing import Any

from otx.algorithms.common.adapted_backbones import is_self_supervised
from otx.algorithms.task_adapter import (
    TrainingTask,
)
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.data.labelled import LabelledData
from otx.experiments.run.config import DATA_FIELDS, TrainConfig, flag_of
from otx.experiments.run.resume import EarlierRun

_NEEDS = {
    "hpo_time_ratio": "enable_hpo",
    "hpo_config": "enable_hpo",
    "post_cross_validation_hook": "cross_validation",
    "tracker_project": "tracker",
    "regression_tolerance": "regression_test_folder",
}
_NEED_LABELS = ("val_data_roots", "train_ann_files", "val_ann_files", "test_fraction", "group_by")
_NEED_OTX_TASK = ("gpus", "processes", "resume_from", "teacher", "validation_set", "world_size")


def applicable(
    config: TrainConfig, given: TrainConfig, earlier: EarlierRun | None, template: ModelTemplate
) -> TrainConfig:
    """The config, unless one of its options would be ignored. `given` lacks the workspace and the resumed run."""
    idle = {name: f"without {flag_of(other)}" for name, other in _NEEDS.items() if not getattr(config, other)}
    if is_self_supervised(config.settings(template)):
        idle |= dict.fromkeys(_NEED_LABELS, "in self-supervised training")
    unset: dict[str, Any] = {}
    for name, reason in idle.items():
        value = getattr(config, name)
        if value in (None, "") or (earlier and value == getattr(earlier.config, name)):
            continue
        if name not in DATA_FIELDS or getattr(given, name):
            raise InputError(f"{flag_of(name)} has no effect {reason}. Leave it out.")
        unset[name] = None  # a workspace's data serves its other runs
    return replace(config, **unset)


def check_splits(config: TrainConfig, data: LabelledData) -> None:
    if config.group_by and not (data.is_split or config.test_fraction or config.cross_validation):
        raise InputError(
            "--group-by has no effect, since no images are split off for validation. "
            "Leave it out, or give data of several groups that has no validation subset."
        )


def check_task_applies(task: TrainingTask, config: TrainConfig, given: TrainConfig) -> None:
    """A task of OTX 1.6 gets only what the signature of its `train` has."""
    if task.uses_trainer:
        return
    for name in _NEED_OTX_TASK:
        if getattr(config, name) is not None:
            raise InputError(f"{flag_of(name)} needs a task that is built on OTXTask. Leave it out.")
    is_saved = any(layer.marked is not None for layer in given.layers)  # a run saves its seed, stated or not
    seed = config.seed or (None if is_saved else given.seed)
    task.check_takes("train", seed=seed, deterministic=config.deterministic or None)
