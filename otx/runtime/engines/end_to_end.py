"""The network inside an end-to-end file.

otx runs that network with its own pipeline, so thresholds can still change, and scoring sees every candidate.
"""

from typing import Any

NETWORK_PORT = "network_port/"  # starts the names of the network's input and outputs
ADDED = "end_to_end/"  # starts the names of the layers before and after the network
IMAGE = "image"


def openvino_network_in(whole: Any) -> Any:
    """Take the network out of an end-to-end OpenVINO model, which is unusable afterwards."""
    import openvino
    from openvino import opset13

    ports = {
        name.removeprefix(NETWORK_PORT): port
        for layer in whole.get_ordered_ops()
        for port in layer.outputs()
        for name in port.names
        if name.startswith(NETWORK_PORT)
    }
    resized = ports.pop(IMAGE)
    image = opset13.parameter(resized.partial_shape, resized.element_type, name=IMAGE)
    for reader in resized.get_target_inputs():
        reader.replace_source_output(image.output(0))
    results = [opset13.result(port, name=f"{name}/result") for name, port in sorted(ports.items())]
    for name, port in ports.items():
        port.tensor.set_names({name})
    return openvino.Model(results, [image], whole.friendly_name)


def keep_onnx_network(model: Any) -> None:
    """Reduce an end-to-end `onnx.ModelProto` to its network. Any other model stays as it is."""
    graph = model.graph
    ports = [port for port in graph.value_info if port.name.startswith(NETWORK_PORT)]
    if not any(node.name.startswith(ADDED) for node in graph.node):
        return
    for parts in (graph.node, graph.initializer):
        for position in reversed(range(len(parts))):
            if parts[position].name.startswith(ADDED):
                del parts[position]
    del graph.input[:], graph.output[:]
    for port in ports:
        (graph.input if port.name == NETWORK_PORT + IMAGE else graph.output).append(port)
        graph.value_info.remove(port)
    rename_onnx_values(graph, {port.name: port.name.removeprefix(NETWORK_PORT) for port in ports})


def rename_onnx_values(graph: Any, names: dict[str, str]) -> None:
    for port in (*graph.input, *graph.output, *graph.value_info):
        port.name = names.get(port.name, port.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
