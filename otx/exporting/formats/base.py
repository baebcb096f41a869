"""What an export format supplies, and the steps that all share. Its files describe themselves, and hold no path."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, ClassVar, Generic

import numpy as np

from otx.api.entities.model import ModelFormat, ModelOptimizationType
from otx.api.parameters import declared, values_of, with_values
from otx.api.serialization.label_mapper import label_schema_to_bytes
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.api.utils.secrets import without_folders
from otx.exporting import recipes
from otx.exporting.options import QuantizationParameters
from otx.exporting.recipes import FP16, INT8_WEIGHTS, Layer, Recipe, Role
from otx.runtime.engines import ExportedGraph, ExportedModel, Network
from otx.runtime.items import Array, Arrays
from otx.runtime.libraries import onnx
from otx.runtime.model_metadata import ModelSpec
from otx.runtime.pipeline import Graph

if TYPE_CHECKING:
    from otx.exporting.tracing import Tracer

Files = dict[str, bytes]

SCHEMA_FILE = "label_schema.json"
_SENSITIVITY_INPUTS = 4
_JSON_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"')


class ExportFormat(ABC, Generic[Network]):
    """Converts, quantizes and packs graphs, and names the engine that opens them. Methods may change their graph."""

    name: ClassVar[str]
    runtime: ClassVar[str]  # the engine's name, for `deploy`
    archive: ClassVar[str]  # the file name of its deployment package
    engine: ClassVar[type[ExportedModel]]
    libraries: ClassVar[Sequence[str]]  # the distributions that the engine needs
    export_type: ClassVar[ExportType]  # this and the next two are its names in the entity API
    model_format: ClassVar[ModelFormat]
    optimization_type: ClassVar[ModelOptimizationType]
    transposes_quickly: ClassVar[bool] = False  # see `Builder`
    has_cpp_program: ClassVar[bool] = False  # whether the package's C++ program runs it

    @abstractmethod
    def convert(self, tracer: "Tracer", opset: int, is_faithful: Callable[[ExportedGraph], bool]) -> Network:
        """Convert a torch graph. With several ways to do so, `is_faithful` tells which gives torch's outputs."""

    @abstractmethod
    def copy_network(self, model: ExportedModel, graph: str) -> Network:
        """Return a graph of an opened export."""

    @abstractmethod
    def serialize(self, network: Network, graph: str, spec: ModelSpec) -> Sequence[bytes]:
        """Return a graph's files, with otx's and Model API's metadata and a checksum, and as `spec` describes them.

        So the weights may have to be rounded to FP16, and the pre- and post-processing to be joined to the graph.
        """

    @abstractmethod
    def compile_steps(self, steps: "onnx.ModelProto") -> ExportedGraph:
        """Prepare the graph of an end-to-end file's pre- or post-processing, to check it alone."""

    def simplify(self, network: Network) -> Network:
        """Fold constants and batch norms into the weights, if the conversion has not. This comes before INT8."""
        return network

    @abstractmethod
    def list_layers(self, network: Network) -> list[Layer]:
        """Return all layers, in topological order."""

    @abstractmethod
    def probe(self, network: Network, tensors: Collection[str]) -> Graph:
        """Return a graph whose outputs are these tensors, as `list_layers` names them."""

    @abstractmethod
    def quantize_layers(
        self, network: Network, inputs: Sequence[Arrays], in_float: list[str], settings: QuantizationParameters
    ) -> Network:
        """Make all layers but those `in_float` compute in INT8."""

    @abstractmethod
    def compress_weights(self, network: Network, in_float: list[str], is_quantized: bool) -> Network:
        """Store in 8 bits the weights that are still floats, except in the layers `in_float`."""

    def pack(self, networks: Mapping[str, Network], spec: ModelSpec) -> Files:
        """Return the content of each file by its name, the label schema included."""
        files, spec = Files(), strip_paths(spec)
        for graph, network in networks.items():
            files.update(zip(self.engine.file_names(graph), self.serialize(network, graph, spec), strict=True))
        return files | {SCHEMA_FILE: label_schema_to_bytes(spec.schema)}

    def repack(self, model: ExportedModel, spec: ModelSpec) -> Files:
        """Return the files of an opened export, with this metadata."""
        return self.pack({graph: self.copy_network(model, graph) for graph in model.networks}, spec)

    def quantize(
        self,
        network: Network,
        inputs: Sequence[Arrays],
        recipe: Recipe,
        settings: QuantizationParameters,
        ranked: Sequence[str] = (),
    ) -> Network:
        """Apply a recipe to a graph in floating point, calibrated on the inputs.

        One with a `float_share` needs `ranked`, from `rank_layers`. That for FP16 changes nothing, since those weights
        are rounded when they are packed.
        """
        layers = self.list_layers(network := self.simplify(network))
        declared_float = recipes.find_float_layers(layers)
        weighted = {layer.name for layer in layers if layer.role is Role.WEIGHTED}
        if recipe.precision == FP16 or weighted <= set(declared_float):
            return network
        if recipe.precision == INT8_WEIGHTS:
            return self.compress_weights(network, declared_float, is_quantized=False)
        # A quantized input would be clipped to the calibration images' range, which a change of light exceeds.
        in_float = declared_float + recipes.find_first_layers(layers)
        if weighted <= set(in_float):  # nothing would be left to quantize
            in_float = declared_float
        if recipe.float_share:
            sensitive = ranked[: max(1, round(len(ranked) * recipe.float_share))]
            in_float = in_float + recipes.find_layers_sharing_input(layers, sensitive)
        network = self.quantize_layers(network, inputs, in_float, settings)
        return self.compress_weights(network, recipes.find_float_layers(self.list_layers(network)), is_quantized=True)

    def rank_layers(self, network: Network, inputs: Sequence[Arrays]) -> list[str]:
        """The names of a float graph's weighted layers, those with the most quantization noise on a few inputs first.

        The layer that reads the image always comes first: in dark or faint images, the signal is a few grey levels.
        """
        layers = self.list_layers(network := self.simplify(network))
        rounded = {
            layer.name: [layer.inputs[0], *(layer.outputs if layer.rounds_output else ())]
            for layer in layers
            if layer.role is Role.WEIGHTED and not layer.is_declared_float
        }
        if not rounded:
            return []
        noise, probe = dict.fromkeys(rounded, 0.0), self.probe(network, list(chain(*rounded.values())))
        for values in map(probe, inputs[:_SENSITIVITY_INPUTS]):
            for name, tensors in rounded.items():
                noise[name] += max(_measure_noise(values[tensor]) for tensor in tensors)
        first, *others = noise
        return [first, *sorted(others, key=noise.__getitem__, reverse=True)]


