from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from otx.algorithms.detection.instance_pipeline import InstancePipeline
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.detection.rotated_pipeline import RotatedPipeline
from otx.api.errors import InputError
from otx.api.parameters import with_values
from otx.runtime.geometry import masks
from otx.runtime.items import Annotations, Prediction
from tests.algorithms.detection.scenes import LABELS, boxes_only, planned, scene, schema_of

FIELDS = {"labels": LABELS, "input_size": (64, 64)}
BOXES = [(0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10), (60, 0, 70, 10)]


def judged(pipeline, items, found):
    return [pipeline.evaluator().condense(item, Prediction(rows)) for item, rows in zip(items, found, strict=True)]


def noisy_set(seed):
    """Crowded truth with crowds and empty images, and predictions with misses, duplicates and tied scores."""
    random = np.random.default_rng(seed)
    items, found = [], []
    for count in (0, 1, 5, 12, 20, 7):
        shapes = random.uniform((15, 15, 10, 10, -1), (65, 65, 30, 30, 1), (count + 2, 5))
        labels = random.integers(2, size=count + 2)
        item = scene(80, 80, shapes[:count], labels[:count])
        items.append(replace(item, truth=replace(item.truth, crowd=random.random(count) < 0.15)))
        picks = random.integers(count + 2, size=2 * count + 1)
        guesses = shapes[picks] + random.normal(0, (1, 1, 1.5, 1.5, 0.05), (len(picks), 5))
        scores = np.sort(random.integers(1, 20, len(picks)) / 20)[::-1]
        found.append(replace(scene(80, 80, guesses, labels[picks]).truth, scores=scores))
    return items, found


def coco_of(sets):
    entries = [
        {
            "image_id": image,
            "category_id": int(rows.labels[row]),
            "bbox": [*rows.boxes[row, :2].tolist(), *(rows.boxes[row, 2:] - rows.boxes[row, :2]).tolist()],
            "segmentation": rows.masks[row],
            "area": masks.area(rows.masks[row]),
            "iscrowd": rows.crowd is not None and bool(rows.crowd[row]),
            "score": None if rows.scores is None else rows.scores[row],
        }
        for image, rows in enumerate(sets)
        for row in range(len(rows))
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image, "height": 80, "width": 80} for image in range(len(sets))],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("pipeline_class", "kind"), [(DetectionPipeline, "bbox"), (InstancePipeline, "segm")])
def test_average_precision_is_that_of_pycocotools(pipeline_class, kind, seed):
    items, found = noisy_set(seed)
    reference = COCOeval(coco_of([item.truth for item in items]), coco_of(found), kind)
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    pipeline = pipeline_class(**FIELDS)
    scores = pipeline.evaluator().score(items, judged(pipeline, items, found))
    assert 0.1 < scores["mAP"] < 0.9 and next(iter(scores)) == "mAP"
    assert [scores["mAP"], scores["AP50"], scores["AP75"]] == pytest.approx(reference.stats[:3], abs=1e-9)


def test_rotated_precision_tells_a_box_from_its_mirror_image():
    pipeline, items = RotatedPipeline(**FIELDS), [scene(80, 80, [(40, 40, 60, 10, 0.7)])]
    for angle, expected in ((0.7, 1), (0.7 - np.pi, 1), (-0.7, 0)):
        found = replace(scene(80, 80, [(40, 40, 60, 10, angle)]).truth, scores=np.ones(1))
        assert pipeline.evaluator().score(items, judged(pipeline, items, [found]))["mAP"] == expected


def test_the_metric_has_no_limit_of_its_own_on_objects():
    item = boxes_only(20, 9000, [(x, 0, x + 10, 10) for x in range(0, 9000, 20)])
    pipeline, found = DetectionPipeline(**FIELDS), replace(item.truth, scores=np.ones(450))
    assert pipeline.evaluator().score([item], judged(pipeline, [item], [found]))["mAP"] == 1


