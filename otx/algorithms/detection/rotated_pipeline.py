"""Rotated detection: each object is a rectangle at any angle."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from otx.algorithms.detection.pipeline import MASK_RCNN, DetectionExport, DetectionPipeline
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError
from otx.runtime.geometry.iou import IoU, boxes_of, pairwise_iou, rotated_iou
from otx.runtime.geometry.rectangles import box_corners, canonical, corners_of, enclosing_rectangle
from otx.runtime.geometry.tiling import View
from otx.runtime.items import Annotations, Array, Arrays, Item
from otx.runtime.kinds import Shape

_TIE = 1e-3  # of two scores this close, either may lead in another runtime
_DUPLICATE_WEIGHT = 0.05  # still enough to show a graph that suppresses nothing


@dataclass(frozen=True, kw_only=True)
class RotatedPipeline(DetectionPipeline):
    """The graph adds `rectangles`, batch x N x 1 x 1 x 5: centre, sides and angle in radians, in input pixels.

    Model API tells outputs apart by their rank and passes over rank 5. It reads `masks`, in which the graph draws
    each rectangle within its upright box.
    """

    ious: ClassVar[dict[str, IoU]] = {"": rotated_iou}

    @classmethod
    def truth_of(cls, item: Item) -> Annotations:
        truth = super().truth_of(item)
        outlines = list(box_corners(boxes_of(truth)) if truth.corners is None else truth.corners)
        if truth.corners is None and truth.masks:  # from masks of classes
            outlines = [Shape("", mask=mask).points() for mask in truth.masks]
        rectangles = np.array([enclosing_rectangle(outline) for outline in outlines]).reshape(-1, 5)
        return replace(truth, corners=corners_of(rectangles), masks=None)

    @property
    def class_agnostic_nms(self) -> bool:
        return False  # the graph suppresses for Model API, within each label

    def candidates(self, outputs: Arrays, view: View) -> Annotations:
        raw = outputs["rectangles"].reshape(-1, 5)
        rectangles = np.column_stack([view.to_image(raw[:, :2]), raw[:, 2:4] / view.zoom.mean(), raw[:, 4]])
        return replace(super().candidates(outputs, view), corners=corners_of(canonical(rectangles)).astype(np.float32))

    def export_spec(self) -> "RotatedExport":
        return RotatedExport(self)


class RotatedExport(DetectionExport):
    end_to_end_obstacle = "ONNX has no suppression of rotated boxes"
    task_type, model_type = "rotated_detection", MASK_RCNN

    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, object]:
        # Model API suppresses by upright boxes, which would drop slanted neighbours, so the graph does it instead.
        return super().model_info(graph, schema) | {"nms_execute": False}

    def check_exported(self, configured: DetectionPipeline) -> None:
        super().check_exported(configured)
        if configured.nms_threshold > self.pipeline.nms_threshold:
            raise InputError(
                f"This export suppresses rectangles whose IoU is over {self.pipeline.nms_threshold:g}. "
                "Export its weights.pth again with the higher postprocessing.nms_iou_threshold."
            )

    def signatures(self, outputs: Arrays) -> Array:
        corners = np.sort(corners_of(outputs["rectangles"].reshape(-1, 5)), axis=1)  # whichever comes first
        scaled = corners.reshape(-1, 8) / max(self.pipeline.input_size)
        return np.concatenate([super().signatures(outputs), scaled], axis=1)

    def score_weights(self, outputs: Arrays) -> Array:
        """A duplicate that nearly ties with its rival is partly suppressed, which magnifies rounding in its score."""
        scores = outputs["boxes"][:, 4]
        boxes, labels = outputs["boxes"][:, :4], outputs["labels"]
        # These are the upright boxes, whose overlap can be well under that of the rectangles.
        rivals = (pairwise_iou(boxes, boxes) > self.pipeline.nms_threshold / 2) & (labels[:, None] == labels)
        np.fill_diagonal(rivals, False)
        return np.where((rivals & (scores > scores[:, None] - _TIE)).any(axis=1), _DUPLICATE_WEIGHT, 1.0)
