"""An exported model, as files or in a package. Each module beside this one has an engine that reads and runs them."""

import math
import threading
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from otx.api.entities.model_template import parse_model_template
from otx.api.errors import InputError
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.api.utils.importing import get_impl_class
from otx.runtime.drawing.saliency import CLASS_WISE
from otx.runtime.items import Arrays
from otx.runtime.machine import usable_cpus
from otx.runtime.model import Model
from otx.runtime.model_metadata import ModelMetadata, ModelSpec, pipeline_class
from otx.runtime.pipeline import MAIN_GRAPH

METADATA_KEY = "otx_card"
CPU = "CPU"
NETWORK_PORT = "network_port/"  # in an end-to-end file, starts the names of the network's input and outputs
ADDED = "end_to_end/"  # starts the names of the layers before and after the network
IMAGE = "image"
MODEL_FOLDER = "model"  # of a deployment package
MOST_UNPACKED_BYTES = 2 << 30  # every export passes through ONNX, which holds no more
_MOST_RATIO, _ANY_RATIO_BYTES = 20, 100 << 20  # weights hardly compress, but a small file of text or zeros may

Network = TypeVar("Network")  # a graph, as its library holds it


class ExportedGraph(ABC):
    """Runs a batch one row at a time, which is the fastest way on a CPU. Safe to call from several threads."""

    streams = 1  # how many calls it can serve at once
    input_types: Mapping[str, DTypeLike]

    def __call__(self, inputs: Arrays) -> Arrays:
        rows = len(next(iter(inputs.values())))
        if rows == 1:
            return self.run(inputs)
        outputs = [self.run({name: value[row : row + 1] for name, value in inputs.items()}) for row in range(rows)]
        return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """One call of the runtime."""


def cast_inputs(inputs: Arrays, types: Mapping[str, DTypeLike]) -> Arrays:
    return {name: np.ascontiguousarray(inputs[name], dtype) for name, dtype in types.items()}


class ExportedModel(Model, Generic[Network]):
    """A subclass is an engine. It imports its library only when it is used."""

    suffixes: ClassVar[tuple[str, ...]]  # of the files of one graph, of which the first opens it
    main_stem: ClassVar[str] = MAIN_GRAPH  # names the files of the main graph
    device = CPU

    def __init__(self, spec: ModelSpec, networks: dict[str, Network], size_bytes: int) -> None:
        super().__init__(spec)
        self.networks, self.size_bytes = networks, size_bytes
        self._compiled: dict[bool, dict[str, ExportedGraph]] = {}  # by whether they are set for throughput
        self._compiling = threading.Lock()

    @classmethod
    def file_names(cls, graph: str = MAIN_GRAPH) -> list[str]:
        return [(cls.main_stem if graph == MAIN_GRAPH else graph) + suffix for suffix in cls.suffixes]

    @classmethod
    def read(
        cls, first: str, read: Callable[[str], bytes], source: object, describe: Callable[[ModelMetadata], ModelSpec]
    ) -> "ExportedModel[Network]":
        """Open an export from the name of any one graph's file, whose metadata names the other graphs.

        `read` gives a file's content by its name, and `describe` builds the objects that the metadata describes.
        `source` is what an error calls the export.
        """

        @cache
        def read_graph(stem: str) -> tuple[Network, str, int]:
            contents = [read(stem + suffix) for suffix in cls.suffixes]
            network, stated = cls.read_network(contents, source)
            if stated is None:
                raise InputError(
                    f"{source}: was not exported by this otx, so its labels and preprocessing are unknown. "
                    "Train and export it here; an export of OTX 1.x still runs in openvino-model-api."
                )
            return network, stated, sum(map(len, contents))

        _, expected, _ = read_graph(Path(first).stem)
        metadata, networks, size_bytes = ModelMetadata.from_json(expected, source), {}, 0
        for graph in metadata.graphs:
            name = cls.file_names(graph)[0] if len(metadata.graphs) > 1 else first
            network, stated, size = read_graph(Path(name).stem)
            if stated != expected:
                raise InputError(f"{source}: its {name} belongs to another model. Use the files that one export wrote.")
            networks[graph] = cls.extract_network(network) if metadata.end_to_end else network
            size_bytes += size
        return cls(describe(metadata), networks, size_bytes)

    @staticmethod
    @abstractmethod
    def read_network(contents: Sequence[bytes], source: object) -> tuple[Network, str | None]:
        """Return the graph in these files, once its checksum holds, and any text that it has under `METADATA_KEY`."""

    @staticmethod
    @abstractmethod
    def extract_network(whole: Network) -> Network:
        """Take the network out of an end-to-end graph, which is unusable afterwards.

        otx runs that network with its own pipeline, so thresholds can still change, and scoring sees every candidate.
        """

    @staticmethod
    @abstractmethod
    def compile_as_stored(network: Network) -> ExportedGraph:
        """Prepare a graph for the CPU, with every shape that it takes."""

    @abstractmethod
    def _compile(self, network: Network, throughput: bool) -> ExportedGraph:
        """Prepare a graph for the device, and for one row at a time."""

    @staticmethod
    @abstractmethod
    def find_device(name: str) -> str:
        """Return the name as the engine spells it, or raise if there is no such device."""

    def use_device(self, name: str) -> None:
        """Run on the device of this name from now on."""
        if (device := self.find_device(name)) != self.device:
            self.device, self._compiled = device, {}

    def configure(self, params: Mapping[str, object], source: str = "params") -> None:
        super().configure(params, source)
        self._as_stored.pipeline.export_spec().check_exported(self.pipeline)

    def graphs(self, *, with_features: bool = False, throughput: bool = False) -> dict[str, ExportedGraph]:
        """An export has feature outputs, or lacks them, for good."""
        with self._compiling:
            if throughput not in self._compiled:
                self._compiled[throughput] = {
                    name: self._compile(network, throughput) for name, network in self.networks.items()
                }
            return self._compiled[throughput]

    def explaining_graphs(self, method: str) -> dict[str, ExportedGraph]:
        if method != CLASS_WISE:
            raise InputError(f"{method} needs the model's weights.pth. An export gives only {CLASS_WISE}.")
        return self.graphs(throughput=True)

    def batch_and_threads(self) -> tuple[int, int]:
        if self.device == CPU and usable_cpus() == 1:  # threads could only take turns, which costs time
            return 1, 0
        # One thread more than the runtime serves, so that decoding the next image overlaps with compute.
        return 1, 1 + max(graph.streams for graph in self.graphs(throughput=True).values())


