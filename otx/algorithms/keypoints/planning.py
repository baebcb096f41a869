"""What the training objects decide: each class's points, the flips and turns, and the size of the head's crops."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from otx.api.entities.shapes.keypoints import Skeleton
from otx.api.errors import InputError
from otx.runtime.geometry.iou import boxes_of
from otx.runtime.items import Annotations, Array, Item, Pose

COCO_POSE_LIMIT = 20
_SIDES = {"left": "right", "l": "r"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECTORS, _LEAST_SECTORS, _LEAST_SHARE = 8, 6, 0.02
_LEAST_MARGIN = 0.08  # of a box's longer side
_CELL_PIXELS, _CELLS_RANGE, _MOST_STRETCH = 10, (14, 24), 2


def plan_keypoints(labels: Sequence[str], items: Sequence[Item], input_size: Sequence[int]) -> dict[str, Any]:
    """A class has the points that are labelled on some object of it."""
    objects = [item.truth.without_crowds() for item in items]
    joined = Annotations.concatenate([replace(rows, crowd=None) for rows in objects if len(rows)])
    poses, skeletons, turning = joined.keypoints or [], {}, 0
    if not any(pose.is_labelled.any() for pose in poses):
        raise InputError("None of the training objects has a keypoint. Label some, or use --task detection.")
    for label, name in enumerate(labels):
        own = joined[joined.labels == label].keypoints or []
        skeleton = Skeleton.merge(pose.skeleton for pose in own)
        points = np.array([pose.select(skeleton.names) for pose in own]).reshape(len(own), len(skeleton.names), 3)
        if names := [point for column, point in enumerate(skeleton.names) if points[:, column, 2].any()]:
            edges = [edge for edge in skeleton.edges if {*edge} <= {*names}]
            skeletons[name] = asdict(replace(skeleton, names=names, edges=edges, mirrored=find_pairs(skeleton)))
            turning += len(own) * _face_every_way(points)
    zooms = [min(input_size[0] / item.height, input_size[1] / item.width) for item in items]
    boxes, counts = boxes_of(joined), [len(rows) for rows in objects]
    margin = float(np.percentile([*map(_measure_overhang, poses, boxes)], 98)) + _LEAST_MARGIN
    sides = (boxes[:, 2:] - boxes[:, :2]) * np.repeat(zooms, counts)[:, None]
    faces_every_way = 2 * turning > len(joined)
    return {
        "keypoint_names": Skeleton.merge(pose.skeleton for pose in poses).names,
        "skeletons": skeletons,
        "faces_every_way": faces_every_way,
        "crop_margin": round(min(margin, 1), 2),
        "crop_size": _choose_crop_size(np.vstack([sides, sides[:, ::-1]]) if faces_every_way else sides, margin),
        "planned_limit": max(COCO_POSE_LIMIT, round(1.5 * max(counts))),
    }


def find_pairs(skeleton: Skeleton) -> dict[str, str]:
    """What a flip swaps: the file's pairs, or else names such as left_eye, eyeR or "Ear L". Empty if unknown."""
    if skeleton.mirrored:
        return dict(skeleton.mirrored)
    opposite = _SIDES | {right: left for left, right in _SIDES.items()}
    by_words = {_WORD.sub(lambda word: f" {word[0].lower()} ", name): name for name in skeleton.names}
    pairs = {}
    for words, name in by_words.items():
        swapped = " ".join(opposite.get(word, word) for word in words.split(" "))
        if swapped != words and len(name) > 1 and swapped in by_words:
            pairs[name] = by_words[swapped]
        elif swapped != words or {name.replace("left", "right"), re.sub("^l", "r", name)} & {*skeleton.names} - {name}:
            return {}  # a side without its partner, or a pair that these names only hint at
    return pairs


def _face_every_way(points: Array) -> bool:
    """Whether the line between the two points that lie furthest apart takes most directions. Takes N x K x 3."""
    points = points[:: 1 + len(points) // 500]
    lines, known = points[:, :, None, :2] - points[:, None, :, :2], points[:, :, None, 2] * points[:, None, :, 2] > 0
    first, second = np.unravel_index((np.linalg.norm(lines, axis=3) * known).sum(axis=0).argmax(), known.shape[1:])
    x, y = lines[known[:, first, second], first, second].T
    sectors = np.rint(np.arctan2(y, x) / (2 * np.pi) * _SECTORS).astype(int) % _SECTORS
    return bool((np.bincount(sectors) > _LEAST_SHARE * len(sectors)).sum() >= _LEAST_SECTORS)


def _measure_overhang(pose: Pose, box: Array) -> float:
    """How far the points reach beyond the box, in lengths of its longer side."""
    points = pose.points[pose.is_labelled, :2]
    return float(np.maximum(box[:2] - points, points - box[2:]).max(initial=0) / (box[2:] - box[:2]).max())


def _choose_crop_size(sides: Array, margin: float) -> list[int]:
    """Rows and columns. Large objects get more cells, and long ones a long crop."""
    width, height = np.median(sides + 2 * margin * sides.max(axis=1, keepdims=True), axis=0)
    cells = np.clip(np.sqrt(width * height) / _CELL_PIXELS, *_CELLS_RANGE)
    stretch = np.clip(np.sqrt(width / height), 1 / _MOST_STRETCH, _MOST_STRETCH)
    return [round(cells / stretch), round(cells * stretch)]
