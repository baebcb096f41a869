"""The reports of the commands that score a model: `train`, `eval`, `optimize` and `calibrate`."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from otx.algorithms.model_task import Scores
from otx.api.entities.model_template import ModelTemplate
from otx.api.utils.values import JsonObject
from otx.data.checks.problems import MALFORMED
from otx.data.labelled import LabelledData
from otx.reports.advice import advise
from otx.reports.elements import MOST_LINES, Chart, Section, Table, overall, pair_costs, pair_scores
from otx.reports.page import reporting, write_page
from otx.reports.results import Results, show_data_warnings
from otx.runtime.items import Item, Prediction
from otx.runtime.model import Model
from otx.runtime.model_metadata import ModelMetadata
from otx.runtime.output import Output
from otx.training.job import Job

_TITLES = {"eval": "Evaluation of", "optimize": "Quantized model of", "calibrate": "Calibration of"}
_INNER_FOLDERS = {"train", "val", "valid", "validation", "test", "images"}
_NO_VALIDATION = "This run has no validation scores, so nothing here says how good the model is."


def scores_of(model: Model, items: Sequence[Item], answers: Sequence[Prediction], metrics: dict[str, float]) -> Scores:
    return Scores(items, metrics, partial(model.pipeline.evaluator().weighted_score, items, answers), model, answers)


def report_scores(
    output: Output, template: ModelTemplate, scores: Scores, weights: Path, data: LabelledData, facts: Mapping[str, str]
) -> None:
    """Where a plugin's own `infer` gave the answers, the page has only the metrics and the data's warnings."""
    with reporting(output.folder, output.command) as (page, mistakes):
        facts = {"Task": str(template.task_type), "Data": "", "Images": "", "Model": name_model(weights), **facts}
        sections = [show_data_warnings(data)]
        if results := Results.of(scores):
            results.log_summary()
            metadata = results.model().spec.metadata
            facts["Task"] += f", at {' x '.join(map(str, results.pipeline.input_size))}"
            facts["Model"] += f" ({metadata.precision})"
            original = _show_original(weights.parent / "metrics.json", metadata)
            sections = [advise(results, data), original, *results.sections(mistakes), *sections]
        interval, unmeasured = (results.interval, results.unmeasured) if results else (None, ())
        title = f"{_TITLES[output.command]} {template.model_template_id}"
        write_page(page, output.command, title, scores.metrics, facts, sections, interval, unmeasured)


def report_training(
    output: Output,
    template: ModelTemplate,
    job: Job | None,
    data: LabelledData,
    metrics: JsonObject,
    results: Callable[[], Results] | None,
    roots: Sequence[str] = (),
) -> None:
    """`metrics` is the content of metrics.json. A task with a `train` of its own has no job and no results."""
    with reporting(output.folder, "train", output) as (page, mistakes):
        facts: dict[str, object] = {"Task": template.task_type, "Data": name_dataset(roots)}
        sections = show_experiments(metrics)
        if job:
            facts |= {
                "Task": f"{template.task_type}, at {' x '.join(map(str, job.pipeline.input_size))}",
                "Images": f"{len(job.train):,} for training"
                + f"; the results are of {len(job.val):,} for validation, which chose the model" * bool(job.val),
                "Epochs": f"{len(metrics['epochs'])} in {metrics['seconds']:,.0f} s",
                "Stopped by": metrics["stop_reason"],
                "Best epoch": metrics["best_epoch"] or "None: no epoch beat the starting model",
            }
            sections.insert(0, _chart_epochs(metrics["epochs"], metrics["best_epoch"]))
        interval, unmeasured = None, [] if metrics["validation"] else [_NO_VALIDATION]
        if results:
            validation = results()
            validation.log_summary()
            sections = [advise(validation, data), *sections, *validation.sections(mistakes)]
            interval, unmeasured = validation.interval, list(validation.unmeasured)
        title, sections = f"Training of {template.model_template_id}", [*sections, show_data_warnings(data)]
        write_page(page, "train", title, metrics["validation"], facts, sections, interval, unmeasured)


def name_dataset(roots: Sequence[str]) -> str:
    """The names of the roots' folders. One such as `test` says little, so the folders above it join it."""
    names = []
    for root in roots:
        *above, name = Path(root).parts
        while len(above) > 1 and name.partition("/")[0].lower() in _INNER_FOLDERS:
            name = f"{above.pop()}/{name}"
        names.append(name)
    return ", ".join(names)


def name_model(weights: Path) -> str:
    """With the folder that tells one model from another, since their files have the same names."""
    return "/".join(weights.parts[-3 if weights.parent.name == "models" else -2 :])


