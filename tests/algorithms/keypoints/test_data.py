"""Keypoints in each format and as entities."""

import json
from dataclasses import replace

import numpy as np
import pytest

import otx
from otx.api.entities.shapes.keypoints import HIDDEN, Keypoint, Keypoints
from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.entities.task_type import TaskType
from otx.data.entities.from_entities import items_from_entities, read_prediction
from otx.data.entities.to_entities import entity_from_item
from otx.data.labels import label_names
from otx.data.loading import check_data
from tests.data.builders import image

FISH = {"id": 1, "name": "fish", "keypoints": ["nose", "fin a", "fin b"], "skeleton": [[1, 2], [1, 3]]}
FISH |= {"flip_idx": [0, 2, 1], "sigmas": [0.03, 0.1, 0.1]}
NEEDLE = {"id": 2, "name": "needle", "keypoints": ["pivot", "tip"]}
ROWS = [
    {"category_id": 1, "bbox": [2, 2, 12, 10], "area": 70, "keypoints": [3, 4, 2, 0, 0, 0, 12.5, 9, 1]},
    {"category_id": 2, "keypoints": [18, 5, 2, 28, 15, 2]},
]
POINTS = {
    "fish": {"nose": (3, 4, 1), "fin b": (12.5, 9, HIDDEN)},
    "needle": {"pivot": (18, 5, 1), "tip": (28, 15, 1)},
}


def write_coco(root, rows=ROWS, categories=(FISH, NEEDLE)):
    image(root / "a.png")
    annotations = [row | {"id": number, "image_id": 1} for number, row in enumerate(rows)]
    content = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": annotations, "categories": categories}
    (root / "labels.json").write_text(json.dumps(content))
    return root


def points_of(truth, names):
    return {
        names[label]: dict(zip(pose.labelled_names, map(tuple, pose.points[pose.is_labelled].round(2)), strict=True))
        for label, pose in zip(truth.labels, truth.keypoints, strict=True)
    }


def read(root, task=None):
    data = check_data(root, task)
    return data, data.subsets["train"][0].truth


def test_points_mean_this_task_and_give_a_box_where_there_is_none(tmp_path):
    data, truth = read(write_coco(tmp_path))
    assert (data.task, data.problems) == (TaskType.KEYPOINT_DETECTION, [])
    assert points_of(truth, label_names(data.schema)) == POINTS
    assert truth.boxes.tolist() == [[2, 2, 14, 12], [17, 4, 29, 16]]


def test_detection_keeps_the_boxes_and_says_so(tmp_path):
    data, truth = read(write_coco(tmp_path), TaskType.DETECTION)
    assert (truth.keypoints, len(truth), data.unused) == (None, 2, {"keypoints": 2})


@pytest.mark.parametrize("name", ["coco", "yolo", "cvat", "label_me"])
def test_each_format_reads_back(tmp_path, name):
    losses = otx.convert(write_coco(tmp_path / "in"), format=name, output=tmp_path / "out")["losses"]
    (_, before), (data, after) = read(tmp_path / "in"), read(tmp_path / "out")
    assert (data.task, data.problems, bool(losses)) == (TaskType.KEYPOINT_DETECTION, [], name != "coco")
    assert points_of(after, label_names(data.schema)) == POINTS
    if name != "cvat":
        np.testing.assert_allclose(after.boxes, before.boxes, atol=0.01)
    if name in ("coco", "yolo"):
        old, new = before.keypoints[0].skeleton, after.keypoints[0].skeleton
        assert (new.mirrored, new.edges, new.sigmas["nose"]) == ({"fin a": "fin b", "fin b": "fin a"}, old.edges, 0.03)


def test_a_cvat_skeleton_takes_the_box_of_its_group_and_its_points_are_no_classes(tmp_path):
    image(tmp_path / "a.png")
    (tmp_path / "annotations.xml").write_text(
        "<annotations><meta><task><labels><label><name>fish</name></label>"
        "<label><name>nose</name><parent>fish</parent></label></labels></task></meta>"
        '<image name="a.png"><box label="body" group_id="3" xtl="1" ytl="2" xbr="20" ybr="15"/>'
        '<skeleton label="fish" group_id="3"><points label="nose" outside="0" occluded="0" points="3.00,4.00"/>'
        '<points label="tail" outside="1" occluded="0" points="9.00,9.00"/></skeleton></image></annotations>'
    )
    data, truth = read(tmp_path)
    assert points_of(truth, label_names(data.schema)) == {"fish": {"nose": (3, 4, 1)}}
    assert (label_names(data.schema), truth.boxes.tolist()) == (["fish"], [[1, 2, 20, 15]])


@pytest.mark.parametrize(
    ("row", "category", "message"),
    [
        ({"keypoints": [3, 4, 2]}, {}, "3 numbers for 3 keypoints"),
        ({"keypoints": [3, 4, 7] * 3}, {}, "visibility"),
        ({"keypoints": [float("nan"), 4, 2] * 3}, {}, "visibility"),
        ({"keypoints": [0] * 9}, {}, "No training object has a keypoint"),
        ({"keypoints": [300, 4, 2] * 3}, {}, "far outside"),
        ({}, {"keypoints": ["a", "a", "b"]}, "different names"),
        ({}, {"flip_idx": [1, 2, 0]}, "flip_idx"),
        ({}, {"sigmas": [0.1]}, "sigmas"),
    ],
)
def test_faults_are_named(tmp_path, row, category, message):
    problems = check_data(
        write_coco(tmp_path, [ROWS[0] | row], [FISH | category]), TaskType.KEYPOINT_DETECTION
    ).problems
    assert message in " ".join(problem.message for problem in problems)


def test_entities_carry_the_points_both_ways_and_follow_an_roi(tmp_path):
    data, _ = read(write_coco(tmp_path))
    item, names = data.subsets["train"][0], label_names(data.schema)
    entity = entity_from_item(item, data.schema, data.task)
    shape = entity.annotation_scene.shapes[1]
    assert isinstance(shape, Keypoints) and shape.points[0] == Keypoint("pivot", 18 / item.width, 5 / item.height)
    assert points_of(items_from_entities([entity], data.schema, data.task)[0].truth, names) == POINTS
    assert points_of(read_prediction(entity, data.schema.get_labels(False), data.task).annotations, names) == POINTS
    right_half = Rectangle(0.5, 0, 1, 1)
    assert shape.denormalize_wrt_roi_shape(right_half).points[0] == replace(
        shape.points[0], x=2 * shape.points[0].x - 1
    )
    entity.roi.shape = right_half
    cropped = points_of(items_from_entities([entity], data.schema, data.task)[0].truth, names)
    assert cropped == {"needle": {name: (x - item.width / 2, *rest) for name, (x, *rest) in POINTS["needle"].items()}}


def test_points_that_no_category_names_set_no_task_and_are_reported(tmp_path):
    data = check_data(write_coco(tmp_path, ROWS[:1], [{"id": 1, "name": "fish"}]))
    assert data.task is TaskType.DETECTION
    assert any("keypoints" in problem.message for problem in data.problems)
