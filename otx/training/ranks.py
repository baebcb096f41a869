"""The processes of one run, and the collective calls between them. A single process needs no process group."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed

from otx.training.events import Listener, Progress, ignore

T = TypeVar("T")


@dataclass
class Ranks:
    """One process's view of a run. Every rank must make the same collective calls, in the same order.

    Attributes:
        device: Where this rank computes.
        rank: This process's number, from 0.
        size: The number of ranks on all nodes: the world size.
        listener: Receives the run's events. On other ranks than 0 it ignores them.
        cancel_requested: Whether this rank has been asked to stop. The others may not know yet.
        overall: The progress of the whole run, from 0 to 1.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    listener: Listener = ignore
    cancel_requested: Callable[[], bool] = lambda: False
    overall: float = 0.0

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which alone logs and writes files."""
        return self.rank == 0

    @property
    def is_alone(self) -> bool:
        """Whether there is no other rank, and so no process group."""
        return self.size == 1

    def report(self, activity: str, done: int, total: int) -> None:
        """Send a `Progress` event: `done` of the `total` units of `activity` are finished. Not a collective call."""
        self.listener(Progress(activity, done, total, self.overall))

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, which must be picklable, in the order of the ranks: an all-gather."""
        if self.is_alone:
            return [value]
        values = [value] * self.size
        distributed.all_gather_object(values, value)
        return values

    def all_reduce_max(self, *values: float) -> list[float]:
        """The maximum of each of `values` over the ranks. This is how they agree on a flag or a clock."""
        if self.is_alone:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX)
        return shared.tolist()

    def all_reduce_sum(self, value: Tensor) -> Tensor:
        """The sum of `value` over the ranks, on its own device. `value` is not changed."""
        if self.is_alone:
            return value
        shared = value.to(self.device, copy=True, memory_format=torch.contiguous_format)
        distributed.all_reduce(shared)
        return shared.to(value.device)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with those of rank 0."""
        if self.is_alone:
            return
        copy = FlatCopy(tensors)  # NCCL refuses a tensor that is not contiguous, as a model's buffer may be
        for flat in copy.values:
            distributed.broadcast(flat, 0)
        if not self.is_main_process:
            copy.write_back()

    def stop_if_cancelled(self) -> None:
        """Raise `Cancelled` on every rank if any has been asked to stop. A collective call."""
        if self.all_reduce_max(self.cancel_requested())[0]:
            raise Cancelled


class Cancelled(Exception):
    """Stops training, on all ranks at once."""


class FlatCopy:
    """Many tensors copied into a few, since on a GPU each copy and each collective call has a fixed cost.

    `values` holds one contiguous tensor for each dtype, whatever the layout of the originals.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._groups: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            self._groups.setdefault(tensor.dtype, []).append(tensor.detach())
        self.values = [torch.cat([tensor.reshape(-1) for tensor in group]) for group in self._groups.values()]

    def write_back(self) -> None:
        """Overwrite the originals with `values`."""
        for group, flat in zip(self._groups.values(), self.values, strict=True):
            for tensor, part in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(part.view(tensor.shape))
