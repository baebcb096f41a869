"""Quantized linear layers as 1x1 convolutions.

Without VNNI, OpenVINO's INT8 `MatMul` is no faster than FP32, while its INT8 convolution is nearly twice as fast. The
change is made after quantizing, since NNCF smooths the activations of matrix products only.
"""

import numpy as np
from openvino import Model, Node
from openvino import opset13 as ops
from openvino.utils.node_factory import NodeFactory

from otx.runtime.items import Array

# With constants as their other inputs, these follow a convolution into its layout, so that it can absorb them.
_ELEMENTWISE = ("Add", "Multiply", "Gelu", "Relu", "FakeQuantize")


def convert_linear_layers(network: Model) -> None:
    """Replace each product of quantized tokens and 8-bit weights, in place. Only the rounding of results changes."""
    maps: dict[str, Node] = {}  # batch x channels x 1 x tokens, by the name of the node that turns it back into tokens
    for layer in network.get_ordered_ops():
        if not layer.inputs() or layer.input_value(0).partial_shape.rank != 3:
            continue
        source, *others = (port.get_node() for port in layer.input_values())
        is_quantized = maps.get(source.name, source).get_type_name() == "FakeQuantize"
        if is_quantized and (kernel := _build_kernel(layer)):
            image = maps.get(source.name) or ops.transpose(ops.unsqueeze(source, 1), np.array([0, 3, 1, 2]))
            result = ops.convolution(image, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
        elif source.name in maps and layer.get_type_name() in _ELEMENTWISE and all(map(_is_per_channel, others)):
            inputs = [maps[source.name], *(ops.constant(other.data.reshape(1, -1, 1, 1)) for other in others)]
            result = NodeFactory("opset13").create(layer.get_type_name(), inputs, layer.get_attributes())
        else:
            continue
        tokens = ops.squeeze(ops.transpose(result, np.array([0, 2, 3, 1])), 1)
        layer.output(0).replace(tokens.output(0))
        result.friendly_name, maps[tokens.name] = layer.friendly_name, result
    network.validate_nodes_and_infer_types()


def _build_kernel(layer: Node) -> Node | None:
    """The weights of a linear layer as those of a convolution, if they are 8-bit integers times a step."""
    if layer.get_type_name() != "MatMul" or layer.get_attributes()["transpose_a"]:
        return None
    product = layer.input_value(1).get_node()
    if product.get_type_name() != "Multiply" or product.output(0).partial_shape.rank != 2:
        return None
    converted, steps = (port.get_node() for port in product.input_values())
    stored = converted.input_value(0).get_node() if converted.get_type_name() == "Convert" else converted
    if not (stored.get_type_name() == steps.get_type_name() == "Constant" and stored.data.dtype == np.int8):
        return None
    weights: Array = stored.data if layer.get_attributes()["transpose_b"] else stored.data.T
    integers = ops.constant(np.ascontiguousarray(weights)[..., None, None])
    return ops.multiply(ops.convert(integers, "f32"), steps.data.reshape(-1, 1, 1, 1))


def _is_per_channel(node: Node) -> bool:
    return node.get_type_name() == "Constant" and node.data.size == (node.data.shape or (1,))[-1]
