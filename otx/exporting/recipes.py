"""The ways to make a model smaller, from the fastest result to the safest: which layers are quantized, and how.

An export names each layer `scope/name`. The scope is the torch module that the layer came from, and it starts with
`FLOAT_PREFIX` if the model declared that module as floating point.
"""

import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from nncf import AdvancedQuantizationParameters

FLOAT_PREFIX = "float:"
_STORED_FLOAT_SCOPE = "/decode/"  # marks these layers in exports that were stored without FLOAT_PREFIX
_NNCF_IN_USE = threading.Lock()
INT8, INT8_WEIGHTS, FP16 = "INT8", "INT8 weights", "FP16"
# SmoothQuant's share of the outliers that moves into the weights. NNCF's 0.95 is too much for weights of 7 bits: it
# gives the last maps of ConvNeXt-T and DINOv2 over one and a half times the error.
SMOOTHING = 0.6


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


Role = Enum("Role", ["WEIGHTED", "NORM", "SOFTMAX", "ATTENTION"])  # convolutions and matrix products are weighted


class Layer(NamedTuple):
    """What the recipes need to know of a layer, in any format. They take all layers, in topological order."""

    name: str
    role: Role | None
    inputs: list[str]  # the names of tensors
    outputs: list[str]
    rounds_output: bool = False  # whether INT8 rounds its output as well as its first input

    @property
    def is_declared_float(self) -> bool:
        return self.name.startswith(FLOAT_PREFIX) or _STORED_FLOAT_SCOPE in self.name


def find_float_layers(layers: Sequence[Layer]) -> list[str]:
    """The names of the layers that the model declared as floating point, and of the weightless layers after them."""
    names, tensors = [], set[str]()
    for layer in layers:
        if layer.is_declared_float or (tensors.intersection(layer.inputs) and layer.role is not Role.WEIGHTED):
            names.append(layer.name)
            tensors.update(layer.outputs)
    return names


def find_first_layers(layers: Sequence[Layer]) -> list[str]:
    """The names of the layers with weights that read an input, and of the weightless layers before them."""
    names, behind_weights = [], set[str]()
    for layer in layers:
        is_behind = not behind_weights.isdisjoint(layer.inputs)
        if is_behind or layer.role is Role.WEIGHTED:
            behind_weights.update(layer.outputs)
        if layer.inputs and not is_behind:
            names.append(layer.name)
    return names


def find_layers_sharing_input(layers: Sequence[Layer], names: Collection[str]) -> list[str]:
    """The named layers and all that read the same input, such as a residual sum, which gets the same noise."""
    tensors = {layer.inputs[0] for layer in layers if layer.name in names}
    return [layer.name for layer in layers if tensors.intersection(layer.inputs)]


def is_like_a_transformer(layers: Sequence[Layer]) -> bool:
    """Whether the part that may be quantized has attention or layer norms, and with them a few very large channels."""
    weighed = {tensor for layer in layers if layer.role is Role.WEIGHTED for tensor in layer.inputs}
    return any(
        layer.role is Role.ATTENTION
        or (layer.role is Role.NORM and not layer.is_declared_float)
        or (layer.role is Role.SOFTMAX and not layer.is_declared_float and layer.outputs[0] in weighed)
        for layer in layers
    )


def build_advanced_parameters(nncf: ModuleType, clip_activations: bool) -> "AdvancedQuantizationParameters":
    """NNCF's options that post-training INT8 and quantization-aware training share."""
    # Weights of 7 bits: with 8, sums overflow on CPUs that lack VNNI, as many edge devices do.
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    if not clip_activations:
        estimators = nncf.quantization.range_estimator.RangeEstimatorParametersSet
        advanced.activations_range_estimator_params = estimators.MINMAX
    return advanced


@contextmanager
def quiet_nncf() -> Iterator[ModuleType]:
    """Yield the `nncf` module, which prints nothing meanwhile. The host's logging is left as it was."""
    with _NNCF_IN_USE, ExitStack() as undo, mute_loggers("torch.utils.cpp_extension"):  # it warns of a missing CUDA
        logger_class = logging.getLoggerClass()
        import nncf
        from nncf.common.logging import track_progress

        logging.setLoggerClass(logger_class)  # NNCF's import replaces it for the whole process
        for name in ("Progress", "WeightedProgress"):  # NNCF has no switch for its progress bars
            undo.callback(setattr, track_progress, name, bar := getattr(track_progress, name))
            setattr(track_progress, name, lambda *args, bar=bar, **kwargs: bar(*args, **kwargs | {"disable": True}))
        with mute_loggers("nncf"):
            yield nncf


@contextmanager
def mute_loggers(*names: str) -> Iterator[None]:
    """Disable these loggers, but not their children, for a while."""
    with ExitStack() as undo:
        for logger in map(logging.getLogger, names):
            undo.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        yield
