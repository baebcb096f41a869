"""Label Studio's JSON, and the loop of pre-labelling and correcting by files."""

import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest

import otx
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.checks.prelabels import UNCHECKED_FILE
from otx.data.label_studio import BRUSH, POLYGON, RECTANGLE, LabelConfig, read_shape
from otx.data.loading import check_data
from otx.experiments.labelling import with_shapes
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import corners_of
from otx.runtime.media.images import write_picture
from tests.support import read_json

SIZE = {"original_width": 200, "original_height": 100}


def write_and_read(tag, entry, width=200, height=100):
    config = LabelConfig(tag, ["a"], {"name": "label", "toName": "image"})
    record = {"width": width, "height": height, "annotations": [{"label": "a", "score": 0.5} | entry]}
    (region,) = json.loads(json.dumps(config.write_prediction(record, "v")))["result"]
    assert region["score"] == 0.5
    return read_shape("a", region)


@pytest.mark.parametrize("seed", range(10))
def test_every_shape_comes_back_as_it_went(seed):
    random = np.random.default_rng(seed)
    x, y, width, height = random.uniform(20, 50, 4).tolist()
    assert write_and_read(RECTANGLE, {"bbox": [x, y, width, height]}).box == pytest.approx(
        [x, y, x + width, y + height]
    )
    corners = corners_of(np.array([[100, 50, width, height, random.uniform(0.1, 1.4)]]))[0][:: (-1) ** seed]
    turned = write_and_read(RECTANGLE, {"bbox": [0, 0, 1, 1], "polygon": corners.tolist()}).points()
    np.testing.assert_allclose(np.sort(turned, 0), np.sort(corners, 0), atol=1e-3)
    mask = masks.from_polygons([corners], 100, 200)
    outlined = masks.from_polygons(write_and_read(POLYGON, {"segmentation": mask}).polygons, 100, 200)
    assert masks.shared_area(mask, outlined) > 0.85 * masks.area(masks.union([mask, outlined]))
    speckles = masks.encode(random.random((300, 400)) < [0, 1e-5, 0.01, 0.999, 2][seed % 5])
    assert write_and_read(BRUSH, {"segmentation": speckles}, 400, 300).mask == speckles


def test_an_export_finds_the_images_that_were_uploaded(tmp_path):
    turned = {"x": 50, "y": 10, "width": 10, "height": 40, "rotation": 90}
    regions = [
        {"id": "1", "type": "rectangle", "value": turned, **SIZE},
        {"id": "1", "type": "labels", "value": turned | {"labels": ["nut"]}, **SIZE},
        {"id": "2", "type": "taxonomy", "value": {"taxonomy": [["worn"]]}},
    ]
    tasks = [
        {
            "data": {"photo": "/data/upload/1/0a1b2c3d-my_nut_1.png"},
            "annotations": [{"completed_by": 1, "result": regions}],
        },
        {"data": {"photo": "/data/local-files/?d=x/images/%C3%A4.png"}, "annotations": [{"result": []}]},
        {"data": {"photo": "skipped.png"}, "annotations": [{"was_cancelled": True, "result": []}]},
        {"data": {"photo": "deleted.png"}, "annotations": [], "predictions": [{"result": regions}]},
    ]
    for value, name in enumerate(["my nut (1).png", "ä.png", "skipped.png"]):
        write_picture(tmp_path / "images" / name, np.full((100, 200, 3), value, np.uint8))
    (tmp_path / "project-1.json").write_text(json.dumps(tasks))
    data = check_data(tmp_path)
    nut, empty = data.subsets["train"]
    assert (data.task, nut.name, len(empty.truth)) == (TaskType.ROTATED_DETECTION, "images/my nut (1).png", 0)
    np.testing.assert_allclose(nut.truth.boxes, [[60, 10, 100, 30]], atol=0.01)
    assert sorted(each.kind for each in data.problems) == ["image not in the annotations", "unused annotation"]

    tasks[1]["annotations"] *= 2
    (tmp_path / "project-1.json").write_text(json.dumps(tasks))
    assert "annotated twice" in check_data(tmp_path).problems[0].message