def read_beside(path: Path, name: str) -> bytes:
    for candidate in (path.with_name(name), *path.parent.iterdir()):
        if candidate.name.lower() == name.lower() and candidate.is_file():
            return candidate.read_bytes()
    raise InputError(f"{path.with_name(name)}: is missing. Keep the files of an export together.")


def read_archive(path: Path, suffixes: Collection[str]) -> dict[str, bytes]:
    """The model's files that have these suffixes, by name. The archive's code is never read."""
    files = {}
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name: member for member in archive.infolist() if (name := _graph_file_name(member, suffixes))}
            if fault := unpacking_fault(members.values(), path.stat().st_size, MOST_UNPACKED_BYTES):
                raise InputError(f"{path}: {fault}. If you trust it, unpack it and give its folder.")
            for name, member in members.items():
                with archive.open(member) as file:
                    files[name] = file.read(member.file_size)  # without a size, it unpacks past a header that lies
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise InputError(f"{path}: is not a zip archive, or is damaged. Run `otx deploy` again.") from error
    if not files:
        raise InputError(
            f"{path}: holds no {MODEL_FOLDER}/model.xml or other graph. Give the archive that `otx deploy` wrote."
        )
    return files


def unpacking_fault(members: Collection[zipfile.ZipInfo], archive_bytes: int, most_bytes: float = math.inf) -> str:
    """Why these members of a model's zip archive must not be read, going by their headers. Empty if they may be."""
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        return "is compressed by a method other than deflate, whose unpacked size cannot be limited"
    size = sum(member.file_size for member in members)
    limit = min(most_bytes, max(_ANY_RATIO_BYTES, _MOST_RATIO * archive_bytes))
    if size > limit:
        needed, allowed = size / 2**20, limit / 2**20
        return f"would unpack to {needed:,.0f} MiB, and the limit for a file of its size is {allowed:,.0f} MiB"
    return ""


def load_unpacked(folder: Path, template_path: Path) -> ExportedModel:
    """The pipeline's stored fields are all that inference needs, so the family's parameters stay behind."""
    template = parse_model_template(template_path)
    engine: type[ExportedModel] = get_impl_class(str(template.entrypoints.openvino))  # a package needs no task
    first = min(folder.glob(f"[!.]*{engine.suffixes[0]}"), default=None)
    if first is None:
        raise InputError(
            f"{folder}: holds no {engine.suffixes[0]} model. Unpack the whole archive, and keep its folders together."
        )

    def describe(metadata: ModelMetadata) -> ModelSpec:
        if metadata.template_id != template.model_template_id:
            raise InputError(
                f"{first}: is a {metadata.template_id} model, but this package runs {template.model_template_id}. "
                "Use the package that was made for it."
            )
        schema = LabelSchemaMapper.backward(metadata.label_schema)
        return ModelSpec(metadata, template, None, schema, pipeline_class(template)(**metadata.pipeline))

    return engine.read(first.name, partial(read_beside, first), first, describe)


def _graph_file_name(member: zipfile.ZipInfo, suffixes: Collection[str]) -> str | None:
    place = PurePosixPath(member.filename.replace("\\", "/"))
    suffix = place.suffix.lower()
    is_graph = place.parent.name.lower() == MODEL_FOLDER and suffix in suffixes and place.name[0] != "."
    return place.stem + suffix if is_graph else None
