"""The opening of a report: the weakest labels, and the next steps that the numbers support."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from otx.api.errors import InputError
from otx.data.labelled import LabelledData
from otx.reports.elements import Section, Steps, Table, by_label
from otx.reports.results import Results
from otx.runtime.error_analysis import NOTHING, Findings
from otx.runtime.evaluator import Goal
from otx.runtime.ranking_metrics import THRESHOLDS

_WEAKEST = 3
_FEWEST_EXAMPLES = 5  # from which a label's score, or a confusion, says something
_CLEAR_GAP = 0.1  # between a weak label and the best one
_CLEAR_GAIN = 0.03  # of F1, from another threshold
_WIDE_INTERVAL = 0.1


def advise(results: Results, data: LabelledData) -> Section:
    """If `data` has a training subset, the advice weighs how many examples each label has there."""
    learns_labels = bool(by_label(results.metrics))  # from examples, as an anomaly model does not
    trained_on = data.counts("train") if learns_labels and "train" in data.subsets else {}
    findings, scores = results.findings, results.label_scores()
    ranked = sorted(scores, key=lambda label: scores[label][1])
    weakest = [label for label in ranked[:_WEAKEST] if scores[label][1] < 1]
    steps = [*_advise_on_threshold(results), *findings.advice]
    if learns_labels:
        steps += [*_advise_on_data(results, weakest, trained_on), *_advise_on_confusion(findings, results.examples)]
    if results.interval and (width := results.interval[1] - results.interval[0]) > _WIDE_INTERVAL:
        steps.append(
            f"Score on more images. With {len(results.items):,}, the interval is {width:.2f} wide; "
            "four times as many would about halve it."
        )
    advice = Steps(steps) if steps else "The numbers point to no single step."
    return Section("Next steps", [_tabulate_weakest(results, weakest, trained_on), advice])


def _tabulate_weakest(results: Results, weakest: list[str], trained_on: Mapping[str, int]) -> Table | str:
    if not weakest:
        return ""
    scores, examples = results.label_scores(), results.examples
    metrics = " or ".join(dict.fromkeys(scores[label][0] for label in weakest))
    columns = {metrics: {label: scores[label][1] for label in weakest}, results.findings.unit.capitalize(): examples}
    if trained_on:
        unit = "objects" if results.findings.unit == "objects" else "images"
        columns[f"Training {unit}"] = trained_on
    rows = [[label, *(column.get(label) for column in columns.values())] for label in weakest]
    return Table(["Weakest labels", *columns], rows)


def _advise_on_threshold(results: Results) -> Iterator[str]:
    findings = results.findings
    if findings.threshold is None or "F1" not in findings.trade_off:
        return
    curve = np.nan_to_num(findings.trade_off["F1"])
    now = float(np.interp(findings.threshold, THRESHOLDS, curve))
    if curve.max() - now >= _CLEAR_GAIN:
        with suppress(InputError):  # if the command would refuse this task or these images
            results.pipeline.evaluator().calibrate(results.items, results.answers, Goal())
            yield (
                f"Choose the threshold again with otx calibrate, on images like these. At "
                f"{THRESHOLDS[curve.argmax()]:g} in place of {findings.threshold:.2g}, their F1 would be "
                f"{curve.max():.2f} and not {now:.2f}."
            )


def _advise_on_data(results: Results, weakest: list[str], trained_on: Mapping[str, int]) -> Iterator[str]:
    scores, examples = results.label_scores(), results.examples
    best = max(score for _, score in scores.values())
    measured = [label for label in weakest if examples.get(label, 0) >= _FEWEST_EXAMPLES]
    behind = [label for label in measured if scores[label][1] <= best - _CLEAR_GAP]
    advice = "otx predict --rank lists the unlabelled images that would help most."
    if behind:
        metric, score = scores[behind[0]]
        reason = f"Its {metric} is {score:.2f}, and the best label's {best:.2f}."
        if behind[0] in trained_on and trained_on[behind[0]] < (usual := statistics.median(trained_on.values())):
            reason += f" It has {trained_on[behind[0]]:,} training examples, where the median is {usual:,.0f}."
        yield f"Label more images of '{behind[0]}'. {reason} {advice}"
    elif measured and best <= 1 - _CLEAR_GAP:
        yield f"Label more images of every kind, since no label scores above {best:.2f}. {advice}"


def _advise_on_confusion(findings: Findings, examples: Mapping[str, float]) -> Iterator[str]:
    no_label = {NOTHING, findings.background}
    mixed = Counter({pair: n for pair, n in findings.confusion.items() if len(set(pair) - no_label) == 2})
    for (true, given), count in mixed.most_common(1):
        if count >= max(_FEWEST_EXAMPLES, _CLEAR_GAP * examples[true]):
            yield (
                f"Check the labels of '{true}' and '{given}': {count / examples[true]:.0%} of the first one's "
                f"{findings.unit} are taken for the second. otx train --check-labels lists the doubtful ones."
            )
