"""A prediction in the layout of predictions.json."""

from collections.abc import Sequence
from typing import Any

from otx.runtime.items import Item, Prediction
from otx.runtime.kinds.objects import kinds_in

FORMAT_VERSION = 1


def prediction_record(item: Item, found: Prediction, labels: Sequence[str]) -> dict[str, Any]:
    """Plain values, except that `mask` is the index array, which a writer replaces by the path of a PNG."""
    rows = found.annotations
    columns: dict[str, Sequence[Any]] = {
        "label": [labels[label] for label in rows.labels.tolist()],
        "score": [1.0] * len(rows) if rows.scores is None else rows.scores.astype(float).round(6).tolist(),
    }
    columns |= {kind.key: kind.to_records(rows) for kind in kinds_in(rows)}
    annotations = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    record = {"image": item.name, "width": item.width, "height": item.height, "annotations": annotations}
    record |= {"frame": item.frame, "timestamp": item.timestamp and round(item.timestamp, 3)}
    record |= {"anomaly_score": found.anomaly_score, "mask": found.index_map}
    return {key: value for key, value in record.items() if value is not None}


def truth_entries(item: Item, labels: Sequence[str]) -> list[dict[str, Any]]:
    """The item's own annotations in the same layout, with `iscrowd` in place of a score."""
    entries = prediction_record(item, Prediction(item.truth), labels)["annotations"]
    for entry, is_crowd in zip(entries, item.truth.is_crowd.tolist(), strict=True):
        del entry["score"]
        entry["iscrowd"] = int(is_crowd)
    return entries
