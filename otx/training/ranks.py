"""The processes of one run, and what they say to each other. A single process needs no process group."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed

from otx.training.events import Listener, Progress, ignore

T = TypeVar("T")


@dataclass
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    listener: Listener = ignore
    cancel_requested: Callable[[], bool] = lambda: False
    overall: float = 0.0

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def report(self, activity: str, done: int, total: int) -> None:
        self.listener(Progress(activity, done, total, self.overall))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values = [value] * self.size
        distributed.all_gather_object(values, value)
        return values

    def largest(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks: how they agree on a flag or a clock."""
        if self.size == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX)
        return shared.tolist()

    def total(self, value: Tensor) -> Tensor:
        """The sum over the ranks."""
        if self.size == 1:
            return value
        shared = value.to(self.device, copy=True)
        distributed.all_reduce(shared)
        return shared.to(value.device)

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, 0)

    def stop_if_cancelled(self) -> None:
        """Every rank must call this at the same point."""
        if self.largest(self.cancel_requested())[0]:
            raise Cancelled


class Cancelled(Exception):
    """Unwinds the loop, on all ranks at once."""
