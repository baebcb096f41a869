"""The search and the folds, which come before the training of `otx train`, or which a host asks for."""

import logging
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
from otx.experiments.tuning.training import SEARCH_FILE, SPACE_FILE, Training, read_stage, with_hyper_parameters
from otx.runtime.output import Output
from otx.training.devices import Devices, Gpus
from otx.training.distributed.payload import make_portable
from otx.training.events import Listener, ignore
from otx.training.job import Job, RunInfo, TrainOptions

logger = logging.getLogger(__name__)

DEFAULT_TIME_RATIO = 4.0


def tune(
    run: RunDirectory, environment: TaskEnvironment, dataset: DatasetEntity, executor: Executor
) -> TaskEnvironment:
    """Search and cross-validate as the run's config says. Returns the environment of the best model."""
    training = Training.of(environment, dataset, run.options)
    config, (job, folds) = run.config, check(run, training)
    run.open(job.metadata.parameters)

    if config.enable_hpo:
        from otx.experiments.tuning.search import Search, SearchSpace  # Optuna is slow to import

        space, ratio = SearchSpace.of(job, training, find_space_file(run), config), config.hpo_time_ratio
        found = Search(training, job, space, ratio or DEFAULT_TIME_RATIO).run(executor, run.listener)
        training, template, run.trained = found.training, found.training.environment.model_template, found.checkpoint
        if template.model_template_id != run.template.model_template_id:
            level = logging.INFO if template.weights_licence == run.template.weights_licence else logging.WARNING
            logger.log(level, "The search chose %s. Its licence: %s.", template.name, template.weights_licence)
            run.template, config = template, replace(config, template=template.model_template_id, layers=[])
        # A search depends on the clock, so the saved settings repeat what it found and not the search.
        run.config, job = config.without_search().with_parameters(found.values, "the search"), training.job()
        run.open(job.metadata.parameters)
    if folds:
        run.hooks.call(AFTER_FOLDS, run_folds(training, job, folds, executor, run.listener))
    run.options = replace(run.options, started=time.time())  # the time budget is for the training alone
    return training.environment


def check(run: RunDirectory, training: Training) -> tuple[Job, list[Fold]]:
    """Raise for whatever would make the search, the folds or the training fail at their start."""
    job, config, folds = training.job(), run.config, []
    if config.enable_hpo or config.cross_validation:
        training.check_tunable(job)
    if config.cross_validation:
        options = SplitOptions(config.seed or 0, group_by=config.group_by)
        folds = make_folds(training.data, config.cross_validation, options, config.split_version)
    if config.enable_hpo:
        from otx.experiments.tuning.space import SearchSpace

        done = read_stage(run.earlier.folder / SEARCH_FILE) if run.earlier and run.earlier.folder else {}
        is_finished = done.get("is_finished", False)
        has_other_ratio = is_finished and config.hpo_time_ratio not in (None, done["time_ratio"])
        # Its settings are then those that the search found, and no longer those that it started from.
        is_applied = is_finished and run.earlier and not run.earlier.config.enable_hpo
        has_changed = is_applied and done["best_trial"] != done["trials"][0]["number"]
        if has_other_ratio or has_changed or (run.options.resume_from and not is_finished):
            raise InputError("This run is past its search. Leave out the search's flags, or start a new run.")
        SearchSpace.of(job, training, find_space_file(run), config)
    return job, folds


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
    """
    from otx.experiments.tuning.search import Search, SearchSpace

    devices = Devices.chosen(gpus, processes)
    with _preparing(environment, dataset, output, seed, devices) as (training, job):
        space = SearchSpace.of(job, training, optional_path(hpo_config))
        found = Search(training, job, space, time_ratio).run(Executor(devices), progress)
    return with_hyper_parameters(environment, found.values)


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
    """
    devices = Devices.chosen(gpus, processes)
    with _preparing(environment, dataset, output, seed, devices) as (training, job):
        parts = make_folds(training.data, folds, SplitOptions(seed))
        return run_folds(training, job, parts, Executor(devices), progress)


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
