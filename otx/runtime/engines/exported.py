"""Loading an OpenVINO or ONNX export."""

import hashlib
import threading
import zlib
from abc import abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self

from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.runtime.drawing.saliency import CLASS_WISE
from otx.runtime.engines.graphs import (
    CPU,
    METADATA_KEY,
    ExportedGraph,
    OnnxGraph,
    OpenVINOGraph,
    for_one_row,
    keep_onnx_network,
    onnx_name,
    openvino_device,
    openvino_names,
    openvino_network_in,
    read_openvino,
)
from otx.runtime.model import Model
from otx.runtime.model_metadata import ModelMetadata, ModelSpec

CHECKSUM_KEY = "otx_weights_sha256"
ONNX_CHECKSUM_KEY = "otx_file_crc32"  # its value ends the file, and is that of all the bytes before
ONNX_CHECKSUM_LENGTH = 8
ReadFile = Callable[[str], bytes]  # a file of the export, by name


class ExportedModel(Model):
    device = CPU

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._compiled: dict[bool, dict[str, ExportedGraph]] = {}  # by whether they are set for throughput
        self._compiling = threading.Lock()

    def use_device(self, name: str) -> None:
        """Run on the OpenVINO device of this name from now on."""
        if (device := openvino_device(name)) != self.device:
            self.device, self._compiled = device, {}

    def configure(self, params: Mapping[str, Any], source: str = "params") -> None:
        super().configure(params, source)
        self._as_stored.pipeline.export_spec().check_exported(self.pipeline)

    def graphs(self, *, with_features: bool = False, throughput: bool = False) -> dict[str, ExportedGraph]:
        """An export has feature outputs, or lacks them, for good."""
        with self._compiling:
            if throughput not in self._compiled:
                self._compiled[throughput] = self._compile(throughput)
            return self._compiled[throughput]

    @abstractmethod
    def _compile(self, throughput: bool) -> dict[str, ExportedGraph]:
        """Prepare each graph for the device."""

    def explaining_graphs(self, method: str) -> dict[str, ExportedGraph]:
        if method != CLASS_WISE:
            raise InputError(f"{method} needs the model's weights.pth. An export gives only {CLASS_WISE}.")
        return self.graphs(throughput=True)

    def batch_and_threads(self) -> tuple[int, int]:
        # One thread more than the runtime serves, so that decoding the next image overlaps with compute.
        return 1, 1 + max(graph.streams for graph in self.graphs(throughput=True).values())


class OpenVINOModel(ExportedModel):
    def __init__(self, spec: ModelSpec, networks: dict[str, Any], size_bytes: int = 0) -> None:
        super().__init__(spec)
        self.size_bytes = size_bytes
        self.networks = networks

    @classmethod
    def read(cls, first: str, read: ReadFile, source: object, template: ModelTemplate | None = None) -> Self:
        metadata, networks, size_bytes = read_networks(first, read, source)
        return cls(metadata.open(source, template), networks, size_bytes)

    def _compile(self, throughput: bool) -> dict[str, ExportedGraph]:
        return {name: OpenVINOGraph(for_one_row(own), throughput, self.device) for name, own in self.networks.items()}


class OnnxModel(ExportedModel):
    """ONNX Runtime runs it on the CPU, and OpenVINO on any other device."""

    def __init__(self, spec: ModelSpec, sessions: dict[str, OnnxGraph], content_of: ReadFile) -> None:
        super().__init__(spec)
        self.content_of = content_of  # a network's ONNX, by the name of its graph
        self._sessions = sessions

    @classmethod
    def read(cls, first: str, read: ReadFile, source: object, template: ModelTemplate | None = None) -> Self:
        graph = _open_onnx(read(first), source)
        metadata = ModelMetadata.from_json(graph.metadata[METADATA_KEY], source)
        files = {name: first if len(metadata.graphs) == 1 else onnx_name(name) for name in metadata.graphs}

        def content_of(name: str) -> bytes:
            return _onnx_network_in(read(files[name])) if metadata.end_to_end else read(files[name])

        sessions = {}
        for name, file in files.items():
            own = graph if file == first else _open_onnx(read(file), source)
            if own.metadata[METADATA_KEY] != graph.metadata[METADATA_KEY]:
                raise _mixed_files_error(source, file)
            sessions[name] = OnnxGraph(content_of(name), source) if metadata.end_to_end else own
        return cls(metadata.open(source, template), sessions, content_of)

    def _compile(self, throughput: bool) -> dict[str, ExportedGraph]:
        if self.device == CPU:
            return dict(self._sessions)
        networks = {name: read_openvino(self.content_of(name), b"", onnx_name(name)) for name in self._sessions}
        return {name: OpenVINOGraph(for_one_row(own), throughput, self.device) for name, own in networks.items()}


