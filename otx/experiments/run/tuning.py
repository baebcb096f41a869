"""The search and the folds, which come before the training of `otx train`, or which a host asks for."""

import copy
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError
from otx.api.utils.values import JsonObject
from otx.data.splitting.splits import SplitOptions
from otx.experiments.outputs import PathLike, optional_path
from otx.experiments.run.config import AFTER_FOLDS
from otx.experiments.run.data import fingerprint_data
from otx.experiments.run.directory import RunDirectory
from otx.experiments.tuning.cross_validation import Fold, make_folds, run_folds
from otx.experiments.tuning.pool import Executor
from otx.experiments.tuning.training import (
    DEFAULT_TIME_RATIO,
    FOLDS_FILE,
    SEARCH_FILE,
    SPACE_FILE,
    Training,
    read_stage,
    with_hyper_parameters,
)
from otx.runtime.output import Output
from otx.training.devices import Devices, Gpus
from otx.training.distributed.payload import make_portable
from otx.training.events import Listener, ignore
from otx.training.job import Job, RunInfo, TrainOptions


def tune(
    run: RunDirectory, environment: TaskEnvironment, dataset: DatasetEntity, executor: Executor
) -> TaskEnvironment:
    """Search and cross-validate as the run's config says. Returns the environment with the best parameters."""
    training = Training.of(environment, dataset, run.options)
    job, config = check(run, training), run.config
    run.open(job.metadata.parameters)

    if config.enable_hpo:
        ratio = config.hpo_time_ratio or DEFAULT_TIME_RATIO
        best = _search(training, job, find_space_file(run), ratio, executor, run.listener)
        # A search depends on the clock, so the saved settings repeat what it found and not the search.
        config = replace(config, enable_hpo=None, hpo_time_ratio=None, hpo_config=None)
        run.config, training = config.with_parameters(best, "the search"), training.with_parameters(best)
        job = training.job()
        run.open(job.metadata.parameters)
    if config.cross_validation:
        merged = read_stage(run.path / FOLDS_FILE)
        if not (run.options.resume_from and len(merged.get("folds", ())) == config.cross_validation):
            merged = run_folds(training, job, _make_folds(run, training), executor, run.listener)
        run.hooks.call(AFTER_FOLDS, merged)
    run.options = replace(run.options, started=time.time())  # the time budget is for the training alone
    environment = copy.copy(environment)
    environment.set_hyper_parameters(training.environment.get_hyper_parameters())
    return environment


def check(run: RunDirectory, training: Training) -> Job:
    """Raise for whatever would make the search, the folds or the training fail at their start."""
    job, config = training.job(), run.config
    if config.enable_hpo or config.cross_validation:
        training.check_tunable(job)
    if config.cross_validation:
        _make_folds(run, training)
    if config.enable_hpo:
        from otx.experiments.tuning.space import SearchSpace

        done = read_stage(run.earlier.folder / SEARCH_FILE) if run.earlier and run.earlier.folder else {}
        is_finished = done.get("is_finished", False)
        has_other_ratio = is_finished and config.hpo_time_ratio not in (None, done["time_ratio"])
        if has_other_ratio or (run.options.resume_from and not is_finished):
            raise InputError("This run is past its search. Leave out the search's flags, or start a new run.")
        SearchSpace.of(job, training, find_space_file(run))
    return job


def find_space_file(run: RunDirectory) -> Path | None:
    """The stated one, or else one in the workspace or beside the template."""
    if run.config.hpo_config:
        return Path(run.config.hpo_config)
    homes = [*([run.workspace.folder] if run.workspace else []), Path(run.template.model_template_path).parent]
    beside = (file for home in homes if home.is_dir() for file in sorted(home.iterdir()))
    return next((file.absolute() for file in beside if file.name.lower() == SPACE_FILE), None)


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
    with _preparing(environment, dataset, output, seed, devices) as (training, job):
        best = _search(training, job, optional_path(hpo_config), time_ratio, Executor(devices), progress)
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
) -> JsonObject:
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
    with _preparing(environment, dataset, output, seed, devices) as (training, job):
        parts = make_folds(training.data, folds, SplitOptions(seed))
        return run_folds(training, job, parts, Executor(devices), progress)


def _search(
    training: Training, job: Job, space: Path | None, ratio: float, executor: Executor, progress: Listener
) -> dict[str, object]:
    from otx.experiments.tuning.search import Search  # Optuna is slow to import
    from otx.experiments.tuning.space import SearchSpace

    return Search(training, job, SearchSpace.of(job, training, space), ratio).run(executor, progress)


def _make_folds(run: RunDirectory, training: Training) -> list[Fold]:
    config = run.config
    options = SplitOptions(config.seed or 0, group_by=config.group_by)
    return make_folds(training.data, config.cross_validation or 0, options, config.split_version)


@contextmanager
def _preparing(
    environment: TaskEnvironment, dataset: DatasetEntity, output: PathLike, seed: int, devices: Devices
) -> Iterator[tuple[Training, Job]]:
    """Images that only the host can produce are written out for the worker processes."""
    training = Training.of(environment, dataset, TrainOptions(folder=Path(output), devices=devices, seed=seed))
    data = training.data
    with Output(Path(output), "tuning", force=False), tempfile.TemporaryDirectory(prefix="otx-") as folder:
        train, val, unlabeled = make_portable([data.train, data.val, data.unlabeled], Path(folder))
        options = replace(training.options, run_info=RunInfo(data=fingerprint_data(train, val, unlabeled)))
        training = Training(training.environment, replace(data, train=train, val=val, unlabeled=unlabeled), options)
        training.check_tunable(job := training.job())
        yield training, job
