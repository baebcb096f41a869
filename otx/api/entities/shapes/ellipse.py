"""An upright ellipse."""

import math

from otx.api.entities.shapes.shape import BoxedShape, Shape, ShapeType


class Ellipse(BoxedShape):
    """The ellipse that fills a box."""

    __slots__ = ()
    type = ShapeType.ELLIPSE

    @property
    def x_center(self) -> float:
        return self.center[0]

    @property
    def y_center(self) -> float:
        return self.center[1]

    def get_area(self) -> float:
        return math.pi * self.width * self.height / 4

    def contains_center(self, other: Shape) -> bool:
        x, y = other.center
        return math.hypot((x - self.x_center) / self.width, (y - self.y_center) / self.height) < 0.5

    def get_evenly_distributed_ellipse_coordinates(self, number_of_coordinates: int = 50) -> list[tuple[float, float]]:
        """Points on the outline, at equal angles."""
        angles = (math.tau * step / number_of_coordinates for step in range(number_of_coordinates))
        return [
            (self.x1 + self.width * (1 + math.cos(angle)) / 2, self.y1 + self.height * (1 + math.sin(angle)) / 2)
            for angle in angles
        ]
