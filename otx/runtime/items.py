"""What every task computes on: images, and their annotations as parallel arrays."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain, compress
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from otx.api.entities.shapes.keypoints import Skeleton

Array = NDArray[Any]
Arrays = dict[str, Array]
Rle = dict[str, Any]  # compressed COCO RLE: {"size": [height, width], "counts": str}

IGNORED = -1  # the value, in an index map, of a pixel that is neither learned nor scored


class Source(Protocol):
    """Where pixels come from. Hashable, so that it can key a cache, and picklable unless it wraps a host's object."""

    def read(self) -> Array:
        """Upright RGB, H x W x 3: uint8, or uint16 or float32 for deep images."""


@dataclass(frozen=True, slots=True, eq=False)
class Pose:
    """One object's keypoints. They carry their names, so objects of any classes and files can share a column."""

    skeleton: Skeleton = field(default_factory=Skeleton)
    points: Array = field(default_factory=lambda: np.zeros((0, 3)))  # x, y and a score; zeros if unlabelled
    area: float | None = None  # by which OKS measures, where the file states one. Default: that of the box
    listed: Sequence[str] = ()  # what predictions.json lists, which may include the points of other classes

    @property
    def is_labelled(self) -> Array:
        return self.points[:, 2] > 0

    @property
    def labelled_names(self) -> list[str]:
        return list(compress(self.skeleton.names, self.is_labelled))

    def select(self, names: Sequence[str]) -> Array:
        """The points of these names, with zeros for those that it lacks."""
        if names == self.skeleton.names:
            return self.points
        rows = {name: row for row, name in enumerate(self.skeleton.names)}
        return np.vstack([self.points, np.zeros(3)])[[rows.get(name, -1) for name in names]]

    def __repr__(self) -> str:
        return f"Pose({self.skeleton}, {self.points.tolist()}, {self.area})"


@dataclass(frozen=True, slots=True, eq=False)
class Annotations:
    """One row for each whole-image label or object, in pixels of the upright image.

    To add a column, add a field. Checking, slicing and joining go over all of them.
    """

    labels: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # positions in the list of label names
    scores: Array | None = field(default=None, metadata={"row": ()})
    boxes: Array | None = field(default=None, metadata={"row": (4,)})  # x1, y1, x2, y2; None for whole-image labels
    corners: Array | None = field(default=None, metadata={"row": (4, 2)})  # of rotated boxes
    masks: list[Rle] | None = None  # each of the image's size
    # True for a region of many objects, which is neither learned nor counted as missed.
    crowd: Array | None = field(default=None, metadata={"row": ()})
    keypoints: list[Pose] | None = None

    def __post_init__(self) -> None:
        rows = len(self.labels)
        for name, column in self.columns().items():
            if (row := ROW_SHAPES[name]) is not None and (shape := np.asarray(column).shape) != (rows, *row):
                raise ValueError(f"{name} has shape {shape}, but {rows} labels need {(rows, *row)}")
            if len(column) != rows:
                raise ValueError(f"there are {len(column)} {name} for {rows} labels")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Array | slice) -> Self:
        """The rows that a slice, an index array or a boolean array selects."""
        chosen: dict[str, Any] = {
            name: [column[row] for row in np.arange(len(self))[rows]] if isinstance(column, list) else column[rows]
            for name, column in self.columns().items()
        }
        return type(self)(**chosen)

    @property
    def is_crowd(self) -> Array:
        return np.zeros(len(self), bool) if self.crowd is None else self.crowd

    def without_crowds(self) -> Self:
        return self if self.crowd is None else self[~self.crowd]

    def columns(self) -> dict[str, Array | list[Rle] | list[Pose]]:
        """The fields that are set, by name."""
        return {name: column for name in ROW_SHAPES if (column := getattr(self, name)) is not None}

    def fingerprint(self, names: Iterable[str]) -> bytes:
        """The bytes of these columns, as far as they are set."""
        chosen = (column for name in names if (column := getattr(self, name)) is not None)
        return b"".join(repr(column).encode() if isinstance(column, list) else column.tobytes() for column in chosen)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The rows of all parts, with the columns of the first."""
        joined: dict[str, Any] = {}
        for name, first in parts[0].columns().items():
            columns = [getattr(part, name) for part in parts]
            joined[name] = list(chain(*columns)) if isinstance(first, list) else np.concatenate(columns)
        return cls(**joined)


ROW_SHAPES = {column.name: column.metadata.get("row") for column in fields(Annotations)}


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
    novelty: float | None = None  # from 0 to 1; above 0.5 the image is unlike those that the model learned
    embedding: Array | None = None  # what the novelty is judged on, for as long as the pipeline cannot judge it
    saliency: Array | None = None  # labels x h x w, or 1 x h x w if class-agnostic; spans the whole image
    tallies: Arrays = field(default_factory=dict)  # what `Evaluator.condense` keeps for scoring
    is_final: bool = False  # read from the entities of a plugin's own `infer`, so no threshold of the model applies


def name_of(item: Item) -> str:
    return item.name if item.frame is None else f"{item.name}, frame {item.frame}"
