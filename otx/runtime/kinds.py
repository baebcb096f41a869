"""Upright boxes, rotated boxes, masks and keypoints. A kind is a column of `Annotations` and a class here."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from otx.api.entities.label import LabelEntity
from otx.api.entities.shapes.ellipse import Ellipse
from otx.api.entities.shapes.keypoints import Keypoint, Keypoints, Skeleton
from otx.api.entities.shapes.polygon import Point, Polygon
from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.entities.shapes.shape import Shape as ShapeEntity
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import box_outline, ellipse_outline
from otx.runtime.items import ROW_SHAPES, Annotations, Array, Pose, Rle

Entry = Mapping[str, Any]  # an annotation of predictions.json
Colour = tuple[int, int, int]

_OPACITY = 0.45
_INSET = 0.001  # keeps a point inside its pixel


class Shape(NamedTuple):
    """One object, by whichever of its box, outlines and mask a file or an entity gives."""

    label: str
    box: Sequence[float] | None = None  # x1, y1, x2, y2
    polygons: Sequence[Any] = ()  # the parts, each N x 2 or flat
    mask: Rle | None = None
    crowd: bool = False  # or marked as difficult: neither learned nor scored
    rotated: bool = False  # the polygon is a rotated box
    pose: Pose | None = None

    @property
    def is_outlined(self) -> bool:
        return self.mask is not None or len(self.polygons) > 0

    def points(self) -> Array:
        """N x 2 points along its edge."""
        if self.mask is not None:  # an outline runs through pixels, each of which reaches one further
            return (np.concatenate(masks.outlines(self.mask))[:, None] + box_outline((0, 0, 1, 1))).reshape(-1, 2)
        if len(self.polygons):
            return np.concatenate([np.reshape(part, (-1, 2)) for part in self.polygons])
        return box_outline(self.box or (0, 0, 0, 0))


class Row(NamedTuple):
    """One checked object."""

    box: Sequence[float] | Array
    identity: Hashable  # equal for an object that is listed twice
    value: object  # in the kind's column


class Pen(NamedTuple):
    """Dots, lines and tinted regions on a scaled picture."""

    pixels: Array
    zoom: Array  # from the image to the picture, along x and y
    colour: Colour
    stroke: int

    def locate(self, points: Array) -> Array:
        """The picture's pixels for N x 2 points of the image."""
        return np.rint(points * self.zoom).clip(None, np.subtract(self.pixels.shape[1::-1], 1)).astype(np.int32)

    def dot(self, point: Array, is_solid: bool) -> None:
        centre = self.locate(point).tolist()
        cv2.circle(self.pixels, centre, self.stroke + 2, self.colour, cv2.FILLED if is_solid else 1, cv2.LINE_AA)

    def trace(self, points: Array) -> None:
        cv2.polylines(self.pixels, [self.locate(points)], True, self.colour, self.stroke, cv2.LINE_AA)

    def fill(self, inside: Array, left: int = 0, top: int = 0) -> None:
        """Tint and outline the true pixels of a mask that lies at (left, top) in the picture."""
        window = self.pixels[top : top + inside.shape[0], left : left + inside.shape[1]]
        tint = np.column_stack([np.eye(3) * (1 - _OPACITY), np.multiply(self.colour, _OPACITY)])
        tinted: Array = cv2.transform(window, tint)
        borders, _ = cv2.findContours(inside.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(tinted, borders, -1, self.colour, self.stroke)
        np.copyto(window, tinted, where=inside[..., None])


class MaskPolygon(Polygon):
    """An outline, with bridges to its holes and other parts, that also knows the exact pixels within its bounds."""

    __slots__ = ("window",)

    def __init__(self, window: Array, left: int, top: int, height: int, width: int) -> None:
        """`window` is a mask cut tightly to its pixels, at (left, top) in an image of height x width."""
        points = (_trace_mask(window) + np.array([left, top])) / (width, height)
        super().__init__(Point(x, y) for x, y in points.tolist())
        self.window = masks.encode(window)

    @classmethod
    def of(cls, mask: Rle) -> Self | None:
        """None for an empty mask."""
        window, left, top = masks.crop(mask)
        return cls(window, left, top, *mask["size"]) if window.size else None

    def pixels(self, height: int, width: int) -> tuple[Array, int, int]:
        """The window in an image of this size, with its left and top."""
        x1, y1, x2, y2 = (round(edge * side) for edge, side in zip(self.bounds, (width, height) * 2, strict=True))
        window, size = masks.decode(self.window), (max(x2 - x1, 1), max(y2 - y1, 1))
        return cv2.resize(window.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT), x1, y1


class IgnoredRegion(MaskPolygon):
    """Pixels that are neither learned nor scored. Its annotation has no label, so the entity metrics pass it by."""

    crowd_of: LabelEntity | None = None


class RoiView:
    """The ROI of an entity, in pixels of its image."""

    def __init__(self, roi: ShapeEntity, height: int, width: int) -> None:
        self.image_size = height, width
        self.bounds = self.left, self.top, right, bottom = roi.pixel_bounds(width, height)
        self.size = bottom - self.top, right - self.left

    def outline(self, shape: ShapeEntity) -> Array:
        if isinstance(shape, Polygon):
            points = np.array([(point.x, point.y) for point in shape.points])
        else:
            points = (ellipse_outline if isinstance(shape, Ellipse) else box_outline)(shape.bounds)
        return self.locate(points)

    def locate(self, points: Array) -> Array:
        return points * self.image_size[::-1] - (self.left, self.top)

    def mask(self, shape: ShapeEntity) -> Rle:
        """Exact where the shape carries its mask; otherwise painted as the Dice metric paints it, outline included."""
        if isinstance(shape, MaskPolygon):
            window, left, top = shape.pixels(*self.image_size)
            return masks.encode_window(window, left - self.left, top - self.top, *self.size)
        points = np.floor(self.outline(shape)).astype(np.int32)
        low = points.min(axis=0).clip(0, self.size[::-1])
        columns, rows = (points.max(axis=0).clip(0, self.size[::-1]) - low + 1).tolist()
        window = cv2.drawContours(np.zeros((rows, columns), np.uint8), [(points - low).astype(np.int32)], 0, (1,), -1)
        return masks.encode_window(window, int(low[0]), int(low[1]), *self.size)


class Boxes:
    """Upright boxes, which every object has. Each subclass adds a column."""

    column, key = "boxes", "bbox"  # in `Annotations`, and in predictions.json
    needs_outline = False  # whether an object that has only a box is ignored
    prefers_box = True  # to the extent of the outline, where a file gives both
    is_clipped = True  # to the image
    when_empty = "empty box", "has no area"

    def check(self, shape: Shape, box: Sequence[float], size: tuple[int, int]) -> Row | None:
        """One object, from a shape whose visible part is `box`. None if nothing is left of it."""
        return Row(box, tuple(box), box)

    def find_fault(self, shape: Shape, box: Sequence[float]) -> tuple[str, str] | None:
        """The kind and the cause of a problem that leaves the object usable."""
        return None

    def is_scored(self, objects: Annotations) -> Array:
        """Which true objects count. Finding one of the others is neither right nor wrong."""
        return ~objects.is_crowd

    def to_column(self, values: Sequence[Any]) -> Any:
        row = ROW_SHAPES[self.column]
        return list(values) if row is None else np.array(values, np.float32).reshape(-1, *row)

    def to_records(self, objects: Annotations) -> Sequence[object]:
        """Each object's value for `key`."""
        boxes = np.array(objects.boxes, float)
        return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).round(2).tolist()

    def outline(self, entry: Entry) -> Array:
        x, y, width, height = entry["bbox"]
        return box_outline((x, y, x + width, y + height))

    def draw(self, pen: Pen, entry: Entry) -> None:
        pen.trace(self.outline(entry))

    def to_entity(self, objects: Annotations, row: int, height: int, width: int) -> ShapeEntity | None:
        assert objects.boxes is not None
        x1, y1, x2, y2 = (objects.boxes[row] / (width, height, width, height)).clip(0, 1).tolist()
        return Rectangle(x1, y1, x2, y2) if x2 > x1 and y2 > y1 else None

    def from_entity(self, shape: ShapeEntity, view: RoiView) -> object:
        """The value in `column` of a predicted shape, which no check drops or clips."""
        outline = view.outline(shape)
        return [*outline.min(axis=0), *outline.max(axis=0)]


