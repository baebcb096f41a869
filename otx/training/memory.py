"""How a run uses memory: its layout, its limit, and going on with less when it runs out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def lay_out_channels_last(module: torch.nn.Module) -> None:
    """As the images are. Otherwise each convolution reorders its weights on every call, and its gradient too."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.to(memory_format=torch.channels_last)


@contextmanager
def limited_gpu_memory(device: torch.device, fraction: float) -> Iterator[None]:
    if device.type != "cuda" or fraction >= 1:
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(float(fraction), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def in_parts(work: Callable[[Sequence[T]], list[R]], values: Sequence[T]) -> list[R]:
    """`work` on all the values at once, or on halves of them for as long as that is too much."""
    try:
        return work(values)
    except (RuntimeError, MemoryError) as error:
        if len(values) == 1 or not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
    half = len(values) // 2
    return in_parts(work, values[:half]) + in_parts(work, values[half:])
