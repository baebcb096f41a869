from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otx.algorithms.detection.dataset import object_stream
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import corners_of
from tests.algorithms.detection.scenes import planned, scene

quick = settings(max_examples=40, derandomize=True, deadline=None)
WILD = {
    "learning_parameters.input_size": "96x160",
    "augmentation": {"min_zoom": 0.7, "max_zoom": 2.5, "vertical_flip": True, "colour_jitter": 0, "mosaic": 0},
}
TURNED = WILD | {"augmentation.max_rotation": 180}
TILES = {"tiling_parameters": {"enable_tiling": True, "enable_adaptive_params": False, "tile_size": 100}}


def stream_of(template, items, values):
    chosen, pipeline = planned(template, items, values)
    return object_stream(items, pipeline, chosen)


def drawn(template, item, values, seed):
    example = stream_of(template, [item], values).example(0, np.random.default_rng(seed))
    return {name: value.numpy() for name, value in example.items()}


@quick
@given(st.integers(0, 10_000), st.booleans())
def test_boxes_move_with_the_pixels_and_are_never_empty(seed, tiled):
    item = scene(120, 150, [(30, 30, 40, 30, 0), (110, 80, 50, 60, 0)])
    example = drawn("detection-resnet18", item, WILD | TILES if tiled else WILD, seed)
    assert (example["boxes"][:, 2:] > example["boxes"][:, :2]).all()
    for label, box in zip(example["labels"], example["boxes"], strict=True):
        np.testing.assert_allclose(masks.box(masks.encode(example["image"][label] > 127)), box, atol=1.5)
    painted = sum((channel > 127).sum() > 100 for channel in example["image"])
    assert len(example["boxes"]) + len(example["ignored_boxes"]) >= painted


@quick
@given(st.integers(0, 10_000))
def test_masks_move_with_the_pixels_and_keep_their_holes(seed):
    example = drawn("instance-resnet18", scene(120, 150, [(70, 60, 70, 50, 0.4)], holes=True), TURNED, seed)
    for box, mask in zip(example["boxes"], example["masks"], strict=True):
        x1, y1, x2, y2 = np.rint(box).astype(int)
        painted, wanted = example["image"][0, y1:y2, x1:x2] > 127, cv2.resize(mask, (x2 - x1, y2 - y1)) > 127
        assert (painted == wanted).mean() > 0.93
        assert painted.sum() > 0.98 * (example["image"][0] > 127).sum()


@quick
@given(st.integers(0, 10_000))
def test_rectangles_move_with_the_pixels(seed):
    example = drawn("rotated-resnet18", scene(120, 150, [(70, 60, 70, 24, 0.4)]), TURNED, seed)
    for rectangle in example["rectangles"]:
        painted, wanted = example["image"][0] > 127, masks.decode(masks.from_polygons([corners_of(rectangle)], 96, 160))
        assert (painted & wanted).sum() / (painted | wanted).sum() > 0.85


@pytest.mark.parametrize("template", ["detection-resnet18", "rotated-resnet18", "instance-resnet18"])
def test_a_crowd_is_neither_an_object_nor_background(template):
    item = scene(120, 150, [(30, 30, 40, 30, 0), (110, 80, 50, 60, 0)])
    item = replace(item, truth=replace(item.truth, crowd=np.array([True, False])))
    example = stream_of(template, [item], WILD).example(0, None)
    assert example["labels"].tolist() == [1] and len(example["ignored_boxes"]) == 1


def test_empty_tiles_take_turns_in_half_of_an_epoch():
    item = scene(100, 40_000, [(39_990, 50, 16, 16, 0)])
    stream = stream_of("detection-resnet18", [item], TILES)
    assert [len(stream.example(index, None)["labels"]) for index in range(stream.size)] == [1, 0]
    assert stream.example(0, np.random.default_rng(0))["image"][0].max() > 200


def test_the_sampling_ratio_shortens_an_epoch():
    items = [scene(100, 820, [(x, 50, 16, 16, 0) for x in range(50, 820, 80)])]
    sampled = TILES | {"tiling_parameters.tile_sampling_ratio": 0.3}
    assert [stream_of("detection-resnet18", items, values).size for values in (TILES, sampled)] == [10, 3]


@quick
@given(st.integers(0, 10_000), st.sampled_from(["detection-resnet18", "instance-resnet18", "rotated-resnet18"]))
def test_a_mosaic_shows_an_object_in_each_quarter_with_its_box(seed, template):
    values = WILD | {"augmentation": {"mosaic": 1, "colour_jitter": 0, "max_rotation": 0}}
    example = drawn(template, scene(240, 400, [(60, 60, 40, 30, 0), (320, 180, 36, 44, 0)]), values, seed)
    centres = example["boxes"].reshape(-1, 2, 2).mean(1)
    assert {tuple(each) for each in (centres // (80, 48)).tolist()} == {(0, 0), (0, 1), (1, 0), (1, 1)}
    for label, (x1, y1, x2, y2) in zip(example["labels"], np.rint(example["boxes"]).astype(int), strict=True):
        assert (example["image"][label, y1:y2, x1:x2] > 127).mean() > 0.7
    if "rectangles" in example:
        np.testing.assert_allclose(example["rectangles"][:, :2], centres, atol=2)


def test_one_class_of_large_objects_rules_out_mosaics():
    values = WILD | {"augmentation": {"mosaic": 1}}
    item = scene(96, 160, [(80, 48, 120, 70, 0), (20, 20, 10, 10, 0)])
    item = replace(item, truth=item.truth[np.repeat([0, 1], [10, 30])])
    assert len(drawn("detection-resnet18", item, values, 0)["labels"]) <= 40


def test_objects_too_large_for_a_quarter_get_no_mosaic():
    values = WILD | {"augmentation": {"mosaic": 1}}
    assert len(drawn("detection-resnet18", scene(96, 160, [(80, 48, 120, 70, 0)]), values, 0)["labels"]) == 1
