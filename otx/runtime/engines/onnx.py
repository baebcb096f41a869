"""Reading and running an export with ONNX Runtime."""

import re
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from otx.api.errors import InputError
from otx.runtime.engines import ADDED, CPU, IMAGE, METADATA_KEY, NETWORK_PORT, ExportedGraph, ExportedModel, cast_inputs
from otx.runtime.engines.openvino import OpenVINOGraph, OpenVINOModel, fix_batch_size, read_openvino
from otx.runtime.items import Arrays
from otx.runtime.libraries import onnx, onnxruntime
from otx.runtime.machine import usable_cpus

CHECKSUM_KEY = "otx_file_crc32"  # its value ends the file, and is that of all the bytes before
CHECKSUM_LENGTH = 8
HIDDEN_KEY = "otx_hidden_output"  # just before that: in hexadecimal, the bytes to append for the feature vector
_HIDDEN = re.compile(rb"%s\x12.((?:[0-9a-f]{2})*)" % HIDDEN_KEY.encode(), re.DOTALL)
_NEXT_PROVIDERS = {"TENSORRT": ["CUDA"]}
_PROVIDER_OPTIONS = {"CUDA": {"use_tf32": "0"}}  # or its results are not those that were checked


class OnnxGraph(ExportedGraph):
    def __init__(self, content: bytes, source: object, device: str = CPU) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cpus()
        options.log_severity_level = 4
        present = _list_providers()  # a layer that one provider lacks goes to the next
        names = dict.fromkeys([device, *_NEXT_PROVIDERS.get(device, ()), CPU])
        providers = [(present[name], _PROVIDER_OPTIONS.get(name, {})) for name in names if name in present]
        try:
            self._session = onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)
            if self._session.get_providers()[0] != present[device]:  # without its libraries, it is passed over
                raise RuntimeError("its libraries do not load")
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            if device == CPU:
                raise InputError(f"{source}: is not an ONNX model, or is damaged. Export the model again.") from error
            reason = str(error).strip().splitlines()[-1].rstrip(".")
            raise InputError(f"The device {device} cannot run this model: {reason}. Use --device CPU.") from error
        self.content = content
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        types = {port.name: port.type.removeprefix("tensor(").removesuffix(")") for port in self._session.get_inputs()}
        self.input_types = {name: np.float32 if kind == "float" else kind for name, kind in types.items()}
        self._outputs = [port.name for port in self._session.get_outputs()]

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self._outputs, self._session.run(None, cast_inputs(inputs, self.input_types)), strict=True))


class OnnxModel(ExportedModel[OnnxGraph]):
    """ONNX Runtime runs it on its execution providers, and OpenVINO on any other device."""

    suffixes = (".onnx",)

    @staticmethod
    def read_network(contents: Sequence[bytes], source: object) -> tuple[OnnxGraph, str | None]:
        (content,) = contents
        with ThreadPoolExecutor(1, "otx") as beside:
            checksum = beside.submit(OnnxModel.compute_checksum, memoryview(content)[:-CHECKSUM_LENGTH])
            hidden = _HIDDEN.search(content[-512:])
            graph = OnnxGraph(content + bytes.fromhex(hidden[1].decode()) if hidden else content, source)
        if graph.metadata.get(CHECKSUM_KEY) not in (None, checksum.result()):  # the first exports of otx have none
            raise InputError(
                f"{source}: does not match its checksum, so it is damaged or another tool has changed it. "
                "Use an intact copy, or export the model again."
            )
        return graph, graph.metadata.get(METADATA_KEY)

    @staticmethod
    def compute_checksum(content: bytes | memoryview) -> str:
        """A CRC finds damage as well as a hash does, in half the time or less."""
        return f"{zlib.crc32(content):08x}"

    @staticmethod
    def extract_network(whole: OnnxGraph) -> OnnxGraph:
        graph = (model := onnx.load_from_string(whole.content)).graph
        ports = [port for port in graph.value_info if port.name.startswith(NETWORK_PORT)]
        for parts in (graph.node, graph.initializer):
            for position in reversed(range(len(parts))):
                if parts[position].name.startswith(ADDED):
                    del parts[position]
        del graph.input[:], graph.output[:]
        for port in ports:
            (graph.input if port.name == NETWORK_PORT + IMAGE else graph.output).append(port)
            graph.value_info.remove(port)
        rename_values(graph, {port.name: port.name.removeprefix(NETWORK_PORT) for port in ports})
        return OnnxGraph(model.SerializeToString(), "The network")

    @staticmethod
    def compile_as_stored(network: OnnxGraph) -> ExportedGraph:
        return network

    def _compile(self, network: OnnxGraph, throughput: bool) -> ExportedGraph:
        if self.device == CPU:
            return network
        if self.device in _list_providers():
            return OnnxGraph(network.content, "The model", self.device)
        return OpenVINOGraph(fix_batch_size(read_openvino(network.content, b"", "The model")), throughput, self.device)

    @staticmethod
    def find_device(name: str) -> str:
        if (device := name.strip().upper()) in (providers := _list_providers()):
            return device
        try:
            return OpenVINOModel.find_device(name)
        except (InputError, ImportError) as error:  # the package for ONNX Runtime has no OpenVINO
            raise InputError(
                f"There is no device '{name}' here. This ONNX Runtime has {', '.join(providers)}. CUDA and TensorRT "
                "need onnxruntime-gpu in its place, and GPU, NPU and AUTO need OpenVINO and a driver."
            ) from error


def _list_providers() -> dict[str, str]:
    """ONNX Runtime's execution providers, by their names as devices. Azure's only calls a remote service."""
    present = [name for name in onnxruntime.get_available_providers() if name != "AzureExecutionProvider"]
    return {name.removesuffix("ExecutionProvider").upper(): name for name in present}


def rename_values(graph: "onnx.GraphProto", names: dict[str, str]) -> None:
    for port in (*graph.input, *graph.output, *graph.value_info):
        port.name = names.get(port.name, port.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
