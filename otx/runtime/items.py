"""What every task computes on: images, and their annotations as parallel arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Rle = dict[str, Any]  # compressed COCO RLE: {"size": [height, width], "counts": str}

IGNORED = -1  # the value, in an index map, of a pixel that is neither learned nor scored


class Source(Protocol):
    """Where pixels come from. Hashable, so that it can key a cache, and picklable unless it wraps a host's object."""

    def read(self) -> Array:
        """Upright RGB, H x W x 3: uint8, or uint16 or float32 for deep images."""


@dataclass(frozen=True, slots=True, eq=False)
class Annotations:
    """One row for each whole-image label or object, in pixels of the upright image."""

    labels: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # positions in the list of label names
    scores: Array | None = None
    boxes: Array | None = None  # N x 4: x1, y1, x2, y2; None for whole-image labels
    corners: Array | None = None  # N x 4 x 2, for rotated boxes
    masks: list[Rle] | None = None  # each of the image's size
    crowd: Array | None = None  # True for a region of many objects, which is neither learned nor counted as missed

    def __post_init__(self) -> None:
        rows = len(self.labels)
        for name, shape in {"scores": (), "boxes": (4,), "corners": (4, 2), "crowd": ()}.items():
            column = getattr(self, name)
            if column is not None and column.shape != (rows, *shape):
                raise ValueError(f"{name} has shape {column.shape}, but {rows} labels need {(rows, *shape)}")
        if self.masks is not None and len(self.masks) != rows:
            raise ValueError(f"there are {len(self.masks)} masks for {rows} labels")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Array | slice) -> Self:
        """The rows that a slice, an index array or a boolean array selects."""
        columns = {name: getattr(self, name) for name in ("labels", "scores", "boxes", "corners", "crowd")}
        chosen: dict[str, Any] = {name: column[rows] for name, column in columns.items() if column is not None}
        if self.masks is not None:
            chosen["masks"] = [self.masks[row] for row in np.arange(len(self))[rows]]
        return replace(self, **chosen)


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """Says which object of an image is meant."""

    label: str
    points: Array  # N x 2: x and y
    roles: Array  # N: one of the four below

    OFF_OBJECT: ClassVar[int] = 0
    ON_OBJECT: ClassVar[int] = 1
    TOP_LEFT: ClassVar[int] = 2
    BOTTOM_RIGHT: ClassVar[int] = 3


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    """An image, video frame or clip, with its ground truth where there is one."""

    source: Source
    name: str  # for messages and predictions.json: a path relative to the data root or input
    width: int
    height: int
    truth: Annotations = field(default_factory=Annotations)
    # Reads the H x W int16 truth of a per-pixel task: 0 is background, label i is i + 1, or IGNORED.
    index_map: Callable[[], Array] | None = None
    ignored_labels: tuple[int, ...] = ()  # labels that this image was never checked for
    frame: int | None = None  # position in the video that `name` names
    prompts: tuple[Prompt, ...] | None = None
    digest: bytes = b""  # equal for copies of one image; set for labelled data
    timestamp: float | None = None  # of a video file's frame, in seconds from its first
    pixel_digest: bytes = b""  # equal for copies in other file formats too


@dataclass(frozen=True, slots=True, eq=False)
class Prediction:
    """A model's answer for one item."""

    annotations: Annotations = field(default_factory=Annotations)  # sorted by falling score
    index_map: Array | None = None  # H x W: 0 is background, label i is i + 1
    confidence_map: Array | None = None  # H x W: how sure each pixel of `index_map` is
    probabilities: Array | None = None  # one for each label, for whole-image tasks
    anomaly_score: float | None = None
    anomaly_map: Array | None = None
    feature_vector: Array | None = None
    saliency: Array | None = None  # labels x h x w, or 1 x h x w if class-agnostic; spans the whole image
    tallies: Arrays = field(default_factory=dict)  # what `Pipeline.condensed` keeps for scoring
    is_final: bool = False  # read from the entities of a plugin's own `infer`, so no threshold of the model applies