class RotatedBoxes(Boxes):
    column, key = "corners", "polygon"
    prefers_box = False
    is_clipped = False  # clipping would bend a rotated box, so its corners stay

    def check(self, shape: Shape, box: Sequence[float], size: tuple[int, int]) -> Row | None:
        corners = rotated_box(shape.points())
        box = np.clip([corners.min(axis=0), corners.max(axis=0)], 0, size[::-1]).ravel()
        return Row(box, corners.tobytes(), corners) if cv2.contourArea(corners.astype(np.float32)) > 0 else None

    def to_records(self, objects: Annotations) -> Sequence[object]:
        return np.array(objects.corners, float).round(2).tolist()

    def outline(self, entry: Entry) -> Array:
        return np.array(entry["polygon"])

    def to_entity(self, objects: Annotations, row: int, height: int, width: int) -> Polygon:
        assert objects.corners is not None
        polygon = Polygon([Point(0, 0)])  # corners may rightly lie outside the image, of which the constructor warns
        polygon.points = [Point(x / width, y / height) for x, y in objects.corners[row].tolist()]
        return polygon

    def from_entity(self, shape: ShapeEntity, view: RoiView) -> Array:
        return rotated_box(view.outline(shape))


class Masks(Boxes):
    column, key = "masks", "segmentation"
    needs_outline = True
    prefers_box = False
    when_empty = "empty mask", "covers no pixel"

    def check(self, shape: Shape, box: Sequence[float], size: tuple[int, int]) -> Row | None:
        reach = 4 * max(size)  # drawing takes memory in proportion to the outline's length
        polygons = shape.polygons or [box_outline(box)]
        mask = shape.mask or masks.from_polygons([np.clip(part, -reach, reach) for part in polygons], *size)
        extent = masks.box(mask)
        return Row(extent, mask["counts"], mask) if extent[2] > extent[0] else None

    def to_records(self, objects: Annotations) -> Sequence[object]:
        return objects.masks or []

    def draw(self, pen: Pen, entry: Entry) -> None:
        box = masks.box(entry["segmentation"]).astype(int)
        (x1, y1), (x2, y2) = np.rint(box.reshape(2, 2) * pen.zoom).astype(int).tolist()
        if x2 > x1 and y2 > y1:
            inside = masks.decode_window(entry["segmentation"], *box.tolist()).view(np.uint8)
            pen.fill(cv2.resize(inside, (x2 - x1, y2 - y1), interpolation=cv2.INTER_NEAREST).view(bool), x1, y1)

    def to_entity(self, objects: Annotations, row: int, height: int, width: int) -> MaskPolygon | None:
        assert objects.masks is not None
        return MaskPolygon.of(objects.masks[row])

    def from_entity(self, shape: ShapeEntity, view: RoiView) -> Rle:
        return view.mask(shape)


