"""Shapes as an index mask."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otx.api.entities.annotation import Annotation
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.label import LabelEntity
from otx.api.utils.label_positions import label_positions
from otx.api.utils.shape_factory import ShapeFactory


def mask_from_dataset_item(dataset_item: DatasetItemEntity, labels: Sequence[LabelEntity]) -> NDArray[Any]:
    """The item's ROI as an H x W x 1 mask: see `mask_from_annotation`."""
    return mask_from_annotation(dataset_item.get_annotations(), labels, dataset_item.width, dataset_item.height)


def mask_from_annotation(
    annotations: Iterable[Annotation], labels: Sequence[LabelEntity], width: int, height: int
) -> NDArray[Any]:
    """Paint shapes in order, outlines included: 0 is background, and `labels[i]` is i + 1.

    The mask is H x W x 1 uint8, or int32 when there are more than 255 labels.
    """
    import cv2

    position_of = label_positions(labels)
    mask = np.zeros((height, width), np.uint8 if len(labels) <= 255 else np.int32)
    for annotation in annotations:
        positions = (position_of(scored.label) for scored in annotation.get_labels())
        value = next((position + 1 for position in positions if position is not None), None)
        if value is not None:
            points = ShapeFactory.shape_as_polygon(annotation.shape).points
            outline = np.array([(int(point.x * width), int(point.y * height)) for point in points], np.int32)
            cv2.drawContours(mask, [outline], 0, (value,), cv2.FILLED)
    return mask[..., None]
