"""What `train` does about clusters: share its run with other nodes, or submit it."""

import os
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from pathlib import Path
from typing import Self

from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError
from otx.api.plugins import add_code_directory
from otx.api.utils.values import check_keys
from otx.cluster.jobs import Log
from otx.cluster.submitting import submit_run
from otx.experiments.outputs import Run
from otx.experiments.run import tuning
from otx.experiments.run.config import TrainConfig, flag_of
from otx.experiments.run.directory import RunDirectory
from otx.experiments.run.submission import SETTINGS, JobSettings, Submission
from otx.experiments.settings import read_versioned
from otx.experiments.tuning.training import Training
from otx.training.devices import Devices
from otx.training.distributed.environment import ClusterEnvironment
from otx.training.distributed.launch import run_other_node
from otx.training.distributed.payload import find_paths
from otx.training.distributed.rendezvous import SETUP, Rendezvous

_OF_NODES = ("rdzv_endpoint", "base_rank", "world_size")
_OF_JOBS = ("num_nodes", "max_run_duration", "wait", "dry_run", "pytest_mark")


@dataclass(frozen=True)
class LentRanks(Run):
    """What `train` returns on a node other than the first, which has no files and no metrics."""

    ranks: range = range(0)


class Cluster:
    def __init__(self, config: TrainConfig, output: Log) -> None:
        """`config` holds the call's own options. `output` takes the lines of a job's log, or of a dry run."""
        self._config, self._output = config, output
        self._earlier = Submission.find(config.run_recovery_id) if config.run_recovery_id else None
        self._backend = config.submit or (self._earlier.backend if self._earlier else None)
        for name in _OF_NODES if self._backend else _OF_JOBS:
            if getattr(config, name) is not None and getattr(config, name) is not False:
                advice = "does not go with a submitted job: give --num-nodes" if self._backend else "needs --submit"
                raise InputError(f"{flag_of(name)} {advice}.")
        node_flags = config.rdzv_endpoint, config.base_rank, config.world_size
        self._place = None if self._backend else ClusterEnvironment.detect(*node_flags)
        # With a port of this machine, OTX 1.6 kept two runs apart, which they are anyway.
        if config.rdzv_endpoint and not (self._place or config.rdzv_endpoint.startswith(("localhost", "127."))):
            raise InputError("--rdzv-endpoint has no effect without --world-size. Add that, or leave it out.")
        self._settings = self._job_settings(self._backend) if self._backend else None
        self._rendezvous: Rendezvous | None = None
        self.submits = self._backend is not None
        self.follows = self._place is not None and self._place.position > 0

    def __enter__(self) -> Self:
        if self._place and self._place.port and self._place.total > 1 and not self.follows:
            self._rendezvous = Rendezvous.at(self._place)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._place and self._rendezvous:
            # After an early error, nodes that were started together with this one may still be on their way.
            is_early = isinstance(error, Exception) and not self._rendezvous.get(SETUP)
            expected = self._place.total - 1 if is_early and not self._place.has_agent_store else 0
            self._rendezvous.close(error, expected)

    def follow(self) -> Run:
        """Of its settings, a node other than the first takes only what concerns its own machine."""
        assert self._place is not None
        config = self._config
        for path in filter(Path.exists, reversed(config.files)):
            config = config.over(TrainConfig.read(path))
        paths = find_paths({name: value for name, value in vars(config).items() if name not in ("layers", "files")})
        for folder in filter(os.path.isdir, paths.get("extra_code_directory", ())):
            add_code_directory(folder)
        return LentRanks(Path(), Path(), ranks=run_other_node(self._place, config.gpus, config.processes, paths))

    def devices(self, config: TrainConfig) -> Devices:
        if self._place is None:
            return Devices.chosen(config.gpus, config.processes, here=not self.submits)
        devices = Devices.at(self._place, config.gpus, config.processes)
        for name in ("enable_hpo", "cross_validation") if devices.place else ():
            if getattr(config, name):
                advice = "Use --submit, which makes them jobs."
                raise InputError(f"{flag_of(name)} does not share its trainings between nodes. {advice}")
        if not (devices.place and self._rendezvous):
            return devices
        self._rendezvous.stated_devices = config.gpus, config.processes
        return replace(devices, rendezvous=self._rendezvous)

    def with_run_to_resume(self, config: TrainConfig) -> TrainConfig:
        if self._earlier is None:
            return config
        if config.resume_from is not None:
            raise InputError("Give --run-recovery-id to go on in a new job, or --resume-from, but not both.")
        return replace(config, resume_from=self._earlier.output, submit=self._backend)

    def submit(self, run: RunDirectory, environment: TaskEnvironment, dataset: DatasetEntity) -> Run:
        assert self._backend and self._settings
        job, _ = tuning.check(run, Training.of(environment, dataset, run.options))
        return submit_run(run, job, self._backend, self._settings, self._output)

    def _job_settings(self, backend: str) -> JobSettings:
        earlier = self._earlier
        settings = earlier.settings if earlier and earlier.backend == backend else SETTINGS[backend]()
        for path in self._config.files:
            section = read_versioned(path).get(backend) or {}
            check_keys(section, vars(settings), f"In {path}, {backend}")
            if isinstance(section.get("data"), dict):
                section["data"] = {
                    str(path.absolute().parent / Path(key).expanduser()): uri for key, uri in section["data"].items()
                }
            settings = settings.with_values(section, partial(add, f"In {path}, {backend}."))
        flags = {name: getattr(self._config, name) for name in ("num_nodes", "max_run_duration")}
        return settings.with_values(flags, flag_of)
