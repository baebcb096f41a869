"""The search and the folds of `otx train`, for a host's environment and dataset."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from otx.algorithms.training_options import TrainOptions
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.task_environment import TaskEnvironment
from otx.data.splitting.splits import SplitOptions
from otx.experiments.outputs import PathLike
from otx.experiments.run.resume import data_fingerprint
from otx.experiments.tuning.cross_validation import folds_of, run_folds
from otx.experiments.tuning.pool import LocalExecutor
from otx.experiments.tuning.search import DEFAULT_TIME_RATIO, Search
from otx.experiments.tuning.space import SearchSpace
from otx.experiments.tuning.training import Training, with_hyper_parameters
from otx.runtime.output import Output
from otx.training.devices import Devices, Gpus
from otx.training.distributed.payload import portable_items
from otx.training.events import Listener, ignore
from otx.training.job import Job, RunInfo


def run_hpo(
    environment: TaskEnvironment,
    dataset: DatasetEntity,
    output: PathLike,
    *,
    time_ratio: float = DEFAULT_TIME_RATIO,
    hpo_config: PathLike | None = None,
    seed: int = 0,
    gpus: Gpus = None,
    processes: int | None = None,
    progress: Listener = ignore,
) -> TaskEnvironment:
    """Search for good parameters, and return a copy of the environment that has them.

    Args:
        environment: Its parameters are those of the first trial.
        dataset: As for the task's `train`.
        output: Gets hpo/study.json, from which a second call goes on, and each trial's log.
        time_ratio: The search's time, in trainings.
        hpo_config: A file that says what to search. Default: ranges around the template's values.
        seed: Determines the split and the proposals.
        gpus: One trial runs on each of these GPUs.
        processes: This many trials run at once on the CPU.
        progress: Gets the events of `otx.training.events`.
    """
    devices = Devices.chosen(gpus, processes)
    with _training(environment, dataset, output, seed, devices) as (training, job):
        space = SearchSpace.of(job, training, Path(hpo_config) if hpo_config else None)
        best = Search(training, job, space, time_ratio).run(LocalExecutor(devices), progress)
    return with_hyper_parameters(environment, best)


def cross_validate(
    environment: TaskEnvironment,
    dataset: DatasetEntity,
    output: PathLike,
    *,
    folds: int = 5,
    seed: int = 0,
    gpus: Gpus = None,
    processes: int | None = None,
    progress: Listener = ignore,
) -> dict[str, Any]:
    """Score stratified folds of the training and validation items, and return each fold's metrics and their mean.

    Args:
        environment: What each fold's task is built from.
        dataset: As for the task's `train`.
        output: Gets the folder cross_validation, from which a second call goes on.
        folds: Their number.
        seed: Determines the folds.
        gpus: One fold runs on each of these GPUs.
        processes: This many folds run at once on the CPU.
        progress: Gets the events of `otx.training.events`.
    """
    devices = Devices.chosen(gpus, processes)
    with _training(environment, dataset, output, seed, devices) as (training, job):
        return run_folds(
            training, job, folds_of(training.data, folds, SplitOptions(seed)), LocalExecutor(devices), progress
        )


@contextmanager
def _training(
    environment: TaskEnvironment, dataset: DatasetEntity, output: PathLike, seed: int, devices: Devices
) -> Iterator[tuple[Training, Job]]:
    """Images that only the host can produce are written out for the worker processes."""
    training = Training.of(environment, dataset, TrainOptions(folder=Path(output), devices=devices, seed=seed))
    data = training.data
    with Output(Path(output), "tuning", force=False), tempfile.TemporaryDirectory(prefix="otx-") as folder:
        train, val, unlabeled = portable_items([data.train, data.val, data.unlabeled], Path(folder))
        options = replace(training.options, run_info=RunInfo(data=data_fingerprint(train, val, unlabeled)))
        training = Training(training.environment, replace(data, train=train, val=val, unlabeled=unlabeled), options)
        training.check_tunable(job := training.job())
        yield training, job
