"""Timing a model on this machine."""

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count, islice

from otx.api.errors import InputError
from otx.runtime.items import Item
from otx.runtime.media.images import ArraySource, FileSource
from otx.runtime.media.streams import file_input
from otx.runtime.pipeline import Graphs, Pipeline

_WARM_UP_TURNS, _FEWEST_TURNS = 2, 5  # the first call compiles
_MOST_IMAGES = 16


def measure_latency(pipeline: Pipeline, graphs: Graphs, items: Sequence[Item] = (), seconds: float = 1.0) -> float:
    """Return the median milliseconds from one item to its final answer. Without `items`, generated ones serve."""
    items = items or pipeline.export_spec().example_inputs()

    def answer(turn: int) -> None:
        item = items[turn % len(items)]
        pipeline.record(item, pipeline.apply_threshold(pipeline.answer([item], graphs)[0]))

    (times,) = time_in_turns([answer], seconds)
    return statistics.median(times)


def load_timing_items(pipeline: Pipeline, source: str | os.PathLike[str] | None) -> list[Item]:
    """Decoded beforehand, since a camera's frames are too."""
    if source is None:
        return pipeline.export_spec().example_inputs()
    if pipeline.needs_prompts:
        raise InputError("A model that needs prompts is measured on generated ones. Leave out --input.")
    items = islice(pipeline.input_reader().items(file_input(source)), _MOST_IMAGES)
    return [
        replace(item, source=ArraySource(item.source.read())) if isinstance(item.source, FileSource) else item
        for item in items
    ]


def time_in_turns(
    calls: Sequence[Callable[[int], object]], seconds: float, most_turns: float = math.inf
) -> list[list[float]]:
    """Return each call's times in milliseconds. The calls take turns, so that a busy machine slows all alike.

    Each gets the turn's number, to choose its input by. There are a few turns, however short the limits are.
    """
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + seconds
    for turn in count():
        for call, own in zip(calls, times, strict=True):
            began = time.perf_counter()
            call(turn)
            own.append(1000 * (time.perf_counter() - began))
        if turn + 1 >= _WARM_UP_TURNS + _FEWEST_TURNS and (turn + 1 >= most_turns or time.perf_counter() > end):
            break
    return [own[_WARM_UP_TURNS:] for own in times]
