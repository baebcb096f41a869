"""Keypoint detection: each box comes with named points. The training objects decide the points, flips and crops."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from otx.algorithms.detection.pipeline import DetectionExport, DetectionPipeline
from otx.algorithms.keypoints.metrics import COCO_POSE_LIMIT, NAMES, KeypointEvaluator, KeypointReviewer, keypoint_oks
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.shapes.keypoints import Skeleton
from otx.api.errors import InputError
from otx.runtime.export_spec import single_words
from otx.runtime.geometry.iou import IoU, box_iou, boxes_of
from otx.runtime.geometry.tiling import View
from otx.runtime.items import Annotations, Array, Arrays, Item, Pose

if TYPE_CHECKING:  # a package carries no parameters
    from otx.algorithms.keypoints.parameters import KeypointParameters

_SIDES = {"left": "right", "l": "r"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECTORS, _LEAST_SECTORS, _LEAST_SHARE = 8, 6, 0.02
_LEAST_MARGIN = 0.08  # of a box's longer side
_CELL_PIXELS, _CELLS_RANGE, _MOST_STRETCH = 10, (14, 24), 2


@dataclass(frozen=True, kw_only=True)
class KeypointPipeline(DetectionPipeline["KeypointParameters"]):
    """The graph adds `keypoints`, batch x N x K x 3: x and y in input pixels, and a score, for all `keypoint_names`.

    The score is 0 for a point that the object's class lacks, and above 0 for the others.
    """

    keypoint_names: Sequence[str] = ()  # of all classes
    skeletons: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the fields of each label's `Skeleton`
    faces_every_way: bool = False  # of most training objects
    crop_size: Sequence[int] = (14, 14)  # the rows and columns of an object's heatmaps
    crop_margin: float = 0.1  # around its box, in lengths of the longer side

    ious: ClassVar[dict[str, IoU]] = {"": keypoint_oks, "box_": box_iou}

    @classmethod
    def plan(cls, settings: "KeypointParameters", schema: LabelSchemaEntity, items: Sequence[Item]) -> dict[str, Any]:
        planned: dict[str, Any] = super().plan(settings, schema, items)
        own = _plan_keypoints([label.name for label in schema.get_labels(False)], items, planned["input_size"])
        return planned | own | {"planned_limit": min(planned["planned_limit"], own["planned_limit"])}

    @classmethod
    def from_dataset(
        cls, settings: "KeypointParameters", schema: LabelSchemaEntity, items: Sequence[Item], earlier: Any = None
    ) -> Self:
        """A class that is kept without examples keeps its points."""
        planned = super().from_dataset(settings, schema, items, earlier)
        old = earlier.skeletons if isinstance(earlier, cls) else {}
        skeletons = {name: own for name, own in {**old, **planned.skeletons}.items() if name in planned.labels}
        names = [*planned.keypoint_names, *(name for own in skeletons.values() for name in own["names"])]
        return replace(planned, keypoint_names=list(dict.fromkeys(names)), skeletons=skeletons)

    @cached_property
    def class_skeletons(self) -> list[Skeleton]:
        return [Skeleton(**self.skeletons.get(name, {})) for name in self.labels]

    @cached_property
    def class_points(self) -> list[list[int]]:
        """For each label, the positions of its points in `keypoint_names`."""
        return [list(map(self.keypoint_names.index, skeleton.names)) for skeleton in self.class_skeletons]

    def legend(self) -> dict[str, list[str]]:
        return {NAMES: list(self.keypoint_names)}

    def completed(self, kept: Annotations, rows: Array, outputs: Arrays, view: View, item: Item) -> Annotations:
        points = outputs["keypoints"][rows]
        points = np.concatenate([view.to_image(points[..., :2]), points[..., 2:]], axis=2)
        poses = [
            Pose(self.class_skeletons[label], own[self.class_points[label]], listed=self.keypoint_names)
            for label, own in zip(kept.labels.tolist(), points, strict=True)
        ]
        return replace(kept, keypoints=poses)

    def evaluator(self) -> KeypointEvaluator:
        return KeypointEvaluator(self)

    def reviewer(self) -> KeypointReviewer:
        return KeypointReviewer(self)

    def export_spec(self) -> "KeypointExport":
        return KeypointExport(self)


class KeypointExport(DetectionExport):
    end_to_end = "otx.algorithms.keypoints.end_to_end.KeypointEndToEnd"
    task_type, model_type = "keypoint_detection", None  # Model API's wrapper takes the crop of a single object
    pipeline: KeypointPipeline

    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, object]:
        return super().model_info(graph, schema) | {"keypoint_names": single_words(self.pipeline.keypoint_names)}

    def signatures(self, outputs: Arrays) -> Array:
        side = max(self.pipeline.input_size)
        points = outputs["keypoints"] / (side, side, 1)
        return np.concatenate([super().signatures(outputs), points.reshape(len(points), -1)], axis=1)


def _plan_keypoints(labels: Sequence[str], items: Sequence[Item], input_size: Sequence[int]) -> dict[str, Any]:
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
