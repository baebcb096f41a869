"""Compares what two runs of `otx predict` wrote."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.api.utils.image_files import read_mask
from otx.runtime.geometry import masks
from otx.runtime.pipeline import Pipeline
from otx.testing.bench import read_json

Record = dict[str, Any]

_COORDINATE_STEP = 0.01  # predictions.json rounds pixel positions to this
_SCORE_STEP = 1e-6  # and scores to this
_EDGE_PIXELS = 2  # of an instance mask, which any rounding may flip


def without_nms(pipeline: Pipeline) -> tuple[dict[str, object], int | None]:
    """The parameters under which a detector gives all its candidates, and the `limit` for comparing those.

    A briefly trained one scores its neighbouring boxes alike, so rounding decides which ones NMS keeps.
    """
    if isinstance(pipeline, DetectionPipeline):
        return {"postprocessing.nms_iou_threshold": 1}, pipeline.object_limit
    return {}, None


def assert_same_answers(expected: Path, actual: Path, tolerance: float, limit: int | None = None) -> None:
    """Assert that two models predicted the same for each image.

    Annotations are paired one to one, in any order, by label, score, box, polygon and instance mask. Semantic masks,
    anomaly scores and feature vectors are compared too.

    Args:
        expected: An output folder of `otx predict`.
        actual: Another, for the same inputs.
        tolerance: The largest difference, as a share of 1 for a score, of the image's longer side for a coordinate,
            and of its own size for anything else. That share of an image's annotations, rounded down, may also lack
            a partner, since rounding can tip a threshold. The best one never may.
        limit: The most annotations that the models give for an image. Of those that tie for the last place in a full
            list, each model may keep another.
    """
    first, second = (read_json(folder / "predictions.json") for folder in (expected, actual))
    assert first["labels"] == second["labels"], "The lists of labels differ."
    assert [_identity(item) for item in first["items"]] == [_identity(item) for item in second["items"]]
    for one, other in zip(first["items"], second["items"], strict=True):
        name = one["image"]
        _assert_same_annotations(one, other, tolerance, limit)
        _assert_same_annotations(other, one, tolerance, limit)
        for key in one.keys() & {"anomaly_score", "feature_vector", "novelty"}:
            gap = np.abs(np.subtract(one[key], other[key])).max()
            assert gap <= tolerance * np.abs(one[key]).max(), f"{name}: the {key} differs by {gap:.2g}."
        if "mask" in one:
            wanted, found = read_mask(expected / one["mask"])[0], read_mask(actual / other["mask"])[0]
            share = np.mean(wanted != found)
            assert share <= tolerance, f"{name}: the mask differs in {share:.1%} of its pixels."


def _identity(item: Record) -> list[object]:
    return [sorted(item), *(item.get(key) for key in ("image", "frame", "window", "width", "height"))]


def _assert_same_annotations(one: Record, other: Record, tolerance: float, limit: int | None) -> None:
    """The annotations of `one` have partners in `other`."""
    own, others = one["annotations"], other["annotations"]
    unpaired, rounding = _pair(own, others, max(one["width"], one["height"]), tolerance)
    if len(others) == limit:
        tied = others[-1]["score"] + 2 * rounding  # an unpaired score may have moved more than any paired one
        unpaired = {rank: fields for rank, fields in unpaired.items() if rank == 0 or own[rank]["score"] > tied}
    spare = int(tolerance * len(own))
    for count, (rank, fields) in enumerate(unpaired.items()):
        assert rank > 0 and count < spare, (
            f"{one['image']}: only one model finds {own[rank]}. The nearest differs in: {', '.join(fields)}."
        )


def _pair(own: list[Record], others: list[Record], side: int, tolerance: float) -> tuple[dict[int, list[str]], float]:
    """By rank, the fields in which each unpaired annotation differs; and how far the paired ones' scores are apart."""
    candidates, unpaired, rounding = list(others), {}, _SCORE_STEP
    for rank, annotation in enumerate(own):
        gaps = [_measure_gaps(annotation, candidate, side) for candidate in candidates]
        nearest = min(gaps, key=lambda gap: max(gap.values()), default={"count": math.inf})
        if differing := [key for key, gap in nearest.items() if not gap <= tolerance]:
            unpaired[rank] = differing
        else:
            del candidates[gaps.index(nearest)]
            rounding = max(rounding, nearest["score"])
    return unpaired, rounding


def _measure_gaps(one: Record, other: Record, side: int) -> dict[str, float]:
    """How far apart two annotations are in each field, on the scale of the tolerance."""
    if one.keys() != other.keys():
        return {"fields": math.inf}
    gaps = {key: float(one[key] != other[key]) for key in one.keys() & {"label", "prompt"}}
    gaps["score"] = abs(one["score"] - other["score"])
    if "bbox" in one:
        gaps["bbox"] = _coordinate_gap(one["bbox"], other["bbox"], side)
    if "polygon" in one:  # any corner may come first
        turns = [np.roll(other["polygon"], turn, axis=0) for turn in range(len(other["polygon"]))]
        gaps["polygon"] = min(_coordinate_gap(one["polygon"], corners, side) for corners in turns)
    if "keypoints" in one:
        own, others = np.array(one["keypoints"]), np.array(other["keypoints"])
        gaps["keypoints"] = max(_coordinate_gap(own[:, :2], others[:, :2], side), np.abs(own - others)[:, 2].max())
    if "segmentation" in one:
        shared = masks.shared_area(one["segmentation"], other["segmentation"])
        union = masks.area(one["segmentation"]) + masks.area(other["segmentation"]) - shared
        gaps["segmentation"] = (union - shared - _EDGE_PIXELS) / max(union, 1)
    return gaps


def _coordinate_gap(one: Any, other: Any, side: int) -> float:
    return float(np.abs(np.subtract(one, other)).max() - _COORDINATE_STEP) / side
