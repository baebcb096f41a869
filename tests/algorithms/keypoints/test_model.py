"""Scores, augmentation and a trained model."""

import json
import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import otx
from otx.algorithms.keypoints.pipeline import KeypointPipeline, find_pairs
from otx.algorithms.keypoints.task import keypoint_stream
from otx.api.entities.shapes.keypoints import Skeleton
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.api.parameters import with_values
from otx.api.templates import find_template
from otx.data.checks.prelabels import UNCHECKED_FILE
from otx.data.labels import build_schema
from otx.data.loading import check_data
from otx.data.shapes import read_pose, to_triples
from otx.runtime.items import Annotations, Item, Pose, Prediction
from otx.runtime.media.images import ArraySource
from otx.testing.datasets import write_needles
from tests.support import read_json, tiny_backbone

SIGMAS = [0.03, 0.05, 0.1]
NAMES = ["left_eye", "right_eye", "tail"]
SKELETON = Skeleton(NAMES, sigmas=dict(zip(NAMES, SIGMAS, strict=True)))
PIPELINE = KeypointPipeline(labels=["a", "b"], input_size=(64, 64), keypoint_names=NAMES)


def random_scene(random):
    """With unlabelled points, objects without any, crowds, and more than 20 predictions of a label."""
    count = random.integers(1, 7)
    starts, sides = random.uniform(0, 150, (count, 2)), random.uniform(10, 60, (count, 2))
    points = starts[:, None] + random.random((count, 3, 2)) * sides[:, None]
    flags = random.integers(0, 3, (count, 3, 1)) * (random.random((count, 1, 1)) > 0.15)
    areas = sides.prod(1) * random.uniform(0.3, 1, count)
    poses = [
        read_pose(SKELETON, own.ravel(), 3, area) for own, area in zip(np.dstack([points, flags]), areas, strict=True)
    ]
    truth = Annotations(random.integers(0, 2, count), None, np.hstack([starts, starts + sides]), keypoints=poses)
    truth = replace(truth, crowd=random.random(count) < 0.1)
    rows = random.integers(0, count, random.integers(1, 50))
    moved = points[rows] + random.normal(0, 1, (len(rows), 3, 2)) * random.uniform(0, 6, (len(rows), 1, 1))
    found = [Pose(Skeleton(NAMES), np.column_stack([own, np.ones(3)])) for own in moved]
    boxes = truth.boxes[rows] + random.choice([0, 300], (len(rows), 1))  # OKS does not look at them
    predicted = Annotations(truth.labels[rows], -np.sort(-random.random(len(rows))), boxes, keypoints=found)
    return Item(None, "a", 256, 256, truth), Prediction(predicted)


def as_coco(images):
    rows = [
        {"image_id": image, "category_id": int(objects.labels[row]), "bbox": [*box[:2], *(box[2:] - box[:2])]}
        | {"keypoints": to_triples(pose.points), "num_keypoints": len(pose.labelled_names), "area": pose.area or 1}
        | {"iscrowd": int(objects.is_crowd[row]), "score": 0 if objects.scores is None else objects.scores[row]}
        for image, objects in enumerate(images)
        for row, (pose, box) in enumerate(zip(objects.keypoints, objects.boxes, strict=True))
    ]
    coco = COCO()
    coco.dataset = {"images": [{"id": n} for n in range(len(images))], "categories": [{"id": 0}, {"id": 1}]}
    coco.dataset["annotations"] = [row | {"id": number} for number, row in enumerate(rows, 1)]
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(4))
def test_average_precision_is_that_of_pycocotools(seed):
    random, evaluator = np.random.default_rng(seed), PIPELINE.evaluator()
    items, found = zip(*(random_scene(random) for _ in range(10)), strict=True)
    scores = evaluator.score(items, list(map(evaluator.condense, items, found)))
    reference = COCOeval(as_coco([it.truth for it in items]), as_coco([one.annotations for one in found]), "keypoints")
    reference.params.kpt_oks_sigmas = np.array(SIGMAS)
    for step in (reference.evaluate, reference.accumulate, reference.summarize):
        step()
    assert [scores[name] for name in ("mAP", "AP50", "AP75")] == pytest.approx(reference.stats[:3], abs=1e-9)


