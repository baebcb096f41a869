"""What a task family supplies for an end-to-end file."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from otx.api.errors import InputError
from otx.api.utils.importing import get_impl_class
from otx.exporting.end_to_end.builder import Shape, Value
from otx.exporting.end_to_end.resizing import antialias, resize
from otx.runtime.items import Arrays, Item, Prediction
from otx.runtime.pipeline import Pipeline

Outputs = dict[str, tuple[Value, Any, Shape]]  # each with its type and shape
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
        """Return the final answers.

        Args:
            outputs: Those of the network, without the batch axis, and with their `shape`.
            sides: The image's height and width.
        """

    @abstractmethod
    def expected(self, item: Item, found: Prediction) -> Arrays:
        """Return the pipeline's thresholded prediction, laid out as the outputs of `after`."""

    def lenient(self) -> AnyPipeline:
        """Return the pipeline with thresholds that let an example image have answers."""
        return replace(self.pipeline, threshold=0.0, class_thresholds={})

    def mismatch(self, expected: Arrays, actual: Arrays) -> float:
        """Return how far two answers are apart, from 0 to about 1."""
        gaps = [
            np.abs(wanted.astype(float) - actual[name]).max(initial=0) / np.abs(wanted).max(initial=1)
            if wanted.shape == actual[name].shape
            else np.inf
            for name, wanted in expected.items()
        ]
        return float(np.max(gaps))


def end_to_end_of(pipeline: Pipeline) -> EndToEnd[Any]:
    """The graphs of a pipeline's family.

    Args:
        pipeline: A model's pipeline.

    Raises:
        InputError: If its steps do not fit in a graph.
    """
    spec = pipeline.export_spec()
    if spec.end_to_end is None:
        raise _obstacle_error(
            "only classification, detection, instance and semantic segmentation and anomaly have such graphs"
        )
    steps = get_impl_class(spec.end_to_end)(pipeline)
    if obstacle := spec.end_to_end_obstacle or steps.obstacle():
        raise _obstacle_error(obstacle)
    return steps


def _obstacle_error(obstacle: str) -> InputError:
    return InputError(
        f"This model cannot be an end-to-end file: {obstacle}. "
        "Export it without --end-to-end, and run it with the Python code of `otx deploy`."
    )
