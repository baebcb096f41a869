"""A prediction in the layout of predictions.json."""

from collections.abc import Sequence
from typing import Any

from otx.runtime.items import Item, Prediction

FORMAT_VERSION = 1


def prediction_record(item: Item, found: Prediction, labels: Sequence[str]) -> dict[str, Any]:
    """Plain values, except that `mask` is the index array, which a writer replaces by the path of a PNG."""
    rows = found.annotations
    columns: dict[str, Sequence[Any]] = {
        "label": [labels[label] for label in rows.labels.tolist()],
        "score": [1.0] * len(rows) if rows.scores is None else rows.scores.astype(float).round(6).tolist(),
    }
    if rows.boxes is not None:
        boxes = rows.boxes.astype(float)
        boxes[:, 2:] -= boxes[:, :2]
        columns["bbox"] = boxes.round(2).tolist()
    if rows.corners is not None:
        columns["polygon"] = rows.corners.astype(float).round(2).tolist()
    if rows.masks is not None:
        columns["segmentation"] = rows.masks
    annotations = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    record = {"image": item.name, "width": item.width, "height": item.height, "annotations": annotations}
    record |= {"frame": item.frame, "timestamp": item.timestamp and round(item.timestamp, 3)}
    record |= {"anomaly_score": found.anomaly_score, "mask": found.index_map}
    return {key: value for key, value in record.items() if value is not None}