def test_a_point_belongs_to_its_parent_or_to_the_one_box_around_it(tmp_path):
    def read(*regions):
        task = {"data": {"image": "a.png"}, "annotations": [{"completed_by": 1, "result": regions}]}
        (tmp_path / "export.json").write_text(json.dumps([task]))
        data = check_data(tmp_path)
        data.raise_or_warn()
        return [pose.select(["tip"])[0, :2].tolist() for pose in data.subsets["train"][0].truth.keypoints]

    def point(x, name="tip", **more):
        return {"type": "keypointlabels", "value": {"x": x, "y": 10 + x, "keypointlabels": [name]}, **SIZE, **more}

    write_picture(tmp_path / "a.png", np.zeros((100, 200, 3), np.uint8))
    value = {"y": 0, "width": 50, "height": 99, "rectanglelabels": ["nut"]}
    boxes = [{"id": f"at{x}", "type": "RectangleLabels", "value": value | {"x": x}, **SIZE} for x in (0, 30)]
    assert read(*boxes, point(10), point(40, parentID="at30")) == [[20, 20], [80, 50]]
    assert read(point(10), point(40, "base")) == [[20, 20]]
    with pytest.raises(InputError, match="lies in 2 boxes"):
        read(*boxes, point(40))


def test_only_the_top_images_are_written_and_only_submitted_labels_are_read(colour_export, colours, tmp_path):
    options = {"load_weights": colour_export, "input": colours / "test", "annotation_format": "label_studio"}
    found = {item["image"]: item for item in read_json(otx.predict(**options, top=4, output=tmp_path))["items"]}
    with (tmp_path / "to_label.csv").open(encoding="utf-8-sig") as file:
        ranked = [row["image"] for row in csv.DictReader(file)]
    folder = tmp_path / "label_studio"
    assert len(ranked) == len(list(folder.glob("images/*/*"))) == 4
    with pytest.raises(InputError, match="nobody has submitted"):
        check_data(folder)
    tasks = [
        task | {"annotations": [task["predictions"][0] | {"completed_by": 1}]}
        for task in read_json(folder / "tasks.json")
    ]
    (folder / "export.json").write_text(json.dumps(tasks))
    data = check_data(folder)
    assert data.report()["labels"] == LabelConfig.parse(ElementTree.parse(folder / "label_config.xml").getroot()).labels
    assert [(item.name, data.report()["labels"][item.truth.labels[0]]) for item in data.subsets["train"]] == [
        (f"images/{name}", found[name]["annotations"][0]["label"]) for name in ranked
    ]


@pytest.mark.parametrize("kind", ["coco", "cvat"])
def test_prelabels_count_once_they_are_corrected_or_confirmed(kind, colour_export, colours, tmp_path):
    otx.predict(load_weights=colour_export, input=colours / "test", annotation_format=kind, output=tmp_path)
    folder = tmp_path / kind
    with pytest.raises(InputError, match="unchecked pre-label"):
        check_data(folder).raise_or_warn()

    file = next(folder.rglob("*.json" if kind == "coco" else "*.xml"))
    before, after = (
        (b'"category_id": 1', b'"category_id": 2') if kind == "coco" else ('label="grün"'.encode(), b'label="red one"')
    )
    file.write_bytes(file.read_bytes().replace(before, after, 1))
    lines = (folder / UNCHECKED_FILE).read_text(encoding="utf-8").splitlines()
    (folder / UNCHECKED_FILE).write_text(
        "\r\n".join(line for line in lines if "青/0" not in line), encoding="utf-8-sig"
    )
    next(folder.rglob("red one/1.png")).unlink()
    data = check_data(folder)
    data.raise_or_warn()
    assert [item.name.split("/")[-2:] for item in data.subsets["train"]] == [["grün", "0.png"], ["青", "0.png"]]


@pytest.mark.parametrize("kind", ["coco", "cvat", "yolo"])
def test_selected_images_are_not_learned_as_empty(kind, colours, tmp_path):
    otx.select(colours / "test", count=2, annotation_format=kind, output=tmp_path)
    assert (tmp_path / UNCHECKED_FILE).read_text(encoding="utf-8").count(".png") == 2
    assert check_data(tmp_path, TaskType.DETECTION).subsets["train"] == []


def test_two_labels_on_the_same_pixels_are_one_object():
    boxes = {"king": [10, 10, 40, 80], "queen": [11, 10, 40, 80], "crown": [10, 10, 40, 20]}
    record = {"image": "a.jpg", "width": 99, "height": 99}
    record["annotations"] = [{"label": label, "bbox": box} for label, box in boxes.items()]
    assert [entry["label"] for entry in with_shapes(record, list(boxes))["annotations"]] == ["king", "crown"]
