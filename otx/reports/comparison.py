"""The report of `compare`."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from otx.api.utils.values import JsonObject
from otx.reports.elements import Comparison, Section, Table, overall, pair_costs, pair_scores
from otx.reports.page import reporting, write_page
from otx.reports.pictures import (
    MOST_PICTURES,
    describe_mistakes,
    draw_prediction_side,
    draw_truth_side,
    mask_key,
)
from otx.reports.results import Results
from otx.runtime.error_analysis import Mistake
from otx.runtime.items import name_of


def find_changes(a: Results, b: Results) -> tuple[list[int], list[int]]:
    """The positions of the images where B has fewer mistakes than A, and more. The largest changes come first."""
    gains = [_count_mistakes(a, position) - _count_mistakes(b, position) for position in range(len(a.items))]
    ranked = sorted(range(len(gains)), key=lambda position: -abs(gains[position]))
    return [n for n in ranked if gains[n] > 0], [n for n in ranked if gains[n] < 0]


def report_comparison(
    folder: Path, summary: JsonObject, facts: Mapping[str, object], results: tuple[Results, Results] | None
) -> None:
    """`summary` is the content of comparison.json. Without `results`, the page has no pictures."""
    with reporting(folder, "compare") as (page, _):
        a, b = summary["models"]["a"], summary["models"]["b"]
        scores = pair_scores(overall(a["metrics"]), overall(b["metrics"]))
        costs = [[name, old, new, new - old] for name, old, new in pair_costs(a, b)]
        note = "Latency is from an image's file to its answer, with the models taking turns on this machine."
        labels = sorted(pair_scores(a["by_label"], b["by_label"]), key=lambda row: row[-1])
        label_note = "The largest losses come first. A label has few examples, so its score is noisier than the whole."
        sections = [
            Section("Verdict", [summary["verdict"], Table(["", "A", "B", "B - A"], [*scores, *costs], note, 0)]),
            Section("Labels", [Table(["Label", "A", "B", "B - A"], labels, label_note)] if labels else []),
        ]
        if results:
            fixed, broken = find_changes(*results)
            sections.append(_show_changes("Fixed", "fewer", *results, fixed))
            sections.append(_show_changes("Newly wrong", "more", *results, broken))
        metric = summary["metric"]
        tiles = {"B - A": summary["b"] - summary["a"], f"{metric} of A": summary["a"], f"{metric} of B": summary["b"]}
        unmeasured = results[1].unmeasured if results else ()
        write_page(page, "compare", "Comparison of two models", tiles, facts, sections, summary["interval"], unmeasured)


def _count_mistakes(results: Results, position: int) -> float:
    """How many mistakes an image has, or for a semantic mask, the share of its pixels."""
    return sum(mistake.severity if mistake.pixels else 1 for mistake in results.mistakes_of(position))


def _show_changes(title: str, amount: str, a: Results, b: Results, positions: Sequence[int]) -> Section:
    pictures, deadline = [], time.monotonic() + a.picture_seconds
    for position in positions[: MOST_PICTURES // 2]:
        pictures.append(_draw_both(a, b, position, worse=a if amount == "fewer" else b))
        if time.monotonic() > deadline:
            break
    summary = f"B has {amount} mistakes than A in {len(positions):,} of {len(a.items):,} images."
    if unshown := len(positions) - len(pictures):
        summary += f" The largest changes are shown; comparison.json names the other {unshown:,}."
    has_masks = bool(pictures) and a.findings.unit == "pixels" and a.pipeline.labels == b.pipeline.labels
    return Section(title, [summary, mask_key(a.pipeline.labels) if has_masks else "", *pictures])


def _put_own_first(mistakes: Sequence[Mistake], others: Sequence[Mistake]) -> list[Mistake]:
    """A caption has room for few, so those that the other model makes less often come first."""
    excess = Counter(mistake.group for mistake in mistakes) - Counter(mistake.group for mistake in others)
    return sorted(mistakes, key=lambda mistake: mistake.group not in excess)


def _draw_both(a: Results, b: Results, position: int, worse: Results) -> Comparison:
    item = worse.items[position]
    sides, lines = {"Truth": draw_truth_side(worse.pipeline, item, worse.mistakes_of(position))}, []
    for name, own, other in (("A", a, b), ("B", b, a)):
        mistakes = _put_own_first(own.mistakes_of(position), other.mistakes_of(position))
        sides[name] = draw_prediction_side(own.pipeline, own.items[position], own.prediction_of(position), mistakes)
        lines += [f"{name}. {'; '.join(describe_mistakes(mistakes)) or 'No mistakes'}"]
    return Comparison(name_of(item), (item.width, item.height), sides, lines)
