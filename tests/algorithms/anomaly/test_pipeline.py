"""Thresholds, metrics and verdicts, on maps that the test draws."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score

from otx.algorithms.anomaly.pipeline import AnomalyDetectionPipeline, AnomalyPipeline, AnomalySegmentationPipeline
from otx.algorithms.anomaly.thresholds import LEAST_SPREAD, false_alarm_threshold, summary
from otx.api.errors import InputError
from otx.runtime.items import Annotations, Item
from otx.runtime.media.images import ArraySource

PLAIN = {"labels": ["Normal", "Anomalous"], "input_size": (16, 16)}
RED_IS_DISTANCE = {"model": lambda inputs: {"anomaly_map": inputs["image"][:, :1].astype(np.float32)}}


def item_of(distances, defect=False, mask=None):
    pixels = np.repeat(np.asarray(distances, np.uint8)[..., None], 3, axis=2)
    index_map = None if mask is None else (lambda: mask * 2)
    return Item(ArraySource(pixels), "a", 16, 16, Annotations(np.array([int(defect)])), index_map)


def scorable(pipeline, items):
    return [
        pipeline.evaluator().condense(*pair)
        for pair in zip(items, pipeline.predict(items, RED_IS_DISTANCE), strict=True)
    ]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000))
def test_metrics_equal_those_of_scikit_learn(seed):
    random = np.random.default_rng(seed)
    defects = np.arange(24) % 2 == 1
    masks = (random.random((24, 16, 16)) < 0.05) & defects[:, None, None]
    maps = random.integers(1, random.integers(20, 60, (24, 1, 1)), (24, 16, 16)) + masks * random.integers(30)
    items = [item_of(maps[n], defects[n], masks[n] if defects[n] else None) for n in range(24)]
    found = scorable(AnomalyPipeline(**PLAIN), items)
    tuned = AnomalyPipeline(**PLAIN).evaluator().fit_thresholds(items, found)
    scores, peaks = tuned.evaluator().score(items, found), maps.max(axis=(1, 2))
    assert scores["image_AUROC"] == pytest.approx(roc_auc_score(defects, peaks))
    assert scores["pixel_AUROC"] == pytest.approx(roc_auc_score(masks.ravel(), maps.ravel()))
    assert scores["image_F1"] == pytest.approx(max(f1_score(defects, peaks >= limit) for limit in peaks))
    assert scores["pixel_F1"] == pytest.approx(f1_score(masks.ravel(), maps.ravel() >= tuned.pixel_threshold))
    verdicts = [tuned.apply_threshold(one).annotations.labels.tolist() for one in tuned.predict(items, RED_IS_DISTANCE)]
    assert scores["image_F1"] == pytest.approx(f1_score(defects, np.ravel(verdicts)))


@pytest.mark.parametrize(("count", "rate"), [(400, 0.05), (400, 0.01), (40, 0.01), (10, 0.01), (40, 0.2)])
@pytest.mark.parametrize("scale", [0.5, 0.15], ids=["wide", "as narrow as DINOv2's"])
def test_the_false_alarm_rate_holds_for_new_good_images(count, rate, scale):
    random = np.random.default_rng(0)
    limits = [false_alarm_threshold(summary(random.gumbel(5, scale, count)), rate, LEAST_SPREAD) for _ in range(300)]
    alarms = np.mean(random.gumbel(5, scale, (300, 500)) > np.array(limits)[:, None])
    assert 0.4 * rate < alarms < 1.25 * rate


def test_a_model_of_version_1_keeps_the_threshold_that_it_had():
    stored = AnomalyPipeline(**PLAIN, good_scores=[9.7, 9.8, 9.9, 10, 10, 10.1, 10.2, 10.3])
    assert stored.image_threshold == pytest.approx(12.3074, abs=1e-4)


def test_the_rate_applies_without_enough_defects_or_when_asked_for():
    items = [item_of(np.full((16, 16), level), level > 150) for level in (*range(1, 100), *range(200, 220, 2))]
    pipeline = AnomalyPipeline(**PLAIN, false_alarm_rate=0.1)
    found = scorable(pipeline, items)
    assert pipeline.evaluator().fit_thresholds(items, found).image_threshold == 149.5
    assert replace(
        pipeline.evaluator().fit_thresholds(items, found), prefers_defects=False
    ).image_threshold == pytest.approx(90, abs=0.2)
    only_good = pipeline.evaluator().fit_thresholds(items[:99], found[:99])
    assert only_good.evaluator().score(items[:99], found[:99]) == {"good_passed": pytest.approx(90 / 99)}


@pytest.mark.parametrize(("worst_good", "ceiling", "wanted"), [(50, None, 60), (70, None, 135), (70, 72, 72)])
def test_after_feedback_the_threshold_rises_only_to_make_fewer_mistakes(worst_good, ceiling, wanted):
    items = [item_of(np.full((16, 16), level), level > 150) for level in (40, worst_good, *range(200, 210))]
    pipeline = AnomalyPipeline(**PLAIN, defect_threshold=60, has_feedback=True, threshold_ceiling=ceiling)
    assert pipeline.evaluator().fit_thresholds(items, scorable(pipeline, items)).image_threshold == wanted


def test_regions_are_reported_as_the_task_says_and_only_for_an_anomalous_image():
    distances = np.full((16, 16), 10)
    distances[2:5, 3:9], distances[10:12, 10:12] = 150, 70
    items, limits = (
        [item_of(distances), item_of(distances.clip(0, 90))],
        {"defect_threshold": 100, "mask_threshold": 50},
    )

    def records(kind):
        pipeline = kind(**PLAIN, **limits)
        answers = zip(items, pipeline.predict(items, RED_IS_DISTANCE), strict=True)
        return [pipeline.record(item, pipeline.apply_threshold(found)) for item, found in answers]

    bad, good = records(AnomalyDetectionPipeline)
    assert [(entry["score"], entry.get("bbox")) for entry in bad["annotations"]] == [
        (0.75, None),
        (0.75, [3, 2, 6, 3]),
        (pytest.approx(0.35), [10, 10, 2, 2]),
    ]
    assert (good["anomaly_score"], good["annotations"]) == (0.45, [{"label": "Normal", "score": 0.55}])
    bad, good = records(AnomalySegmentationPipeline)
    assert np.array_equal(bad["mask"], distances > 50) and not good["mask"].any()
    assert "mask" not in records(AnomalyPipeline)[0]


def test_defects_are_never_learned_and_good_images_are_held_out():
    pipeline, blank = AnomalyPipeline(**PLAIN), np.zeros((16, 16))
    good, defects = [item_of(blank) for _ in range(10)], [item_of(blank, True) for _ in range(3)]
    train, val = pipeline.evaluator().split(good + defects[:1], defects[1:], seed=0)
    assert len(train) == 8 and set(train) | set(val) == {*good, *defects} and not set(train) & set(val)
    assert [len(part) for part in pipeline.evaluator().split(good, good, seed=0)] == [8, 2]
    with pytest.raises(InputError, match="at least three good images"):
        pipeline.evaluator().split(good[:2], [], seed=0)
