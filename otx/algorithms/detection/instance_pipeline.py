"""Instance segmentation: each box comes with a mask."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from otx.algorithms.detection.pipeline import MASK_RCNN, DetectionExport, DetectionPipeline
from otx.api.errors import InputError
from otx.runtime.geometry import masks
from otx.runtime.geometry.iou import IoU, box_iou, clip_boxes, mask_iou
from otx.runtime.geometry.tiling import View
from otx.runtime.items import Annotations, Array, Arrays, Item, Rle


@dataclass(frozen=True, kw_only=True)
class InstancePipeline(DetectionPipeline):
    """The graph adds `masks`, batch x N x m x m: probabilities on a grid that spans each box."""

    ious: ClassVar[dict[str, IoU]] = {"": mask_iou, "box_": box_iou}

    @classmethod
    def truth_of(cls, item: Item) -> Annotations:
        if len(item.truth) and item.truth.masks is None:
            raise InputError(f"{item.name}: has boxes but no masks. Give polygons or masks, or use --task detection.")
        return replace(super().truth_of(item), masks=item.truth.masks or [])

    def completed(self, kept: Annotations, rows: Array, outputs: Arrays, view: View, item: Item) -> Annotations:
        boxes = view.to_image(outputs["boxes"][rows, :4])  # as the grids span them: not clipped
        grids = outputs["masks"][rows]
        pasted = [_paste_mask(grid, box, view.window, item) for grid, box in zip(grids, boxes, strict=True)]
        return replace(kept, masks=pasted)[np.array([masks.area(mask) > 0 for mask in pasted], bool)]

    def export_spec(self) -> "InstanceExport":
        return InstanceExport(self)


class InstanceExport(DetectionExport):
    end_to_end = "otx.algorithms.detection.end_to_end.InstanceEndToEnd"
    task_type, model_type = "instance_segmentation", MASK_RCNN

    def signatures(self, outputs: Arrays) -> Array:
        profiles = [outputs["masks"].mean(axis=axis) for axis in (1, 2)]
        return np.concatenate([super().signatures(outputs), *profiles], axis=1)


def _paste_mask(grid: Array, box: Array, window: Array, item: Item) -> Rle:
    within = clip_boxes(np.rint(box).astype(int), window).tolist()
    step = grid.shape[::-1] / (box[2:] - box[:2])
    return masks.from_grid(grid, 0.5, step, box[:2], within, (item.height, item.width))
