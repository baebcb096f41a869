"""The ways to make an OpenVINO model smaller, from the fastest result to the safest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from otx.exporting.layers import WEIGHTED, first_layers, float_layers, is_like_a_transformer, layers_sharing_input
from otx.exporting.options import QuantizationParameters
from otx.exporting.quiet import quiet_nncf
from otx.runtime.items import Arrays

if TYPE_CHECKING:
    from openvino import Model

INT8, INT8_WEIGHTS, FP16 = "INT8", "INT8 weights", "FP16"
# SmoothQuant's share of the outliers that moves into the weights. NNCF's 0.95 is too much for weights of 7 bits: it
# gives the last maps of ConvNeXt-T and DINOv2 over one and a half times the error.
_SMOOTHING = 0.6


@dataclass(frozen=True)
class Recipe:
    """One way to quantize a model."""

    name: str
    precision: str = INT8
    float_share: float = 0.0  # the share of layers, the most sensitive first, that computes in floating point


TRAINED = Recipe("the backbone, with quantization-aware training")
RECIPES = (
    Recipe("all layers"),
    Recipe("all but the most sensitive 15% of layers", float_share=0.15),
    Recipe("all but the most sensitive 40% of layers", float_share=0.4),
    Recipe("the weights alone", INT8_WEIGHTS),
    Recipe("the weights alone, to FP16", FP16),
)


def apply_recipe(
    network: Any,
    inputs: list[Arrays],
    recipe: Recipe,
    settings: QuantizationParameters,
    by_sensitivity: Callable[[], list[str]],
) -> Any:
    """A quantized copy of a graph. For FP16 it is a plain copy, whose weights are rounded when it is saved.

    Args:
        network: An OpenVINO model in floating point.
        inputs: The inputs to calibrate on.
        recipe: What to quantize.
        settings: The parameters `pot_parameters`.
        by_sensitivity: Gives the names of the layers with weights, the most sensitive first.
    """
    layers = network.get_ordered_ops()
    in_float = float_layers(layers)
    weighted = {layer.friendly_name for layer in layers if layer.get_type_name() in WEIGHTED}
    if recipe.precision == FP16 or weighted <= set(in_float):
        return network.clone()
    if recipe.precision == INT8_WEIGHTS:
        convolutions = [layer.friendly_name for layer in layers if "Convolution" in layer.get_type_name()]
        quantized = _compress_matrices(network.clone(), in_float + convolutions)
    else:
        # A quantized input would be clipped to the calibration images' range, which a change of light exceeds.
        first = first_layers(layers)
        if weighted - {*in_float, *first}:  # or nothing would be left to quantize
            in_float += first
        if recipe.float_share:
            ranked = by_sensitivity()
            in_float += layers_sharing_input(layers, ranked[: max(1, round(len(ranked) * recipe.float_share))])
        quantized = _quantize(network.clone(), inputs, in_float, settings.preset, settings.clip_activations)
    _store_float_weights_in_8_bits(quantized)
    return quantized


def quantize_all_layers(network: "Model", inputs: list[Arrays]) -> "Model":
    """The first recipe with its default settings, for a graph that is run at once and never stored."""
    return _quantize(network, inputs, first_layers(network.get_ordered_ops()))


def advanced_parameters(nncf: Any, clip_activations: bool) -> Any:
    """NNCF's options that post-training INT8 and quantization-aware training share."""
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    # Weights of 7 bits: with 8, sums overflow on CPUs that lack VNNI, as many edge devices do.
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    if not clip_activations:
        advanced.activations_range_estimator_params = RangeEstimatorParametersSet.MINMAX
    return advanced


def _quantize(
    network: "Model", inputs: list[Arrays], in_float: list[str], preset: str = "Performance", clip: bool = True
) -> "Model":
    from otx.exporting.pointwise import convert_linear_layers

    layers, types = network.get_ordered_ops(), {port.any_name: port.element_type.to_dtype() for port in network.inputs}
    transformer = is_like_a_transformer(layers)
    # OpenVINO fuses attention in floating point, which without VNNI is faster than its parts in INT8.
    attention = [layer.friendly_name for layer in layers if layer.get_type_name() == "ScaledDotProductAttention"]
    with quiet_nncf() as nncf:
        advanced = advanced_parameters(nncf, clip)
        advanced.smooth_quant_alphas.matmul = _SMOOTHING
        quantized = nncf.quantize(
            network,
            nncf.Dataset(inputs, lambda row: {name: np.ascontiguousarray(row[name], types[name]) for name in types}),
            preset=nncf.QuantizationPreset("mixed" if transformer else preset.lower()),
            subset_size=len(inputs),
            model_type=nncf.ModelType.TRANSFORMER if transformer else None,
            ignored_scope=nncf.IgnoredScope(names=in_float + attention, validate=False),
            advanced_parameters=advanced,
        )
    convert_linear_layers(quantized)
    return quantized


def _compress_matrices(network: Any, in_float: list[str]) -> Any:
    """OpenVINO multiplies with these 8-bit weights directly, which is faster than FP32 on some CPUs."""
    with quiet_nncf() as nncf:
        return nncf.compress_weights(network, ignored_scope=nncf.IgnoredScope(names=in_float, validate=False))


def _store_float_weights_in_8_bits(network: Any) -> None:
    """Layers that compute in floating point need no more room in the file than the others."""
    from openvino import opset13 as ops

    layers = network.get_ordered_ops()
    declared = set(float_layers(layers))
    for layer in layers:
        if layer.get_type_name() not in WEIGHTED or layer.friendly_name in declared:
            continue
        weights = _float_weights(layer)
        if weights is None:
            continue
        is_by_column = layer.get_type_name() == "MatMul" and not layer.get_attributes()["transpose_b"]
        within_an_output = {"Convolution": 1, "GroupConvolution": 2}.get(layer.get_type_name(), weights.ndim - 1)
        axes = (weights.ndim - 2,) if is_by_column else tuple(range(within_an_output, weights.ndim))
        steps = np.abs(weights).max(axes, keepdims=True).clip(1e-12) / 127
        stored = ops.constant(np.round(weights / steps).astype(np.int8).ravel())
        # The reshape makes OpenVINO unpack the weights once, when it compiles. Without it they stay packed, and on
        # several streams OpenVINO 2026.5 at times corrupts such a convolution.
        unpacked = ops.reshape(ops.convert(stored, "f32"), np.array(weights.shape), special_zero=False)
        layer.input(1).replace_source_output(ops.multiply(unpacked, steps).output(0))


def _float_weights(layer: Any) -> Any | None:
    """A layer's weights as an array, or None if they are quantized already or come from other layers."""
    source = layer.input_value(1).get_node()
    while source.get_type_name() in ("Convert", "Reshape"):
        source = source.input_value(0).get_node()
    if source.get_type_name() != "Constant" or not source.get_element_type().is_real():
        return None
    weights = source.data.astype(np.float32).reshape(list(layer.input_value(1).shape))
    return weights if weights.ndim > 1 else None
