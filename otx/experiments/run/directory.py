"""A run's folder: what is written there before, during and after the task's training."""

import logging
import shlex
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from otx.algorithms.task_adapter import TrainingTask
from otx.api.entities.model import ModelEntity
from otx.api.entities.model_template import ModelTemplate
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import OTXError
from otx.api.parameters import flatten
from otx.api.serialization.label_mapper import label_schema_to_bytes
from otx.data.adapter import DatasetAdapter
from otx.experiments.outputs import OUTPUTS, Run, logging_to, output_folder
from otx.experiments.run import files, provenance
from otx.experiments.run.config import TrainConfig, encode_config
from otx.experiments.run.hooks import Hooks
from otx.experiments.run.provenance import ResourceUsage
from otx.experiments.run.regression import DEFAULT_TOLERANCE, Expectations
from otx.experiments.run.remote_copy import Upload
from otx.experiments.run.results import RunResults, score_starting_model
from otx.experiments.run.resume import EarlierRun, fingerprint_data
from otx.experiments.trackers import TrackedRun, Tracking, import_trackers, serving_tensorboard
from otx.experiments.workspace import Workspace, choose_workspace_folder, is_workspace, workspace_output
from otx.runtime.files import write_json
from otx.training.devices import Devices
from otx.training.events import Listener, Progress
from otx.training.job import Job, RunInfo, TaskCallback, TrainOptions

logger = logging.getLogger(__name__)


