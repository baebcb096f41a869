"""`assert_same_answers` fails when any one part of a prediction differs."""

import json
from contextlib import nullcontext

import numpy as np
import pytest

from otx.runtime.geometry import masks
from otx.runtime.media.images import write_mask
from otx.testing.predictions import assert_same_answers

FP32, FP16 = 2e-3, 5e-2


def square(left, side=20):
    pixels = np.zeros((80, 100), np.uint8)
    pixels[10 : 10 + side, left : left + side] = 1
    return pixels


def annotation(label, score, left):
    return {
        "label": label,
        "score": score,
        "bbox": [left, 10, 20, 20],
        "polygon": [[left, 10], [left + 20, 10], [left + 20, 30], [left, 30]],
        "segmentation": masks.encode(square(left)),
    }


def written(folder, change=lambda item: None):
    item = {
        "image": "a.png",
        "width": 100,
        "height": 80,
        "annotations": [annotation("cat", 0.9, 5), annotation("dog", 0.6, 40), annotation("dog", 0.6, 70)],
        "anomaly_score": 0.7,
        "feature_vector": [0.5, -1.0],
        "mask": square(5, 40),
    }
    change(item)
    write_mask(folder / "mask.png", item["mask"], ["cat", "dog"])
    content = {"labels": ["cat", "dog"], "items": [item | {"mask": "mask.png"}]}
    (folder / "predictions.json").write_text(json.dumps(content))
    return folder


def second(**fields):
    return lambda item: item["annotations"][1].update(fields)


DIFFERENCES = {
    "label": second(label="cat"),
    "score": second(score=0.5),
    "bbox": second(bbox=[40, 10, 20, 27]),
    "polygon": second(polygon=[[50, 6], [64, 20], [50, 34], [36, 20]]),
    "segmentation": second(segmentation=masks.encode(square(42))),
    "fields": lambda item: [each.pop("segmentation") for each in item["annotations"]],
    "count": lambda item: item["annotations"].pop(),
    "only one model finds": lambda item: item["annotations"].append(item["annotations"][-1]),
    "anomaly_score": lambda item: item.update(anomaly_score=0.8),
    "feature_vector": lambda item: item.update(feature_vector=[0.6, -1.0]),
    "the mask differs": lambda item: item.update(mask=square(20, 40)),
    "b.png": lambda item: item.update(image="b.png"),
}


@pytest.mark.parametrize("tolerance", [FP32, FP16])
@pytest.mark.parametrize("part", DIFFERENCES)
def test_one_difference_fails(tmp_path, part, tolerance):
    with pytest.raises(AssertionError, match=part):
        assert_same_answers(written(tmp_path / "a"), written(tmp_path / "b", DIFFERENCES[part]), tolerance)


def test_rounding_and_the_order_of_ties_and_corners_pass(tmp_path):
    def rounded(item):
        best, *tied = item["annotations"]
        best.update(score=0.901, bbox=[5.1, 10, 20, 20], polygon=best["polygon"][1:] + best["polygon"][:1])
        item["annotations"] = [best, *reversed(tied)]

    assert_same_answers(written(tmp_path / "a"), written(tmp_path / "b", rounded), FP32)


@pytest.mark.parametrize(
    ("lost", "tolerance", "passes"), [([9], FP16, True), ([9], FP32, False), ([8, 9], FP16, False), ([0], FP16, False)]
)
def test_in_fp16_one_of_twenty_may_be_suppressed_but_not_the_best(tmp_path, lost, tolerance, passes):
    def crowd(without):
        rows = [annotation("cat", 0.9 - row / 100, 4 * row) for row in range(20) if row not in without]
        return lambda item: item.update(annotations=rows)

    folders = written(tmp_path / "a", crowd([])), written(tmp_path / "b", crowd(lost))
    with nullcontext() if passes else pytest.raises(AssertionError, match="only one model finds"):
        assert_same_answers(*folders, tolerance)


@pytest.mark.parametrize(
    ("swapped_score", "limit", "passes"), [(0.5, 3, True), (0.5, None, False), (0.5, 4, False), (0.5001, 3, False)]
)
def test_only_a_tie_for_the_last_place_of_a_full_list_may_go_either_way(tmp_path, swapped_score, limit, passes):
    def rows(left):
        found = [annotation("cat", 0.9, 5), annotation("dog", swapped_score, left), annotation("dog", 0.5, 70)]
        return lambda item: item.update(annotations=found)

    folders = written(tmp_path / "a", rows(10)), written(tmp_path / "b", rows(40))
    with nullcontext() if passes else pytest.raises(AssertionError, match="only one model finds"):
        assert_same_answers(*folders, FP32, limit)
