"""An upright box."""

from typing import Self

from otx.api.entities.shapes.shape import BoxedShape, Shape, ShapeType


class Rectangle(BoxedShape):
    """A box from its top left corner to its bottom right one."""

    __slots__ = ()
    type = ShapeType.RECTANGLE

    @classmethod
    def generate_full_box(cls) -> Self:
        """The whole image, which is the shape of a whole-image label."""
        return cls(0.0, 0.0, 1.0, 1.0)

    @staticmethod
    def is_full_box(rectangle: Shape) -> bool:
        return isinstance(rectangle, Rectangle) and rectangle.bounds == (0, 0, 1, 1)

    def get_area(self) -> float:
        return self.width * self.height

    def contains_center(self, other: Shape) -> bool:
        x, y = other.center
        return self.x1 < x < self.x2 and self.y1 < y < self.y2

    def clip_to_visible_region(self) -> "Rectangle":
        x1, y1, x2, y2 = (min(max(edge, 0.0), 1.0) for edge in self.bounds)
        return Rectangle(x1, y1, x2, y2, self.modification_date)
