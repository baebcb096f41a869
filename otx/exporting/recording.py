"""Inputs for tracing and calibration, taken from a real prediction so that no family has to describe them."""

from collections.abc import Iterable

from otx.runtime.items import Arrays, Item
from otx.runtime.pipeline import Graph, Graphs, Pipeline


def recorded_inputs(pipeline: Pipeline, graphs: Graphs, items: Iterable[Item], most: int) -> dict[str, list[Arrays]]:
    """Up to `most` inputs for each graph, each a batch of one."""
    rows: dict[str, list[Arrays]] = {name: [] for name in graphs}
    first_answers: dict[tuple[str, int], Arrays] = {}

    def recording(name: str) -> Graph:
        def run(inputs: Arrays) -> Arrays:
            count = len(next(iter(inputs.values())))
            for row in range(min(count, most - len(rows[name]))):
                rows[name].append({key: value[row : row + 1].copy() for key, value in inputs.items()})
            if len(graphs) > 1:  # one graph's answer may be the next one's input
                return graphs[name](inputs)
            if (name, count) not in first_answers:
                first_answers[name, count] = graphs[name](inputs)
            return first_answers[name, count]

        return run

    recorders = {name: recording(name) for name in graphs}
    for item in items:
        if all(len(recorded) >= most for recorded in rows.values()):
            break
        pipeline.predict([item], recorders)
    return rows