class PointList(list[list[float]]):
    """An object's `keypoints` in predictions.json. For drawing and for writers, it keeps the points' names."""

    pose: Pose


class Poses(Boxes):
    column = key = "keypoints"

    def check(self, shape: Shape, box: Sequence[float], size: tuple[int, int]) -> Row | None:
        pose = shape.pose or Pose()
        return Row(box, (*box, pose.points.tobytes()), pose)

    def find_fault(self, shape: Shape, box: Sequence[float]) -> tuple[str, str] | None:
        if not (shape.pose and shape.pose.is_labelled.any()):
            return None if shape.crowd else ("object without keypoints", "has no keypoint; only its box is learned")
        points, reach = shape.pose.points[shape.pose.is_labelled, :2], max(box[2] - box[0], box[3] - box[1]) / 2
        if (np.abs(points - points.clip(box[:2], box[2:])) > reach).any():
            return "keypoint far from its box", "has a keypoint far outside it. Check the units and the order"
        return None

    def is_scored(self, objects: Annotations) -> Array:
        return ~objects.is_crowd & np.array([pose.is_labelled.any() for pose in objects.keypoints or ()], bool)

    def to_records(self, objects: Annotations) -> Sequence[object]:
        records = []
        for pose in objects.keypoints or ():
            points = pose.select(pose.listed or pose.skeleton.names).astype(float)
            records.append(PointList(np.hstack([points[:, :2].round(2), points[:, 2:].round(6)]).tolist()))
            records[-1].pose = pose
        return records

    def draw(self, pen: Pen, entry: Entry) -> None:
        """A point that is hidden or doubtful is a ring."""
        super().draw(pen._replace(stroke=1), entry)
        pose = entry["keypoints"].pose
        for ends in (pose.select(edge) for edge in pose.skeleton.edges):
            if ends[:, 2].all():
                pen.trace(ends[:, :2])
        for point in pose.points[pose.is_labelled]:
            pen.dot(point[:2], is_solid=point[2] >= 0.5)

    def to_entity(self, objects: Annotations, row: int, height: int, width: int) -> Keypoints | None:
        assert objects.keypoints is not None
        pose, box = objects.keypoints[row], super().to_entity(objects, row, height, width)
        values = (pose.points[pose.is_labelled] / (width, height, 1)).tolist()
        points = [Keypoint(name, *point) for name, point in zip(pose.labelled_names, values, strict=True)]
        return Keypoints(*box.bounds, points, pose.skeleton) if box else None

    def from_entity(self, shape: ShapeEntity, view: RoiView) -> Pose:
        if not isinstance(shape, Keypoints):
            return Pose()
        values = np.reshape([(point.x, point.y, point.score) for point in shape.points], (-1, 3))
        own = Skeleton([point.name for point in shape.points])
        pose = Pose(own, np.column_stack([view.locate(values[:, :2]), values[:, 2]]))
        skeleton = Skeleton.merge([shape.skeleton or own, own])
        return Pose(skeleton, pose.select(skeleton.names))


