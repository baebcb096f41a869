"""What all shapes have in common."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from datetime import UTC, datetime
from enum import IntEnum
from typing import Any, ClassVar, Self

from numpy.typing import NDArray

Array = NDArray[Any]
Bounds = tuple[float, float, float, float]  # x1, y1, x2, y2
Move = Callable[[float, float], tuple[float, float]]


class ShapeType(IntEnum):
    ELLIPSE = 1
    RECTANGLE = 2
    POLYGON = 3


class Shape(ABC):
    """A region of an image. Two shapes are equal when their geometry is."""

    __slots__ = ("modification_date",)
    type: ClassVar[ShapeType]

    def __init__(self, modification_date: datetime | None) -> None:
        self.modification_date = modification_date or datetime.now(UTC)
        x1, y1, x2, y2 = self.bounds
        if not (x1 >= 0 and y1 >= 0 and x2 <= 1 and y2 <= 1):
            # No numbers in the text, so that Python shows it once and not once for each shape.
            warnings.warn("A shape reaches outside the image, whose coordinates run from 0 to 1.", stacklevel=3)

    @property
    @abstractmethod
    def bounds(self) -> Bounds:
        """The upright bounding box."""

    @abstractmethod
    def get_area(self) -> float:
        """The area, as a fraction of the image."""

    @abstractmethod
    def _moved(self, move: Move) -> Self:
        """A copy with each point moved. It is not checked again: a valid shape may well overhang an ROI."""

    def normalize_wrt_roi_shape(self, roi_shape: "Shape") -> Self:
        """This shape, given relative to the ROI, in coordinates of the whole image."""
        x1, y1, x2, y2 = roi_shape.bounds
        return self._moved(lambda x, y: (x * (x2 - x1) + x1, y * (y2 - y1) + y1))

    def denormalize_wrt_roi_shape(self, roi_shape: "Shape") -> Self:
        """This shape, given in coordinates of the whole image, relative to the ROI."""
        x1, y1, x2, y2 = roi_shape.bounds
        return self._moved(lambda x, y: ((x - x1) / (x2 - x1), (y - y1) / (y2 - y1)))

    def pixel_bounds(self, width: int, height: int) -> tuple[int, int, int, int]:
        """The part of the bounding box that lies in an image of this size, rounded to pixels."""
        x1, y1, x2, y2 = (min(max(float(edge), 0.0), 1.0) for edge in self.bounds)
        return round(x1 * width), round(y1 * height), round(x2 * width), round(y2 * height)

    def crop_numpy_array(self, data: Array) -> Array:
        x1, y1, x2, y2 = self.pixel_bounds(width=data.shape[1], height=data.shape[0])
        return data[y1:y2, x1:x2]

    @property
    def center(self) -> tuple[float, float]:
        x1, y1, x2, y2 = self.bounds
        return (x1 + x2) / 2, (y1 + y2) / 2

    @abstractmethod
    def contains_center(self, other: "Shape") -> bool:
        """Whether the other shape's centre of mass lies inside this one."""


class BoxedShape(Shape):
    """A shape that its bounding box defines."""

    __slots__ = ("x1", "x2", "y1", "y2")

    def __init__(self, x1: float, y1: float, x2: float, y2: float, modification_date: datetime | None = None) -> None:
        self.x1, self.y1, self.x2, self.y2 = x1, y1, x2, y2
        if not (x2 > x1 and y2 > y1):
            raise ValueError(f"{self} has no area: x2 must exceed x1, and y2 must exceed y1.")
        super().__init__(modification_date)

    @property
    def bounds(self) -> Bounds:
        return self.x1, self.y1, self.x2, self.y2

    @property
    def width(self) -> float:
        return self.x2 - self.x1

    @property
    def height(self) -> float:
        return self.y2 - self.y1

    def _moved(self, move: Move) -> Self:
        moved = copy(self)
        (moved.x1, moved.y1), (moved.x2, moved.y2) = move(self.x1, self.y1), move(self.x2, self.y2)
        return moved

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoxedShape) and self.type == other.type and self.bounds == other.bounds

    def __hash__(self) -> int:
        return hash(self.bounds)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(x1={self.x1}, y1={self.y1}, x2={self.x2}, y2={self.y2})"


ShapeEntity = Shape
