"""The report of a training run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from otx.api.entities.model_template import ModelTemplate
from otx.api.utils.values import JsonObject
from otx.data.labelled import LabelledData
from otx.reports.advice import advise
from otx.reports.elements import MOST_LINES, Chart, Section, Table, overall
from otx.reports.page import reporting, write_page
from otx.reports.results import Results, show_data_warnings
from otx.reports.scoring import name_dataset
from otx.runtime.output import Output
from otx.training.job import Job

_NO_VALIDATION = "This run has no validation scores, so nothing here says how good the model is."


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


def _chart_epochs(epochs: Sequence[JsonObject], best: int) -> Section:
    def chart(axis: str, values: Sequence[Mapping[str, float]]) -> Chart:
        names = list(dict.fromkeys(name for row in values for name in row))[:MOST_LINES]
        numbers = [epoch["epoch"] for epoch in epochs]
        lines: dict[str, Any] = {name: (numbers, [row.get(name) for row in values]) for name in names}
        return Chart(("Epoch", axis), lines, marker=("Best", best) if names and best else None)

    return Section(
        "Learning curves",
        [
            chart("Validation", [overall(epoch["validation"]) for epoch in epochs]),
            chart("Training loss", [epoch["losses"] for epoch in epochs]),
            chart("Main metric on other sets", [_main_metrics(epoch.get("other_validation", {})) for epoch in epochs]),
        ],
    )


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
    rows = [
        [
            *(trial["number"], trial["state"], trial["score"], round(trial["seconds"])),
            *(f"{value:.4g}" if isinstance(value, float) else str(value) for value in values),
            trial["note"],
        ]
        for trial in trials
        for values in [[trial["params"].get(name, "") for name in names]]
    ]
    best = next((place for place, trial in enumerate(trials) if trial["number"] == search["best_trial"]), None)
    by_state: dict[str, Any] = {
        state: list(zip(*((row[0], row[2]) for row in rows if row[1] == state), strict=True))
        for state in sorted({row[1] for row in rows})
    }
    note = (
        f"The search took {search['seconds']:,.0f} s of {search['budget_seconds']:,.0f}. The marked trial was chosen."
    )
    header = ["Trial", "State", metric, "Seconds", *(name.rpartition(".")[2] for name in names), "Note"]
    chart = Chart(("Trial", metric), by_state, joined=False)
    return Section("Hyper-parameter search", [chart, Table(header, rows, note, best)])