def _trace_mask(window: Array) -> Array:
    height, width = window.shape
    if min(height, width) == 1:
        return box_outline((_INSET, _INSET, width - _INSET, height - _INSET))
    found, _ = cv2.findContours(np.ascontiguousarray(window).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    main, *others = sorted((contour[:, 0] for contour in found), key=cv2.contourArea, reverse=True)
    detours = sorted(
        ((int(np.square(main - other[0], dtype=np.int64).sum(axis=1).argmin()), other) for other in others),
        key=lambda detour: detour[0],
    )
    pieces, done = [], 0
    for start, other in detours:
        pieces += [main[done : start + 1], other, other[:1]]
        done = start
    points = np.concatenate([*pieces, main[done:]])
    # Each point stays in its own pixel, as painting needs, while the bounds grow to the outer edges of the pixels.
    return points + _INSET + points * (1 - 2 * _INSET) / (width - 1, height - 1)


def rotated_box(points: Array) -> Array:
    """The smallest rectangle around points: clockwise on the screen, from the corner with the least x + y."""
    points = points[np.lexsort(points.T)].astype(np.float32)  # sorted, so that ties do not depend on the given order
    corners = cv2.boxPoints(cv2.minAreaRect(points)).astype(np.float64).round(3)
    x, y = (corners - corners.mean(axis=0)).T
    corners = corners[np.argsort(np.arctan2(y, x))]
    return np.roll(corners, -np.lexsort((corners[:, 1], corners.sum(axis=1).round(2)))[0], axis=0)


OBJECT_KINDS = BOXES, ROTATED_BOXES, MASKS, POSES = Boxes(), RotatedBoxes(), Masks(), Poses()


def kinds_in(objects: Annotations) -> list[Boxes]:
    """Those whose columns are set. The last says the most about each object. Whole-image labels have none."""
    return [kind for kind in OBJECT_KINDS if getattr(objects, kind.column) is not None]