def test_a_label_that_an_image_was_not_checked_for_is_no_mistake_there():
    items = [boxes_only(80, 80, BOXES[:1]), boxes_only(80, 80, [])]
    found = [replace(items[0].truth, scores=np.array([score])) for score in (0.5, 0.9)]
    pipeline = DetectionPipeline(**FIELDS)
    assert pipeline.evaluator().score(items, judged(pipeline, items, found))["mAP"] == 0.5
    items[1] = replace(items[1], ignored_labels=(0,))
    assert pipeline.evaluator().score(items, judged(pipeline, items, found))["mAP"] == 1


def test_a_set_without_objects_cannot_be_scored():
    pipeline, items = DetectionPipeline(**FIELDS), [boxes_only(80, 80, [])]
    with pytest.raises(InputError, match="nothing to score"):
        pipeline.evaluator().score(items, judged(pipeline, items, [Annotations()]))


def test_the_threshold_comes_from_validation_unless_it_is_stated():
    items = [boxes_only(80, 80, BOXES[:2], [0, 1])]
    found = Annotations(np.array([0, 1, 0, 1]), np.array([0.9, 0.8, 0.61, 0.2]), np.array(BOXES, float))
    settings, pipeline = planned("detection-resnet18", items)
    tuned = pipeline.evaluator().fit_thresholds(items, judged(pipeline, items, [found]))
    assert 0.61 < tuned.threshold < 0.8
    assert tuned.configured(settings) == tuned

    by_class = tuned.configured(with_values(settings, {"postprocessing.class_thresholds": "red one=0.6"}, "a test"))
    assert by_class.apply_threshold(Prediction(found)).annotations.scores.tolist() == [0.9, 0.8, 0.61]

    stated = {"postprocessing": {"result_based_confidence_threshold": False, "confidence_threshold": 0.1}}
    fixed = tuned.configured(with_values(settings, stated, "a test"))
    assert fixed.evaluator().fit_thresholds(items, judged(fixed, items, [found])).threshold == 0.1


@pytest.mark.parametrize(
    ("text", "message"), [("grun=0.5", "Did you mean 'grün'"), ("grün=5", "0 to 1"), ("x", "LABEL=")]
)
def test_a_bad_class_threshold_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        planned("detection-resnet18", [boxes_only(80, 80, BOXES)], {"postprocessing.class_thresholds": text})


def two_labels_on_each_box(truth_has_both):
    """The second label on the first object outscores the right label on the last, so no threshold removes it."""
    boxes, labels = np.array([*BOXES, BOXES[0]], np.float32), np.array([0, 0, 0, 0, 1])
    item = boxes_only(64, 80, boxes[: 4 + truth_has_both], labels[: 4 + truth_has_both])
    return item, Annotations(labels, np.array([0.9, 0.9, 0.9, 0.5, 0.8]), boxes)


@pytest.mark.parametrize("truth_has_both", [False, True])
def test_validation_chooses_nms_across_labels_only_where_it_helps(truth_has_both):
    item, found = two_labels_on_each_box(truth_has_both)
    plain = DetectionPipeline(**FIELDS)
    condensed = judged(plain, [item], [found])
    fitted = plain.evaluator().fit_thresholds([item], condensed)
    assert fitted.class_agnostic_nms is not truth_has_both
    assert len(fitted.apply_threshold(Prediction(found)).annotations) == len(item.truth)
    assert fitted.evaluator().score([item], condensed)["F1"] == 1
    assert fitted.reviewer().mistakes(item, condensed[0]) == []
    assert fitted.export_spec().model_info("model", schema_of())["agnostic_nms"] is not truth_has_both


def test_a_stated_kind_of_nms_wins_over_validation():
    item, found = two_labels_on_each_box(truth_has_both=False)
    stated = DetectionPipeline(**FIELDS, stated_agnostic_nms="Never")
    assert not stated.evaluator().fit_thresholds([item], judged(stated, [item], [found])).class_agnostic_nms
