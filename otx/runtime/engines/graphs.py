"""Exported graphs, run by OpenVINO or ONNX Runtime."""

import logging
import queue
import re
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from otx.api.errors import InputError
from otx.runtime.items import Arrays
from otx.runtime.machine import usable_cpus
from otx.runtime.pipeline import MAIN_GRAPH

logger = logging.getLogger(__name__)

METADATA_KEY = "otx_card"
_ONNX_TYPES = {
    "tensor(float)": np.float32,
    "tensor(int64)": np.int64,
    "tensor(int32)": np.int32,
    "tensor(bool)": bool,
    "tensor(uint8)": np.uint8,
}
CPU = "CPU"
_COMBINING_DEVICES = ("AUTO", "HETERO", "MULTI", "BATCH")
NETWORK_PORT = "network_port/"  # starts the names of the network's input and outputs
ADDED = "end_to_end/"  # starts the names of the layers before and after the network
IMAGE = "image"


def openvino_names(graph: str) -> tuple[str, str]:
    stem = "openvino" if graph == MAIN_GRAPH else graph
    return f"{stem}.xml", f"{stem}.bin"


def onnx_name(graph: str) -> str:
    return f"{graph}.onnx"


class ExportedGraph(ABC):
    """Runs a batch one row at a time, which is the fastest way on a CPU. Safe to call from several threads."""

    streams = 1  # how many calls it can serve at once

    def __call__(self, inputs: Arrays) -> Arrays:
        rows = len(next(iter(inputs.values())))
        if rows == 1:
            return self.run(inputs)
        outputs = [self.run({name: value[row : row + 1] for name, value in inputs.items()}) for row in range(rows)]
        return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """One call of the runtime."""


def read_openvino(xml: bytes, weights: bytes, source: object) -> Any:
    import openvino

    try:
        return openvino.Core().read_model(xml, weights)
    except RuntimeError as error:
        raise InputError(
            f"{source}: is not an OpenVINO model, or it or its .bin file is damaged. Export the model again."
        ) from error


def openvino_device(name: str) -> str:
    """The name as OpenVINO spells it, if every device that it mentions is present."""
    import openvino

    device = name.strip().upper()
    if device in (CPU, "AUTO"):  # which saves waking the drivers of the others
        return device
    present = openvino.Core().available_devices
    known = {*present, *(each.partition(".")[0] for each in present)}
    known |= {f"{each}.0" for each in present if "." not in each and each != CPU}
    kind, _, members = device.partition(":")
    named = re.sub(r"\(\d+\)", "", members).split(",") if kind in _COMBINING_DEVICES else [device]
    if not all(each.removeprefix("-") in known for each in named):
        raise InputError(
            f"There is no device '{name}' here. An export runs on OpenVINO's devices, of which this machine has "
            f"{', '.join([*present, 'AUTO'])}. Name one of these, or install the device's driver."
        )
    return device


def for_one_row(model: Any) -> Any:
    """A copy of an OpenVINO model whose batch size is 1: fixed shapes run faster."""
    model = model.clone()
    shapes = {port.any_name: port.partial_shape for port in model.inputs if port.partial_shape[0].is_dynamic}
    if shapes:
        model.reshape({name: [1, *list(shape)[1:]] for name, shape in shapes.items()})
    return model


class OpenVINOGraph(ExportedGraph):
    def __init__(self, model: Any, throughput: bool = False, device: str = CPU, threads: int = 0) -> None:
        import openvino

        # Left alone, OpenVINO picks bf16 or f16 where it can, and the results are no longer those that were checked.
        # An NPU has no f32.
        core, exact = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32"}
        core.set_property(CPU, exact | {"INFERENCE_NUM_THREADS": threads or usable_cpus(), "ENABLE_CPU_PINNING": False})
        if device != CPU and any(name.startswith("GPU") for name in core.available_devices):
            core.set_property("GPU", exact)
        try:
            hint = {"PERFORMANCE_HINT": "THROUGHPUT" if throughput else "LATENCY"}
            self._compiled = core.compile_model(model, device, hint)
        except RuntimeError as error:
            if device == CPU:
                raise
            reason = str(error).strip().splitlines()[-1].rstrip(".")
            raise InputError(f"The device {device} cannot run this model: {reason}. Use --device CPU.") from error
        self.streams = self._compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._types = {port.any_name: port.element_type.to_dtype() for port in model.inputs}
        self._outputs = [port.any_name for port in model.outputs]  # compiling may add names
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        logger.debug("OpenVINO runs on %s, with %d streams.", device, self.streams)

    def run(self, inputs: Arrays) -> Arrays:
        try:
            request = self._idle.get_nowait()
        except queue.Empty:
            request = self._compiled.create_infer_request()
        typed = {name: np.ascontiguousarray(inputs[name], dtype) for name, dtype in self._types.items()}
        if self.streams == 1:
            request.infer(typed, share_inputs=True, share_outputs=True)  # in this thread, which saves waking another
        else:
            request.start_async(typed, share_inputs=True)  # on whichever stream is free
            request.wait()
        outputs = {name: tensor.data.copy() for name, tensor in zip(self._outputs, request.output_tensors, strict=True)}
        self._idle.put(request)
        return outputs


class OnnxGraph(ExportedGraph):
    def __init__(self, content: bytes, source: object) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cpus()
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise InputError(f"{source}: is not an ONNX model, or is damaged. Export the model again.") from error
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self._types = {port.name: _ONNX_TYPES.get(port.type, np.float32) for port in self._session.get_inputs()}
        self._outputs = [port.name for port in self._session.get_outputs()]

    def run(self, inputs: Arrays) -> Arrays:
        typed = {name: np.ascontiguousarray(inputs[name], dtype) for name, dtype in self._types.items()}
        return dict(zip(self._outputs, self._session.run(None, typed), strict=True))


def openvino_network_in(whole: Any) -> Any:
    """Take the network out of an end-to-end OpenVINO model, which is unusable afterwards.

    otx runs that network with its own pipeline, so thresholds can still change, and scoring sees every candidate.
    """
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
