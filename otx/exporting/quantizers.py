"""NNCF's trainable quantizers inside a torch network, for quantization-aware training."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from otx.exporting.quiet_nncf import quiet_nncf

QUANTIZERS = "quantizers"  # the key of their layout in a model's architecture


def calibrate(network: nn.Module, inputs: Sequence[Tensor], has_attention: bool) -> dict[str, Any]:
    """Put quantizers into the network, with ranges that suit these inputs, and return their layout."""
    with _nncf() as nncf:
        calibrated = nncf.quantize(
            network,
            nncf.Dataset(inputs),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(inputs),
            model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE,  # as in post-training INT8
                disable_bias_correction=True,  # training does it better
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1),
            ),
        )
        layout = nncf.torch.get_config(calibrated)
    restore(network, layout)
    network.load_state_dict(calibrated.state_dict())
    return layout


def restore(network: nn.Module, layout: dict[str, Any]) -> None:
    """Put in the quantizers that `calibrate` described. Their ranges come with the weights."""
    with _nncf() as nncf:
        nncf.torch.load_from_config(network, layout, allowed_modules=("nncf.torch.quantization.layers",))


@contextmanager
def _nncf() -> Iterator[Any]:
    with quiet_nncf(with_torch=True) as nncf:
        # If NNCF was first loaded for an exported model, it has left these out.
        for name in ("torch", "tensor.functions.torch_numeric", "tensor.functions.torch_linalg"):
            importlib.import_module(f"nncf.{name}")
        _use_plain_kernels()
        yield nncf


def _use_plain_kernels() -> None:
    """Left alone, NNCF compiles C++ on first use. That needs a compiler, and on a small machine it times out."""
    from nncf.torch.quantization import extensions, reference

    plain = SimpleNamespace(
        Quantize_forward=reference.torch_executor.forward, Quantize_backward=reference.torch_executor.backward
    )
    for kernels in (extensions.QuantizedFunctionsCPU, extensions.QuantizedFunctionsCUDA):
        if vars(kernels).get("_loaded_namespace", plain) is None:
            kernels._loaded_namespace = plain