def strip_paths(spec: ModelSpec) -> ModelSpec:
    """With each path shortened to its file's name, and without the architecture, which only torch needs."""
    texts = {
        name: leaf.value
        for name, leaf in declared(spec.settings).items()
        if isinstance(leaf.value, str) and leaf.affects != "INFERENCE"  # those hold labels, which may start with /
    }
    names = {name: text for name, value in texts.items() if (text := _shorten_paths(value)) != value}
    settings = with_values(spec.settings, names, "the model's parameters")
    metadata = replace(spec.metadata, parameters=values_of(settings), architecture={})
    return replace(spec, metadata=metadata, settings=settings)


def describe_end_to_end(spec: ModelSpec) -> dict[str, str]:
    """A name to a line, which any language can read without a JSON parser."""
    names = (name.replace("\n", " ") for name in spec.pipeline.reported_labels())
    return {"end_to_end": "True", "labels": "\n".join(names)}


def _shorten_paths(value: str) -> str:
    if not value.lstrip().startswith(("{", "[")):
        return without_folders(value)

    def shorten(string: re.Match[str]) -> str:
        text = json.loads(string[0])
        return string[0] if without_folders(text) == text else json.dumps(without_folders(text))

    return _JSON_STRING.sub(shorten, value)


def _measure_noise(values: Array) -> float:
    """One 8-bit step over the median magnitude: a few outliers make the steps too coarse for all other values."""
    sizes = np.abs(values[values != 0])
    return float(np.ptp(values) / 255 / np.median(sizes)) if sizes.size else 0.0
