"""A prediction in the layout of predictions.json, and as the counts of the server and of predictions.csv."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from otx.runtime.files import write_csv
from otx.runtime.items import Item, Prediction
from otx.runtime.kinds import kinds_in
from otx.runtime.novelty import UNFAMILIAR_ABOVE

FORMAT_VERSION = 1
TABLE_FILE = "predictions.csv"
Record = Mapping[str, Any]  # an item of predictions.json, with its mask as an array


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
    if found.novelty is not None:
        record |= {"unfamiliar": found.novelty > UNFAMILIAR_ABOVE, "novelty": found.novelty}
    record |= {"anomaly_score": found.anomaly_score, "mask": found.index_map}
    return {key: value for key, value in record.items() if value is not None}


def start_of_file(labels: Sequence[str], legend: Mapping[str, Sequence[str]]) -> bytes:
    """predictions.json up to its first item."""
    header = {"format_version": FORMAT_VERSION, "labels": labels, **legend, "items": []}
    return json.dumps(header, ensure_ascii=False).removesuffix("]}").encode(errors="backslashreplace")


def truth_entries(item: Item, labels: Sequence[str]) -> list[dict[str, Any]]:
    """The item's own annotations in the same layout, with `iscrowd` in place of a score."""
    entries = prediction_record(item, Prediction(item.truth), labels)["annotations"]
    for entry, is_crowd in zip(entries, item.truth.is_crowd.tolist(), strict=True):
        del entry["score"]
        entry["iscrowd"] = int(is_crowd)
    return entries


def count_labels(record: Record, labels: Sequence[str]) -> dict[str, int]:
    """For each label, its objects. Without any, 1 for a label of the whole image, or else its pixels in the mask."""
    entries = [entry for entry in record["annotations"] if "bbox" in entry] or record["annotations"]
    if not entries and "mask" in record:
        return dict(zip(labels, np.bincount(record["mask"].ravel(), minlength=len(labels)).tolist(), strict=True))
    return dict.fromkeys(labels, 0) | Counter(entry["label"] for entry in entries)


class AnswerTable:
    """A row for each answer: the image, its one label or all its counts, and the record's other single values."""

    def __init__(self, labels: Sequence[str], has_one_answer: bool) -> None:
        self._labels, self._has_one_answer = labels, has_one_answer
        self._rows: list[tuple[list[object], dict[str, object]]] = []

    def add(self, record: Record) -> None:
        if self._has_one_answer:
            best: Record = next((entry for entry in record["annotations"] if "bbox" not in entry), {})
            answer = [best.get("label"), best.get("score")]
        else:
            answer = list(count_labels(record, self._labels).values())
        others: dict[str, object] = {key: value for key, value in record.items() if np.isscalar(value)}
        self._rows.append(([others.pop("image"), *answer], others))

    def write(self, path: Path, skipped: Iterable[str]) -> None:
        """The cells of an unreadable image are empty, since zeros would say that it shows nothing."""
        keys = [*dict.fromkeys(key for _, others in self._rows for key in others if key not in ("width", "height"))]
        header = ["image", *(["label", "score"] if self._has_one_answer else self._labels), *keys]
        rows = [[*cells, *map(others.get, keys)] for cells, others in self._rows]
        write_csv(path, [header, *rows, *([name] + [None] * (len(header) - 1) for name in sorted(skipped))])