def _show_original(record: Path, metadata: ModelMetadata) -> Section:
    """From what `optimize` wrote beside the model, if that is there and is about this model."""
    with suppress(*MALFORMED):
        summary = json.loads(record.read_bytes())
        if metadata.is_optimized and summary["after"]["metrics"] == metadata.validation:
            return Section("Beside the original", _tabulate_changes(summary))
    return Section("")


def _tabulate_changes(summary: JsonObject) -> list[Table]:
    before, after, metric = summary["before"], summary["after"], summary["main_metric"]
    costs = [[name, old, new, f"{new / old - 1:+.0%}"] for name, old, new in pair_costs(before, after) if old]
    scores = [[*row, f"{change:+z.3f}"] for *row, change in pair_scores(before["metrics"], after["metrics"])]
    recipes = [
        [attempt["recipe"], attempt[metric], attempt.get("size_bytes", math.nan) / 1e6, attempt.get("latency_ms")]
        for attempt in summary["attempts"]
    ]
    header = ["", "Original", summary.get("precision", "INT8"), "Change"]
    measured = "As otx optimize measured them: metrics on validation, and one call of the network on its CPU."
    tried = f"The recipes that were tried. The marked one was chosen, with a drop of {summary['max_drop']:g} allowed."
    chosen = [row[0] for row in recipes].index(summary["recipe"])
    return [
        Table(header, [*scores[:1], *costs, *scores[1:]], measured),
        Table(["Quantized", metric, "Size, MB", "Latency, ms"], recipes, tried, chosen),
    ]


def _chart_epochs(epochs: Sequence[JsonObject], best: int) -> Section:
    def chart(axis: str, values: Sequence[Mapping[str, float]]) -> Chart:
        names = list(dict.fromkeys(name for row in values for name in row))[:MOST_LINES]
        numbers = [epoch["epoch"] for epoch in epochs]
        lines: dict[str, Any] = {name: (numbers, [row.get(name) for row in values]) for name in names}
        return Chart(("Epoch", axis), lines, marker=("Best", best) if names and best else None)

    scores = chart("Validation", [overall(epoch["validation"]) for epoch in epochs])
    losses = chart("Training loss", [epoch["losses"] for epoch in epochs])
    others = chart("Main metric on other sets", [_main_metrics(epoch.get("other_validation", {})) for epoch in epochs])
    return Section("Learning curves", [scores, losses, others])


def _main_metrics(sets: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    return {name: next(iter(metrics.values())) for name, metrics in sets.items() if metrics}


def show_experiments(metrics: JsonObject) -> list[Section]:
    sections = []
    if search := metrics.get("hpo"):
        sections.append(_show_trials(search, metrics["main_metric"] or "Score"))
    if folded := metrics.get("cross_validation"):
        rows = {
            f"Fold {fold['fold']}": {f"{name} images": n for name, n in fold["images"].items()} | fold["validation"]
            for fold in folded["folds"]
        }
        rows |= {"Mean": folded["mean"], "Standard deviation": folded["std"]}
        sections.append(Section("Cross-validation", [Table.of_metrics("", rows)]))
    if others := metrics.get("other_validation"):
        sections.append(Section("Other validation sets", [Table.of_metrics("Set", others)]))
    if old := metrics.get("old_classes"):
        scores = [[name, score["before"], score["after"]] for name, score in old.items()]
        sections.append(Section("The starting model's classes", [Table(["Metric", "Before", "After"], scores)]))
    return sections


def _show_trials(search: JsonObject, metric: str) -> Section:
    trials = search["trials"]
    names = list(dict.fromkeys(name for trial in trials for name in trial["params"]))
    rows, by_state = [], defaultdict(list)
    for trial in trials:
        values = (trial["params"].get(name, "") for name in names)
        texts = (f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)
        rows.append([trial["number"], trial["state"], trial["score"], round(trial["seconds"]), *texts, trial["note"]])
        by_state[trial["state"]].append((trial["number"], trial["score"]))
    best = next((place for place, trial in enumerate(trials) if trial["number"] == search["best_trial"]), None)
    note = "The search took {seconds:,.0f} s of {budget_seconds:,.0f}. The marked trial was chosen.".format(**search)
    header = ["Trial", "State", metric, "Seconds", *(name.rpartition(".")[2] for name in names), "Note"]
    lines: dict[str, Any] = {state: np.transpose(by_state[state]) for state in sorted(by_state)}
    chart = Chart(("Trial", metric), lines, joined=False)
    return Section("Hyper-parameter search", [chart, Table(header, rows, note, best)])
