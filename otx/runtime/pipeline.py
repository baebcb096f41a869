"""The torch-free half of a task family: from pixels to a graph's input, and from its output to a prediction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar

import cv2
import numpy as np

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError
from otx.runtime.error_analysis import Reviewer
from otx.runtime.evaluator import Evaluator
from otx.runtime.export_spec import ExportSpec
from otx.runtime.geometry.input_sizes import InputSettings
from otx.runtime.geometry.tiling import tile_windows
from otx.runtime.inputs import InputReader
from otx.runtime.items import Array, Arrays, Item, Prediction
from otx.runtime.media.images import ArraySource, reduce_source
from otx.runtime.media.intensity import measure_window, parse_intensity_range, spans_its_type, to_uint8
from otx.runtime.novelty import MARGIN, FamiliarFeatures, draw_blank_frames, find_embedding
from otx.runtime.pseudo_labels import PseudoLabeller
from otx.runtime.records import prediction_record

Settings = TypeVar("Settings", bound=InputSettings)
Graph = Callable[[Arrays], Arrays]  # named arrays in and out, batch first: torch, ONNX Runtime or OpenVINO
Graphs = Mapping[str, Graph]

MAIN_GRAPH = "model"
# Resizing reads four pixels for each that it makes, so of a camera's photo it would pick noise. Blocks with these
# sides are averaged first. Smaller images stay as they are, and so get the same answers in Model API.
REDUCTIONS, LARGEST_UNREDUCED = (8, 4), 1_000_000  # pixels


@dataclass(frozen=True, kw_only=True)
class Pipeline(ABC, Generic[Settings]):
    """Pre- and post-processing, shared by the torch model and every export of it.

    A family names its parameters, as `Pipeline[MyParameters]`, and implements `plan`, `predict` and `evaluator`.
    The fields are stored as JSON in each model file, so they hold plain values, and sequences come back as lists.
    """

    labels: Sequence[str]  # in the order of `schema.get_labels(include_empty=False)`
    input_size: Sequence[int]  # height, width
    intensity: Sequence[float] | None = None  # the values of a 16-bit or float image that become 0 and 255
    threshold: float = 0.5
    class_thresholds: Mapping[str, float] = field(default_factory=dict)
    pixel_type: str | None = None  # of the training images, if `intensity` was measured on them
    antialias: bool = False  # whether `view` averages large images. A family that allows for that sets it in `plan`.
    training_image_size: Sequence[int] | None = None  # the median height and width, which a camera is asked for
    # Training sets these two: a stored `FamiliarFeatures`, and what `otx drift` compares with.
    familiar_features: Mapping[str, Any] | None = field(default=None, repr=False)
    training_profile: Mapping[str, Any] | None = field(default=None, repr=False)

    explainable: ClassVar[bool] = True  # whether predictions can come with saliency
    takes_prompts: ClassVar[bool] = False
    keeps_trained_head: ClassVar[bool] = False  # whether training on mostly learned images skips the head warm-up
    headroom: ClassVar[float] = 0.25  # at each end of a measured `intensity`, in ranges of the training images
    novelty_margin: ClassVar[float] = MARGIN

    # These are not stored. A family that tiles, or that takes clips, makes them fields or properties.
    tile_size = 0  # in the image's pixels; 0 without tiling
    tile_overlap = 0.0
    window = 0  # how many frames one answer takes; 0 for still images
    window_step = 0  # frames from one answer to the next; 0 for a window's length

    @classmethod
    @abstractmethod
    def plan(cls, settings: Settings, schema: LabelSchemaEntity, items: Sequence[Item]) -> dict[str, Any]:
        """Return values for `input_size` and the family's own fields.

        Args:
            settings: An instance of the template's parameters class.
            schema: The labels.
            items: The training items.
        """

    @abstractmethod
    def predict(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        """Return every candidate for each item, before thresholds.

        Args:
            items: A small batch. Several threads may call this at once.
            graphs: The learner's graphs by name, in any runtime.
        """

    @abstractmethod
    def evaluator(self) -> Evaluator[Any]:
        """Return the family's metrics."""

    def export_spec(self) -> ExportSpec[Any]:
        """Return how the graphs are traced, checked and described to Model API."""
        return ExportSpec(self)

    def input_reader(self) -> InputReader:
        """Return what turns files and arrays into items."""
        return InputReader()

    def reviewer(self) -> Reviewer[Any]:
        """Return the error analysis of a report: curves, confusions and mistakes."""
        return Reviewer(self)

    def pseudo_labeller(self) -> PseudoLabeller:
        """Return what semi-supervised training and label help need."""
        raise InputError("Label help serves classification, detection and both segmentations, but not this task.")

    def sized_for(self, settings: Settings, train: Sequence[Item], val: Sequence[Item]) -> Self:
        """Return a new model's pipeline, with what `plan` cannot tell from the training items alone."""
        return self

    def configured(self, settings: Settings) -> Self:
        """Return a copy with the parameters that may change after training, such as a threshold."""
        return self

    def apply_threshold(self, found: Prediction, threshold: float | None = None) -> Prediction:
        """Keep the candidates that pass `threshold`, or else the model's own thresholds."""
        candidates = found.annotations
        if candidates.scores is None:
            return found
        limits = self.thresholds()[candidates.labels] if threshold is None else threshold
        return replace(found, annotations=candidates[candidates.scores >= limits])

    def record(self, item: Item, found: Prediction) -> dict[str, Any]:
        """Lay out a thresholded prediction as an item of predictions.json."""
        return prediction_record(item, found, self.labels)

    def oversize(self, item: Item) -> float:
        """Return how many times as wide as the training images the item is, if tiling could make up for that."""
        return 1.0

    def view(self, item: Item, random: np.random.Generator | None = None) -> Array:
        """Return what the network is shown of an item, before resizing. `random` may vary that for training."""
        times = self.reduction(item)
        return self.pixels(replace(item, source=reduce_source(item.source, times)) if times > 1 else item)

    def reduction(self, item: Item) -> int:
        """Return how many times shorter the sides of the item's view are. They stay as long as the input's."""
        if not self.antialias or self.tile_size or item.height * item.width <= LARGEST_UNREDUCED:
            return 1
        fitting = min(item.height // self.input_size[0], item.width // self.input_size[1])
        return next((times for times in REDUCTIONS if times <= fitting), 1)

    def stacked(self, views: Sequence[Array]) -> Arrays:
        """Return the main graph's input, from views of the input's size."""
        return {"image": np.stack(views).transpose(0, 3, 1, 2)}

    # The rest serves subclasses and their callers, and is seldom overridden.

    @classmethod
    def from_dataset(
        cls, settings: Settings, schema: LabelSchemaEntity, items: Sequence[Item], earlier: "Pipeline | None" = None
    ) -> Self:
        """The pipeline for a new model. One that starts from an `earlier` model sees pixels as that did."""
        labels = [label.name for label in schema.get_labels(include_empty=False)]
        planned = cls(labels=labels, **cls.plan(settings, schema, items)).with_stated_window(settings)
        if sizes := sorted((item.height, item.width) for item in items):
            planned = replace(planned, training_image_size=sizes[len(sizes) // 2])
        if earlier and set(earlier.labels) <= set(labels):
            planned = replace(
                planned, familiar_features=earlier.familiar_features, training_profile=earlier.training_profile
            )
        if planned.intensity is None and earlier and earlier.intensity:
            planned = replace(planned, intensity=earlier.intensity, pixel_type=earlier.pixel_type)
        elif planned.intensity is None:
            window, pixel_type = measure_window(items, cls.headroom)
            if not (earlier and window and spans_its_type(window, pixel_type)):
                planned = replace(planned, intensity=window, pixel_type=pixel_type)
        return planned.configured(settings)

    def with_stated_window(self, settings: Settings) -> Self:
        window = parse_intensity_range(settings.model.intensity_range)
        return replace(self, intensity=window, pixel_type=None) if window else self

    @property
    def needs_prompts(self) -> bool:
        """Whether an item gets an answer only for its prompts, or else for its true objects."""
        return False

    @property
    def can_judge_novelty(self) -> bool:
        """Whether the model learned labels from still images, and is meant for more like them."""
        return bool(self.labels) and not (self.window or self.takes_prompts)

    @cached_property
    def familiar(self) -> FamiliarFeatures | None:
        return FamiliarFeatures.from_json(self.familiar_features) if self.familiar_features else None

    def answer(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        """`predict`, with each item's novelty if the graph has a feature vector. That of tiles is their mean."""
        if not self.can_judge_novelty or MAIN_GRAPH not in graphs:
            return self.predict(items, graphs)
        if len(items) > 1 and self.tile_size:
            return [found for item in items for found in self.answer([item], graphs)]
        rows: list[Array] = []

        def run(inputs: Arrays) -> Arrays:
            if (vectors := find_embedding(outputs := graphs[MAIN_GRAPH](inputs))) is not None:
                rows.extend(vectors.reshape(len(vectors), -1))
            return outputs

        answers = self.predict(items, {**graphs, MAIN_GRAPH: run})
        if not rows:
            return answers
        if len(rows) != len(items):
            if len(items) > 1:  # nothing tells whose rows they are
                return [found for item in items for found in self.answer([item], graphs)]
            rows = [np.mean(rows, axis=0)]
        return [
            replace(found, novelty=self.familiar.score(row)) if self.familiar else replace(found, embedding=row)
            for found, row in zip(answers, rows, strict=True)
        ]

    def for_embedding(self) -> Self:
        """A copy whose answers hold `embedding`. No candidate passes, so it never warns of too many."""
        return replace(self, familiar_features=None, threshold=1.0, class_thresholds={})

    def embed(self, items: Sequence[Item], graphs: Graphs) -> Array:
        """The vector that each item's novelty is judged on."""
        pipeline = self.for_embedding()
        return np.array([pipeline.answer([item], graphs)[0].embedding for item in items])

    def blank_items(self) -> list[Item]:
        """A failed camera's frames: half in the shape of a training image or tile, and half in another."""
        sides = np.minimum(self.training_image_size or self.input_size, self.tile_size or np.inf)
        height, width = np.ceil(sides * min(1, 2 * max(self.input_size) / sides.max())).astype(int).tolist()
        rows, columns = self.input_size  # the other shape is not resized, which would soften its noise
        other = (min(rows, columns * 9 // 16), columns) if width < 1.6 * height else (rows, rows * 4 // 3)
        frames = draw_blank_frames((height, width)) + draw_blank_frames(other)
        if self.intensity and self.pixel_type:
            frames = [np.interp(frame, (0, 255), self.intensity).astype(np.float32) for frame in frames]
        return [Item(ArraySource(frame), "a blank frame", *frame.shape[1::-1]) for frame in frames]

    def measure_look(self, item: Item) -> dict[str, float]:
        """The brightness and sharpness of the item, or of its middle tile, at the network's resolution."""
        pixels = self.view(item)
        top, left = (max(0, side - (self.tile_size or side)) // 2 for side in pixels.shape[:2])
        grey = cv2.cvtColor(pixels[top : -top or None, left : -left or None], cv2.COLOR_RGB2GRAY)
        grey = cv2.resize(grey, self.input_size[::-1], interpolation=cv2.INTER_AREA)
        sharpness = np.abs(cv2.Laplacian(grey, cv2.CV_32F)).mean() / (grey.std() + 1)  # as a share of the contrast
        return {"brightness": round(float(grey.mean()), 2), "sharpness": round(float(sharpness), 4)}

    def windows(self, item: Item) -> Array:
        """The parts of an image that the network sees one at a time."""
        return tile_windows(item.height, item.width, self.tile_size or max(item.height, item.width), self.tile_overlap)

    def thresholds(self) -> Array:
        return np.array([self.class_thresholds.get(name, self.threshold) for name in self.labels])

    def reported_labels(self) -> list[str]:
        """The `labels` of predictions.json."""
        return list(self.labels)

    def legend(self) -> dict[str, list[str]]:
        """Further lists of names that predictions.json has beside `labels`."""
        return {}

    def pixels(self, item: Item, raw: Array | None = None) -> Array:
        """The item as uint8 RGB. `raw` gives pixels of it that were read already."""
        raw = item.source.read() if raw is None else raw
        try:
            return to_uint8(raw, self.intensity, self.pixel_type)
        except ValueError as error:
            raise InputError(f"{item.name}: {error}") from error


@dataclass(frozen=True, kw_only=True)
class PlainPipeline(Pipeline):
    """For the answers of a plugin's own `infer`: it only reads inputs and lays out results."""

    input_size: Sequence[int] = (0, 0)
    threshold: float = 0.0
    has_background: bool = False

    def reported_labels(self) -> list[str]:
        return ["background", *self.labels] if self.has_background else list(self.labels)

    @classmethod
    def plan(cls, settings: object, schema: LabelSchemaEntity, items: Sequence[Item]) -> dict[str, Any]:
        raise NotImplementedError

    def predict(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        raise NotImplementedError

    def evaluator(self) -> Evaluator[Any]:
        raise NotImplementedError


def pipeline_for(found: Prediction, pipeline: Pipeline) -> Pipeline:
    """The model's own, unless the prediction has passed its thresholds already."""
    return PlainPipeline(labels=pipeline.labels) if found.is_final else pipeline
