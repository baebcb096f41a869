"""A run's folder: what is written there before, during and after the task's training."""

import logging
import secrets
import shlex
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Self

from otx.algorithms.model_files import FileModel
from otx.algorithms.preparing import CHECKPOINT_FILE
from otx.algorithms.task_adapter import TrainingTask
from otx.api.entities.model import ModelEntity
from otx.api.entities.model_template import ModelTemplate
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError, OTXError
from otx.api.parameters import flatten
from otx.api.serialization.label_mapper import label_schema_to_bytes
from otx.api.utils.values import JsonObject
from otx.data.adapter import DatasetAdapter
from otx.data.labelled import LabelledData
from otx.data.labels import label_names, relabel
from otx.experiments.outputs import OUTPUTS, Run, logging_to, output_folder
from otx.experiments.run import files, provenance
from otx.experiments.run.config import TrainConfig, encode_config
from otx.experiments.run.data import fingerprint_content, fingerprint_data
from otx.experiments.run.hooks import Hooks
from otx.experiments.run.provenance import ResourceUsage
from otx.experiments.run.remote_copy import Upload
from otx.experiments.run.resume import EarlierRun
from otx.experiments.trackers import TrackedRun, Tracking, import_trackers, serving_tensorboard
from otx.experiments.tuning.training import Checkpoint
from otx.experiments.workspace import Workspace, choose_workspace_folder, is_workspace, workspace_output
from otx.runtime.files import write_json
from otx.training.checkpoints import StoredModel, save_checkpoint
from otx.training.devices import Devices
from otx.training.events import Listener, Progress
from otx.training.job import Job, Recorder, RunInfo, TrainOptions
from otx.training.state import RunState
from otx.training.tracking import TensorBoardCurves

logger = logging.getLogger(__name__)


