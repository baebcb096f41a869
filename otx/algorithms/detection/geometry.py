"""How the head's numbers stand for upright and rotated boxes, and how close two boxes are."""

import torch
from torch import Tensor

_CELLS_ACROSS = 4.0  # the side of the box that a code of zeros stands for
_LARGEST_LOG = 5.0
_TINY = 1e-6
# NPUs compute in float16, which holds 6e-5 to 65,504. In this unit of length, the area of every box lies between them.
_PIXELS_IN_A_UNIT, LEAST_FLOAT16 = 128, 6.2e-5
_FURTHEST = 4  # in lengths of the longer of two rectangles; beyond that, they do not overlap


class Upright:
    """Shapes are x1, y1, x2, y2."""

    code_size = 4
    target_key = "boxes"  # of the examples' true shapes

    def shapes(self, codes: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
        """What the cells at `centres` predict."""
        sides = _sides(codes[..., 2:], strides)
        middle = centres + codes[..., :2] * sides / 2  # in units of the box, so that all sizes learn at one pace
        return torch.cat([middle - sides / 2, middle + sides / 2], dim=-1)

    def local(self, points: Tensor, shapes: Tensor) -> Tensor:
        """Points in the frame of a shape: its centre is at 0, and its edges are at -1 and 1."""
        return (2 * points - shapes[..., :2] - shapes[..., 2:]) / (shapes[..., 2:] - shapes[..., :2])

    def iou(self, first: Tensor, second: Tensor) -> Tensor:
        first, second = first / _PIXELS_IN_A_UNIT, second / _PIXELS_IN_A_UNIT
        shared = _area(first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:]))
        return shared / (_area(*first.chunk(2, -1)) + _area(*second.chunk(2, -1)) - shared).clamp(min=LEAST_FLOAT16)

    def loss(self, codes: Tensor, shapes: Tensor, wanted: Tensor) -> Tensor:
        """Distance-IoU, which still pulls on a box that misses its object."""
        hull = shapes[..., 2:].maximum(wanted[..., 2:]) - shapes[..., :2].minimum(wanted[..., :2])
        apart = (shapes[..., :2] + shapes[..., 2:] - wanted[..., :2] - wanted[..., 2:]) / 2
        return 1 - self.iou(shapes, wanted) + apart.square().sum(-1) / hull.square().sum(-1)


class Rotated:
    """Shapes are centre x and y, two sides, and the angle of the first side.

    A rectangle is the same after half a turn, and a square after a quarter, so a regressed angle would jump. The code
    holds two vectors that do not: the log of the side ratio at twice the angle, and a unit vector at four times it.
    """

    code_size = 7
    target_key = "rectangles"

    def shapes(self, codes: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
        offset, size, (cos2, sin2, cos4, sin4) = codes[..., :2], codes[..., 2:3], codes[..., 3:].split(1, dim=-1)
        # Squaring the first vector doubles its angle. It outweighs the second on long objects, where it is the surer.
        angle = torch.atan2(sin4 + 2 * cos2 * sin2, cos4 + cos2 * cos2 - sin2 * sin2 + _TINY).detach() / 4
        stretch = cos2 * torch.cos(2 * angle) + sin2 * torch.sin(2 * angle)
        sides = _sides(torch.cat([size + stretch / 2, size - stretch / 2], dim=-1), strides)
        return torch.cat([centres + offset * _sides(size, strides) / 2, sides, angle], dim=-1)

    def local(self, points: Tensor, shapes: Tensor) -> Tensor:
        x, y = (points - shapes[..., :2]).unbind(-1)
        cos, sin = shapes[..., 4].cos(), shapes[..., 4].sin()
        return 2 * torch.stack([x * cos + y * sin, y * cos - x * sin], dim=-1) / (shapes[..., 2:4] + _TINY)

    def iou(self, first: Tensor, second: Tensor) -> Tensor:
        """One minus the Hellinger distance between the Gaussians that have the rectangles' moments (ProbIoU)."""
        # Fourth powers of pixels would overflow float16, so each pair is measured by its longest side.
        unit = first[..., 2:4].amax(-1).maximum(second[..., 2:4].amax(-1))[..., None].detach()
        x, y = ((first[..., :2] - second[..., :2]) / unit).clamp(-_FURTHEST, _FURTHEST).unbind(-1)
        own, other = first[..., 2:4] / unit, second[..., 2:4] / unit
        xx, yy, xy = map(torch.add, _moments(own, first[..., 4]), _moments(other, second[..., 4]))
        spread = (xx * yy - xy * xy).clamp(min=LEAST_FLOAT16)
        areas = own[..., 0] * own[..., 1] * other[..., 0] * other[..., 1]
        apart = 3 * (yy * x * x + xx * y * y - 2 * xy * x * y).clamp(min=0) / spread
        likeness = torch.exp(-apart) * torch.sqrt(4 * areas / spread + _TINY**2)
        return 1 - torch.sqrt((1 - likeness).clamp(_TINY, 1.0))  # the ONNX exporter needs bounds of one type

    def loss(self, codes: Tensor, shapes: Tensor, wanted: Tensor) -> Tensor:
        width, height, angle = wanted[..., 2:].split(1, dim=-1)
        stretch = torch.log((width + _TINY) / (height + _TINY)).clamp(max=_LARGEST_LOG)
        elongation = codes[..., 3:5] - stretch * torch.cat([(2 * angle).cos(), (2 * angle).sin()], dim=-1)
        direction = codes[..., 5:] - torch.cat([(4 * angle).cos(), (4 * angle).sin()], dim=-1)
        return 1 - self.iou(shapes, wanted) + 0.25 * elongation.abs().sum(-1) + 0.05 * direction.square().sum(-1)

    def bounds(self, shapes: Tensor) -> Tensor:
        """The upright box around each rectangle."""
        cos, sin = shapes[..., 4:].cos().abs(), shapes[..., 4:].sin().abs()
        width, height = shapes[..., 2:3], shapes[..., 3:4]
        half = torch.cat([width * cos + height * sin, width * sin + height * cos], dim=-1) / 2
        return torch.cat([shapes[..., :2] - half, shapes[..., :2] + half], dim=-1)


Geometry = Upright | Rotated


def box_grid(boxes: Tensor, rows: int, columns: int | None = None) -> Tensor:
    """The centres of the cells that span each box, as ... x rows x columns x 2. The default grid is square."""
    steps = [(torch.arange(count, device=boxes.device) + 0.5) / count for count in (columns or rows, rows)]
    unit = torch.stack(torch.meshgrid(*steps, indexing="xy"), dim=-1)
    start, end = boxes[..., None, None, :2], boxes[..., None, None, 2:]
    return start + unit * (end - start)


def _sides(logs: Tensor, strides: Tensor) -> Tensor:
    return logs.clamp(-_LARGEST_LOG, _LARGEST_LOG).exp() * strides * _CELLS_ACROSS


def _area(start: Tensor, end: Tensor) -> Tensor:
    sides = (end - start).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def _moments(sides: Tensor, angle: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Twelve times a rectangle's covariance: xx, yy and xy."""
    along, across, cos, sin = sides[..., 0].square(), sides[..., 1].square(), angle.cos(), angle.sin()
    return along * cos * cos + across * sin * sin, along * sin * sin + across * cos * cos, (along - across) * cos * sin
