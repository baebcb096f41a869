from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from otx.algorithms.anomaly.pipeline import AnomalyPipeline
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.segmentation.pipeline import SegmentationPipeline
from otx.runtime.error_analysis import Reviewer
from otx.runtime.items import IGNORED, Annotations, Item, Prediction
from otx.runtime.ranking_metrics import THRESHOLDS, Scored

PROPERTY = settings(derandomize=True, max_examples=15, deadline=None)
seeds = st.integers(0, 10_000)
NAMES = ["a", "b", "c"]
FLAT = ClassificationPipeline(labels=NAMES, input_size=(8, 8), exclusive=[[0, 1, 2]], independent=[], parents=[-1] * 3)
DETECTOR = DetectionPipeline(labels=NAMES, input_size=(8, 8), threshold=0.5)


def item(labels=(), boxes=None, crowd=None, **fields):
    columns = {name: np.array(value) for name, value in {"boxes": boxes, "crowd": crowd}.items() if value is not None}
    return Item(None, "x", 100, 100, Annotations(np.array(labels, int), **columns), **fields)


def told(pipeline, truth, found):
    mistakes = pipeline.reviewer().mistakes(truth, pipeline.evaluator().condense(truth, found))
    return [(each.kind, each.truth, each.predicted, each.score) for each in mistakes]


@PROPERTY
@given(seeds)
def test_a_curve_has_the_points_of_scikit_learn(seed):
    random = np.random.default_rng(seed)
    scores, right = random.integers(0, 20, 60) / 20, np.append(random.random(59) < 0.4, True)
    precision, recall, _ = metrics.precision_recall_curve(right, scores)
    ours = np.column_stack(Scored(scores, right, ~right, right.sum()).curve())[1:]
    assert set(map(tuple, ours.round(9))) <= set(map(tuple, np.column_stack([recall, precision]).round(9)))
    assert set(ours[:, 0].round(9)) == set(recall.round(9)) - {0}


@PROPERTY
@given(seeds)
def test_classes_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    true, probabilities = np.append(random.integers(0, 3, 30), range(3)), random.dirichlet([1] * 3, 33)
    items, found = [item([label]) for label in true], [Prediction(probabilities=row) for row in probabilities]
    findings, guessed = FLAT.reviewer().findings(items, found), probabilities.argmax(1)
    confusion = [[findings.confusion[row, column] for column in NAMES] for row in NAMES]
    assert confusion == metrics.confusion_matrix(true, guessed).tolist()
    expected = metrics.precision_recall_fscore_support(true, guessed, zero_division=np.nan)
    np.testing.assert_allclose([findings.by_label[name] for name in ("Precision", "Recall", "F1", "Images")], expected)
    assert [len(told(FLAT, *pair)) for pair in zip(items, found, strict=True)] == (true != guessed).tolist()
    passed = probabilities >= THRESHOLDS[29]
    assert findings.trade_off["F1"][29] == pytest.approx(metrics.f1_score(np.eye(3)[true], passed, average="micro"))


def test_mistakes_in_a_hierarchy():
    names = ["animal", "vehicle", "dog", "cat", "blurred"]
    tree = replace(FLAT, labels=names, exclusive=[[0, 1], [3, 2]], independent=[4], parents=[-1, -1, 0, 0, -1])
    found = Prediction(probabilities=np.array([0.2, 0.8, 0.9, 0.1, 0.7]))
    assert told(tree, item([2]), found) == [
        ("wrong label", "animal", "vehicle", 0.8),
        ("false positive", "", "blurred", 0.7),
        ("missed", "dog", "", 0.9),
    ]
    assert told(tree, item([1, 4]), found) == []


def test_each_kind_of_mistake_about_objects():
    boxes = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 90, 30], [0, 50, 10, 60]], float)
    truth = item([0, 0, 0, 0, 2], boxes, crowd=[False, False, False, True, False], ignored_labels=(2,))
    rows = [(0, 0.9, 0), (0, 0.8, 0), (1, 0.7, 1), (0, 0.6, 3), (2, 0.55, 0), (0, 0.3, 2), (1, 0.2, 4)]
    labels, scores, places = map(np.array, zip(*rows, strict=True))
    assert told(DETECTOR, truth, Prediction(Annotations(labels, scores, boxes[places]))) == [
        ("false positive", "a", "a", 0.8),
        ("false positive", "a", "b", 0.7),
        ("missed", "a", "b", None),
        ("missed", "a", "", 0.3),
    ]


@PROPERTY
@given(seeds)
def test_the_listed_objects_account_for_the_f1_score(seed):
    random, items, found = np.random.default_rng(seed), [], []
    pipeline = replace(DETECTOR, class_thresholds={"b": 0.2})

    def boxes(count):
        return np.tile(random.integers(0, 3, (count, 2)) * 8, 2) + np.array([0.0, 0, 30, 30])

    for count in (3, *random.integers(0, 5, 6)):
        items.append(item(random.integers(0, 3, count), boxes(count)))
        guesses = random.integers(0, 6)
        rows = Annotations(random.integers(0, 3, guesses), np.sort(random.random(guesses))[::-1], boxes(guesses))
        found.append(pipeline.evaluator().condense(items[-1], Prediction(rows)))
    kinds = Counter(
        each.kind for pair in zip(items, found, strict=True) for each in pipeline.reviewer().mistakes(*pair)
    )
    findings = pipeline.reviewer().findings(items, found)
    totals = [findings.by_label[name].sum() for name in ("Missed", "False positives")]
    assert [kinds["missed"], kinds["false positive"]] == totals
    hits = sum(len(each.truth) for each in items) - kinds["missed"]
    assert 2 * hits / (2 * hits + kinds.total()) == pytest.approx(pipeline.evaluator().score(items, found)["F1"])
    assert findings.trade_off["F1"][49] == pytest.approx(DETECTOR.evaluator().score(items, found)["F1"])


@PROPERTY
@given(seeds)
def test_the_trade_off_of_pixels_is_what_that_threshold_gives(seed):
    random, pipeline = np.random.default_rng(seed), SegmentationPipeline(labels=NAMES, input_size=(8, 8), threshold=0)
    true, guessed = random.integers(IGNORED, 4, (2, 20, 20))
    truth = item(index_map=lambda: true)
    found = Prediction(index_map=guessed.clip(0), confidence_map=random.random((20, 20)))
    condensed, scored = pipeline.evaluator().condense(truth, found), true != IGNORED
    assert sum(each.pixels for each in pipeline.reviewer().mistakes(truth, condensed)) == (
        (true != found.index_map)[scored].sum()
    )
    kept = pipeline.apply_threshold(found, THRESHOLDS[59]).index_map[scored]
    expected = metrics.precision_recall_fscore_support(true[scored], kept, labels=[1, 2, 3], average="micro")[:3]
    assert [rates[59] for rates in pipeline.reviewer().findings([truth], [condensed]).trade_off.values()] == (
        pytest.approx(expected)
    )


def test_anomaly_verdicts_whichever_label_comes_first():
    pipeline = AnomalyPipeline(labels=["bad", "good"], input_size=(8, 8), anomalous=0, defect_threshold=2.0)
    items = [item([label]) for label in (1, 1, 1, 0, 0)]
    found = [Prediction(saliency=np.full((1, 2, 2), distance)) for distance in (0.4, 0.8, 3.0, 1.0, 4.0)]
    assert [told(pipeline, *pair) for pair in zip(items, found, strict=True)] == [
        [],
        [],
        [("false positive", "good", "bad", 0.75)],
        [("missed", "bad", "good", 0.25)],
        [],
    ]
    condensed = list(map(pipeline.evaluator().condense, items, found))
    findings = pipeline.reviewer().findings(items, condensed)
    assert findings.confusion == {("good", "good"): 2, ("good", "bad"): 1, ("bad", "good"): 1, ("bad", "bad"): 1}
    assert [rates[49] for rates in findings.trade_off.values()] == pytest.approx([2 / 3, 1 / 2, 1 / 2])
    assert list(pipeline.reviewer().findings(items[:3], condensed[:3]).trade_off) == ["Good passed"]


def test_a_task_without_a_reviewer_lists_the_images_that_score_low():
    reviewer, found = Reviewer(FLAT), Prediction(probabilities=np.array([0.7, 0.2, 0.1]))
    assert [[each.kind for each in reviewer.mistakes(item(labels), found)] for labels in ([0], [1], [])] == [
        [],
        ["low Accuracy"],
        [],
    ]
