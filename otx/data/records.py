"""What a format reader hands to the shared checks: the annotations as the files state them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.checks.problems import Findings
from otx.runtime import kinds
from otx.runtime.kinds import Shape
from otx.runtime.media.video import Clip

NORMAL, ANOMALOUS = "Normal", "Anomalous"
IGNORE_LABEL = "__ignore__"  # of a region in which no class is learned or scored
UNNAMED_CLASS = "object"


class Kind(Enum):
    """The annotations that a task learns from."""

    LABELS = "labels"
    BOXES = kinds.BOXES
    ROTATED = kinds.ROTATED_BOXES
    INSTANCES = kinds.MASKS
    KEYPOINTS = kinds.POSES
    PIXELS = "pixels"
    ANOMALY = "anomaly"
    CLIP_LABELS = "labels of clips"
    CLIP_BOXES = "boxes on clips"

    @property
    def geometry(self) -> kinds.Boxes:
        """How its shapes are read. Those of a kind without objects are regions."""
        return self.value if isinstance(self.value, kinds.Boxes) else kinds.MASKS

    @property
    def has_background(self) -> bool:
        return self is Kind.PIXELS


TASK_KINDS = {
    TaskType.CLASSIFICATION: Kind.LABELS,
    TaskType.DETECTION: Kind.BOXES,
    TaskType.ROTATED_DETECTION: Kind.ROTATED,
    TaskType.INSTANCE_SEGMENTATION: Kind.INSTANCES,
    TaskType.KEYPOINT_DETECTION: Kind.KEYPOINTS,
    TaskType.VISUAL_PROMPTING: Kind.INSTANCES,
    TaskType.SEGMENTATION: Kind.PIXELS,
    TaskType.ANOMALY_CLASSIFICATION: Kind.ANOMALY,
    TaskType.ANOMALY_DETECTION: Kind.ANOMALY,
    TaskType.ANOMALY_SEGMENTATION: Kind.ANOMALY,
    TaskType.ACTION_CLASSIFICATION: Kind.CLIP_LABELS,
    TaskType.ACTION_DETECTION: Kind.CLIP_BOXES,
}
CLIP_KINDS = {Kind.CLIP_LABELS: Kind.LABELS, Kind.CLIP_BOXES: Kind.BOXES}
WHOLE_IMAGE_KINDS = frozenset({Kind.LABELS, Kind.ANOMALY})
OBJECT_KINDS = frozenset(map(Kind, kinds.OBJECT_KINDS))
SHAPE_KINDS = OBJECT_KINDS | {Kind.PIXELS}


def kind_of(task: TaskType) -> Kind:
    if task not in TASK_KINDS:
        raise InputError(f"There is no dataset reader for {task}. Choose from {', '.join(map(str, TASK_KINDS))}.")
    return TASK_KINDS[task]


def annotation_kind(task: TaskType) -> Kind:
    """The kind, whether the annotations lie on images or on clips."""
    return CLIP_KINDS.get(kind_of(task), kind_of(task))


@dataclass(frozen=True, eq=False)
class Legend:
    """The class names of a mask's values."""

    indices: Mapping[int, str] = field(default_factory=dict)
    colours: Mapping[int, str] = field(default_factory=dict)  # by 0xRRGGBB
    instances_per_class: int = 0  # if set, a value at or above it is index * this + instance


@dataclass(slots=True)
class Sample:
    """One image and its annotations."""

    image: Path
    origin: Path  # the file to name when the annotations are wrong
    size: tuple[int, int] | None = None  # height and width, if the annotations state them
    tags: list[str] = field(default_factory=list)  # whole-image labels
    shapes: list[Shape] = field(default_factory=list)
    fractional: bool = False  # coordinates run from 0 to 1
    mask: Path | None = None
    further_masks: Sequence[Path] = ()  # of an image whose defects have a mask each
    legend: Legend | None = None
    clip: Clip | None = None  # `image` is then its video file or folder of frames
    is_presumed_good: bool = False  # nothing says whether it is


@dataclass
class Contents:
    samples: Iterable[Sample]
    labels: Sequence[str] = ()  # as declared; names that are only used follow in sorted order
    groups: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the labels of a group exclude one another
    parents: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    """One subset of a dataset, found but not yet read."""

    path: Path
    subset: str | None  # "train", "val" or "test"; None if the dataset does not say
    read: Callable[[Findings, TaskType | None], Contents]
    task: TaskType | None = None  # what it is for by default; None if only its contents can tell


@dataclass(frozen=True)
class Format:
    name: str
    kinds: frozenset[Kind]
    find: Callable[[Path, Kind | None], list[Part]]  # looks at one folder, cheaply; empty if it is not of this format
    is_loose: bool = False  # a folder of several datasets could pass for it
    companions: str = ""  # a pattern for the paths of files that say nothing beyond those that are read


@dataclass(frozen=True)
class Dataset:
    root: Path
    format: Format
    parts: list[Part]
    given: Path | None = None  # the folder whose files must be accounted for; None if annotation files were named
    absent: Sequence[Part] = ()  # subsets that are empty or have no labels

    def subset(self, name: str | None) -> list[Part]:
        return [part for part in self.parts if part.subset == name]

    @property
    def subsets(self) -> set[str | None]:
        return {part.subset for part in self.parts}
