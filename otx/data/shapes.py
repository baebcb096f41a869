"""Shapes from any format, checked and turned into the boxes, rotated boxes, masks or keypoints that a task needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from otx.api.entities.shapes.keypoints import DEFAULT_SIGMA, HIDDEN, VISIBLE, Skeleton
from otx.data.checks.problems import Malformed
from otx.data.documents import Record, label_name
from otx.data.records import UNNAMED_CLASS, Kind, Shape
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import bounds, box_outline
from otx.runtime.items import Annotations, Array, Pose
from otx.runtime.kinds import BOXES, Boxes, Row

Warn = Callable[[str, str], None]  # kind, message

_ROUNDING = 0.05  # pixels; what printing fractions to a few digits can add
_MARGIN, _LEAST_MARGIN = 0.1, 0.02  # of a box that is derived from keypoints: shares of its and the image's longer side
_ENOUGH_TO_JUDGE = 10  # a few boxes can all be cut by the border without any fault
NamedPoint = tuple[str, float, float, float]  # then x, y and its score


def rotate_outline(outline: Array, degrees: float) -> Array:
    """Rotate clockwise on the screen about the centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    centre = outline.mean(axis=0)
    return (outline - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre


def box_from_origin(x: float, y: float, width: float, height: float) -> Sequence[float]:
    return x, y, x + width, y + height


def box_from_centre(x: float, y: float, width: float, height: float) -> Sequence[float]:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def box_shape(label: str, box: Sequence[float], degrees: float = 0, crowd: bool = False) -> Shape:
    """A box as CVAT stores it: upright, with the angle by which it is turned about its centre."""
    if degrees % 360:
        return Shape(label, polygons=[rotate_outline(box_outline(box), degrees)], crowd=crowd, rotated=True)
    return Shape(label, box, crowd=crowd)


def check_objects(
    shapes: Sequence[Shape], labels: Sequence[int], kind: Kind, size: tuple[int, int], warn: Warn, tally: Counter[str]
) -> Annotations:
    """The usable objects of one image. `tally` counts what only the whole set can show to be a fault."""
    geometry = kind.geometry
    rows: dict[tuple[int, Hashable], Row] = {}
    crowds = []
    for shape, label in zip(shapes, labels, strict=True):
        extent = _extent(shape, geometry, size)
        box = _visible_box(shape, extent, geometry, size, warn, tally)
        if box is None:
            continue
        if geometry.needs_outline and shape.mask and tuple(shape.mask["size"]) != size:
            height, width = shape.mask["size"]
            raise Malformed(f"a mask of '{shape.label}' is {width} x {height}, but the image is {size[1]} x {size[0]}")
        row = geometry.check(shape, box, size)
        if row is None:
            problem, cause = geometry.when_empty
            warn(problem, f"{_describe(shape, extent)} {cause}; dropped.")
            continue
        if fault := geometry.find_fault(shape, box):
            warn(fault[0], f"{_describe(shape, extent)} {fault[1]}.")
        if lacks_outline := geometry.needs_outline and not shape.is_outlined:
            warn("object without a mask", f"{_describe(shape, extent)} has only a box; its area is ignored.")
        if (label, row.identity) in rows:
            warn("repeated object", f"{_describe(shape, extent)} is listed twice; one is dropped.")
            continue
        rows[label, row.identity] = row
        crowds.append(shape.crowd or lacks_outline)
    columns = {geometry.column: geometry.to_column([row.value for row in rows.values()])}
    columns["boxes"] = BOXES.to_column([row.box for row in rows.values()])
    crowd = np.array(crowds) if any(crowds) else None
    return Annotations(np.array([label for label, _ in rows], np.int64), crowd=crowd, **columns)


def wrong_units(tally: Counter[str]) -> str | None:
    """What shows that a subset's coordinates are in other units than its format says, if anything does."""
    total = tally["objects"]
    outside = tally["outside"] + tally["cut"] * (total >= _ENOUGH_TO_JUDGE)
    for count, fault in (outside, "lie outside their image"), (tally["tiny"], "are smaller than a pixel"):
        if count > total / 2:
            return f"{count} of {total} boxes {fault}."
    return None


def join_parts(shapes: Sequence[tuple[object, Shape]]) -> list[Shape]:
    """Shapes by group id, with the polygons of one group and label made the parts of one object."""
    objects: dict[Hashable, Shape] = {}
    for position, (group, shape) in enumerate(shapes):
        is_part = group is not None and len(shape.polygons) and not (shape.rotated or shape.pose)
        key = (str(group), shape.label) if is_part else position
        objects[key] = shape._replace(polygons=[*objects[key].polygons, *shape.polygons]) if key in objects else shape
    return list(objects.values())


def in_pixels(shape: Shape, height: int, width: int) -> Shape:
    """A shape whose coordinates were fractions of the image."""
    box = shape.box and [value * side for value, side in zip(shape.box, (width, height) * 2, strict=True)]
    polygons = [np.reshape(part, (-1, 2)) * (width, height) for part in shape.polygons]
    pose = shape.pose and replace(shape.pose, points=shape.pose.points * (width, height, 1))
    return shape._replace(box=box, polygons=polygons, pose=pose)


def _visible_box(
    shape: Shape, extent: Sequence[float], geometry: Boxes, size: tuple[int, int], warn: Warn, tally: Counter[str]
) -> Sequence[float] | None:
    x1, y1, x2, y2 = extent
    tally["objects"] += 1
    tally["outlined"] += shape.is_outlined
    if 0 <= x1 <= x2 - 1 and 0 <= y1 <= y2 - 1 and x2 <= size[1] and y2 <= size[0]:
        return x1, y1, x2, y2
    if not (x1 < x2 and y1 < y2 and math.isfinite(x1 + y1 + x2 + y2)):
        warn("empty box", f"{_describe(shape, extent)} has no area; dropped.")
        return None
    tally["tiny"] += x2 - x1 < 1 and y2 - y1 < 1
    box = left, top, right, bottom = max(x1, 0), max(y1, 0), min(x2, size[1]), min(y2, size[0])
    if right <= left or bottom <= top:
        tally["outside"] += 1
        warn("box outside the image", f"{_describe(shape, extent)} lies outside {size[1]} x {size[0]}; dropped.")
        return None
    if max(left - x1, top - y1, x2 - right, y2 - bottom) > _ROUNDING:
        tally["cut"] += (right - left) * (bottom - top) < 0.75 * (x2 - x1) * (y2 - y1)
        if geometry.is_clipped:
            warn("box partly outside", f"{_describe(shape, extent)} sticks out of {size[1]} x {size[0]}; clipped.")
    return box


def _extent(shape: Shape, geometry: Boxes, size: tuple[int, int]) -> Sequence[float]:
    if shape.box is not None and (geometry.prefers_box or not shape.is_outlined):
        return shape.box
    if shape.mask is not None:
        return masks.box(shape.mask).tolist()
    if shape.pose and not shape.is_outlined:
        x1, y1, x2, y2 = box = bounds(shape.pose.points[shape.pose.is_labelled, :2])
        margin = max(_MARGIN * max(x2 - x1, y2 - y1), _LEAST_MARGIN * max(size))
        return np.clip(np.add(box, [-margin, -margin, margin, margin]), 0, size[::-1] * 2).tolist()
    return bounds(shape.points()).tolist()


def _describe(shape: Shape, extent: Sequence[float]) -> str:
    return "'{}' from ({:g}, {:g}) to ({:g}, {:g})".format(shape.label, *extent)


def read_skeleton(stated: Record, names: Sequence[str] | None, count: int) -> Skeleton:
    """From a COCO category or YOLO's settings. Points without names are numbered."""
    names = [label_name(name) for name in names or ()] or [f"point_{number + 1}" for number in range(count)]
    if len(set(names)) != count or len(names) != count:
        raise Malformed(f"its {count} keypoints need as many different names, but have {', '.join(names)}")
    order = list(map(int, stated.get("flip_idx") or range(count)))
    if sorted(order) != list(range(count)) or any(order[other] != own for own, other in enumerate(order)):
        raise Malformed(f"its flip_idx does not swap pairs among {count} keypoints, counted from 0")
    sigmas = list(map(float, stated.get("sigmas") or stated.get("kpt_oks_sigmas") or ()))
    if sigmas and (len(sigmas) != count or not all(0 < sigma <= 1 for sigma in sigmas)):
        raise Malformed(f"its sigmas are not {count} numbers above 0 and up to 1")
    edges = np.array(stated.get("skeleton") or (), int).reshape(-1, 2)
    edges -= edges.min(initial=1)  # COCO counts from 1, and some tools from 0
    return Skeleton(
        names,
        [(names[first], names[second]) for first, second in edges.tolist() if max(first, second) < count],
        {names[own]: names[other] for own, other in enumerate(order) if own != other},
        dict(zip(names, sigmas, strict=False)),
    )


def read_pose(skeleton: Skeleton, values: Sequence[float] | Array, width: int = 3, area: float | None = None) -> Pose:
    """From x, y and a visibility of 0, 1 or 2 for each point. With a `width` of 2, an unlabelled point is at 0, 0."""
    if len(values) != width * len(skeleton.names):
        raise Malformed(f"it has {len(values)} numbers for {len(skeleton.names)} keypoints of {width} numbers each")
    rows = np.array(values, float).reshape(-1, width)
    flags = rows[:, 2] if width == 3 else np.where((rows > 0).any(axis=1), 2, 0)
    if not {*flags.tolist()} <= {0, 1, 2} or not np.isfinite(rows[flags > 0]).all():
        raise Malformed("a keypoint is not x, y and a visibility of 0, 1 or 2")
    points = np.column_stack([rows[:, :2], np.where(flags == 2, VISIBLE, HIDDEN)])
    return Pose(skeleton, np.where(flags[:, None] > 0, points, 0), area)


def to_triples(points: Array) -> list[float]:
    """The values that `read_pose` takes."""
    flags = np.where(points[:, 2] >= 0.5, 2, points[:, 2] > 0).tolist()
    return [value for point, flag in zip(points.tolist(), flags, strict=True) for value in (*point[:2], flag)]


def build_pose(points: Sequence[NamedPoint]) -> Pose:
    names = [name for name, *_ in points]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise Malformed(f"one object has the point '{repeated[0]}' twice")
    values = np.array([values for _, *values in points], float).reshape(-1, 3)
    if not np.isfinite(values).all():
        raise Malformed("a keypoint is not a pair of numbers")
    return Pose(Skeleton(names), values * (values[:, 2:] > 0))


def attach_poses(shapes: Sequence[tuple[object, Shape]]) -> list[tuple[object, Shape]]:
    """Shapes by group id, with a group's points put on its box. Points that have no label take that of the box."""
    boxes = defaultdict(list)
    for group, shape in shapes:
        if group is not None and not shape.pose:
            boxes[group].append(shape)
    joined, used = [], set()
    for group, shape in shapes:
        if shape.pose and group not in used and len(boxes[group]) == 1:
            used.add(group)
            shape = boxes[group][0]._replace(label=shape.label or boxes[group][0].label, pose=shape.pose)
        elif shape.pose and not shape.label and boxes[group]:
            raise Malformed(f"the points of group {group} have several shapes to belong to")
        joined.append((group, shape._replace(label=shape.label or UNNAMED_CLASS)))
    return [(group, shape) for group, shape in joined if shape.pose or group not in used]


def skeletons_by_label(entries: Iterable[Record]) -> dict[str, Skeleton]:
    """Those of the annotations of predictions.json, for the labels that have points."""
    found = defaultdict(list)
    for entry in entries:
        if "keypoints" in entry and entry["keypoints"].pose.skeleton.names:
            found[entry["label"]].append(entry["keypoints"].pose.skeleton)
    return {label: Skeleton.merge(parts) for label, parts in found.items()}


def describe_skeleton(skeleton: Skeleton, sigmas_key: str) -> Record:
    """What `read_skeleton` takes beside the names."""
    names = list(skeleton.names)
    stated: Record = {"skeleton": [[names.index(name) + 1 for name in edge] for edge in skeleton.edges]}
    if skeleton.mirrored:
        stated["flip_idx"] = [names.index(skeleton.mirrored.get(name, name)) for name in names]
    if skeleton.sigmas:
        stated[sigmas_key] = [skeleton.sigmas.get(name, DEFAULT_SIGMA) for name in names]
    return stated
