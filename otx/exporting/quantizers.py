"""NNCF's trainable quantizers inside a torch network, for quantization-aware training."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from otx.exporting.quiet import quiet_nncf
from otx.exporting.recipes import advanced_parameters

QUANTIZERS = "quantizers"  # the key of their layout in a model's architecture


def calibrate(
    network: nn.Module,
    inputs: Sequence[Tensor],
    is_like_a_transformer: bool,
    float_modules: Collection[nn.Module],
    clip_activations: bool,
) -> dict[str, Any]:
    """Insert quantizers into a network, in place.

    Args:
        network: A module whose `forward` takes one tensor.
        inputs: The inputs from which the quantizers get their ranges.
        is_like_a_transformer: Whether it has layer norms, and with them a few very large channels.
        float_modules: Submodules whose layers get no quantizers.
        clip_activations: Whether a range covers a typical input's activations, or else those of all the inputs.

    Returns:
        The quantizers' layout, as JSON for `restore`.
    """
    with _nncf() as nncf:
        ignored = _operations_of(float_modules, network, inputs[0], nncf)
        advanced = advanced_parameters(nncf, clip_activations)
        advanced.disable_bias_correction = True  # training does it better
        advanced.smooth_quant_alphas = nncf.AdvancedSmoothQuantParameters(matmul=-1)
        calibrated = nncf.quantize(
            network,
            nncf.Dataset(inputs),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(inputs),
            model_type=nncf.ModelType.TRANSFORMER if is_like_a_transformer else None,
            ignored_scope=nncf.IgnoredScope(names=ignored),
            advanced_parameters=advanced,
        )
        layout = nncf.torch.get_config(calibrated)
    restore(network, layout)
    network.load_state_dict(calibrated.state_dict())
    return layout


def restore(network: nn.Module, layout: dict[str, Any]) -> None:
    """Insert the quantizers of an earlier `calibrate`, in place. Their ranges come with the weights.

    Args:
        network: A network without quantizers.
        layout: What `calibrate` returned.
    """
    with _nncf() as nncf:
        nncf.torch.load_from_config(network, layout, allowed_modules=("nncf.torch.quantization.layers",))


def freeze_for_export(graph: nn.Module) -> None:
    """Replace each quantizer by OpenVINO's FakeQuantize operator, which NNCF writes only through TorchScript.

    Args:
        graph: A module with quantizers. Afterwards it can be exported to ONNX, but no longer run.
    """
    with _nncf():
        from nncf.torch.quantization.layers import BaseQuantizer

        for path, module in list(graph.named_modules(remove_duplicate=False)):
            if isinstance(module, BaseQuantizer):
                graph.set_submodule(path, _FakeQuantize(module))


def _operations_of(modules: Collection[nn.Module], network: nn.Module, example: Tensor, nncf: Any) -> list[str]:
    """NNCF's names for the operations that read these modules' weights. Those names do not tell the module."""
    weights = {
        name
        for path, module in network.named_modules()
        if module in modules
        for name, _ in module.named_parameters(path, recurse=False)
    }
    if not weights:
        return []
    graph = nncf.torch.wrap_model(copy.deepcopy(network), example, trace_parameters=True).get_graph()
    constants = [node for node in graph.get_all_nodes() if node.node_name in weights]
    return sorted({reader.node_name for node in constants for reader in graph.get_next_nodes(node)})


class _FakeQuantize(nn.Module):
    low: Tensor
    high: Tensor
    trained_low: Tensor
    trained_high: Tensor

    @torch.no_grad()
    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        lowest, highest, scale, zero_point = quantizer.get_parameters_for_torch_fq()
        self.levels = highest - lowest + 1
        self.register_buffer("low", ((lowest - zero_point) * scale).view(quantizer.scale_shape))
        self.register_buffer("high", ((highest - zero_point) * scale).view(quantizer.scale_shape))
        # OpenVINO runs only 8-bit ranges in INT8, so 7-bit weights are clamped to the middle half of one.
        self.clamps = quantizer.is_half_range or quantizer.narrow_range
        trained_low, trained_high = quantizer.get_input_low_input_high()
        self.register_buffer("trained_low", trained_low.clone())
        self.register_buffer("trained_high", trained_high.clone())

    def forward(self, values: Tensor) -> Tensor:
        if self.clamps:
            values = values.maximum(self.trained_low).minimum(self.trained_high)
        return torch.onnx.ops.symbolic(
            "org.openvinotoolkit::FakeQuantize",
            (values, self.low, self.high, self.low, self.high),
            {"levels": self.levels},
            dtype=values.dtype,
            shape=values.shape,
            version=1,
        )


@contextmanager
def _nncf() -> Iterator[Any]:
    with quiet_nncf() as nncf:
        _use_plain_kernels()
        yield nncf


def _use_plain_kernels() -> None:
    """By default NNCF compiles C++ on first use. That needs a compiler, and on a small machine it times out."""
    from nncf.torch.quantization import extensions, reference

    plain = SimpleNamespace(
        Quantize_forward=reference.torch_executor.forward, Quantize_backward=reference.torch_executor.backward
    )
    for kernels in (extensions.QuantizedFunctionsCPU, extensions.QuantizedFunctionsCUDA):
        if vars(kernels).get("_loaded_namespace", plain) is None:
            kernels._loaded_namespace = plain
