"""A closed outline."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from otx.api.entities.shapes.shape import Bounds, Move, Shape, ShapeType


@dataclass(slots=True, unsafe_hash=True)
class Point:
    x: float
    y: float


class Polygon(Shape):
    """Points in order; the last is joined to the first."""

    __slots__ = ("points",)
    type = ShapeType.POLYGON

    def __init__(self, points: Iterable[Point], modification_date: datetime | None = None) -> None:
        self.points = list(points)
        if not self.points:
            raise ValueError("A polygon needs at least one point.")
        super().__init__(modification_date)

    @property
    def min_x(self) -> float:
        return min(point.x for point in self.points)

    @property
    def max_x(self) -> float:
        return max(point.x for point in self.points)

    @property
    def min_y(self) -> float:
        return min(point.y for point in self.points)

    @property
    def max_y(self) -> float:
        return max(point.y for point in self.points)

    @property
    def bounds(self) -> Bounds:
        xs, ys = [point.x for point in self.points], [point.y for point in self.points]
        return min(xs), min(ys), max(xs), max(ys)

    @property
    def center(self) -> tuple[float, float]:
        edges = [(a, b, a.x * b.y - b.x * a.y) for a, b in self._edges()]
        weight = 3 * sum(cross for _, _, cross in edges)
        if abs(weight) < 1e-12:
            return super().center
        return (
            sum((a.x + b.x) * cross for a, b, cross in edges) / weight,
            sum((a.y + b.y) * cross for a, b, cross in edges) / weight,
        )

    def get_area(self) -> float:
        return abs(sum(a.x * b.y - b.x * a.y for a, b in self._edges())) / 2

    def contains_center(self, other: Shape) -> bool:
        x, y = other.center
        level = ((a, b) for a, b in self._edges() if (a.y > y) != (b.y > y))
        return sum(x < a.x + (y - a.y) * (b.x - a.x) / (b.y - a.y) for a, b in level) % 2 == 1

    def _edges(self) -> Iterator[tuple[Point, Point]]:
        return zip(self.points, self.points[1:] + self.points[:1], strict=True)

    def _moved(self, move: Move) -> Self:
        moved = copy(self)
        moved.points = [Point(*move(point.x, point.y)) for point in self.points]
        return moved

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polygon) and self.points == other.points

    def __hash__(self) -> int:
        return hash(tuple(self.points))

    def __repr__(self) -> str:
        return f"Polygon({len(self.points)} points within {self.bounds})"
