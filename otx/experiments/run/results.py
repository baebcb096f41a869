"""The results of a training run: its model, metrics.json, a summary and the report."""

import hashlib
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

from otx.algorithms.model_files import stored_files
from otx.algorithms.model_task import list_scores
from otx.algorithms.task_adapter import TrainingTask
from otx.api import __version__
from otx.api.entities.model import ModelEntity
from otx.api.errors import OTXError
from otx.api.parameters import values_of
from otx.api.utils.values import JsonObject
from otx.experiments.models import MODEL_LIST, model_file, with_list
from otx.experiments.outputs import Run
from otx.experiments.run.config import CONFIG_FILES
from otx.experiments.run.directory import RunDirectory
from otx.experiments.run.files import METRICS_FILE, MODELS_FOLDER, SUMMARY_FILE
from otx.experiments.tuning.training import FOLDS_FILE, SEARCH_FILE, read_stage
from otx.reports.results import PICTURE_SECONDS, Results
from otx.reports.scoring import report_training
from otx.runtime.files import write_bytes, write_json
from otx.runtime.items import Item
from otx.training.events import Progress

_PICTURE_SHARE = 0.01  # of the time budget


def write_results(run: RunDirectory, task: TrainingTask, model: ModelEntity) -> Run:
    run.start({})  # in case the task's own `train` has not called that of OTXTask
    weights = run.home / MODELS_FOLDER / _write_model(run, task, model)
    metrics = _collect_metrics(run, model)
    write_json(run.path / METRICS_FILE, metrics)
    write_bytes(run.path / SUMMARY_FILE, _summarize(run, metrics, weights).encode(errors="backslashreplace"))
    results = partial(_collect_answers, run, task, metrics) if run.result and metrics["validation"] else None
    roots = [*(run.config.train_data_roots or ()), *(run.config.val_data_roots or ())]
    report_training(run.output, run.template, run.job, run.adapter.data, metrics, results, roots)
    return Run(run.home, weights, metrics)


def _write_model(run: RunDirectory, task: TrainingTask, model: ModelEntity) -> str:
    """Gives the name of the file that opens it."""
    if not stored_files(model):
        task.save_model(model)
    if not (content := stored_files(model)):
        raise OTXError(f"{run.template.entrypoints.base}.train has left its output model empty. Fill it with set_data.")
    assert run.adapter.seen is not None
    seen = run.adapter.seen.extended(*(run.adapter.data.subsets.get(name, ()) for name in ("train", "val", "test")))
    parameters, schema = values_of(run.config.settings(run.template)), run.adapter.data.schema
    content = with_list(content, run.template, "base", parameters, schema, seen, task.uses_trainer)
    run.output.write(run.path, {f"{MODELS_FOLDER}/{name}": data for name, data in content.items()})
    return model_file(run.path / MODELS_FOLDER).name if task.uses_trainer else MODEL_LIST


def _collect_metrics(run: RunDirectory, model: ModelEntity) -> JsonObject:
    state, data = run.result, run.adapter.data
    best = state.best_result() if state else None
    validation = best.validation if best else list_scores(model.performance)
    metrics = {
        "format_version": 1,
        "template": run.template.model_template_id,
        "main_metric": next(iter(validation), None),
        "validation": validation,
        **({"other_validation": best.other_validation} if best and best.other_validation else {}),
        "best_epoch": best.epoch if best else None,
        "stop_reason": state.stop_reason if state else "the task has finished",
        "seconds": state.seconds if state else time.time() - run.options.started,
        "images": {name: len(items) for name, items in data.subsets.items()},
        "validation_fingerprint": _fingerprint_images(run.job.val if run.job else data.subsets.get("val", ())),
        "skipped_images": data.skipped,
        "epochs": [asdict(result) for result in state.results()] if state else [],
    }
    for name, path in {"hpo": SEARCH_FILE, "cross_validation": FOLDS_FILE}.items():
        if stage := read_stage(run.path / path):
            metrics[name] = stage
    before = run.options.run_info.scores_before
    both = {name: {"before": before[name], "after": validation[name]} for name in before if name in validation}
    return metrics | ({"old_classes": both} if both else {})


def _collect_answers(run: RunDirectory, task: TrainingTask, metrics: JsonObject) -> Results:
    assert run.job is not None and run.result is not None
    job, model = run.job, cache(task.loaded_model)
    if validation := run.result.best_validation:
        pipeline, answers = validation.pipeline, validation.answers
    else:  # the best epoch came before a resume
        report = partial(Progress, "Validating for the report", total=len(job.val), overall=1.0)
        pipeline, answers = model().pipeline, model().scorable(job.val, lambda done: run.listener(report(done)))
    budget = job.settings.time_budget
    seconds = min(_PICTURE_SHARE * budget, PICTURE_SECONDS) if budget else PICTURE_SECONDS
    return Results(pipeline, job.val, answers, metrics["validation"], model, seconds)


def _summarize(run: RunDirectory, metrics: JsonObject, weights: Path) -> str:
    config, devices = run.config, run.devices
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
        "Settings": (run.home / CONFIG_FILES[0]).absolute(),
    }
    return "".join(f"{name}: {value}\n" for name, value in facts.items())


def _fingerprint_images(items: Sequence[Item]) -> str:
    """The same for the same images, whatever their names and order."""
    return hashlib.sha256(b"".join(sorted(item.digest for item in items))).hexdigest()