class RunDirectory(Recorder[RunState]):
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
        super().__init__(progress)
        self.config, self.template, self.earlier, self.devices = config, template, earlier, devices
        self._command = command
        if earlier:
            earlier.check_same_run(config, template)
        self.home, self.workspace = _choose_folders(config, template, workspace, earlier)
        places = (self.home, self.home / files.REPLACEMENT)
        resumed = next((place for place in places if earlier and earlier.folder == place.resolve()), None)
        self.output = files.RunOutput(self.home, bool(config.force or resumed), resumes=resumed == self.home)
        self.path, self.is_in_place = resumed or self.output.place_for_new_run(), resumed is not None

        self._record = provenance.read_record(earlier.folder) if earlier and earlier.folder else {}
        self.hooks = Hooks(config, self.home)
        self._tracking = Tracking(import_trackers(config.tracker or ()))
        self._usage = ResourceUsage(config.track_resource_usage, devices.gpus) if config.track_resource_usage else None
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
        self.trained: Checkpoint | None = None  # by the search, if its best trial was the whole training
        self._lock, self._watchers, self._is_open = ExitStack(), ExitStack(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt) and self._is_open:
            error.add_note(f"To go on: otx train --resume-from {shlex.quote(str(self.home))}")
        with self._lock:
            self._watchers.__exit__(type(error) if error else None, error, trace)

    def take_inputs(self, adapter: DatasetAdapter, environment: TaskEnvironment) -> None:
        self.adapter, self._start_model = adapter, environment.model
        fingerprint = fingerprint_data(*(adapter.data.subsets.get(name, ()) for name in ("train", "val", "unlabeled")))
        if self.earlier:
            self.earlier.check_same_data(fingerprint)
        assert adapter.seen is not None
        sets = {name: adapter.dataset_of({"val": items}) for name, items in adapter.validation_sets.items()}
        run_info = RunInfo(data=fingerprint, seen_before=adapter.seen.to_json())
        self.options = replace(self.options, validation_sets=sets, run_info=run_info)

    def train_options(self, task: TrainingTask) -> TrainOptions:
        """What the task's `train` gets."""
        if self.earlier and self.earlier.metadata:
            before = self.earlier.notes.scores_before
        else:
            before = _score_starting_model(self._start_model, self.adapter.data, self.listener)
        run_info = replace(self.options.run_info, config=self.config.entries(self.template), scores_before=before)
        self.options = replace(self.options, run_info=run_info)
        if self.trained:
            self._take_over(*self.trained)
        options = replace(self.options, callbacks=[self, self._tracking, *([self.upload] if self.upload else [])])
        if task.uses_trainer:
            return options
        self.start({})
        return replace(options, update_progress=lambda done, **_: self.listener(Progress("Training", int(done), 100)))

    def on_start(self, job: Job) -> None:
        super().on_start(job)
        self.start(self._parameters if self.trained else job.metadata.parameters)  # a resume fixes the input size
        size = "x".join(map(str, job.pipeline.input_size))
        logger.info(
            "Training on %d images and validating on %d, at %s, in %s.", len(job.train), len(job.val), size, self.home
        )

    def on_end(self, result: RunState) -> None:
        super().on_end(result)
        logger.info("Stopped after epoch %d: %s.", result.epoch, result.stop_reason)
        if (self.config.lr or self.config.batch_size) and {epoch.stage for epoch in result.results()} == {"head"}:
            logger.warning("--lr and --batch-size had no effect, as only the head was fitted. Give more --epochs.")

    def open(self, parameters: Mapping[str, object]) -> None:
        """Write the run's settings, with the parameters that the task really uses. The first call begins the run."""
        if not self._is_open:
            self.make_workspace()
            self._lock.enter_context(self.output).begin(self.path)
            if not self.is_in_place:
                self.output.discard_replacement()
                if self.earlier and self.earlier.folder:
                    files.copy_stages(self.earlier.folder, self.path)
        self._parameters, self._record["template"] = parameters, self.template.model_template_id
        self._entries, data = self.config.entries(self.template) | dict(parameters), self.adapter.data
        schema = {files.SCHEMA_FILE: label_schema_to_bytes(data.schema)}
        self.output.write(self.path, encode_config(self._entries) | schema)
        write_json(self.path / files.CHECK_FILE, data.report())
        if not self._is_open:
            self._is_open = True
            self._watch()

    def make_workspace(self) -> None:
        if (workspace := self.workspace) and not is_workspace(workspace.folder):
            Workspace.create(workspace.folder, self.template, self.config, self.config.data_paths)

    def finish(self, run: Run) -> Run:
        """Put the results in place, and hand them to the hooks and the remote folder."""
        self._tracking.summary = {f"best/{name}": value for name, value in run.metrics["validation"].items()}
        self._watchers.close()
        self.output.finish(self.path)
        self._lock.close()  # a hook may run another command in this folder
        if self.workspace:
            self.workspace.mark_latest(self.home)

        try:
            with logging_to(self.home / files.LOG_FILE):
                self.hooks.on_finish(run)
            if failures := self.hooks.failures:
                write_json(self.home / provenance.RECORD_FILE, self._record | {"error": "\n".join(failures)})
        finally:
            self.output.manifest.record([files.LOG_FILE, provenance.RECORD_FILE])
        if failures := [*failures, *(self.upload.finish(self.home) if self.upload else ())]:
            raise OTXError("\n".join([f"The run is finished and whole in {self.home}, but:", *failures]))
        return run

    def start(self, parameters: Mapping[str, object]) -> None:
        """As the training proper begins. A second call does nothing."""
        if self._tracking.has_started:
            return
        self.open(parameters)
        record = self._record
        settings = {name: value for name, value in flatten(self._entries).items() if value is not None}
        settings |= flatten({key: record.get(key) for key in ("git", "data_fingerprint")})
        project = self.config.tracker_project or "otx"
        run = TrackedRun(
            record["run_id"], record["key"], project, self.path.absolute(), record["tags"], record["notes"], settings
        )
        self._watchers.enter_context(self._tracking.started(run))

    def _take_over(self, best: StoredModel | None, run: JsonObject) -> None:
        """Make a trial's checkpoint and curves this run's. Resuming it then trains no further."""
        save_checkpoint(path := self.path / CHECKPOINT_FILE, best, run | {"notes": asdict(self.options.run_info)})
        self.options, curves = replace(self.options, resume_from=path), TensorBoardCurves(self.path / "logs")
        for result in RunState(**run["state"]).results():
            curves.add(result)
            self._tracking.on_event(result)

    def _watch(self) -> None:
        """These end in reverse, so that the upload has the final record and log."""
        if self.upload:
            self._watchers.enter_context(self.upload.mirroring(self.path))
        self._watchers.enter_context(logging_to(self.path / files.LOG_FILE))
        config, new_id = self.config, f"{datetime.now():%Y%m%d_%H%M%S}_{secrets.token_hex(2)}"
        facts = {
            "run_id": config.run_id or self._record.get("run_id") or new_id,
            "key": self._record.get("key") or uuid.uuid4().hex,
            "tags": config.tag or [],
            "notes": config.note or {},
            "template": self.template.model_template_id,
            "seed": config.seed,
            "data_fingerprint": fingerprint_content(self.adapter.data, self.options.run_info.data),
            "remote_dir": self.upload and self.upload.remote.url,
        }
        start = provenance.collect_environment(self._command, config.extra_code_directory)
        self._record = self._watchers.enter_context(provenance.recording(self.path, facts, start))
        if self._usage:
            self._watchers.enter_context(self._usage.tracked(self.path))
        if config.tensorboard:
            self._watchers.enter_context(serving_tensorboard(self.path / "logs"))


def _score_starting_model(start: ModelEntity | None, data: LabelledData, progress: Listener) -> dict[str, float]:
    """The starting model's score for each of its classes that validation has, such as AP/cat."""
    model = start.loaded if isinstance(start, FileModel) else None
    if model is None or not model.pipeline.labels:
        return {}
    items = relabel(data.subsets.get("val", ()), label_names(data.schema), model.pipeline.labels)
    if any(len(item.truth) for item in items):
        with suppress(InputError):
            scores = model.score(items, lambda done: progress(Progress("Scoring the starting model", done, len(items))))
            return {name: value for name, value in scores.items() if "/" in name}
    return {}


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