def _onnx_network_in(content: bytes) -> bytes:
    import onnx

    keep_onnx_network(model := onnx.load_from_string(content))
    return model.SerializeToString()


def load_exported(path: Path, template: ModelTemplate | None = None) -> ExportedModel:
    """Open a .xml, its .bin or a .onnx. A model's other graphs lie beside it."""
    if path.suffix.lower() == ".onnx":
        return OnnxModel.read(path.name, partial(read_beside, path), path, template)
    return OpenVINOModel.read(path.with_suffix(".xml").name, partial(read_beside, path), path, template)


def read_beside(path: Path, name: str) -> bytes:
    for candidate in (path.with_name(name), *path.parent.iterdir()):
        if candidate.name.lower() == name.lower() and candidate.is_file():
            return candidate.read_bytes()
    raise InputError(f"{path.with_name(name)}: is missing. Keep the files of an export together.")


def open_files(files: Mapping[str, bytes], source: object, template: ModelTemplate | None = None) -> ExportedModel:
    """Open an export that is held in memory, by file name."""

    def read(name: str) -> bytes:
        if name not in files:
            raise InputError(f"{source}: has no '{name}'. Keep all the data that the export set.")
        return files[name]

    for suffix, kind in ((".xml", OpenVINOModel), (".onnx", OnnxModel)):
        if first := next((name for name in files if name.endswith(suffix)), None):
            return kind.read(first, read, source, template)
    raise InputError(f"{source}: holds neither 'openvino.xml' nor 'model.onnx'. Give a model that `export` filled.")


def read_networks(first: str, read: ReadFile, source: object) -> tuple[ModelMetadata, dict[str, Any], int]:
    """The metadata, the OpenVINO graphs and their size. `first` names the .xml of any one, which names the others."""
    pair = read(first), read(Path(first).stem + ".bin")
    network = _open_network(*pair, source)
    metadata = ModelMetadata.from_json(network.get_rt_info([METADATA_KEY]).astype(str), source)
    if len(metadata.graphs) == 1:
        network = openvino_network_in(network) if metadata.end_to_end else network
        return metadata, {metadata.graphs[0]: network}, sum(map(len, pair))
    pairs = {name: [read(file) for file in openvino_names(name)] for name in metadata.graphs}
    networks = {name: _open_network(xml, weights, source) for name, (xml, weights) in pairs.items()}
    for name, other in networks.items():
        if other.get_rt_info([METADATA_KEY]).astype(str) != network.get_rt_info([METADATA_KEY]).astype(str):
            raise _mixed_files_error(source, openvino_names(name)[0])
    return metadata, networks, sum(len(xml) + len(weights) for xml, weights in pairs.values())


def _open_network(xml: bytes, weights: bytes, source: object) -> Any:
    with ThreadPoolExecutor(1, "otx") as beside:  # hashing takes as long as importing OpenVINO
        checksum = beside.submit(hashlib.sha256, weights)
        network = read_openvino(xml, weights, source)
    if not (network.has_rt_info([METADATA_KEY]) and network.has_rt_info([CHECKSUM_KEY])):
        raise _foreign_file_error(source)
    if network.get_rt_info([CHECKSUM_KEY]).astype(str) != checksum.result().hexdigest():
        raise InputError(
            f"{source}: its .bin file is damaged or belongs to another model. Use the pair that one export wrote."
        )
    return network


def onnx_checksum(content: bytes | memoryview) -> str:
    """A CRC finds damage as well as a hash does, in half the time or less."""
    return f"{zlib.crc32(content):08x}"


def _open_onnx(content: bytes, source: object) -> OnnxGraph:
    with ThreadPoolExecutor(1, "otx") as beside:
        checksum = beside.submit(onnx_checksum, memoryview(content)[:-ONNX_CHECKSUM_LENGTH])
        graph = OnnxGraph(content, source)
    if METADATA_KEY not in graph.metadata:
        raise _foreign_file_error(source)
    stated = graph.metadata.get(ONNX_CHECKSUM_KEY)  # which the first exports of otx lack
    if stated is not None and stated != checksum.result():
        raise InputError(
            f"{source}: does not match its checksum, so it is damaged or another tool has changed it. "
            "Use an intact copy, or export the model again."
        )
    return graph


def _mixed_files_error(source: object, name: str) -> InputError:
    return InputError(f"{source}: its {name} belongs to another model. Use the files that one export wrote.")


def _foreign_file_error(source: object) -> InputError:
    return InputError(
        f"{source}: was not exported by this otx, so its labels and preprocessing are unknown. "
        "Train and export it here; an export of OTX 1.x still runs in openvino-model-api."
    )
