"""Keypoint detection: each box comes with named points."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from otx.algorithms.detection.pipeline import DetectionExport, DetectionPipeline
from otx.algorithms.keypoints.metrics import NAMES, KeypointEvaluator, KeypointReviewer, keypoint_similarity
from otx.algorithms.keypoints.planning import plan_keypoints
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.shapes.keypoints import Skeleton
from otx.runtime.export_spec import single_words
from otx.runtime.geometry.iou import IoU, box_iou
from otx.runtime.geometry.tiling import View
from otx.runtime.items import Annotations, Array, Arrays, Item, Pose

if TYPE_CHECKING:  # a package carries no parameters
    from otx.algorithms.keypoints.parameters import KeypointParameters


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

    ious: ClassVar[dict[str, IoU]] = {"": keypoint_similarity, "box_": box_iou}

    @classmethod
    def plan(cls, settings: "KeypointParameters", schema: LabelSchemaEntity, items: Sequence[Item]) -> dict[str, Any]:
        planned: dict[str, Any] = super().plan(settings, schema, items)
        own = plan_keypoints([label.name for label in schema.get_labels(False)], items, planned["input_size"])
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
    pipeline: KeypointPipeline

    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, Any]:
        """Without a `model_type`, since Model API's wrapper for keypoints takes the crop of a single object."""
        own = {"task_type": "keypoint_detection", "keypoint_names": single_words(self.pipeline.keypoint_names)}
        return {key: value for key, value in (super().model_info(graph, schema) | own).items() if key != "model_type"}

    def signatures(self, outputs: Arrays) -> Array:
        side = max(self.pipeline.input_size)
        points = outputs["keypoints"] / (side, side, 1)
        return np.concatenate([super().signatures(outputs), points.reshape(len(points), -1)], axis=1)
