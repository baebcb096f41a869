"""Experiment trackers behind one interface. None of them can end or hold up a run."""

import importlib
import logging
import math
import os
import queue
import re
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from threading import Thread
from types import ModuleType
from typing import Any, ClassVar

from otx.api.errors import InputError, choices_hint
from otx.api.utils.importing import get_impl_class
from otx.api.utils.secrets import redacted
from otx.training.events import EpochResult, Event
from otx.training.job import TaskCallback

logger = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 60
# It takes the first free port from 6006 on. Its input closes when the parent ends, even if that is killed.
_TENSORBOARD = """
import os, sys
from tensorboard.program import TensorBoard

board = TensorBoard()
board.configure(sys.argv)
print(board.launch(), flush=True)
sys.stdin.read()
os._exit(0)
"""


@dataclass(frozen=True)
class TrackedRun:
    run_id: str
    key: str  # 32 hexadecimal digits that no other run has, and that a resume keeps
    project: str
    folder: Path
    tags: Sequence[str]
    notes: Mapping[str, str]
    settings: Mapping[str, Any]  # by dotted name


class Tracker(ABC):
    """It is made and called in a thread of its own."""

    package: ClassVar[tuple[str, str] | None] = None  # the module that it needs, and its name on PyPI
    quiet: ClassVar[Mapping[str, str]] = {}  # the variables that turn off its client's usage reports

    @abstractmethod
    def __init__(self, run: TrackedRun) -> None: ...

    @abstractmethod
    def add(self, result: EpochResult) -> None: ...

    def finish(self, summary: Mapping[str, float], succeeded: bool) -> None:  # noqa: B027
        """`summary` has the scores of the model that was kept."""

    @classmethod
    def client(cls) -> ModuleType:
        assert cls.package is not None
        for name, value in cls.quiet.items():
            os.environ.setdefault(name, value)
        return importlib.import_module(cls.package[0])


class MlflowTracker(Tracker):
    package = "mlflow", "mlflow-skinny"
    quiet: ClassVar = {"MLFLOW_DISABLE_TELEMETRY": "true"}

    def __init__(self, run: TrackedRun) -> None:
        self._mlflow = self.client()
        self._client = client = self._mlflow.MlflowClient()
        experiment = client.get_experiment_by_name(run.project)
        home = experiment.experiment_id if experiment else client.create_experiment(run.project)
        earlier = client.search_runs([home], f"tags.`otx.key` = '{run.key}'")
        tags = dict.fromkeys(run.tags, "") | dict(run.notes) | {"otx.key": run.key}
        tags = {self._name(name): value for name, value in tags.items()}
        self._id = (earlier[0] if earlier else client.create_run(home, tags=tags, run_name=run.run_id)).info.run_id
        client.update_run(self._id, "RUNNING")
        if not earlier:  # MLflow's parameters cannot change
            entity = self._mlflow.entities.Param
            client.log_batch(self._id, params=[entity(self._name(k), str(v)) for k, v in run.settings.items()])

    def add(self, result: EpochResult) -> None:
        self._log(result.curves(), result.epoch)

    def finish(self, summary: Mapping[str, float], succeeded: bool) -> None:
        self._log(summary, 0)
        self._client.set_terminated(self._id, "FINISHED" if succeeded else "FAILED")

    def _log(self, values: Mapping[str, float], step: int) -> None:
        now, entity = int(time.time() * 1000), self._mlflow.entities.Metric
        self._client.log_batch(self._id, [entity(self._name(name), value, now, step) for name, value in values.items()])

    @staticmethod
    def _name(name: str) -> str:
        """MLflow takes few characters in a name, and none that would be an odd path."""
        return "/".join(re.sub(r"[^\w. -]|^\.+$|^$", "_", part) for part in name.split("/"))[:250]


class WandbTracker(Tracker):
    package = "wandb", "wandb"

    def __init__(self, run: TrackedRun) -> None:
        wandb = self.client()
        # Its records of the console, the command line and the code could hold what otx keeps out of its own.
        options = {"console": "off", "silent": True, "x_disable_meta": True, "disable_git": True, "save_code": False}
        self._run = wandb.init(
            project=run.project,
            id=run.key,
            name=run.run_id,
            tags=[tag[:64] for tag in run.tags],
            config=dict(run.settings),
            dir=os.environ.get("WANDB_DIR") or run.folder / "logs",
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(**options),
        )

    def add(self, result: EpochResult) -> None:
        self._run.log(result.curves(), step=result.epoch, commit=True)

    def finish(self, summary: Mapping[str, float], succeeded: bool) -> None:
        self._run.summary.update(dict(summary))
        self._run.finish(exit_code=0 if succeeded else 1)


