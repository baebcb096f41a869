"""Making an export end to end, and checking the file against the pipeline of `otx predict`."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from otx.api.errors import OTXError
from otx.exporting.end_to_end.base import EndToEnd, end_to_end_of
from otx.exporting.end_to_end.joining import graph_after, graph_before, openvino_of
from otx.exporting.packing import Files, pack_onnx, pack_openvino
from otx.runtime.engines.exported import ExportedModel, OnnxModel, OpenVINOModel
from otx.runtime.engines.graphs import (
    IMAGE,
    NETWORK_PORT,
    ExportedGraph,
    OnnxGraph,
    OpenVINOGraph,
    onnx_name,
    openvino_names,
    read_openvino,
)
from otx.runtime.export_spec import example_image
from otx.runtime.inputs import image_item
from otx.runtime.items import Array, Arrays
from otx.runtime.pipeline import MAIN_GRAPH

logger = logging.getLogger(__name__)

TOLERANCE = 0.02
_SHAPES = ((961, 1283), (333, 217), (61, 509), (40, 40))
_GREY_LEVELS = 1  # by which OpenCV's own resizing differs between processors


def end_to_end_files(model: ExportedModel) -> Files:
    """Put an export's pre- and post-processing into its graph, and check the result.

    Args:
        model: An OpenVINO or ONNX export of any precision, with its parameters as they are to be stored.

    Returns:
        The content of each file, by name.
    """
    spec = replace(model.spec, metadata=replace(model.spec.metadata, end_to_end=True, has_features=False))
    if isinstance(model, OpenVINOModel):
        files = pack_openvino({name: network.clone() for name, network in model.networks.items()}, spec)
    else:
        assert isinstance(model, OnnxModel)
        files = pack_onnx({name: onnx.load_from_string(model.content_of(name)) for name in spec.metadata.graphs}, spec)
    check_end_to_end(files, model)
    return files


def whole_graph(files: Files) -> ExportedGraph:
    """The end-to-end graph in an export's files. Its `run` takes one image."""
    if onnx_name(MAIN_GRAPH) in files:
        return OnnxGraph(files[onnx_name(MAIN_GRAPH)], "The export")
    xml, weights = openvino_names(MAIN_GRAPH)
    return OpenVINOGraph(read_openvino(files[xml], files[weights], "The export"))


def check_end_to_end(files: Files, model: ExportedModel) -> None:
    """Compare on generated images of several shapes.

    Such images may hold nothing that passes the thresholds, so the post-processing is also compared without them.

    Args:
        files: An end-to-end export.
        model: The model that it was made from, on the CPU.

    Raises:
        OTXError: If the answers differ.
    """
    steps, is_onnx = end_to_end_of(model.pipeline), onnx_name(MAIN_GRAPH) in files
    lenient = end_to_end_of(steps.lenient())
    network = model.graphs()[MAIN_GRAPH]
    random = np.random.default_rng(0)
    images = [example_image(height, width, random) for height, width in _SHAPES]

    whole, before = whole_graph(files), _compiled(graph_before(steps, is_onnx), is_onnx)
    inputs = [before.run({IMAGE: image})[NETWORK_PORT + IMAGE] for image in images]
    outputs = [network({IMAGE: own}) for own in inputs]
    ports = {name: (value.dtype, value.shape) for name, value in outputs[0].items()}
    after = _compiled(graph_after(lenient, ports, is_onnx), is_onnx)

    gaps = []
    for image, resized, raw in zip(images, inputs, outputs, strict=True):
        named = {NETWORK_PORT + name: value for name, value in raw.items()}
        for own, answer in ((steps, whole.run({IMAGE: image})), (lenient, after.run({IMAGE: image} | named))):
            gaps.append(own.mismatch(_predict_with_pipeline(own, image, resized, raw), answer))
    if not (worst := float(np.max(gaps))) <= TOLERANCE:
        raise _mismatch_error(
            f"its answers differ from those of `otx predict` by {worst:.2g}, where {TOLERANCE} is allowed"
        )
    logger.info("On %d shapes of image, the end-to-end file differs from `otx predict` by %.1e.", len(images), worst)


def _predict_with_pipeline(steps: EndToEnd[Any], image: Array, resized: Array, outputs: Arrays) -> Arrays:
    """The pipeline's answer, if the network gives these outputs for the graph's resized image."""

    def network(inputs: Arrays) -> Arrays:
        if inputs[IMAGE].shape != resized.shape or np.abs(inputs[IMAGE] - resized).max() > _GREY_LEVELS:
            raise _mismatch_error("it prepares an image otherwise than `otx predict` does")
        return outputs

    item = image_item(image)
    (found,) = steps.pipeline.predict([item], {MAIN_GRAPH: network})
    return steps.expected(item, steps.pipeline.apply_threshold(found))


def _compiled(model: Any, is_onnx: bool) -> ExportedGraph:
    return OnnxGraph(model.SerializeToString(), "The export") if is_onnx else OpenVINOGraph(openvino_of(model))


def _mismatch_error(how: str) -> OTXError:
    return OTXError(f"The end-to-end file was not written, since {how}. Export without --end-to-end.")
