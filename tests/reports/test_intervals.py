from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from benchmarks import intervals as simulated
from otx.algorithms.anomaly.pipeline import AnomalyPipeline
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.algorithms.detection.metrics import DetectionEvaluator
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.segmentation.pipeline import SegmentationPipeline
from otx.commands.compare import state_verdict
from otx.reports.intervals import paired_interval, score_interval
from otx.runtime.evaluator import Evaluator
from otx.runtime.items import Annotations, Item, Prediction

COMMON = {"labels": simulated.LABELS, "input_size": (8, 8)}
DETECTOR = DetectionPipeline(**COMMON)
ANOMALY = AnomalyPipeline(labels=["good", "bad"], input_size=(8, 8), defect_threshold=10.5)


def tagged(random):
    """Probabilities with ties, for labels of which several may apply."""
    labels = np.append(np.flatnonzero(random.random(2) < 0.4), [2] * (random.random() < 0.8)).astype(int)
    return Item(None, "", 1, 1, Annotations(labels)), [Prediction(probabilities=random.integers(0, 6, 3) / 5)]


def with_crowds(random):
    item, answers = simulated.detected(random)
    truth = replace(item.truth, crowd=random.random(len(item.truth)) < 0.2)
    return replace(item, truth=truth, ignored_labels=(1,) * (random.random() < 0.2)), answers


def good_only(random):
    item, answers = simulated.inspected(random)
    return replace(item, truth=Annotations(np.array([0]))), answers


FAMILIES = {
    "hierarchy": (ClassificationPipeline(**COMMON, exclusive=[[0, 1]], independent=[2], parents=[-1, -1, 0]), tagged),
    "multi-label": (ClassificationPipeline(**COMMON, exclusive=[], independent=[0, 1, 2], parents=[-1] * 3), tagged),
    "objects": (DETECTOR, with_crowds),
    "pixels": (SegmentationPipeline(**COMMON, threshold=0), simulated.segmented),
    "anomaly": (ANOMALY, simulated.inspected),
    "good images": (ANOMALY, good_only),
}


def answered(evaluator, outcome, count, random):
    items, answers = zip(*(outcome(random) for _ in range(count)), strict=True)
    return items, [evaluator.condense(item, own[0]) for item, own in zip(items, answers, strict=True)]


def mean_of(values):
    return lambda counts: counts @ values / counts.sum(1)


@pytest.mark.parametrize("family", FAMILIES)
@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.integers(0, 10_000))
def test_the_fast_resampling_gives_the_score_of_the_repeated_images(family, seed):
    (pipeline, outcome), random = FAMILIES[family], np.random.default_rng(seed)
    evaluator = pipeline.evaluator()
    items, found = answered(evaluator, outcome, 12, random)
    counts = np.vstack([random.multinomial(12, np.full(12, 1 / 12), 4), 12 * np.eye(12, dtype=int)[:1]])
    expected = Evaluator.weighted_score(evaluator, items, found)(counts)
    np.testing.assert_allclose(evaluator.weighted_score(items, found)(counts), expected)


def test_a_plugin_with_its_own_metric_does_not_inherit_the_shortcut():
    class ByF1(DetectionEvaluator):
        def score(self, truth, found):
            return {"F1": super().score(truth, found)["F1"]}

    evaluator = ByF1(DETECTOR)
    items, found = answered(evaluator, simulated.detected, 8, np.random.default_rng(0))
    assert evaluator.weighted_score(items, found)(np.ones((1, 8), int)) == [evaluator.score(items, found)["F1"]]


@pytest.mark.parametrize(("right", "images"), [(50, 50), (49, 50), (40, 50), (0, 20), (180, 200), (90_000, 100_000)])
def test_the_interval_of_an_accuracy_is_close_to_that_of_jeffreys(right, images):
    low, high = score_interval(right / images, mean_of(np.arange(images) < right), images)
    expected = stats.beta(right + 0.5, images - right + 0.5).interval(0.95)
    assert (low, high) == pytest.approx(expected, abs=0.15 * (expected[1] - expected[0]))
    assert low <= right / images <= high


@pytest.mark.parametrize("images", [8, 50, 200])
def test_the_interval_of_a_difference_is_that_of_the_paired_t_test(images):
    a, b = np.random.default_rng(images).random((2, images)) / 2
    expected = stats.ttest_rel(b, a).confidence_interval()
    found = paired_interval(b.mean() - a.mean(), mean_of(a), mean_of(b), images)
    assert found == pytest.approx(expected, abs=0.05 * (expected.high - expected.low))


@pytest.mark.parametrize(
    ("fixed", "broken", "images", "opening"),
    [
        (12, 1, 50, "B is better than A."),
        (1, 12, 50, "B is worse than A."),
        (5, 3, 50, "There is no clear difference"),
        (0, 0, 50, "There is no clear difference"),
        (3, 0, 3, "There are too few images"),
    ],
)
def test_the_verdict(fixed, broken, images, opening):
    a, b = np.arange(images) >= fixed, np.arange(images)[::-1] >= broken
    interval = paired_interval(b.mean() - a.mean(), mean_of(a), mean_of(b), images)
    assert state_verdict("Accuracy", b.mean() - a.mean(), interval, images).startswith(opening)
    assert (interval[0] <= 0 <= interval[1]) == opening.startswith("There")