def test_the_report_names_and_marks_the_worst_point():
    true = Pose(SKELETON, np.array([[20, 20, 1], [30, 20, 1], [25, 50, 1.0]]))
    truth = Annotations(np.array([0]), None, np.array([[10, 10, 40, 60.0]]), keypoints=[true])
    guess = replace(true, points=true.points + np.array([[0, 0, 0], [9, 12, 0], [0, 1, 0]]))
    item, found = Item(None, "a", 100, 100, truth), Prediction(replace(truth, scores=np.ones(1), keypoints=[guess]))
    condensed = PIPELINE.evaluator().condense(item, found)
    rows = PIPELINE.reviewer().findings([item], [condensed]).tables["Keypoints"][1:]
    assert [(row[0], row[2]) for row in rows] == [("right_eye", 15), ("tail", 1), ("left_eye", 0)]
    (mistake,) = PIPELINE.reviewer().mistakes(item, condensed)
    assert (mistake.truth, mistake.pixels, np.reshape(mistake.box, (2, 2)).mean(0).tolist()) == (
        "right_eye",
        15,
        [39, 32],
    )
    with pytest.raises(InputError, match="no keypoint 'tail'"):
        replace(PIPELINE, keypoint_names=NAMES[:2]).evaluator().condense(item, found)


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        ("left_eye,nose,right_eye", 1),
        ("L_Paw,R_Paw,earLeft,earRight,Hip L,Hip R,LWrist,RWrist", 4),
        ("leftover,rightover,tail,ear", 0),
        ("left_eye,right_eye,left_ear", 0),
        ("1,2,3", 0),
        ("K,L,M,R", 0),
        ("left_eye,right_eye,lpaw,rpaw", 0),
    ],
)
def test_names_give_the_pairs_only_if_each_side_has_its_partner(names, pairs):
    assert len(find_pairs(Skeleton(names.split(",")))) == 2 * pairs


def face(names, degrees=0):
    """A red, a green and a blue dot. Seen from the blue one, the red one is on the left."""
    turn = cv2.getRotationMatrix2D((64, 48), degrees, 1)
    points = np.rint(np.array([[54, 34, 1], [74, 34, 1], [64, 64, 1]]) @ turn.T).astype(int)
    pixels = np.zeros((96, 128, 3), np.uint8)
    for point, colour in zip(points.tolist(), (255 * np.eye(3)).tolist(), strict=True):
        cv2.circle(pixels, point, 4, colour, -1)
    pose = Pose(Skeleton(names), np.column_stack([points + 0.5, np.ones(3)]))
    box = np.hstack([points.min(0) - 5.5, points.max(0) + 6.5])
    return Item(ArraySource(pixels), "a", 128, 96, Annotations(np.array([0]), None, box[None], keypoints=[pose]))


def plan(items, values=None):
    values = {"learning_parameters.input_size": "96x128", "augmentation.colour_jitter": 0} | (values or {})
    chosen = with_values(find_template("keypoints-convnext-atto").default_settings(), values, "test")
    schema = build_schema(TaskType.KEYPOINT_DETECTION, ["face"], {}, {})
    return KeypointPipeline.from_dataset(chosen, schema, items), chosen


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 10_000), st.booleans(), st.booleans())
def test_points_move_with_the_pixels_and_left_stays_left(seed, has_pairs, vertical):
    items = [face(NAMES if has_pairs else ["a", "b", "c"], degrees) for degrees in range(0, 360, 45)]
    stream = keypoint_stream(items, *plan(items, {"augmentation.vertical_flip": vertical}))
    example = stream.example(seed % 8, np.random.default_rng(seed))
    for points, box in zip(example["keypoints"].numpy(), example["boxes"].numpy(), strict=True):
        (ax, ay), (bx, by) = points[:2, :2] - points[2, :2]
        assert ax * by - ay * bx > 0
        inner = np.abs(points[:, :2] % (64, 48) - (32, 24)) < (30, 22)  # not on the seam of a mosaic
        for channel in np.flatnonzero(inner.all(1) & (points[:, 2] > 0)):
            x, y = points[channel, :2].astype(int)
            seen = example["image"][:, y, x].numpy()
            assert seen.max() > 200 and seen.argmax() in ((0, 1) if has_pairs and channel < 2 else (channel,))
        assert (box[2:] - box[:2] <= np.ptp(points[:, :2], axis=0) + 2 * 6 * 1.25 + 0.01).all()