class RunDirectory(TaskCallback):
    """Making one checks the run's options. Nothing is written until the task has passed its own checks too.

    The run trains in `path`. That is its `home`, unless it replaces a run there.
    """

    def __init__(
        self,
        config: TrainConfig,
        template: ModelTemplate,
        workspace: Workspace | None,
        earlier: EarlierRun | None,
        devices: Devices,
        progress: Listener,
        started: float,
        command: Sequence[str],
    ) -> None:
        self.config, self.template, self.earlier, self.devices = config, template, earlier, devices
        self.progress, self._command = progress, command
        if earlier:
            earlier.check_same_run(config, template)
        self.home, self.workspace = _choose_folders(config, template, workspace, earlier)
        places = (self.home, self.home / files.REPLACEMENT)
        resumed = next((place for place in places if earlier and earlier.folder == place.resolve()), None)
        self.output = files.RunOutput(self.home, bool(config.force or resumed), resumes=resumed == self.home)
        self.path, self.is_in_place = resumed or self.output.place_for_new_run(), resumed is not None

        self._record = provenance.read_record(earlier.folder) if earlier and earlier.folder else {}
        self.hooks = Hooks(config.post_cross_validation_hook, config.deployment_hook)
        self._tracking = Tracking(import_trackers(config.tracker or ()))
        self._usage = ResourceUsage(config.track_resource_usage, devices.gpus) if config.track_resource_usage else None
        self._expectations = None
        if config.regression_test_folder:
            tolerance = DEFAULT_TOLERANCE if config.regression_tolerance is None else config.regression_tolerance
            self._expectations = Expectations(Path(config.regression_test_folder), self.home, tolerance)
        url = self._record.get("remote_dir") if config.remote_dir is None else config.remote_dir
        self.upload = Upload(url, self.home, self._record.get("key"), bool(config.force)) if url else None

        self.options = TrainOptions(
            folder=self.path,
            devices=devices,
            seed=config.seed or 0,
            deterministic=bool(config.deterministic),
            started=started,
            resume_from=earlier.checkpoint if earlier else None,
            teacher=Path(config.teacher) if config.teacher else None,
        )
        self._lock, self._watchers, self._is_open = ExitStack(), ExitStack(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt) and self._is_open:
            error.add_note(f"To go on: otx train --resume-from {shlex.quote(str(self.home))}")
        with self._lock:
            self._watchers.__exit__(kind, error, trace)

    def take_inputs(self, adapter: DatasetAdapter, environment: TaskEnvironment) -> None:
        self._adapter, self._environment = adapter, environment
        fingerprint = fingerprint_data(*(adapter.data.subsets.get(name, ()) for name in ("train", "val", "unlabeled")))
        if self.earlier:
            self.earlier.check_same_data(fingerprint)
        assert adapter.seen is not None
        sets = {name: adapter.dataset_of({"val": items}) for name, items in adapter.validation_sets.items()}
        run_info = RunInfo(data=fingerprint, seen_before=adapter.seen.to_json())
        self.options = replace(self.options, validation_sets=sets, run_info=run_info)

    def train_options(self, task: TrainingTask) -> TrainOptions:
        """What the task's `train` gets."""
        self._results = RunResults(self.path, self.output, self.config, self.template, self._adapter, self.progress)
        if self.earlier and self.earlier.metadata:
            before = self.earlier.scores_before
        else:
            before = score_starting_model(self._environment.model, self._adapter.data, self.progress)
        entries, self._results.scores_before = self.config.entries(self.template), before
        options = replace(
            self.options,
            run_info=replace(self.options.run_info, config=entries, scores_before=before),
            callbacks=[self, self._results, self._tracking, *([self.upload] if self.upload else [])],
        )
        if task.uses_trainer:
            return options
        self._start({})
        return replace(options, update_progress=lambda done, **_: self.progress(Progress("Training", int(done), 100)))

    def on_start(self, job: Job) -> None:
        self._start(job.metadata.parameters)
        size = "x".join(map(str, job.pipeline.input_size))
        logger.info(
            "Training on %d images and validating on %d, at %s, in %s.", len(job.train), len(job.val), size, self.home
        )

    def open(self, parameters: Mapping[str, object]) -> None:
        """Write the run's settings, with the parameters that the task really uses. The first call begins the run."""
        if not self._is_open:
            self.make_workspace()
            self._lock.enter_context(self.output).begin(self.path)
            if not self.is_in_place:
                self.output.discard_replacement()
                if self.earlier and self.earlier.folder:
                    files.copy_stages(self.earlier.folder, self.path)
        self._entries, data = self.config.entries(self.template) | dict(parameters), self._adapter.data
        schema = {files.SCHEMA_FILE: label_schema_to_bytes(data.schema)}
        self.output.write(self.path, encode_config(self._entries) | schema)
        write_json(self.path / files.CHECK_FILE, data.report())
        if not self._is_open:
            self._is_open = True
            self._watch()

    def make_workspace(self) -> None:
        if (workspace := self.workspace) and not is_workspace(workspace.folder):
            Workspace.create(workspace.folder, self.template, self.config, self.config.data_paths)

    def save(self, task: TrainingTask, model: ModelEntity) -> Run:
        """Write the results, put them in place, and hand them to the hooks and the remote folder."""
        if not self._tracking.has_started:  # the task's own `train` has not called that of OTXTask
            self._start({})
        run = self._results.write(task, model, self.devices)
        self._tracking.summary = {f"best/{name}": value for name, value in run.metrics["validation"].items()}
        self._watchers.close()
        self.output.finish(self.path)
        self._lock.close()  # a hook may run another command in this folder
        if self.workspace:
            self.workspace.mark_latest(self.home)

        try:
            with logging_to(self.home / files.LOG_FILE):
                self.hooks.on_finish(run, self._regressions())
            if failures := self.hooks.failures:
                provenance.note_error(self.home, "\n".join(failures))
        finally:
            self.output.manifest.record([files.LOG_FILE, provenance.RECORD_FILE])
        if failures := [*failures, *(self.upload.finish(self.home) if self.upload else ())]:
            raise OTXError("\n".join([f"The run is finished and whole in {self.home}, but:", *failures]))
        return run

    def _start(self, parameters: Mapping[str, Any]) -> None:
        self.open(parameters)
        if self._tracking.has_started:
            return
        record = self._record
        settings = {name: value for name, value in flatten(self._entries).items() if value is not None}
        settings |= flatten({key: record.get(key) for key in ("git", "data_fingerprint")})
        project = self.config.tracker_project or "otx"
        run = TrackedRun(
            record["run_id"], record["key"], project, self.path.absolute(), record["tags"], record["notes"], settings
        )
        self._watchers.enter_context(self._tracking.started(run))

    def _watch(self) -> None:
        """These end in reverse, so that the upload has the final record and log."""
        if self.upload:
            self._watchers.enter_context(self.upload.mirroring(self.path))
        self._watchers.enter_context(logging_to(self.path / files.LOG_FILE))
        config = self.config
        facts = {
            "run_id": config.run_id or self._record.get("run_id") or provenance.new_run_id(),
            "key": self._record.get("key") or uuid.uuid4().hex,
            "tags": config.tag or [],
            "notes": config.note or {},
            "template": self.template.model_template_id,
            "seed": config.seed,
            "data_fingerprint": provenance.fingerprint_content(self._adapter.data, self.options.run_info.data),
            "remote_dir": self.upload and self.upload.remote.url,
        }
        start = provenance.collect_environment(self._command, config.extra_code_directory)
        self._record = self._watchers.enter_context(provenance.recording(self.path, facts, start))
        if self._usage:
            self._watchers.enter_context(self._usage.tracked(self.path))
        if config.tensorboard:
            self._watchers.enter_context(serving_tensorboard(self.path / "logs"))

    def _regressions(self) -> str:
        if self._expectations and (differences := self._expectations.differences()):
            return "\n  ".join([f"It differs from {self._expectations.folder}:", *differences])
        return ""


def _choose_folders(
    config: TrainConfig, template: ModelTemplate, workspace: Workspace | None, earlier: EarlierRun | None
) -> tuple[Path, Workspace | None]:
    """The run's folder, and its workspace, which may be still to make."""
    output: str | Path | None = config.output
    if output is None and earlier and earlier.folder:
        output = earlier.folder.parent if earlier.folder.name == files.REPLACEMENT else earlier.folder
        if workspace is None and output.parent.name == OUTPUTS and is_workspace(output.parent.parent):
            workspace = Workspace(output.parent.parent)
    if workspace is None and config.workspace:
        workspace = Workspace(Path(config.workspace).expanduser())
    elif workspace is None and output is None:
        workspace = Workspace(choose_workspace_folder(template, config.data_paths))
    if workspace and not is_workspace(workspace.folder):
        workspace_output(workspace.folder, force=False)  # refuses now what would be in its way
    if output is None and workspace and config.run_id:
        output = workspace.folder / OUTPUTS / config.run_id
    return output_folder(output, workspace, "train"), workspace
