"""Whether a device computes faster in 16 bits, in which type, and what must not."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

_CONVOLUTION_SWITCH = threading.RLock()  # torch has one for all threads


def half_precision_type(device: torch.device) -> torch.dtype | None:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Other CPUs emulate it, which is slower than FP32. torch 2.10 cannot tell, and so stays in FP32.
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.bfloat16 if capabilities.get("avx512_bf16") else None


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """For coordinates, of which bfloat16 keeps only 8 bits. It leaves no trace in an export."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Left alone, cuDNN rounds the inputs of an FP32 convolution to 11 bits."""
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
