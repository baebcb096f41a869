"""Shapes as an index mask."""

from collections.abc import Iterable, Sequence

import numpy as np

from otx.api.entities.annotation import Annotation
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.label import LabelEntity, label_positions
from otx.api.entities.media import Array
from otx.api.utils.shape_factory import ShapeFactory


def mask_from_dataset_item(dataset_item: DatasetItemEntity, labels: Sequence[LabelEntity]) -> Array:
    """The item's ROI as an H x W x 1 mask: see `mask_from_annotation`."""
    return mask_from_annotation(dataset_item.get_annotations(), labels, dataset_item.width, dataset_item.height)


def mask_from_annotation(
    annotations: Iterable[Annotation], labels: Sequence[LabelEntity], width: int, height: int
) -> Array:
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
            cv2.polylines(mask, [outline, *_fill_polygon(outline)], True, (value,))
    return mask[..., None]


def _fill_polygon(outline: Array) -> Array:
    """The horizontal lines that fill a polygon, as pairs of points.

    Their ends are rounded as in OTX 1.6. Newer OpenCV rounds them inwards when it fills, which changes Dice scores.
    """
    edges = np.stack([outline, np.roll(outline, 1, axis=0)]).astype(np.int64)
    top, bottom = np.where((edges[0, :, 1] <= edges[1, :, 1])[:, None], edges, edges[::-1])
    run, rise = (bottom - top).T
    edge = np.repeat(np.arange(len(rise)), rise)  # one entry for each row that an edge crosses
    step = np.arange(len(edge)) - (rise.cumsum() - rise)[edge]
    slope = np.trunc(run[edge] / rise[edge] * 2**16) / 2**16  # OpenCV's fixed point, so that halves round alike
    x, y = np.floor(top[edge, 0] + step * slope + 0.5), top[edge, 1] + step
    return np.column_stack([x, y])[np.lexsort((x, y))].reshape(-1, 2, 2).astype(np.int32)