def test_paired_points_are_flipped_at_times():
    items = [face(NAMES)]
    stream = keypoint_stream(items, *plan(items, {"augmentation.mosaic": 0}))
    examples = [stream.example(0, np.random.default_rng(seed)) for seed in range(12)]
    assert {int(each["image"][:, *each["keypoints"][0, 0, [1, 0]].int()].argmax()) for each in examples} == {0, 1}


@pytest.mark.parametrize(("angles", "turns"), [(range(0, 360, 20), True), ([-10, 0, 10, 170, 180, 190], False)])
def test_only_objects_that_face_every_way_are_turned(angles, turns):
    assert plan([face(NAMES, degrees) for degrees in angles])[0].faces_every_way == turns


def test_a_new_class_brings_its_points_and_the_old_one_keeps_its_own(tmp_path):
    params = tiny_backbone() | {"learning_parameters.num_iters": 1, "learning_parameters.head_steps": 5}
    write_needles(tmp_path / "a")
    write_needles(tmp_path / "b", ["arrow"])
    (tmp_path / "b/data.yaml").write_text("names: [arrow]\nkpt_shape: [2, 2]\nkpt_names: {0: [tail, tip]}")
    first = otx.train("keypoints-convnext-atto", train_data_roots=tmp_path / "a", output=tmp_path / "1", params=params)
    second = otx.train(load_weights=first, train_data_roots=tmp_path / "b", output=tmp_path / "2", params=params)
    result = otx.load(second).predict(tmp_path / "a/images/test/test_0.png", threshold=0)
    assert result.keypoint_names == ["tail", "tip", "pivot"]
    assert {(entry["label"], *(score > 0 for *_, score in entry["keypoints"])) for entry in result["annotations"]} <= {
        ("needle", False, True, True),
        ("arrow", True, True, False),
    }
    assert "needle" in [entry["label"] for entry in result["annotations"]]


def test_a_model_reads_needles_over_the_whole_circle_and_pre_labels_them(tmp_path):
    write_needles(data := tmp_path / "dials", count=5)
    params = tiny_backbone() | {"learning_parameters.input_size": "96x128", "learning_parameters.num_iters": 1}
    params |= {"learning_parameters.head_steps": 150, "learning_parameters.head_views": 4}
    run = otx.train("keypoints-convnext-atto", train_data_roots=data, output=tmp_path / "run", params=params)
    model, errors = otx.load(run), []
    for item in check_data(data).subsets["test"]:
        lines = (model.predict(item.source.read(), threshold=0).keypoints[0], item.truth.keypoints[0].points)
        found, true = (math.atan2(*(tip - pivot)[:2]) for pivot, tip in lines)
        errors.append(abs(math.degrees(math.remainder(found - true, math.tau))))
    assert np.median(errors) < 5 and np.percentile(errors, 90) < 15

    images, export = data / "images/test", otx.export(load_weights=run, output=tmp_path / "e", end_to_end=True)
    answers = read_json(otx.predict(load_weights=export, input=images, annotation_format="coco", output=tmp_path / "p"))
    assert answers["keypoint_names"] == ["pivot", "tip"]
    assert json.loads(json.dumps(model.predict(images)[0]))["annotations"][0].keys() == {
        "label",
        "score",
        "bbox",
        "keypoints",
    }
    (tmp_path / "p/coco" / UNCHECKED_FILE).unlink()
    first = check_data(tmp_path / "p/coco").subsets["train"][0].truth.keypoints[0]
    np.testing.assert_allclose(
        first.points[:, :2], np.array(answers["items"][0]["annotations"][0]["keypoints"])[:, :2], atol=0.01
    )
