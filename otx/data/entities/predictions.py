"""Reading the answer that a plugin's own `infer` has put on an entity."""

from collections.abc import Sequence

import numpy as np

from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.label import LabelEntity, label_positions
from otx.api.entities.task_type import TaskType
from otx.api.errors import OTXError
from otx.data.checks.objects import rotated_box
from otx.data.entities.from_entities import RoiView
from otx.data.index_maps import PaintedMap
from otx.data.records import WHOLE_IMAGE_KINDS, Kind, annotation_kind
from otx.runtime.items import Annotations, Prediction


def prediction_on(entity: DatasetItemEntity, labels: Sequence[LabelEntity], task: TaskType) -> Prediction:
    """In pixels of the image, and sorted by falling score. No threshold of the model applies to it any more."""
    kind, position_of = annotation_kind(task), label_positions(labels)
    annotations = entity.annotation_scene.annotations
    if kind in WHOLE_IMAGE_KINDS:
        annotations = [each for each in (entity.roi, *annotations) if each.shape == entity.roi.shape]
    rows = []
    for annotation in annotations:
        for scored in annotation.get_labels(include_empty=False):
            if (label := position_of(scored.label)) is None:
                raise OTXError(f"The task predicted '{scored.name}', which is not in its label schema.")
            rows.append((label, scored.probability, annotation.shape))
    rows.sort(key=lambda row: -row[1])
    if kind in WHOLE_IMAGE_KINDS:  # the scene may hold the ROI too
        rows = list({row[0]: row for row in rows}.values())

    found, scores = np.array([row[0] for row in rows], np.int64), np.array([row[1] for row in rows], float)
    if kind in WHOLE_IMAGE_KINDS:
        return Prediction(Annotations(found, scores), is_final=True)
    view, shapes = RoiView(entity, entity.media.height, entity.media.width), [row[2] for row in rows]
    if kind is Kind.PIXELS:  # the surest region is painted last
        painted = PaintedMap([view.mask(shape) for shape in shapes[::-1]], (found[::-1] + 1).tolist(), view.size)
        return Prediction(index_map=painted(), is_final=True)
    outlines = [view.outline(shape) for shape in shapes]
    boxes = np.array([[*points.min(0), *points.max(0)] for points in outlines]).reshape(-1, 4)
    corners = np.array(list(map(rotated_box, outlines))).reshape(-1, 4, 2) if kind is Kind.ROTATED else None
    masks = list(map(view.mask, shapes)) if kind is Kind.INSTANCES else None
    return Prediction(Annotations(found, scores, boxes, corners, masks), is_final=True)
