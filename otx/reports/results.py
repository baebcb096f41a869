"""The sections on a model's answers for labelled images, which every report has."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nlargest
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np

from otx.algorithms.model_task import Scores
from otx.api.utils.secrets import without_folders
from otx.data.labelled import LabelledData
from otx.reports.elements import MOST_LINES, MOST_ROWS, Chart, Matrix, Section, Table, by_label
from otx.reports.intervals import Interval, score_interval
from otx.reports.pictures import ANOMALY_MAP, MOST_PICTURES, anomaly_key, draw_comparison, mask_key
from otx.runtime.error_analysis import Findings, Mistake, Reviewer
from otx.runtime.files import write_csv
from otx.runtime.items import Item, Prediction
from otx.runtime.model import Model
from otx.runtime.pipeline import Pipeline
from otx.runtime.ranking_metrics import THRESHOLDS

logger = logging.getLogger(__name__)

PICTURE_SECONDS = 30.0
CSV_HEADER = ("image", "frame", "kind", "truth", "predicted", "score", "x", "y", "width", "height", "pixels")
_MOST_WARNINGS, _MOST_NAMED = 20, 10

Group = tuple[str, str, str]  # a `Mistake.group`


@dataclass(frozen=True)
class Results:
    pipeline: Pipeline
    items: Sequence[Item]
    answers: Sequence[Prediction]  # condensed
    metrics: Mapping[str, float]
    model: Callable[[], Model]  # called only when a picture needs it, so it may load the model, once
    picture_seconds: float = PICTURE_SECONDS  # after which no further picture is begun
    is_resampled: bool = True  # False if the main metric is a task's own, which the evaluator cannot compute

    @classmethod
    def of(cls, scores: Scores) -> Self | None:
        """None where a plugin's own `infer` gave the answers."""
        if (model := scores.model) is None:
            return None
        facts = model.pipeline, scores.items, scores.answers, scores.metrics
        return cls(*facts, lambda: model, is_resampled=scores.is_resampled)

    @cached_property
    def interval(self) -> Interval | None:
        """Of the main metric, at 95%."""
        if not (self.metrics and self.is_resampled):
            return None
        weighted = self.pipeline.evaluator().weighted_score(self.items, self.answers)
        return score_interval(next(iter(self.metrics.values())), weighted, len(self.items))

    @property
    def unmeasured(self) -> Sequence[str]:
        """What the scores say nothing of, as sentences."""
        findings = self.findings
        absent = [name for name, count in self.examples.items() if not count and name != findings.background]
        if findings.unmeasured or not absent:
            return findings.unmeasured
        names = ", ".join(f"'{name}'" for name in absent[:_MOST_NAMED])
        names += f" and {len(absent) - _MOST_NAMED:,} more" * (len(absent) > _MOST_NAMED)
        return [f"No image shows {names}, so nothing here says whether the model finds that."]

    @property
    def examples(self) -> Mapping[str, float]:
        """How many each label has. A family's first column counts them."""
        counts = next(iter(self.findings.by_label.values()), None)
        return {} if counts is None else dict(zip(self.findings.labels, counts.tolist(), strict=True))

    def log_summary(self) -> None:
        for sentence in self.unmeasured:
            logger.info("%s", sentence)
        if self.interval:
            message = "%s is %.3f, with a 95%% interval of %.3f to %.3f from %d images."
            logger.info(message, *next(iter(self.metrics.items())), *self.interval, len(self.items))

    @property
    def findings(self) -> Findings:
        return self._review[1]

    def label_scores(self) -> dict[str, tuple[str, float]]:
        """The name and value of each label's own metric, or else of its recall."""
        own = {label: (kind, each[label]) for kind, each in by_label(self.metrics).items() for label in each}
        if own or "Recall" not in self.findings.by_label:
            return own
        recalls = zip(self.findings.labels, self.findings.by_label["Recall"].tolist(), strict=True)
        return {label: ("Recall", value) for label, value in recalls if not np.isnan(value)}

    def mistakes_of(self, position: int) -> list[Mistake]:
        """Those of one image, the worst first."""
        mistakes = self._review[0].mistakes(self.items[position], self.answers[position])
        return sorted(mistakes, key=lambda mistake: -mistake.severity)

    def prediction_of(self, position: int) -> Prediction:
        """The whole of it, for which the model may have to run again."""
        found = self._review[0].drawable(self.answers[position])
        if found is None:
            ((_, found),) = self.model().candidates([self.items[position]])
        return found

    def sections(self, mistakes_path: Path) -> list[Section]:
        """Also writes the list of all mistakes."""
        findings = self.findings
        matrix = Matrix(findings.confusion, findings.labels, findings.unit)
        return [
            Section("Labels", [self._label_table(findings)]),
            *(Section(title, [Table(header, rows)]) for title, (header, *rows) in findings.tables.items()),
            Section("Confusion", [matrix] if findings.confusion else []),
            Section("Curves and threshold", [_chart_precision(findings), *_chart_trade_off(findings)]),
            self._mistakes(mistakes_path),
        ]

    @cached_property
    def _review(self) -> tuple[Reviewer[Any], Findings]:
        reviewer = self.pipeline.reviewer()
        try:
            return reviewer, reviewer.findings(self.items, self.answers)
        except KeyError as error:  # a plugin that condenses in its own way has inherited a family's reviewer
            logger.warning("The report lacks curves, since %s keeps no %s.", type(self.pipeline).__name__, error)
            return Reviewer(self.pipeline), Findings()

    def _label_table(self, findings: Findings) -> Table | str:
        columns = {key: dict(zip(findings.labels, own.tolist(), strict=True)) for key, own in findings.by_label.items()}
        columns |= {kind: values for kind, values in by_label(self.metrics).items() if kind not in columns}
        labels = list(dict.fromkeys(label for values in columns.values() for label in values))
        if many := len(labels) > MOST_ROWS:
            labels.sort(key=lambda label: np.nan_to_num([*columns.values()][-1].get(label, np.nan), nan=np.inf))
        rows = [[label, *(values.get(label) for values in columns.values())] for label in labels]
        return Table(["Label", *columns], rows, "The weakest labels come first." * many) if rows else ""

    def _mistakes(self, path: Path) -> Section:
        """Mistakes are found twice, to rank the images and to list them, so that millions need no memory."""
        kinds, severities = Counter[str](), defaultdict[int, float](float)
        groups: dict[Group, dict[int, float]] = defaultdict(lambda: defaultdict(float))  # the severity in each image
        for position in range(len(self.items)):
            for mistake in self.mistakes_of(position):
                kinds[mistake.kind] += 1
                severities[position] += mistake.severity
                groups[mistake.group][position] += mistake.severity
        worst = sorted(severities, key=lambda position: -severities[position])
        write_csv(path, self._rows(worst))
        if not worst:
            limit = ", which cannot show every kind" if self.unmeasured else ""
            return Section("Mistakes", [f"There are none in these {len(self.items):,} images{limit}."])

        pictures, unshown, deadline = [], kinds.copy(), time.monotonic() + self.picture_seconds
        for number, (position, group) in enumerate(_choose_pictures(groups).items(), 1):
            mistakes = sorted(self.mistakes_of(position), key=lambda each: each.group != group)  # its own first
            item, found = self.items[position], self.prediction_of(position)
            pictures.append(draw_comparison(self.pipeline, item, found, mistakes))
            unshown -= Counter(mistake.kind for mistake in mistakes)
            if number >= len(kinds) and time.monotonic() > deadline:
                break
        summary = f"{len(worst):,} of {len(self.items):,} images have mistakes: {_format_counts(kinds)}."
        if unshown:
            summary += (
                f" The pictures take the worst of each kind in turn. Not shown are {len(worst) - len(pictures):,}"
                f" images, with {_format_counts(unshown)}; {path.name} lists all."
            )
        if any(boxes for picture in pictures for _, boxes in picture.sides.values()):
            summary += " Dashes mark the missed objects in the truth, and the false ones in the prediction."
        masks = mask_key(self.pipeline.labels) if self.findings.unit == "pixels" else ""
        key = anomaly_key() if ANOMALY_MAP in pictures[0].sides else masks
        return Section("Mistakes", [summary, key, *pictures], [path.name])

    def _rows(self, positions: Sequence[int]) -> Iterator[Sequence[object]]:
        yield CSV_HEADER
        for position in positions:
            item = self.items[position]
            for kind, _, truth, predicted, score, box, pixels in self.mistakes_of(position):
                place = [round(value, 2) for value in (*box[:2], box[2] - box[0], box[3] - box[1])] if box else [""] * 4
                yield without_folders(item.name), item.frame, kind, truth, predicted, score, *place, pixels


