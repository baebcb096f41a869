"""The prompts file."""

import json

import pytest

from otx.api.errors import InputError
from otx.runtime.items import Item
from otx.runtime.prompts import attach_prompts

ITEMS = [Item(None, "sub/é.JPG", 100, 50), Item(None, "b.png", 100, 50)]


def read(tmp_path, content, encoding="utf-8"):
    (tmp_path / "p.json").write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    items = attach_prompts(ITEMS, tmp_path / "p.json", ["cell"])
    return {i.name: [(p.label, p.points.tolist(), p.roles.tolist()) for p in i.prompts] for i in items}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_boxes_and_points_are_read_however_the_file_was_saved(tmp_path, encoding, caplog):
    prompts = [
        {"bbox": [1, 2, 10, 20], "score": 0.9, "label": "dog"},
        {"points": [5, 6], "background_points": [[7, 8]]},
    ]
    assert read(tmp_path, {"items": [{"image": ".\\Sub\\e\u0301.jpg", "annotations": prompts}]}, encoding) == {
        "sub/é.JPG": [("dog", [[1, 2], [11, 22]], [2, 3]), ("cell", [[5, 6], [7, 8]], [1, 0])]
    }
    assert "no entry for 1 images, such as b.png" in caplog.text


def test_coco_boxes_are_prompts(tmp_path):
    content = {
        "images": [{"id": 0, "file_name": "b.png"}],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": [0, 0, 100, 50], "area": 1}],
        "categories": [{"id": 0, "name": "cat"}],
    }
    assert read(tmp_path, content) == {"b.png": [("cat", [[0, 0], [100, 50]], [2, 3])]}


@pytest.mark.parametrize(
    ("prompt", "phrase"),
    [
        ({"points": [[10, 60]]}, "outside the image of 100 x 50"),
        ({"points": [[1, 1]], "background_points": [[-1, 0]]}, "outside the image"),
        ({"bbox": [60, 10, 90, 40]}, "outside the image"),
        ({"bbox": [60, 10, 0, 20]}, "above 0"),
        ({"bbox": [1, 2, 3]}, "is expected"),
        ({"points": [["x", 1]]}, "is expected"),
        ({"points": [[float("nan"), 1]]}, "is expected"),
        ({"box": [1, 2, 3, 4]}, "Did you mean 'bbox'"),
        ({"label": "cell"}, "neither a bbox nor points"),
    ],
)
def test_a_faulty_prompt_is_named_with_its_file_and_image(tmp_path, prompt, phrase):
    with pytest.raises(InputError, match=rf"p\.json, prompt 2 of b\.png .*{phrase}"):
        read(tmp_path, [{"image": "b.png", "annotations": [{"points": [[1, 1]]}, prompt]}])


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("{", "is not JSON"),
        ({"b.png": []}, "lacks 'items'"),
        ({"items": []}, "names no image"),
        ({"items": [{"image": "c.png", "annotations": []}]}, "not in the input: c.png"),
        ({"format_version": 2, "items": []}, "Upgrade otx"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, content, phrase):
    with pytest.raises(InputError, match=rf"p\.json.*{phrase}"):
        read(tmp_path, content)
