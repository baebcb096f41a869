"""A network between the graphs of its pre- and post-processing, as one ONNX or OpenVINO model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from otx.exporting.end_to_end.base import IMAGE_SHAPE, EndToEnd, end_to_end_of
from otx.exporting.end_to_end.builder import Builder
from otx.exporting.options import DEFAULT_OPSET
from otx.runtime.engines.graphs import ADDED, IMAGE, NETWORK_PORT, for_one_row, rename_onnx_values
from otx.runtime.pipeline import Pipeline

Ports = Mapping[str, tuple[Any, Sequence[int]]]  # the type and shape of each output of a network


def graph_before(steps: EndToEnd[Any], for_onnx_runtime: bool, opset: int = DEFAULT_OPSET) -> onnx.ModelProto:
    op = Builder("before", opset, for_onnx_runtime)
    resized = steps.before(op.input(IMAGE, np.uint8, [*IMAGE_SHAPE, 3]))
    return op.model({NETWORK_PORT + IMAGE: (resized, np.float32, [1, 3, *steps.pipeline.input_size])})


def graph_after(
    steps: EndToEnd[Any], ports: Ports, for_onnx_runtime: bool, opset: int = DEFAULT_OPSET
) -> onnx.ModelProto:
    """It takes the image too, for its size."""
    op = Builder("after", opset, for_onnx_runtime)
    sides = op.Shape(op.input(IMAGE, np.uint8, [*IMAGE_SHAPE, 3])).take([0, 1])
    outputs = {
        name: op.input(NETWORK_PORT + name, dtype, [1, *shape[1:]]).reshape(*shape[1:])
        for name, (dtype, shape) in sorted(ports.items())
    }
    return op.model(steps.after(outputs, sides))


def join_onnx(model: onnx.ModelProto, pipeline: Pipeline) -> None:
    """Put a pipeline's steps around an ONNX network, in place."""
    steps, graph = end_to_end_of(pipeline), model.graph
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    ports = {
        port.name: (
            onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type),
            [dimension.dim_value for dimension in port.type.tensor_type.shape.dim],
        )
        for port in graph.output
    }
    before, after = graph_before(steps, True, opset).graph, graph_after(steps, ports, True, opset).graph
    rename_onnx_values(graph, {name: NETWORK_PORT + name for name in (IMAGE, *ports)})
    described = {value.name for value in graph.value_info}  # by which the network is found again
    graph.value_info.extend(port for port in (*graph.input, *graph.output) if port.name not in described)
    del graph.input[:], graph.output[:]
    graph.input.extend(before.input)
    graph.output.extend(after.output)
    graph.initializer.extend([*before.initializer, *after.initializer])
    for position, node in enumerate(before.node):
        graph.node.insert(position, node)
    graph.node.extend(after.node)


def join_openvino(network: Any, pipeline: Pipeline) -> Any:
    """A copy of an OpenVINO network, with a pipeline's steps around it."""
    import openvino

    steps, network = end_to_end_of(pipeline), for_one_row(network)
    ports = {port.any_name: (port.element_type.to_dtype(), list(port.shape)) for port in network.outputs}
    before = openvino_of(graph_before(steps, False))
    after = openvino_of(graph_after(steps, ports, False))

    (image,) = before.get_parameters()
    sources = {NETWORK_PORT + port.any_name: port.node.input_value(0) for port in network.outputs}
    resized = before.get_results()[0].input_value(0)
    _redirect(network.input(), resized)
    for parameter in after.get_parameters():
        _redirect(parameter.output(0), sources.get(parameter.friendly_name, image.output(0)))
    for layer in network.get_ordered_ops():  # an inner tensor may have the name of a final output
        for port in layer.outputs():
            port.tensor.set_names(set())
    for name, port in (sources | {NETWORK_PORT + IMAGE: resized}).items():
        port.tensor.set_names({name})
    return openvino.Model(after.get_results(), [image], network.friendly_name)


def openvino_of(model: onnx.ModelProto) -> Any:
    """One of the two graphs as an OpenVINO model, whose layers have the same names every time."""
    import openvino

    converted = openvino.Core().read_model(model.SerializeToString(), b"")
    layers = converted.get_ordered_ops()
    choices = [layer for layer in layers if layer.get_type_name() == "If"]
    branches = [body for choice in choices for body in (choice.get_then_body(), choice.get_else_body())]
    layers += [layer for body in branches for layer in body.get_ordered_ops()]
    for number, layer in enumerate(layers):
        if layer.get_type_name() != "Parameter":
            layer.friendly_name = f"{ADDED}{model.graph.name}/{layer.get_type_name()}_{number}"
        if layer.get_type_name() == "TopK":  # ONNX keeps equal values in order, which the conversion forgets
            layer.set_attribute("stable", True)
    for port, declared in zip(converted.outputs, model.graph.output, strict=True):
        port.tensor.set_names({declared.name})
    return converted


def _redirect(old: Any, new: Any) -> None:
    for reader in old.get_target_inputs():
        reader.replace_source_output(new)
