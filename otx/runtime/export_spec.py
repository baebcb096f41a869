"""How a family's graphs are traced and checked, and the metadata that openvino-model-api reads from them."""

import re
from collections.abc import Iterable, Sequence
from typing import ClassVar, Generic, Protocol, TypeVar

import cv2
import numpy as np

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.parameters import Dataclass
from otx.runtime.items import Array, Arrays, Item
from otx.runtime.media.images import ArraySource

_SIZES = ((240, 320), (333, 217), (96, 96))


class _TakesImages(Protocol):
    """What the defaults read of a pipeline."""

    @property
    def input_size(self) -> Sequence[int]: ...
    @property
    def intensity(self) -> Sequence[float] | None: ...
    @property
    def pixel_type(self) -> str | None: ...


AnyPipeline = TypeVar("AnyPipeline", bound=_TakesImages)


class ExportSpec(Generic[AnyPipeline]):
    """The defaults suit a network that takes one batch of images, and that Model API has no wrapper for."""

    dynamic_batch: ClassVar[bool] = True  # whether exported graphs take any batch size, or only 1
    end_to_end: ClassVar[str | None] = None  # the dotted path of the family's `EndToEnd` class, if it has one
    end_to_end_obstacle: ClassVar[str | None] = None  # why the class that it inherits does not serve this family

    def __init__(self, pipeline: AnyPipeline) -> None:
        self.pipeline = pipeline

    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, object]:
        """Return what Model API needs to wrap the graph of this name. A list is written with spaces in between."""
        return {}

    def example_inputs(self) -> list[Item]:
        """Return the items on which an export is traced and checked. They are generated, and so hold no user data."""
        random, items = np.random.default_rng(0), []
        for height, width in _SIZES:
            pixels = example_image(height, width, random)
            if self.pipeline.intensity and self.pipeline.pixel_type:  # a model for deep images gets its whole window
                pixels = np.interp(pixels, (0, 255), self.pipeline.intensity).astype(np.float32)
            items.append(Item(ArraySource(pixels), f"example {width}x{height}", width, height))
        return items

    def free_axes(self, graph: str) -> dict[str, list[int]]:
        """Return the axes of the graph's inputs and outputs, beside the batch, whose length may vary."""
        return {}

    def mismatch(self, graph: str, expected: Arrays, actual: Arrays) -> float:
        """Return how far apart the outputs of two runs of the graph are, as a fraction of their size."""
        return measure_mismatch(expected, actual)

    def check_exported(self, configured: AnyPipeline) -> None:
        """Raise if graphs that were exported with this pipeline cannot follow the parameters of `configured`."""

    def extra_files(self, settings: Dataclass) -> dict[str, bytes]:
        """Return further data that hosts of OTX 1.6 expect beside an export in a ModelEntity. otx never reads it."""
        return {}

    def metadata(self, graph: str, schema: LabelSchemaEntity) -> dict[str, str]:
        """`model_info` as text, with what tells any program how to feed the graph."""
        info: dict[str, object] = {
            "channel_order": "RGB",
            "value_range": [0, 255],
            "input_size": list(self.pipeline.input_size),
            "resize_type": "standard",
        }
        if self.pipeline.intensity is not None:
            low, high = self.pipeline.intensity
            info |= {
                "input_dtype": "f32",
                "intensity_mode": "window",
                "intensity_window_center": (low + high) / 2,
                "intensity_window_width": high - low,
                "scale_values": [1 / 255] * 3,  # the window gives 0 to 1
            }
        info |= self.model_info(graph, schema)
        for key, value in info.items():
            if isinstance(value, list | tuple):
                info[key] = " ".join(single_words(value) if key in ("labels", "label_ids") else map(str, value))
        return {key: str(value) for key, value in info.items()}


def measure_mismatch(expected: Arrays, actual: Arrays) -> float:
    """The largest difference in any output, as a fraction of its size. NaN if any holds NaN."""
    if any(wanted.shape != actual[name].shape for name, wanted in expected.items()):
        return np.inf
    pairs = ((wanted.astype(float), actual[name]) for name, wanted in expected.items())
    return float(np.max([np.abs(wanted - own).max(initial=0) / np.abs(wanted).max(initial=1) for wanted, own in pairs]))


def single_words(names: Iterable[str]) -> list[str]:
    """Model API splits its lists on white space, so a name's spaces become `_`, without two names becoming one."""
    names = list(names)
    taken = set(names)
    words = []
    for name in names:
        word = re.sub(r"\s", "_", name) or "_"
        while word != name and word in taken:
            word += "_"
        taken.add(word)
        words.append(word)
    return words


def example_image(height: int, width: int, random: np.random.Generator) -> Array:
    """Soft colour, hard edges and grain: something for every scale of a network to respond to."""
    pixels = cv2.resize(random.integers(0, 256, (5, 5, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)
    for _ in range(12):
        centre = int(random.integers(width)), int(random.integers(height))
        axes = random.integers(4, max(5, min(height, width) // 5), 2).tolist()
        cv2.ellipse(pixels, centre, axes, random.uniform(0, 180), 0, 360, random.integers(0, 256, 3).tolist(), -1)
    return np.clip(pixels + random.normal(0, 6, pixels.shape), 0, 255).astype(np.uint8)
