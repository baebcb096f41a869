"""The layers of an OpenVINO model: their names, which stay in floating point, and which INT8 would hurt most.

An export names each layer `scope/name`. The scope is the torch module that the layer came from, and it starts with
`FLOAT_PREFIX` if the model declared that module as floating point.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from otx.api.errors import OTXError
from otx.runtime.engines.graphs import OpenVINOGraph, for_one_row
from otx.runtime.items import Array, Arrays

if TYPE_CHECKING:
    from torch import nn

FLOAT_PREFIX = "float:"
WEIGHTED = ("Convolution", "GroupConvolution", "MatMul")

_DEFAULT_FLOAT_LAYERS = ("decode",)
_STORED_FLOAT_SCOPE = "/decode/"  # marks these layers in exports that were stored without FLOAT_PREFIX
_SENSITIVITY_INPUTS = 4
_FUSED_INTO_WEIGHTS = {"batch_norm", "mul", "div", "add", "sub", "BatchNormalization", "Mul", "Div", "Add", "Sub"}


class SourceNode(NamedTuple):
    """A node of torch's exported program or of an ONNX graph."""

    scope: str
    operator: str
    first_input: str  # the name of a node


def float_modules(graph: "nn.Module") -> set["nn.Module"]:
    """The modules that stay in floating point, with all their submodules.

    Args:
        graph: One of a learner's graphs. Its attribute `float_layers` names them, and is `("decode",)` if absent.
            A name matches every submodule whose dotted path ends with it.

    Raises:
        OTXError: If a declared name matches no submodule.
    """
    found: set[nn.Module] = set()
    modules = dict(graph.named_modules(remove_duplicate=False))
    for name in getattr(graph, "float_layers", _DEFAULT_FLOAT_LAYERS):
        matches = [module for path, module in modules.items() if f".{path}".endswith(f".{name}")]
        if not matches and name not in _DEFAULT_FLOAT_LAYERS:
            raise OTXError(
                f"{type(graph).__name__}.float_layers: there is no submodule '{name}'. Give a tuple of submodule names."
            )
        for module in matches:
            found.update(module.modules())
    return found


def name_layers(network: Any, nodes: Mapping[str, SourceNode]) -> None:
    """Put each layer's scope before its name.

    Args:
        network: An OpenVINO model that has just been converted.
        nodes: The nodes of the graph that it came from, by name. OpenVINO starts a layer's name with its node's.
    """
    sources: dict[Any, SourceNode] = {}
    for layer in reversed(network.get_ordered_ops()):
        if layer.get_type_name() in ("Parameter", "Constant", "Result"):
            continue
        # A fused layer has a generated name, but its output keeps that of the last node. Failing both, the layer is
        # one of several that stand for one node, so it belongs with its reader.
        outputs = sorted(name.partition(":")[0] for output in layer.outputs() for name in output.names)
        readers = [port.get_node() for output in layer.outputs() for port in output.get_target_inputs()]
        named = [nodes[name] for name in (layer.friendly_name.partition("/")[0], *outputs) if name and name in nodes]
        source = next(iter(named or sorted(sources[reader] for reader in readers if reader in sources)), None)
        if source is None:
            continue
        sources[layer] = source
        scope = _before_fusion(source, nodes).scope if layer.get_type_name() in WEIGHTED else source.scope
        layer.friendly_name = f"{scope}/{layer.friendly_name}"


def float_layers(layers: Sequence[Any]) -> list[str]:
    """The names of the layers that the model declared as floating point, and of the weightless layers after them.

    Args:
        layers: All layers of a model, in topological order.
    """
    names: set[str] = set()
    for layer in layers:
        follows = any(port.get_node().friendly_name in names for port in layer.input_values())
        if _is_declared_float(layer) or (follows and layer.get_type_name() not in WEIGHTED):
            names.add(layer.friendly_name)
    return sorted(names)


def first_layers(layers: Sequence[Any]) -> list[str]:
    """The names of the layers with weights that read an input, and of the weightless layers before them.

    Args:
        layers: All layers of a model, in topological order.
    """
    behind_weights: set[str] = set()
    for layer in layers:
        sources = [port.get_node() for port in layer.input_values()]
        if any(source.get_type_name() in WEIGHTED or source.friendly_name in behind_weights for source in sources):
            behind_weights.add(layer.friendly_name)
    computing = [layer for layer in layers if layer.get_type_name() not in ("Constant", "Parameter")]
    return [layer.friendly_name for layer in computing if layer.friendly_name not in behind_weights]


def is_like_a_transformer(layers: Sequence[Any]) -> bool:
    """Whether the part that may be quantized has attention or layer norms, and with them a few very large channels.

    Args:
        layers: All layers of a model.
    """
    return any(
        layer.get_type_name() == "ScaledDotProductAttention"
        or (layer.get_type_name() == "MVN" and not _is_declared_float(layer))
        or (layer.get_type_name() == "Softmax" and not _is_declared_float(layer) and _feeds_matmul(layer))
        for layer in layers
    )


def layers_by_sensitivity(network: Any, inputs: Sequence[Arrays]) -> list[str]:
    """The names of the convolutions and matrix products, those with the most quantization noise in their input first.

    The layer that reads the image always comes first: in dark or faint images, the signal is a few grey levels.

    Args:
        network: An OpenVINO model in floating point.
        inputs: Calibration inputs, of which the first few are run. No labels are needed.
    """
    probe = for_one_row(network)
    watched = {}
    for layer in probe.get_ordered_ops():
        if layer.get_type_name() in WEIGHTED and not _is_declared_float(layer):
            port = layer.input_value(0)
            if not port.names:
                port.tensor.set_names({f"{layer.friendly_name}:input"})
            watched[layer.friendly_name] = probe.add_outputs(port)[0]
    graph = OpenVINOGraph(probe)
    noise = dict.fromkeys(watched, 0.0)
    for example in inputs[:_SENSITIVITY_INPUTS]:
        values = graph.run(example)
        for name, port in watched.items():
            noise[name] += _quantization_noise(values[port.any_name])
    first, *others = noise
    return [first, *sorted(others, key=noise.__getitem__, reverse=True)]


def layers_sharing_input(layers: Sequence[Any], names: Sequence[str]) -> list[str]:
    """The named layers and all that read the same input, such as a residual sum, which gets the same noise.

    Args:
        layers: All layers of a model.
        names: Names of some of them.
    """
    inputs = [layer.input_value(0) for layer in layers if layer.friendly_name in names]
    return sorted({reader.get_node().friendly_name for port in inputs for reader in port.get_target_inputs()})


def _before_fusion(source: SourceNode, nodes: Mapping[str, SourceNode]) -> SourceNode:
    """The node of a weighted layer, which may be known by a BatchNorm or factor that it has absorbed."""
    # An in-place operator, such as `relu_`, takes over the name of its input.
    while (source.operator in _FUSED_INTO_WEIGHTS or source.operator.endswith("_")) and source.first_input in nodes:
        source = nodes[source.first_input]
    return source


def _is_declared_float(layer: Any) -> bool:
    return layer.friendly_name.startswith(FLOAT_PREFIX) or _STORED_FLOAT_SCOPE in layer.friendly_name


def _feeds_matmul(layer: Any) -> bool:
    return any(port.get_node().get_type_name() == "MatMul" for port in layer.output(0).get_target_inputs())


def _quantization_noise(values: Array) -> float:
    """One 8-bit step over the median magnitude: a few outliers make the steps too coarse for all other values."""
    sizes = np.abs(values[values != 0])
    return float(np.ptp(values) / 255 / np.median(sizes)) if sizes.size else 0.0
