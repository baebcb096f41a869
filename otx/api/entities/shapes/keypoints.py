"""A box with named points."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.entities.shapes.shape import Move

VISIBLE, HIDDEN = 1.0, 0.25  # the scores of points that a person has labelled
DEFAULT_SIGMA = 0.05


@dataclass(frozen=True)
class Skeleton:
    """The points of a class."""

    names: Sequence[str] = ()
    edges: Sequence[Sequence[str]] = ()  # the pairs that are drawn joined
    mirrored: Mapping[str, str] = field(default_factory=dict)  # what a flip makes of each left or right point
    sigmas: Mapping[str, float] = field(default_factory=dict)  # COCO's tolerances, where the data states them

    @classmethod
    def merge(cls, skeletons: Iterable[Self]) -> Self:
        """All their points, in order of appearance."""
        parts = list({id(part): part for part in skeletons}.values())
        return cls(
            list(dict.fromkeys(name for part in parts for name in part.names)),
            list(dict.fromkeys(tuple(edge) for part in parts for edge in part.edges)),
            {name: other for part in parts for name, other in part.mirrored.items()},
            {name: sigma for part in parts for name, sigma in part.sigmas.items()},
        )


@dataclass(frozen=True)
class Keypoint:
    name: str
    x: float
    y: float
    score: float = VISIBLE  # under 0.5 for a point that is hidden, or that a model doubts


class Keypoints(Rectangle):
    """An object's box, with those of its points that are labelled or predicted."""

    __slots__ = ("points", "skeleton")

    def __init__(
        self, x1: float, y1: float, x2: float, y2: float, points: Iterable[Keypoint], skeleton: Skeleton | None = None
    ) -> None:
        super().__init__(x1, y1, x2, y2)
        self.points, self.skeleton = list(points), skeleton

    def _moved(self, move: Move) -> Self:
        moved = super()._moved(move)
        moved.points = [Keypoint(point.name, *move(point.x, point.y), point.score) for point in self.points]
        return moved

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keypoints) and (self.bounds, self.points) == (other.bounds, other.points)

    __hash__ = Rectangle.__hash__
