"""What a task family supplies for an end-to-end file."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from otx.api.errors import InputError
from otx.api.utils.importing import get_impl_class
from otx.exporting.end_to_end.builder import Builder, Shape, Value, antialias, resize
from otx.exporting.options import DEFAULT_OPSET
from otx.runtime.engines import IMAGE, NETWORK_PORT
from otx.runtime.export_spec import measure_mismatch
from otx.runtime.items import Arrays, Item, Prediction
from otx.runtime.libraries import onnx
from otx.runtime.novelty import TINY, FamiliarFeatures, find_embedding
from otx.runtime.pipeline import Pipeline

Outputs = dict[str, tuple[Value, DTypeLike, Shape]]  # each with its type and shape
Ports = Mapping[str, tuple[DTypeLike, Sequence[int]]]  # the type and shape of each output of a network
AnyPipeline = TypeVar("AnyPipeline", bound=Pipeline)
IMAGE_SHAPE = ("height", "width")


class EndToEnd(ABC, Generic[AnyPipeline]):
    """A pipeline's steps as graphs. The pipeline stays the reference, against which each file is checked."""

    def __init__(self, pipeline: AnyPipeline) -> None:
        self.pipeline = pipeline

    def obstacle(self) -> str | None:
        """Return why this model's steps do not fit in a graph, if they do not."""
        if self.pipeline.intensity is not None:
            return "it is for 16-bit or float images, and the graph takes bytes"
        if self.pipeline.tile_size:
            return "it uses tiling, and the number of tiles and their stitching depend on the image"
        return None

    def before(self, image: Value) -> Value:
        """Return the network's input, from uint8 RGB of H x W x 3."""
        return resize(self.view(image), self.pipeline.input_size)

    def view(self, image: Value) -> Value:
        """Return what `Pipeline.view` makes of the image."""
        return antialias(image, self.pipeline.input_size) if self.pipeline.antialias else image

    @abstractmethod
    def after(self, outputs: Mapping[str, Value], sides: Value) -> Outputs:
        """Return the final answers, from the image's height and width and the network's outputs.

        Those lack the batch axis, and have their `shape`.
        """

    @abstractmethod
    def expected(self, item: Item, found: Prediction) -> Arrays:
        """Return the pipeline's thresholded prediction, laid out as the outputs of `after`."""

    def build_before(self, transposes_quickly: bool, opset: int = DEFAULT_OPSET) -> "onnx.ModelProto":
        op = Builder("before", opset, transposes_quickly)
        resized = self.before(op.input(IMAGE, np.uint8, [*IMAGE_SHAPE, 3]))
        return op.model({NETWORK_PORT + IMAGE: (resized, np.float32, [1, 3, *self.pipeline.input_size])})

    def build_after(self, ports: Ports, opset: int = DEFAULT_OPSET) -> "onnx.ModelProto":
        """The graph takes the image too, for its size."""
        op = Builder("after", opset)
        sides = op.Shape(op.input(IMAGE, np.uint8, [*IMAGE_SHAPE, 3])).take([0, 1])
        outputs = {
            name: op.input(NETWORK_PORT + name, dtype, [1, *shape[1:]]).reshape(*shape[1:])
            for name, (dtype, shape) in sorted(ports.items())
        }
        answers = self.after(outputs, sides)
        if (familiar := self.pipeline.familiar) and (vector := find_embedding(outputs)):
            answers["novelty"] = _score_novelty(familiar, vector.reshape(1, -1)), np.float32, [1]
        return op.model(answers)

    def lenient(self) -> AnyPipeline:
        """Return the pipeline with thresholds that let an example image have answers."""
        return replace(self.pipeline, threshold=0.0, class_thresholds={})

    def mismatch(self, expected: Arrays, actual: Arrays) -> float:
        """Return how far two answers are apart, from 0 to about 1."""
        return measure_mismatch(expected, actual)


def find_end_to_end(pipeline: Pipeline) -> EndToEnd:
    """The graphs of a pipeline's family. Raises `InputError` if its steps do not fit in a graph."""
    spec, obstacle = pipeline.export_spec(), "its task has no such graph"
    if spec.end_to_end is not None:
        steps = get_impl_class(spec.end_to_end)(pipeline)
        if not (obstacle := spec.end_to_end_obstacle or steps.obstacle()):
            return steps
    raise InputError(
        f"This model cannot be an end-to-end file: {obstacle}. "
        "Export it without --end-to-end, and run it with the Python code of `otx deploy`."
    )


def _score_novelty(familiar: FamiliarFeatures, vector: Value) -> Value:
    """`FamiliarFeatures.score` of one row."""
    op = vector.op

    def measure_rows(rows: Value) -> Value:
        return op.Sqrt(op.ReduceSum(rows * rows, [1], keepdims=0))

    residual = vector - familiar.centre
    if len(familiar.directions):
        directions = op.constant(familiar.directions.astype(np.float16)).to(np.float32)
        residual -= op.MatMul(op.Gemm(residual, directions, transB=1), directions)
    distance, radii = measure_rows(residual), op.constant(familiar.radii)
    to_blanks = measure_rows(vector - familiar.blanks) + TINY
    return op.Max(distance / (distance + familiar.limit), (radii / (radii + to_blanks)).max(0))
