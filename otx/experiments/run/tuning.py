"""The search and the folds of `otx train`, which come before its training."""

import copy
import time
from dataclasses import replace
from pathlib import Path

from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError
from otx.data.splitting.splits import SplitOptions
from otx.experiments.run.directory import RunDirectory
from otx.experiments.tuning.cross_validation import Fold, folds_of, run_folds
from otx.experiments.tuning.pool import Executor, LocalExecutor
from otx.experiments.tuning.stages import FOLDS_FILE, SEARCH_FILE, read_stage
from otx.experiments.tuning.training import Training
from otx.training.job import Job

SPACE_FILE = "hpo_config.yaml"


def tune(
    run: RunDirectory, environment: TaskEnvironment, dataset: DatasetEntity, executor: Executor | None
) -> TaskEnvironment:
    """Search and cross-validate as the run's config says. Returns the environment with the best parameters."""
    training = Training.of(environment, dataset, run.options)
    job, config, executor = check(run, training), run.config, executor or LocalExecutor(run.devices)
    run.open(job.metadata.parameters)

    if config.enable_hpo:
        from otx.experiments.tuning.search import DEFAULT_TIME_RATIO, Search
        from otx.experiments.tuning.space import SearchSpace

        space = SearchSpace.of(job, training, space_file(run))
        best = Search(training, job, space, config.hpo_time_ratio or DEFAULT_TIME_RATIO).run(executor, run.progress)
        # A search depends on the clock, so the saved settings repeat what it found and not the search.
        config = replace(config, enable_hpo=None, hpo_time_ratio=None, hpo_config=None)
        run.config, training = config.with_parameters(best, "the search"), training.with_parameters(best)
        job = training.job()
        run.open(job.metadata.parameters)
    if config.cross_validation:
        merged = read_stage(run.path / FOLDS_FILE)
        if not (run.options.resume_from and len(merged.get("folds", ())) == config.cross_validation):
            merged = run_folds(training, job, _folds(run, training), executor, run.progress)
        run.hooks.on_folds(merged)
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
        _folds(run, training)
    if config.enable_hpo:
        from otx.experiments.tuning.space import SearchSpace

        done = read_stage(run.earlier.folder / SEARCH_FILE) if run.earlier and run.earlier.folder else {}
        is_finished = done.get("is_finished", False)
        has_other_ratio = is_finished and config.hpo_time_ratio not in (None, done["time_ratio"])
        if has_other_ratio or (run.options.resume_from and not is_finished):
            raise InputError("This run is past its search. Leave out the search's flags, or start a new run.")
        SearchSpace.of(job, training, space_file(run))
    return job


def space_file(run: RunDirectory) -> Path | None:
    """The stated one, or else one in the workspace or beside the template."""
    if run.config.hpo_config:
        return Path(run.config.hpo_config)
    homes = [*([run.workspace.folder] if run.workspace else []), Path(run.template.model_template_path).parent]
    beside = (file for home in homes if home.is_dir() for file in sorted(home.iterdir()))
    return next((file.absolute() for file in beside if file.name.lower() == SPACE_FILE), None)


def _folds(run: RunDirectory, training: Training) -> list[Fold]:
    config = run.config
    options = SplitOptions(config.seed or 0, group_by=config.group_by)
    return folds_of(training.data, config.cross_validation or 0, options, config.split_version)
