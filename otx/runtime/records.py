"""A prediction in the layout of predictions.json."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from otx.runtime.items import Item, Prediction

FORMAT_VERSION = 1


def prediction_record(item: Item, found: Prediction, labels: Sequence[str]) -> dict[str, Any]:
    """Plain values, except that `mask` is the index array, which a writer replaces by the path of a PNG."""
    rows = found.annotations
    annotations: list[dict[str, Any]] = []
    for row in range(len(rows)):
        score = 1.0 if rows.scores is None else round(float(rows.scores[row]), 6)
        entry: dict[str, Any] = {"label": labels[rows.labels[row]], "score": score}
        if rows.boxes is not None:
            x1, y1, x2, y2 = rows.boxes[row].tolist()
            entry["bbox"] = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
        if rows.corners is not None:
            entry["polygon"] = np.round(rows.corners[row].astype(float), 2).tolist()
        if rows.masks is not None:
            entry["segmentation"] = rows.masks[row]
        annotations.append(entry)
    record = {"image": item.name, "width": item.width, "height": item.height, "annotations": annotations}
    additions = {"frame": item.frame, "anomaly_score": found.anomaly_score, "mask": found.index_map}
    return record | {key: value for key, value in additions.items() if value is not None}
