import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otx.api.configuration import ConfigurableParameters
from otx.api.entities.annotation import Annotation, AnnotationSceneEntity, AnnotationSceneKind
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.image import Image
from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.label_schema import LabelGroup, LabelSchemaEntity
from otx.api.entities.metrics import ScoreMetric
from otx.api.entities.model import ModelConfiguration, ModelEntity
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.shapes.polygon import Point, Polygon
from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.usecases.evaluation.averaging import MetricAverageMethod
from otx.api.usecases.evaluation.metrics_helper import MetricsHelper

METRICS = {
    "accuracy": MetricsHelper.compute_accuracy,
    "f_measure": MetricsHelper.compute_f_measure,
    "dice": MetricsHelper.compute_dice_averaged_over_pixels,
    "anomaly_detection": MetricsHelper.compute_anomaly_detection_scores,
    "anomaly_segmentation": MetricsHelper.compute_anomaly_segmentation_scores,
}


def result_set(labels, images, domain="DETECTION", groups=None, anomalous=(), **_):
    """From the layout of the reference cases."""
    by_name = {
        name: LabelEntity(name, Domain[domain], id=id, is_anomalous=name in anomalous) for id, name in enumerate(labels)
    }

    def annotation(labels, box=(0, 0, 1, 1), polygon=None):
        shape = Polygon([Point(*point) for point in polygon]) if polygon else Rectangle(*box)
        return Annotation(shape, [ScoredLabel(by_name[name], score) for name, score in labels.items()])

    def item(image, side):
        pixels = np.zeros((image.get("height", 32), image.get("width", 32), 3), np.uint8)
        scene = AnnotationSceneEntity([annotation(**each) for each in image[side]], AnnotationSceneKind.ANNOTATION)
        return DatasetItemEntity(Image(pixels), scene)

    members = groups or {"labels": labels}
    schema = LabelSchemaEntity(None, [LabelGroup(name, map(by_name.get, names)) for name, names in members.items()])
    model = ModelEntity(None, ModelConfiguration(ConfigurableParameters(header=""), schema))
    datasets = [DatasetEntity([item(image, side) for image in images]) for side in ("truth", "prediction")]
    return ResultSetEntity(model, *datasets)


def by_name(scores):
    return {score.name: score.value for score in scores}


def details(metric, results):
    compute = METRICS[metric]
    if metric == "accuracy":
        return {average.name.lower(): compute(results, average).accuracy.value for average in MetricAverageMethod}
    if metric == "dice":
        overall = {each.name.lower(): compute(results, each).overall_dice.value for each in MetricAverageMethod}
        return {**overall, "per_label": by_name(compute(results).dice_per_label.values())}
    if metric == "f_measure":
        varied = compute(results, vary_confidence_threshold=True)
        return {
            "f_measure": varied.f_measure.value,
            "f_measure_without_vary": compute(results).f_measure.value,
            "best_threshold": varied.best_confidence_threshold.value,
            "per_label": by_name(varied.f_measure_per_label.values()),
            "additional_scores": by_name(varied.get_performance().additional_scores),
        }
    performance = compute(results).get_performance()
    return {"global": performance.global_score.value, "local": performance.local_score.value}


@pytest.mark.parametrize("position", range(12))
def test_scores_match_otx_1_6(golden, position):
    case = json.loads((golden / "metrics.json").read_text())["cases"][position]
    results = result_set(**case)
    performance = METRICS[case["metric"]](results).get_performance()
    actual = {"score": performance.score.value, **details(case["metric"], results)}
    assert performance.score.name == case["expected"].pop("score_name")
    assert actual == {name: pytest.approx(value, abs=1e-6) for name, value in case["expected"].items()}
    assert all(chart.metrics and chart.visualization_info.name for chart in performance.dashboard_metrics)


def image(truth, prediction):
    return {"truth": [{"labels": {truth: 1}}], "prediction": [{"labels": {prediction: 0.9}}] if prediction else []}


@pytest.mark.parametrize("metric", METRICS)
def test_datasets_must_pair_up(metric):
    with pytest.raises(ValueError, match="empty dataset"):
        METRICS[metric](result_set(["a"], []))
    results = result_set(["a"], [image("a", "a")])
    results.prediction_dataset = DatasetEntity()
    with pytest.raises(ValueError, match="0 items of predictions for 1"):
        METRICS[metric](results)


@pytest.mark.parametrize("metric", ["accuracy", "f_measure", "dice"])
def test_truth_that_was_loaded_with_other_ids_is_matched_by_name(metric):
    images = [image("cat", "cat"), image("dog", "dog")]
    results = result_set(["cat", "dog"], images)
    results.ground_truth_dataset = result_set(["dog", "cat"], images).ground_truth_dataset
    assert METRICS[metric](results).get_performance().score.value == 1


def test_names_that_differ_by_case_are_different_classes():
    results = result_set(["cat", "Cat", "All Classes"], [image("cat", "Cat"), image("All Classes", "All Classes")])
    measure = MetricsHelper.compute_f_measure(results)
    assert by_name(measure.f_measure_per_label.values()) == {"cat": 0, "Cat": 0, "All Classes": 1}
    assert measure.best_confidence_threshold is measure.f_measure_per_confidence is None


def test_the_confusion_matrix_shows_missing_predictions():
    results = result_set(["cat", "dog"], [image("cat", "cat"), image("cat", None), image("dog", "cat")])
    [matrix] = MetricsHelper.compute_accuracy(results).get_performance().dashboard_metrics[0].metrics
    assert matrix.column_labels == ["cat", "dog", "No prediction"]
    assert matrix.matrix_values.tolist() == [[0.5, 0, 0.5], [1, 0, 0]]


def test_anomalies_without_local_truth_have_only_a_global_score():
    results = result_set(["good", "bad"], [image("good", "good"), image("bad", "bad")], anomalous=["bad"])
    performance = MetricsHelper.compute_anomaly_segmentation_scores(results).get_performance()
    assert (performance.local_score, performance.score) == (None, ScoreMetric("f-measure", 1))


def test_a_score_is_never_nan():
    with pytest.raises(ValueError, match="NaN"):
        ScoreMetric("Accuracy", float("nan"))


boxes = st.tuples(st.floats(0, 0.2), st.floats(0, 0.2), st.floats(0.5, 1), st.floats(0.5, 1))
scores = st.dictionaries(st.sampled_from("ab"), st.floats(0, 1), min_size=1)
annotations = st.lists(st.fixed_dictionaries({"box": boxes, "labels": scores}), max_size=4)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.fixed_dictionaries({"truth": annotations, "prediction": annotations}), min_size=1, max_size=3))
def test_scores_are_fractions_that_ignore_the_order_of_images(images):
    for metric in ("f_measure", "dice"):
        forward, backward = (
            METRICS[metric](result_set("ab", each)).get_performance() for each in (images, images[::-1])
        )
        assert 0 <= forward.score.value == backward.score.value <= 1
