"""How many threads a run uses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from otx.runtime.machine import usable_cpus
from otx.training.parameters import LoopParameters

_MOST_LOADERS = 8  # each holds a batch, and more would only wait for the interpreter's lock


def loader_threads(settings: LoopParameters, device: torch.device) -> int:
    """Beside a GPU the cores are otherwise idle. On a CPU, more loaders would take from the network."""
    if device.type != "cuda" or not settings.auto_num_workers or not settings.num_workers:
        return settings.num_workers
    share = usable_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(settings.num_workers, min(share, _MOST_LOADERS))


@contextmanager
def within_cpu_limit() -> Iterator[None]:
    """torch counts the machine's cores, and a container's quota would then keep stopping its threads."""
    before = torch.get_num_threads()
    if before <= usable_cpus() or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    torch.set_num_threads(usable_cpus())
    try:
        yield
    finally:
        torch.set_num_threads(before)
