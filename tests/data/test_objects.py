"""Boxes, rotated boxes and instance masks."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.loading import check_data, load_test_data, load_training_data, read_training_data
from otx.data.shapes import rotate_outline
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import box_outline
from otx.runtime.kinds import rotated_box
from tests.data.builders import HEIGHT, WIDTH, coco, image, kinds, objects, quick, write

BOX = {"bbox": [1, 2, 3, 4]}


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    write(file, document)


def test_category_ids_are_only_keys(tmp_path):
    annotations = [BOX | {"category_id": 0}, BOX | {"category_id": 10**12}]
    coco(tmp_path, annotations, "train", {10**12: "dog", 0: "cat"})
    coco(tmp_path, annotations, "val", {0: "dog", 10**12: "cat"})
    coco(tmp_path, [BOX | {"category_id": "7"}, BOX], "test", {1: "eel", 7: "dog"})
    data = load_training_data(tmp_path)
    assert [item.truth.labels.tolist() for items in data.subsets.values() for item in items] == [[0, 1], [1, 0]]
    tested = load_test_data(tmp_path, data.task, data.schema)
    assert objects(tested, "test") == [("dog", 1, 2, 4, 6)]
    assert kinds(tested) == {"unknown class": 1, "class not measured": 1}


def test_roboflow_s_project_category_is_no_class(tmp_path):
    file = coco(tmp_path, [BOX], categories={0: "pets", 1: "cat"})
    edit(file, lambda d: [c.update(supercategory=s) for c, s in zip(d["categories"], ["none", "pets"], strict=True)])
    assert check_data(tmp_path).counts("train") == {"cat": 1}


def test_images_without_objects_are_background_unless_all_are(tmp_path):
    coco(tmp_path, [BOX], images=["a.png", "b.png"])
    data = check_data(tmp_path)
    assert ([item.truth.boxes.shape for item in data.subsets["train"]], data.problems) == ([(1, 4), (0, 4)], [])
    with pytest.raises(InputError, match="only boxes: use --task DETECTION"):
        check_data(tmp_path, TaskType.INSTANCE_SEGMENTATION).raise_or_warn()
    coco(tmp_path, [], images=["a.png", "b.png"])
    assert kinds(check_data(tmp_path), "error") == {"no objects": 1}


def test_faulty_boxes_are_clipped_or_dropped_with_a_warning(tmp_path):
    boxes = [[25, -2, 10, 10], [1, 1, 0, 5], [5, 5, -2, 2], [1, 1, float("nan"), 1], [40, 1, 5, 5], [1, 2, 3, 4]]
    coco(tmp_path, [*({"bbox": box} for box in boxes), BOX, BOX | {"image_id": 9}, {}])
    data = check_data(tmp_path)
    assert objects(data) == [("cat", 25, 0, 30, 8), ("cat", 1, 2, 4, 6)]
    assert kinds(data, "warning") == {
        "box partly outside": 1,
        "empty box": 4,
        "box outside the image": 1,
        "repeated object": 1,
        "annotation without an image": 1,
    }


@pytest.mark.parametrize("box", [[100, 200, 50, 50], [0.1, 0.2, 0.3, 0.4], [15, 10, 28, 19]])
def test_boxes_in_the_wrong_units_are_an_error(tmp_path, box):
    coco(tmp_path, [BOX, *({"bbox": [box[0] + n / 100, *box[1:]]} for n in range(10))])
    assert kinds(check_data(tmp_path), "error") == {"wrong units": 1}


def test_thousands_of_objects_are_all_kept(tmp_path):
    coco(tmp_path, [{"bbox": [n / 1000, 1, 5, 5]} for n in range(3000)])
    assert check_data(tmp_path).counts("train") == {"cat": 3000}


def test_every_kind_of_coco_mask_keeps_its_pixels(tmp_path):
    ring = np.zeros((HEIGHT, WIDTH), bool)
    ring[2:10, 2:10], ring[4:6, 4:6] = True, False
    parts = [[0, 0, 4, 0, 4, 4, 0, 4], [10, 10, 12, 10, 12, 12, 10, 12]]
    runs = {"size": [HEIGHT, WIDTH], "counts": [20, 40, 540]}
    segmentations = [masks.encode(ring), parts, runs]
    coco(tmp_path, [*({"segmentation": s} for s in segmentations), {"segmentation": parts[1], "iscrowd": 1}, BOX])
    data = check_data(tmp_path, TaskType.INSTANCE_SEGMENTATION)
    truth = data.subsets["train"][0].truth
    assert np.array_equal(masks.decode(truth.masks[0]), ring)
    assert [masks.area(mask) for mask in truth.masks] == [60, 20, 40, 4, 12]
    assert truth.crowd.tolist() == [False, False, False, True, True]
    assert kinds(data) == {"crowd region": 1, "object without a mask": 1}
    for task in (TaskType.DETECTION, TaskType.ROTATED_DETECTION):
        assert objects(check_data(tmp_path, task))[0] == ("cat", 2, 2, 10, 10)
    index_map = check_data(tmp_path, TaskType.SEGMENTATION).subsets["train"][0].index_map()
    assert [index_map[y, x] for y, x in [(8, 8), (5, 5), (11, 11), (3, 2)]] == [1, 0, 1, -1]


@pytest.mark.parametrize(
    "fault",
    [
        {"bbox": [1, 2, 3]},
        {"bbox": ["a", 2, 3, 4]},
        BOX | {"category_id": 5},
        {"segmentation": [[1, 2, 3, 4, 5]]},
        {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [1, 10**6]}},
        {"segmentation": {"size": [HEIGHT, WIDTH], "counts": "not RLE!"}},
    ],
)
def test_a_malformed_annotation_is_named_and_the_rest_is_read(tmp_path, fault):
    coco(tmp_path, [BOX, fault])
    data = check_data(tmp_path)
    [problem] = data.problems
    assert (problem.severity, problem.file) == ("error", "annotations/instances_train.json")
    assert problem.message.startswith("Annotation 1 of a.png")
    assert data.counts("train") == {"cat": 1}


@pytest.mark.parametrize("text", ["", '{"images": [{"id": 1', "[]", '{"images": []}', "[" * 10**5])
def test_a_damaged_annotation_file_is_an_error(tmp_path, text):
    coco(tmp_path, [BOX])
    write(coco(tmp_path, [BOX], "val"), text)
    assert [(p.severity, p.file) for p in check_data(tmp_path).problems] == [
        ("error", "annotations/instances_val.json")
    ]


@pytest.mark.parametrize(
    "name", ["C:\\Users\\ann\\train\\a.png", "/home/ann/a.png", "../x/A.PNG", "images/train/a.png"]
)
def test_images_are_found_inside_the_dataset(tmp_path, name):
    edit(coco(tmp_path, [BOX]), lambda document: document["images"][0].update(file_name=name))
    coco(tmp_path, [BOX], "val")
    data = check_data(tmp_path)
    assert ([item.name for item in data.subsets["train"]], data.problems) == (["images/train/a.png"], [])


def test_all_missing_images_are_listed_at_once(tmp_path):
    coco(tmp_path, [BOX], images=["a.png", "b.png", "c.png"])
    coco(tmp_path, [BOX], "val")
    (tmp_path / "images/train/a.png").unlink()
    (tmp_path / "images/train/c.png").rename(tmp_path / "images/train/d.png")
    data = check_data(tmp_path)
    assert kinds(data) == {"missing image": 2, "image not in the annotations": 1}
    with pytest.raises(InputError, match=r"(?s)'a.png' is missing.*'c.png' is missing"):
        data.raise_or_warn()


def test_copies_of_annotation_files_are_not_read_twice(tmp_path):
    file = coco(tmp_path, [BOX])
    shutil.copy(file, file.with_name("instances_train - Copy.json"))
    shutil.copy(file, file.with_name("instances_all.json"))
    data = check_data(tmp_path)
    assert (data.counts("train"), kinds(data)) == ({"cat": 1}, {"image listed twice": 1, "subset not read": 1})


def test_annotation_files_can_be_named(tmp_path):
    few = coco(tmp_path, [BOX]).rename(tmp_path / "instances_train.json")
    coco(tmp_path, [BOX, {"bbox": [5, 5, 5, 5]}])
    coco(tmp_path, [BOX], "val")
    data = read_training_data(tmp_path, tmp_path, train_ann_files=few)
    assert (data.counts("train"), data.counts("val")) == ({"cat": 1}, {"cat": 1})
    assert load_test_data(tmp_path, data.task, data.schema, ann_files=few).counts("test") == {"cat": 1}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [((WIDTH, HEIGHT), {}), ((HEIGHT, WIDTH), {"EXIF rotation not applied": 1}), ((40, 60), {"wrong size": 1})],
)
def test_the_stated_size_decides_about_exif_rotation(tmp_path, stated, expected):
    image(tmp_path / "images/train/a.jpg", orientation=6)
    coco(tmp_path, [BOX], images=["a.jpg"], size=stated)
    data = check_data(tmp_path)
    [item] = data.subsets["train"]
    assert kinds(data) == expected
    assert item.source.read().shape[:2] == (item.height, item.width)
    assert ((item.height, item.width) == stated) == ("wrong size" not in expected)


@quick
@given(st.floats(2, 200), st.floats(2, 200), st.integers(-180, 180), st.integers(0, 3), st.sampled_from([1, -1]))
def test_rotated_boxes_have_one_corner_order(width, height, degrees, start, direction):
    given_corners = rotate_outline(box_outline((50, 60, 50 + width, 60 + height)), degrees)
    corners = rotated_box(np.roll(given_corners, start, axis=0)[::direction])
    assert np.array_equal(corners, rotated_box(given_corners))
    assert np.abs(corners[:, None] - given_corners).sum(axis=2).min(axis=0).max() < 0.02
    assert corners[0].sum() <= corners.sum(axis=1).min() + 0.02
    (ax, ay), (bx, by) = corners[1] - corners[0], corners[2] - corners[1]
    assert ax * by - ay * bx > 0
