"""How a run uses the machine: threads, memory and numeric precision."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from otx.runtime.machine import usable_cpus
from otx.training.parameters import TrainerParameters
from otx.training.signals import is_out_of_memory

_MOST_LOADERS = 8  # each holds a batch, and more would only wait for the interpreter's lock
T = TypeVar("T")
R = TypeVar("R")
_CONVOLUTION_SWITCH = threading.RLock()  # torch has one for all threads


def loader_threads(settings: TrainerParameters, device: torch.device) -> int:
    """More threads beside a GPU, where the cores are idle. On a CPU they would slow the model."""
    if device.type != "cuda" or not settings.auto_num_workers or not settings.num_workers:
        return settings.num_workers
    return max(settings.num_workers, min(_cores_per_rank(), _MOST_LOADERS))


def prediction_threads(device: torch.device) -> int:
    """Beside a GPU, threads decode the next images while it computes. On a CPU, torch already uses every core."""
    return max(2, min(_cores_per_rank(), _MOST_LOADERS)) if device.type == "cuda" else 0


def _cores_per_rank() -> int:
    return max(1, usable_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


@contextmanager
def within_cpu_limit() -> Iterator[None]:
    """Limit torch's threads to this rank's share of a container's CPU quota. By itself it takes every core."""
    before = torch.get_num_threads()
    if before <= _cores_per_rank() or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    torch.set_num_threads(_cores_per_rank())
    try:
        yield
    finally:
        torch.set_num_threads(before)


class OneDNNProducts(TorchFunctionMode):
    """Within this, oneDNN runs the CPU's linear layers, for inference. On Zen 5 it takes half of MKL's time."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not kwargs and torch.backends.mkldnn.is_available():
            values, *weights = (each for each in args if each is not None)
            is_plain = values.is_cpu and values.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
            if is_plain and values.numel() and all(each.is_contiguous() for each in weights):
                return function(values.contiguous().to_mkldnn(), *weights).to_dense()
        return function(*args, **kwargs or {})


def lay_out_channels_last(module: torch.nn.Module) -> None:
    """Match the images' memory format. Otherwise each convolution reorders its weights and gradient on every call."""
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


def split_on_out_of_memory(work: Callable[[Sequence[T]], list[R]], values: Sequence[T]) -> list[R]:
    """Run `work` on all the values at once. If memory runs out, run it on each half, and so on."""
    try:
        return work(values)
    except (RuntimeError, MemoryError) as error:
        if len(values) == 1 or not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
    half = len(values) // 2
    return split_on_out_of_memory(work, values[:half]) + split_on_out_of_memory(work, values[half:])


def half_precision_type(device: torch.device) -> torch.dtype | None:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Other CPUs emulate it, which is slower than FP32. torch 2.10 cannot tell, and so stays in FP32.
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    is_allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"  # which ATEN_CPU_CAPABILITY can lower
    return torch.bfloat16 if capabilities.get("avx512_bf16") and is_allowed else None


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Turn autocast off, as for coordinates, of which bfloat16 keeps only 8 bits. Exports are not affected."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """By default, cuDNN rounds the inputs of an FP32 convolution to 11 bits."""
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    with _CONVOLUTION_SWITCH, ExitStack() as undo:
        for kind in (cudnn.conv, cudnn.rnn):
            undo.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
        # torch has an older switch too, and raises in whoever reads that one while the two disagree.
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield
