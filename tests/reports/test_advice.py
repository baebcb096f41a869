import re
from dataclasses import replace

import numpy as np
import pytest

from otx.algorithms.anomaly.pipeline import AnomalyPipeline
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.segmentation.pipeline import SegmentationPipeline
from otx.api.entities.task_type import TaskType
from otx.data.labelled import LabelledData
from otx.data.labels import build_schema
from otx.reports.advice import advise
from otx.reports.results import Results
from otx.reports.scoring import name_dataset
from otx.runtime.drawing.predictions import Mark, draw_prediction, label_colour
from otx.runtime.items import Annotations, Item, Prediction
from otx.runtime.media.images import ArraySource

NAMES = ["a", "b", "c"]
FLAT = ClassificationPipeline(labels=NAMES, input_size=(8, 8), exclusive=[[0, 1, 2]], independent=[], parents=[-1] * 3)
DETECTOR = DetectionPipeline(labels=NAMES, input_size=(100, 100))
BLACK = ArraySource(np.zeros((100, 100, 3), np.uint8))


def item(labels, boxes=None, side=100, name=""):
    return Item(BLACK, name, side, side, Annotations(np.array(labels, int), boxes=boxes))


def results_of(pipeline, items, found, model=None):
    answers = list(map(pipeline.evaluator().condense, items, found))
    return Results(pipeline, items, answers, pipeline.evaluator().score(items, answers), lambda: model)


def opening(results, **subsets):
    schema = build_schema(TaskType.CLASSIFICATION, results.pipeline.labels, {}, {})
    table, steps = advise(results, LabelledData(TaskType.CLASSIFICATION, "", schema, subsets)).elements
    return table, " ".join(getattr(steps, "steps", [steps]))


def test_a_weak_and_rare_class_comes_first():
    true, given = np.repeat([0, 1, 2], 20), np.repeat([0, 1, 0, 2], [20, 12, 9, 19])
    results = results_of(
        FLAT, [item([label]) for label in true], [Prediction(probabilities=p) for p in np.eye(3)[given]]
    )
    table, steps = opening(results, train=[item([label]) for label in np.repeat([0, 1, 2], [50, 7, 40])])
    assert table.rows == [["b", 0.6, 20, 7], ["c", 0.95, 20, 40]]
    assert steps.startswith("Label more images of 'b'.") and "7 training examples, where the median is 40" in steps
    assert "Check the labels of 'b' and 'a': 40%" in steps and "Score on more images. With 60" in steps


def test_a_model_without_mistakes_gets_no_advice():
    true = np.arange(90) % 3
    results = results_of(
        FLAT, [item([label]) for label in true], [Prediction(probabilities=p) for p in np.eye(3)[true]]
    )
    assert opening(results) == ("", "The numbers point to no single step.")


@pytest.mark.parametrize(
    ("side", "found_row", "tile", "remedy"),
    [
        (200, 1, 0, "larger --input-size"),
        (400, 1, 0, "enable_tiling"),
        (400, 1, 200, "smaller tiling"),
        (400, 0, 0, ""),
    ],
)
def test_missed_small_objects_call_for_more_detail(side, found_row, tile, remedy):
    boxes = np.array([[0.0, 0, 20, 20], [30, 30, 190, 190]])
    found = Prediction(Annotations(np.array([0]), np.array([0.9]), boxes[[found_row]]))
    _, steps = opening(results_of(replace(DETECTOR, tile_size=tile), [item([0, 0], boxes, side)] * 6, [found] * 6))
    assert remedy in steps and ("It misses 6 of the 6 objects that are under" in steps) == bool(remedy)


@pytest.mark.parametrize(("input_side", "is_advised"), [(25, True), (100, False)])
def test_a_thin_class_that_shrinking_loses_calls_for_more_detail(input_side, is_advised):
    true = np.ones((100, 100), np.int16)
    true[0] = 2
    pipeline = SegmentationPipeline(labels=NAMES, input_size=(input_side,) * 2, threshold=0)
    results = results_of(pipeline, [replace(item([]), index_map=lambda: true)], [Prediction(index_map=0 * true + 1)])
    assert ("4.0 times smaller, and misses much of 'b'" in opening(results)[1]) == is_advised


@pytest.mark.parametrize(("score", "is_advised"), [(0.3, True), (0.6, False)])
def test_a_threshold_that_costs_f1_calls_for_calibration(score, is_advised):
    box = np.array([[0.0, 0, 50, 50]])
    found = Prediction(Annotations(np.array([0]), np.array([score]), box))
    assert ("otx calibrate" in opening(results_of(DETECTOR, [item([0], box)], [found]))[1]) == is_advised


def test_calibration_is_not_advised_where_the_command_would_refuse(monkeypatch):
    monkeypatch.delattr(type(DETECTOR.evaluator()), "calibrate")
    box = np.array([[0.0, 0, 50, 50]])
    found = Prediction(Annotations(np.array([0]), np.array([0.3]), box))
    assert "otx calibrate" not in opening(results_of(DETECTOR, [item([0], box)], [found]))[1]


def test_a_detectors_confusion_counts_each_object_once():
    boxes = np.arange(4)[:, None] * 20.0 + [0, 0, 10, 10]
    rows = [(0, 0.9, 0), (0, 0.8, 0), (1, 0.7, 1), (2, 0.6, 1), (1, 0.6, 3), (0, 0.3, 2)]
    labels, scores, places = map(np.array, zip(*rows, strict=True))
    results = results_of(
        DETECTOR, [item([0, 0, 0], boxes[:3])], [Prediction(Annotations(labels, scores, boxes[places]))]
    )
    cells = [("a", "a"), ("a", "b"), ("a", "(none)"), ("(none)", "a"), ("(none)", "b"), ("(none)", "c")]
    assert results.findings.confusion == dict.fromkeys(cells, 1)


def test_pictures_cover_each_kind_of_mistake_and_count_the_rest(tmp_path):
    pipeline = AnomalyPipeline(labels=["good", "bad"], input_size=(8, 8), defect_threshold=2.0)
    items = [item([n >= 20], name=str(n)) for n in range(26)]
    maps = {each: np.full((1, 1, 8, 8), 1.9 if each.truth.labels[0] else 9.0, np.float32) for each in items}

    class Model:
        def candidates(self, chosen):
            return [
                (each, *pipeline.predict([each], {"model": lambda _, own=each: {"anomaly_map": maps[own]}}))
                for each in chosen
            ]

    results = results_of(pipeline, items, [found for _, found in Model().candidates(items)], Model())
    summary, key, *pictures = results.sections(tmp_path / "mistakes.csv")[-1].elements
    assert [picture.remarks[0].partition(":")[0] for picture in pictures] == ["False positive", "Missed"] * 6
    assert "Not shown are 14 images, with 14 false positive;" in summary
    assert key.is_scale and list(pictures[0].sides) == ["Truth", "Prediction", "Anomaly map"]
    assert re.search(r"false alarms back \(20\).*missed defects back \(6\)", opening(results)[1])


@pytest.mark.parametrize("others", [0, 40])
def test_a_wrong_label_is_not_hidden_by_the_right_one(others):
    box = [20.0, 40, 90, 90]
    found = Annotations(
        np.array([0, 1] + [0] * others), np.linspace(0.9, 0.6, 2 + others), np.array([box] * (2 + others))
    )
    alone = draw_prediction(DETECTOR, item([]), Prediction(found[1:2]))
    picture = draw_prediction(DETECTOR, item([]), Prediction(found), marks=[Mark("b", box)])
    np.testing.assert_array_equal(picture[28:39, 22:50], alone[28:39, 22:50])  # its caption
    assert picture[80, 20].tolist() == pytest.approx(label_colour(1), abs=60)
    assert (picture[14:24, 22:50] == label_colour(0)).all(2).any() == (not others)  # the right one's moves aside


def test_a_dataset_is_named_without_the_folders_that_hold_it():
    assert name_dataset(["/home/me/chess/images/test", "/home/me/batch 2", "/val"]) == "chess/images/test, batch 2, val"
