"""Which layers INT8 would hurt most, judged from a few inputs and without labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from otx.runtime.graphs import OpenVINOGraph, for_one_row
from otx.runtime.items import Array, Arrays

WEIGHTED = ("Convolution", "GroupConvolution", "MatMul")
_INPUTS = 4


def layers_by_sensitivity(network: Any, inputs: Sequence[Arrays]) -> list[str]:
    """The names of the convolutions and matrix products, those whose input rounds worst to 8 bits first.

    The one that reads the image leads whatever its input: in dark or faint images, the signal is a few grey levels.
    """
    probe = for_one_row(network)
    watched = {}
    for layer in probe.get_ordered_ops():
        if layer.get_type_name() in WEIGHTED and "/decode/" not in layer.friendly_name:
            port = layer.input_value(0)
            if not port.names:
                port.tensor.set_names({f"{layer.friendly_name}:input"})
            watched[layer.friendly_name] = probe.add_outputs(port)[0]
    graph = OpenVINOGraph(probe)
    noise = dict.fromkeys(watched, 0.0)
    for example in inputs[:_INPUTS]:
        values = graph.run(example)
        for name, port in watched.items():
            noise[name] += _rounding_noise(values[port.any_name])
    first, *others = noise
    return [first, *sorted(others, key=noise.__getitem__, reverse=True)]


def decoding_layers(layers: Sequence[Any]) -> list[str]:
    """Those under a module named `decode`, and the weightless ones after them: a last layer is named by its output."""
    names: set[str] = set()
    for layer in layers:
        follows = any(port.get_node().friendly_name in names for port in layer.input_values())
        if "/decode/" in layer.friendly_name or (follows and layer.get_type_name() not in WEIGHTED):
            names.add(layer.friendly_name)
    return sorted(names)


def with_fellow_readers(layers: Sequence[Any], names: Sequence[str]) -> list[str]:
    """The named layers and all that read the same input, such as a residual sum: it rounds as badly for them."""
    inputs = [layer.input_value(0) for layer in layers if layer.friendly_name in names]
    return sorted({reader.get_node().friendly_name for port in inputs for reader in port.get_target_inputs()})


def _rounding_noise(values: Array) -> float:
    """One step of 8 bits, against a typical value: a few outliers make the steps too coarse for all the rest."""
    sizes = np.abs(values[values != 0])
    return float(np.ptp(values) / 255 / np.median(sizes)) if sizes.size else 0.0
