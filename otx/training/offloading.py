"""Moving augmentation to a GPU that would otherwise wait for its loader threads."""

import logging
import math
from collections.abc import Generator, Iterator
from contextvars import ContextVar
from dataclasses import replace
from itertools import islice
from time import perf_counter
from typing import TypeVar

import numpy as np
import torch

from otx.training.learner import Example, Stream

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Where the example that this thread is drawing may be augmented; None for OpenCV.
augmenting_device: ContextVar[torch.device | None] = ContextVar("augmenting_device", default=None)

_SETTLING_STEPS = 12  # more than the loaders hold ready
_TIMED_STEPS = 20
_LAGGING_SHARE = 0.2  # of the time, spent waiting for the loaders
_LEAST_GAIN = 0.1


class Offloading:
    """Tries the device in any epoch whose loaders lag, and keeps it only if steps get faster: decoding may be why."""

    def __init__(self, offered: torch.device | None) -> None:
        self.offered = offered
        self.device: torch.device | None = None

    def applied_to(self, stream: Stream) -> Stream:
        def example(index: int, random: np.random.Generator | None) -> Example:
            before = augmenting_device.set(self.device)
            try:
                return stream.example(index, random)
            finally:
                augmenting_device.reset(before)

        return replace(stream, example=example)

    def watching(self, draws: Iterator[T]) -> Iterator[T]:
        """An epoch's draws, unchanged."""
        if self.offered and not self.device:
            waited, before = yield from _timed(draws)
            if waited > _LAGGING_SHARE * before:
                self.device = self.offered
                _, after = yield from _timed(draws)
                if after < (1 - _LEAST_GAIN) * before:
                    logger.info("The loaders cannot keep up, so images are now augmented on %s.", self.device)
                else:
                    self.device = None
        yield from draws


def _timed(draws: Iterator[T]) -> Generator[T, None, tuple[float, float]]:
    """Passes some draws on. Returns the seconds of waiting for them, and of all; the latter infinite if too few."""
    yield from islice(draws, _SETTLING_STEPS)
    waited, count = 0.0, 0
    began = asked = perf_counter()
    for draw in islice(draws, _TIMED_STEPS):
        waited, count = waited + perf_counter() - asked, count + 1
        yield draw
        asked = perf_counter()
    return waited, asked - began if count == _TIMED_STEPS else math.inf
