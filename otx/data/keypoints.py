"""Points and skeletons as annotation files state them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from otx.api.entities.shapes.keypoints import DEFAULT_SIGMA, HIDDEN, VISIBLE, Skeleton
from otx.data.checks.problems import Malformed
from otx.data.documents import Record, label_name
from otx.data.records import UNNAMED_CLASS, Shape
from otx.runtime.items import Array, Pose

NamedPoint = tuple[str, float, float, float]  # then x, y and its score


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
