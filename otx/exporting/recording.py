"""Inputs for tracing and calibration, taken from a real prediction so that no family has to describe them."""

from collections.abc import Iterable

from otx.runtime.items import Arrays, Item
from otx.runtime.pipeline import Graph, Graphs, Pipeline

_FEWEST_ITEMS = 10


def recorded_inputs(pipeline: Pipeline, graphs: Graphs, items: Iterable[Item], most: int) -> dict[str, list[Arrays]]:
    """Up to `most` inputs for each graph, each a batch of one."""
    rows: dict[str, list[Arrays]] = {name: [] for name in graphs}
    limits: dict[str, int] = {}
    first_answers: dict[tuple[str, int], Arrays] = {}

    def recording(name: str) -> Graph:
        def run(inputs: Arrays) -> Arrays:
            count = len(next(iter(inputs.values())))
            for row in range(min(count, limits[name] - len(rows[name]))):
                rows[name].append(inputs if count == 1 else {key: array[[row]] for key, array in inputs.items()})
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
        # An image's many tiles or prompts must leave room for other images.
        limits |= {name: min(most, len(recorded) + max(1, most // _FEWEST_ITEMS)) for name, recorded in rows.items()}
        pipeline.predict([item], recorders)
    return rows