def show_data_warnings(data: LabelledData) -> Section:
    kinds = defaultdict(list)
    for problem in data.problems:
        kinds[problem.kind].append(problem)
    tables = []
    for kind, problems in kinds.items():
        rows = [[problem.file, problem.message] for problem in problems[:_MOST_WARNINGS]]
        note = f"The first {_MOST_WARNINGS}; otx check lists all." if len(rows) < len(problems) else ""
        tables.append(Table([f"{kind[0].upper()}{kind[1:]} ({len(problems):,})", "Cause"], rows, note))
    is_checked = data.format != "entities"  # a host reads its data itself
    return Section("Data warnings", tables or ["There are none." if is_checked else "The data was not checked."])


def _chart_precision(findings: Findings) -> Chart:
    lines = {name: scored.curve() for name, scored in findings.curves.items()}
    note = ""
    if len(lines) > MOST_LINES:
        note = f"The {MOST_LINES} weakest of {len(lines):,} labels."
        lines = dict(sorted(lines.items(), key=lambda line: np.diff(line[1][0], prepend=0) @ line[1][1]))
    return Chart(("Recall", "Precision"), lines, rates=True, note=note)


def _chart_trade_off(findings: Findings) -> list[Chart | Table]:
    if not findings.trade_off:
        return []
    lines = {name: (THRESHOLDS, values) for name, values in findings.trade_off.items()}
    marker = None if findings.threshold is None else (f"The model's: {findings.threshold:.3g}", findings.threshold)
    tenths = range(9, len(THRESHOLDS), 10)
    rows = [[name, *values[tenths].tolist()] for name, values in findings.trade_off.items()]
    return [
        Chart(("Threshold", ""), lines, rates=True, marker=marker, note=findings.rule),
        Table(["Threshold", *(f"{value:g}" for value in THRESHOLDS[tenths])], rows),
    ]


def _choose_pictures(groups: Mapping[Group, Mapping[int, float]]) -> dict[int, Group]:
    """The images to show, each for one group. The kinds take turns, and a group counts less each time it is shown."""
    by_kind = defaultdict(list)
    for group, severities in groups.items():
        for rank, position in enumerate(nlargest(MOST_PICTURES, severities, severities.__getitem__), 1):
            by_kind[group[0]].append((-severities[position] / rank, position, group))
    chosen: dict[int, Group] = {}
    for _, position, group in filter(None, chain(*zip_longest(*map(sorted, by_kind.values())))):
        if len(chosen) < MOST_PICTURES:
            chosen.setdefault(position, group)
    return chosen


def _format_counts(kinds: Counter[str]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
