"""The reports of `eval`, `optimize` and `calibrate`."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from otx.api.entities.model_template import ModelTemplate
from otx.api.utils.values import JsonObject
from otx.data.checks.problems import MALFORMED
from otx.data.labelled import LabelledData
from otx.reports.advice import advise
from otx.reports.elements import Section, Table
from otx.reports.page import reporting, write_page
from otx.reports.results import Results, show_data_warnings
from otx.runtime.model_metadata import ModelMetadata

_TITLES = {"eval": "Evaluation of", "optimize": "Quantized model of", "calibrate": "Calibration of"}
_INNER_FOLDERS = {"train", "val", "valid", "validation", "test", "images"}


def report_scores(
    command: str,
    folder: Path,
    template: ModelTemplate,
    metrics: Mapping[str, float],
    results: Results | None,
    weights: Path,
    data: LabelledData,
    images: str,
    roots: Sequence[str] = (),
    names: Mapping[str, str] | None = None,
) -> None:
    """Without `results`, the page has only the metrics and the data's warnings. `names` are a host's."""
    with reporting(folder, command) as (page, mistakes):
        facts = {
            "Task": str(template.task_type),
            "Data": name_dataset(roots),
            "Images": images,
            "Model": _name_model(weights) or "The task's own",
        }
        facts |= {fact: name for fact, name in (names or {}).items() if name}
        sections, interval = [], results.interval if results else None
        if results:
            results.log_summary()
            metadata = results.model().spec.metadata
            facts["Task"] += f", at {' x '.join(map(str, results.pipeline.input_size))}"
            facts["Model"] += f" ({metadata.precision})"
            sections = [
                advise(results, data),
                _show_original(weights.parent / "metrics.json", metadata),
                *results.sections(mistakes),
            ]
        unmeasured = results.unmeasured if results else ()
        title = f"{_TITLES[command]} {template.model_template_id}"
        write_page(page, command, title, metrics, facts, [*sections, show_data_warnings(data)], interval, unmeasured)


def name_dataset(roots: Sequence[str]) -> str:
    """The names of the roots' folders. One such as `test` says little, so the folders above it join it."""
    names = []
    for root in roots:
        *above, name = Path(root).parts
        while len(above) > 1 and name.partition("/")[0].lower() in _INNER_FOLDERS:
            name = f"{above.pop()}/{name}"
        names.append(name)
    return ", ".join(names)


def _name_model(weights: Path) -> str:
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
    costs = [
        [name, old, new, f"{new / old - 1:+.0%}"]
        for name, key, unit in (("Size, MB", "size_bytes", 1e6), ("Latency, ms", "latency_ms", 1))
        for old, new in [(before[key] / unit, after[key] / unit)]
        if old
    ]
    scores = [
        [name, old, new, f"{new - old:+z.3f}"]
        for name, old in before["metrics"].items()
        if (new := after["metrics"].get(name)) is not None
    ]
    recipes = [
        [attempt["recipe"], attempt[metric], attempt.get("size_bytes", math.nan) / 1e6, attempt.get("latency_ms")]
        for attempt in summary["attempts"]
    ]
    return [
        Table(
            ["", "Original", summary.get("precision", "INT8"), "Change"],
            [*scores[:1], *costs, *scores[1:]],
            "As otx optimize measured them: metrics on validation, and one call of the network on its CPU.",
        ),
        Table(
            ["Quantized", metric, "Size, MB", "Latency, ms"],
            recipes,
            f"The recipes that were tried. The marked one was chosen, with a drop of {summary['max_drop']:g} allowed.",
            [row[0] for row in recipes].index(summary["recipe"]),
        ),
    ]