class CometTracker(Tracker):
    package = "comet_ml", "comet-ml"
    quiet: ClassVar = {"COMET_ERROR_TRACKING_ENABLE": "false", "COMET_DISABLE_AUTO_LOGGING": "1"}

    def __init__(self, run: TrackedRun) -> None:
        comet = self.client()
        unasked = ("log_code", "log_graph", "parse_args", "log_git_metadata", "log_git_patch", "log_env_details")
        config = comet.ExperimentConfig(
            **dict.fromkeys((*unasked, "auto_output_logging", "auto_log_co2"), False),
            display_summary_level=0,
            name=run.run_id,
            tags=list(run.tags),
            offline_directory=os.environ.get("COMET_OFFLINE_DIRECTORY") or str(run.folder / "logs" / "comet"),
        )
        self._experiment = comet.start(project_name=run.project, experiment_key=run.key, experiment_config=config)
        self._experiment.log_parameters(dict(run.settings))

    def add(self, result: EpochResult) -> None:
        self._experiment.log_metrics(result.curves(), step=result.epoch, epoch=result.epoch)

    def finish(self, summary: Mapping[str, float], succeeded: bool) -> None:
        self._experiment.log_metrics(dict(summary))
        self._experiment.log_other("succeeded", succeeded)
        self._experiment.end()


TRACKERS: dict[str, type[Tracker]] = {"mlflow": MlflowTracker, "wandb": WandbTracker, "comet": CometTracker}


def import_trackers(names: Sequence[str]) -> dict[str, type[Tracker]]:
    """A name with a dot is a user's own class. TensorBoard needs none, as every task writes its curves."""
    classes = {}
    for name in (name if "." in name else name.lower() for name in names if name.lower() != "tensorboard"):
        if "." not in name and name not in TRACKERS:
            raise InputError(f"There is no tracker '{name}'. {choices_hint(name, TRACKERS)}")
        try:
            classes[name] = kind = TRACKERS.get(name) or get_impl_class(name)
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"The tracker {name} cannot be imported ({error}). Give its --extra-code-directory."
            ) from error
        if not (isinstance(kind, type) and issubclass(kind, Tracker)):
            raise InputError(f"The tracker {name} must be a subclass of {__name__}.Tracker.")
        if kind.package and find_spec(kind.package[0]) is None:
            raise InputError(f"The tracker {name} needs its client. Install it with: pip install {kind.package[1]}")
    return classes


class Tracking(TaskCallback):
    """Passes each epoch to the trackers, and `summary` at the end."""

    def __init__(self, classes: Mapping[str, type[Tracker]]) -> None:
        self.classes, self.has_started = classes, False
        self.summary: dict[str, float] = {}
        self._succeeded, self._failed = False, set[str]()
        self._results = {name: queue.SimpleQueue[EpochResult | None]() for name in classes}  # None ends them

    @contextmanager
    def started(self, run: TrackedRun) -> Iterator[None]:
        threads = [Thread(target=self._track, args=[name, run], name=name, daemon=True) for name in self.classes]
        for thread in threads:
            thread.start()
        self.has_started = True
        try:
            yield
            self._succeeded = True
        finally:
            self.on_event(None)
            deadline = time.monotonic() + _SECONDS_TO_FINISH
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
                if thread.is_alive():
                    logger.warning("The tracker %s does not answer, so it lacks part of this run.", thread.name)

    def on_event(self, event: Event | None) -> None:
        if isinstance(event, EpochResult | None):
            for results in self._results.values():
                results.put(event)

    def _track(self, name: str, run: TrackedRun) -> None:
        with self._warning_once(name):
            tracker = self.classes[name](run)
            while result := self._results[name].get():
                with self._warning_once(name):  # a server that is back gets the later epochs
                    tracker.add(result)
            tracker.finish({key: value for key, value in self.summary.items() if math.isfinite(value)}, self._succeeded)

    @contextmanager
    def _warning_once(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if name not in self._failed:
                logger.warning("The tracker %s failed, and training goes on: %s", name, redacted(repr(error)))
            self._failed.add(name)


@contextmanager
def serving_tensorboard(logs: Path) -> Iterator[None]:
    """Serve the curves in `logs` until the block ends, and log the address.

    TensorBoard runs in a child process, because its threads cannot be stopped.
    """
    # The fast loader would be one more process.
    flags = [f"--logdir={logs}", "--host=127.0.0.1", "--load_fast=false", "--reload_interval=2"]
    command = [sys.executable, "-P", "-c", _TENSORBOARD, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        assert server.stdout is not None
        if address := server.stdout.readline().decode().strip():
            logger.info("TensorBoard shows the curves at %s", address)
        else:
            logger.warning("TensorBoard did not start, and training goes on. `tensorboard --logdir %s` says why.", logs)
        try:
            yield
        finally:
            server.kill()
