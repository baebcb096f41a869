"""A moving average of the weights: a settled model at any moment, however early a run stops."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_SHORTEST_HORIZON = 10


class WeightAverage:
    def __init__(self, module: nn.Module) -> None:
        self._live = [weight.data for weight in module.parameters() if weight.requires_grad]
        self._live += [buffer for buffer in module.buffers() if buffer.is_floating_point()]
        self.values = [tensor.clone() for tensor in self._live]

    def update(self, step: int, horizon: int) -> None:
        # At first it follows closely, or it would remember mostly the starting point.
        torch._foreach_lerp_(self.values, self._live, max(1 / max(_SHORTEST_HORIZON, horizon), 9 / (10 + step)))

    def load(self, values: list[Tensor]) -> None:
        torch._foreach_copy_(self.values, [value.to(self._live[0].device) for value in values])

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The module holds the average, then its own weights again."""
        own = [tensor.clone() for tensor in self._live]
        torch._foreach_copy_(self._live, self.values)
        try:
            yield
        finally:
            torch._foreach_copy_(self._live, own)
