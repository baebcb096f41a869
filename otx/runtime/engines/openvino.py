"""Reading and running an export with OpenVINO."""

import hashlib
import queue
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from otx.api.errors import InputError
from otx.runtime.engines import CPU, IMAGE, METADATA_KEY, NETWORK_PORT, ExportedGraph, ExportedModel, cast_inputs
from otx.runtime.items import Arrays
from otx.runtime.libraries import openvino, opset13
from otx.runtime.machine import usable_cpus
from otx.runtime.novelty import EMBEDDING

CHECKSUM_KEY = "otx_weights_sha256"
_COMBINING_DEVICES = ("AUTO", "HETERO", "MULTI", "BATCH")


class OpenVINOGraph(ExportedGraph):
    def __init__(self, model: "openvino.Model", throughput: bool = False, device: str = CPU, threads: int = 0) -> None:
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
        self.input_types = {port.any_name: port.element_type.to_dtype() for port in model.inputs}
        self._outputs = [port.any_name for port in model.outputs]  # compiling may add names
        self._idle: queue.SimpleQueue[openvino.InferRequest] = queue.SimpleQueue()

    def run(self, inputs: Arrays) -> Arrays:
        try:
            request = self._idle.get_nowait()
        except queue.Empty:
            request = self._compiled.create_infer_request()
        typed = cast_inputs(inputs, self.input_types)
        if self.streams == 1:
            request.infer(typed, share_inputs=True, share_outputs=True)  # in this thread, which saves waking another
        else:
            request.start_async(typed, share_inputs=True)  # on whichever stream is free
            request.wait()
        outputs = {name: tensor.data.copy() for name, tensor in zip(self._outputs, request.output_tensors, strict=True)}
        self._idle.put(request)
        return outputs


class OpenVINOModel(ExportedModel["openvino.Model"]):
    suffixes, main_stem = (".xml", ".bin"), "openvino"

    @staticmethod
    def read_network(contents: Sequence[bytes], source: object) -> tuple["openvino.Model", str | None]:
        xml, weights = contents
        with ThreadPoolExecutor(1, "otx") as beside:  # hashing takes as long as importing OpenVINO
            checksum = beside.submit(hashlib.sha256, weights)
            network = read_openvino(xml, weights, source)
        if not (network.has_rt_info([METADATA_KEY]) and network.has_rt_info([CHECKSUM_KEY])):
            return network, None
        if network.get_rt_info([CHECKSUM_KEY]).astype(str) != checksum.result().hexdigest():
            raise InputError(
                f"{source}: its .bin file is damaged or belongs to another model. Use the pair that one export wrote."
            )
        _expose_embedding(network)
        return network, network.get_rt_info([METADATA_KEY]).astype(str)

    @staticmethod
    def extract_network(whole: "openvino.Model") -> "openvino.Model":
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

    @staticmethod
    def compile_as_stored(network: "openvino.Model") -> ExportedGraph:
        return OpenVINOGraph(network)

    def _compile(self, network: "openvino.Model", throughput: bool) -> ExportedGraph:
        return OpenVINOGraph(fix_batch_size(network), throughput, self.device)

    @staticmethod
    def find_device(name: str) -> str:
        """The name as OpenVINO spells it, if every device that it mentions is present."""
        core, device = openvino.Core(), name.strip().upper()
        if device in (CPU, "AUTO"):  # which saves waking the drivers of the others
            return device
        present = core.available_devices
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


def _expose_embedding(network: "openvino.Model") -> None:
    """Make an output of the feature vector, to whose type a file casts one of its outputs."""
    for port in network.outputs:
        if (cast := port.node.input_value(0).node).friendly_name == EMBEDDING:
            names, (source, vector) = port.names, cast.input_values()
            port.node.input(0).replace_source_output(source)
            port.tensor.set_names(names)
            network.add_outputs(vector)[0].tensor.set_names({EMBEDDING})


def read_openvino(xml: bytes, weights: bytes, source: object) -> "openvino.Model":
    try:
        return openvino.Core().read_model(xml, weights)
    except RuntimeError as error:
        raise InputError(
            f"{source}: is not an OpenVINO model, or it or its .bin file is damaged. Export the model again."
        ) from error


def fix_batch_size(model: "openvino.Model") -> "openvino.Model":
    """A copy of an OpenVINO model whose batch size is 1: fixed shapes run faster."""
    model = model.clone()
    shapes = {port.any_name: port.partial_shape for port in model.inputs if port.partial_shape[0].is_dynamic}
    if shapes:
        model.reshape({name: [1, *list(shape)[1:]] for name, shape in shapes.items()})
    return model
