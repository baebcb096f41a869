"""Making an export end to end, and checking the file against the pipeline of `otx predict`."""

import logging
from dataclasses import replace

import numpy as np

from otx.api.errors import OTXError
from otx.exporting.end_to_end.base import EndToEnd, find_end_to_end
from otx.exporting.formats import format_of
from otx.exporting.formats.base import Files
from otx.runtime.engines import IMAGE, NETWORK_PORT, ExportedGraph, ExportedModel
from otx.runtime.export_spec import example_image
from otx.runtime.inputs import image_item
from otx.runtime.items import Array, Arrays
from otx.runtime.novelty import find_embedding
from otx.runtime.pipeline import MAIN_GRAPH

logger = logging.getLogger(__name__)

TOLERANCE = 0.02
_SHAPES = ((961, 1283), (333, 217), (61, 509), (40, 40))
_GREY_LEVELS = 1  # by which OpenCV's own resizing differs between processors
_NOT_WRITTEN = "The end-to-end file was not written, since {}. Export without --end-to-end."


def pack_end_to_end(model: ExportedModel) -> Files:
    """Return the checked files of an export of any precision, with its pre- and post-processing in the graph."""
    spec = replace(model.spec, metadata=replace(model.spec.metadata, end_to_end=True, has_features=False))
    files = format_of(model).repack(model, spec)
    check_end_to_end(files, model)
    return files


def compile_whole(files: Files, engine: type[ExportedModel]) -> ExportedGraph:
    """The end-to-end graph in an export's files. Its `run` takes one image."""
    whole, _ = engine.read_network([files[name] for name in engine.file_names()], "The export")
    return engine.compile_as_stored(whole)


def check_end_to_end(files: Files, model: ExportedModel) -> None:
    """Raise if an end-to-end export answers otherwise than the model that it was made from, which is on the CPU.

    The images are generated and may hold nothing that passes the thresholds, so the post-processing is also compared
    without those.
    """
    steps, export_format = find_end_to_end(model.pipeline), format_of(model)
    lenient = find_end_to_end(steps.lenient())
    network = model.graphs()[MAIN_GRAPH]
    random = np.random.default_rng(0)
    images = [example_image(height, width, random) for height, width in _SHAPES]

    whole = compile_whole(files, export_format.engine)
    before = export_format.compile_steps(steps.build_before(export_format.transposes_quickly))
    inputs = [before.run({IMAGE: image})[NETWORK_PORT + IMAGE] for image in images]
    outputs = [network({IMAGE: own}) for own in inputs]
    ports = {name: (value.dtype, value.shape) for name, value in outputs[0].items()}
    after = export_format.compile_steps(lenient.build_after(ports))

    gaps = []
    for image, resized, raw in zip(images, inputs, outputs, strict=True):
        named = {NETWORK_PORT + name: value for name, value in raw.items()}
        for own, answer in ((steps, whole.run({IMAGE: image})), (lenient, after.run({IMAGE: image} | named))):
            gaps.append(own.mismatch(_predict_with_pipeline(own, image, resized, raw), answer))
            if familiar := model.pipeline.familiar:
                gaps.append(abs(familiar.score(np.ravel(find_embedding(raw))) - answer["novelty"][0]))
    if not (worst := float(np.max(gaps))) <= TOLERANCE:
        how = f"its answers differ from those of `otx predict` by {worst:.2g}, where {TOLERANCE} is allowed"
        raise OTXError(_NOT_WRITTEN.format(how))
    logger.info("On %d shapes of image, the end-to-end file differs from `otx predict` by %.1e.", len(images), worst)


def _predict_with_pipeline(steps: EndToEnd, image: Array, resized: Array, outputs: Arrays) -> Arrays:
    """The pipeline's answer, if the network gives these outputs for the graph's resized image."""

    def network(inputs: Arrays) -> Arrays:
        if inputs[IMAGE].shape != resized.shape or np.abs(inputs[IMAGE] - resized).max() > _GREY_LEVELS:
            raise OTXError(_NOT_WRITTEN.format("it prepares an image otherwise than `otx predict` does"))
        return outputs

    item = image_item(image)
    (found,) = steps.pipeline.predict([item], {MAIN_GRAPH: network})
    return steps.expected(item, steps.pipeline.apply_threshold(found))
