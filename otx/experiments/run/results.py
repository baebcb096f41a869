"""The results of a training run: its model, metrics.json, a summary and the report."""

import hashlib
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

from otx.algorithms.model_files import FileModel, stored_files
from otx.algorithms.model_task import list_scores
from otx.algorithms.task_adapter import TrainingTask
from otx.api import __version__
from otx.api.entities.model import ModelEntity
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError, OTXError
from otx.api.parameters import values_of
from otx.api.utils.values import JsonObject
from otx.data.adapter import DatasetAdapter
from otx.data.labelled import LabelledData
from otx.data.labels import label_names, relabel
from otx.experiments.models import MODEL_LIST, model_file, with_list
from otx.experiments.outputs import Run
from otx.experiments.run.config import CONFIG_FILES, TrainConfig
from otx.experiments.run.files import METRICS_FILE, MODELS_FOLDER, SUMMARY_FILE, RunOutput
from otx.experiments.tuning.stages import FOLDS_FILE, SEARCH_FILE, read_stage
from otx.reports.results import PICTURE_SECONDS, Results
from otx.reports.scoring import report_training
from otx.runtime.files import write_bytes, write_json
from otx.runtime.items import Item
from otx.training.devices import Devices
from otx.training.events import Listener, Progress
from otx.training.job import Recorder
from otx.training.state import RunState

logger = logging.getLogger(__name__)

_PICTURE_SHARE = 0.01  # of the time budget


class RunResults(Recorder[RunState]):
    def __init__(
        self,
        folder: Path,
        output: RunOutput,
        config: TrainConfig,
        template: ModelTemplate,
        adapter: DatasetAdapter,
        progress: Listener,
    ) -> None:
        super().__init__(progress)
        self.folder, self.output, self.home = folder, output, output.folder
        self.config, self.template, self.adapter = config, template, adapter
        self.scores_before: dict[str, float] = {}
        self._began = time.time()

    def on_end(self, result: RunState) -> None:
        super().on_end(result)
        logger.info("Stopped after epoch %d: %s.", result.epoch, result.stop_reason)
        if (self.config.lr or self.config.batch_size) and {epoch.stage for epoch in result.results()} == {"head"}:
            logger.warning("--lr and --batch-size had no effect, as only the head was fitted. Give more --epochs.")

    def write(self, task: TrainingTask, model: ModelEntity, devices: Devices) -> Run:
        name = self._write_model(task, model)
        metrics = self._metrics(model)
        write_json(self.folder / METRICS_FILE, metrics)
        weights = self.home / MODELS_FOLDER / name
        summary = self._summary(metrics, devices, weights)
        write_bytes(self.folder / SUMMARY_FILE, summary.encode(errors="backslashreplace"))
        results = partial(self._validation, task, metrics) if self.result and metrics["validation"] else None
        roots = [*(self.config.train_data_roots or ()), *(self.config.val_data_roots or ())]
        report_training(self.output, self.template, self.job, self.adapter.data, metrics, results, roots)
        return Run(self.home, weights, metrics)

    def _write_model(self, task: TrainingTask, model: ModelEntity) -> str:
        """Gives the name of the file that opens it."""
        if not stored_files(model):
            task.save_model(model)
        if not (content := stored_files(model)):
            raise OTXError(
                f"{self.template.entrypoints.base}.train has left its output model empty. Fill it with set_data."
            )
        subsets, seen = self.adapter.data.subsets, self.adapter.seen
        assert seen is not None
        seen = seen.extended(*(subsets.get(name, ()) for name in ("train", "val", "test")))
        parameters, schema = values_of(self.config.settings(self.template)), self.adapter.data.schema
        content = with_list(content, self.template, "base", parameters, schema, seen, task.uses_trainer)
        self.output.write(self.folder, {f"{MODELS_FOLDER}/{name}": data for name, data in content.items()})
        return model_file(self.folder / MODELS_FOLDER).name if task.uses_trainer else MODEL_LIST

    def _metrics(self, model: ModelEntity) -> JsonObject:
        state, data = self.result, self.adapter.data
        best = state.best_result() if state else None
        validation = best.validation if best else list_scores(model.performance)
        metrics = {
            "format_version": 1,
            "template": self.template.model_template_id,
            "main_metric": next(iter(validation), None),
            "validation": validation,
            **({"other_validation": best.other_validation} if best and best.other_validation else {}),
            "best_epoch": best.epoch if best else None,
            "stop_reason": state.stop_reason if state else "the task has finished",
            "seconds": state.seconds if state else time.time() - self._began,
            "images": {name: len(items) for name, items in data.subsets.items()},
            "validation_fingerprint": _fingerprint_images(self.job.val if self.job else data.subsets.get("val", ())),
            "skipped_images": data.skipped,
            "epochs": [asdict(result) for result in state.results()] if state else [],
        }
        for name, path in {"hpo": SEARCH_FILE, "cross_validation": FOLDS_FILE}.items():
            if stage := read_stage(self.folder / path):
                metrics[name] = stage
        both = {
            name: {"before": old, "after": validation[name]}
            for name, old in self.scores_before.items()
            if name in validation
        }
        return metrics | ({"old_classes": both} if both else {})

    def _validation(self, task: TrainingTask, metrics: JsonObject) -> Results:
        assert self.job is not None and self.result is not None
        job, model = self.job, cache(task.loaded_model)
        if validation := self.result.best_validation:
            pipeline, answers = validation.pipeline, validation.answers
        else:  # the best epoch came before a resume
            report = partial(Progress, "Validating for the report", total=len(job.val), overall=1.0)
            pipeline, answers = model().pipeline, model().scorable(job.val, lambda done: self.listener(report(done)))
        budget = job.settings.time_budget
        seconds = min(_PICTURE_SHARE * budget, PICTURE_SECONDS) if budget else PICTURE_SECONDS
        return Results(pipeline, job.val, answers, metrics["validation"], model, seconds)

    def _summary(self, metrics: JsonObject, devices: Devices, weights: Path) -> str:
        config = self.config
        facts = {
            "otx": __version__,
            "Python": sys.version.split()[0],
            "Template": metrics["template"],
            "Training data": ", ".join(config.train_data_roots or ()),
            "Validation data": ", ".join(config.val_data_roots or ["the dataset's own, or a seeded split"]),
            "Images": ", ".join(f"{count} {name}" for name, count in metrics["images"].items()),
            "Ranks": f"{devices.world_size} on {devices.kind}",
            "Seed": config.seed,
            "Epochs": f"{len(metrics['epochs'])} in {metrics['seconds']:.0f} s; stopped by: {metrics['stop_reason']}",
            "Best epoch": metrics["best_epoch"],
            **{f"Validation {name}": f"{value:.4f}" for name, value in metrics["validation"].items()},
            "Weights": weights.absolute(),
            "Settings": (self.home / CONFIG_FILES[0]).absolute(),
        }
        return "".join(f"{name}: {value}\n" for name, value in facts.items())


def _fingerprint_images(items: Sequence[Item]) -> str:
    """The same for the same images, whatever their names and order."""
    return hashlib.sha256(b"".join(sorted(item.digest for item in items))).hexdigest()


def score_starting_model(start: ModelEntity | None, data: LabelledData, progress: Listener) -> dict[str, float]:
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
