from dataclasses import replace

import numpy as np
import pytest

from otx.algorithms.detection.instance_pipeline import InstancePipeline
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.detection.rotated_pipeline import RotatedPipeline
from otx.api.errors import InputError
from otx.api.parameters import with_values
from otx.exporting.export import TOLERANCES
from otx.runtime.geometry.rectangles import enclosing_rectangle
from tests.algorithms.detection.scenes import LABELS, boxes_only, colour_reader, planned, scene

FIELDS = {"labels": LABELS, "input_size": (64, 96)}


def lattice(height, width, side, step):
    boxes = [(x, y, x + side, y + side) for x in range(0, width - side, step) for y in range(0, height - side, step)]
    return [boxes_only(height, width, boxes)]


def test_the_input_follows_the_images_shape_and_grows_for_small_objects():
    large, small = (planned("detection-resnet18", lattice(400, 1600, side, 200))[1].input_size for side in (150, 20))
    assert large[1] > 3 * large[0] and np.prod(small) > 2 * np.prod(large)


def test_the_object_limit_follows_the_data_unless_it_is_stated():
    assert planned("detection-resnet18", lattice(400, 400, 30, 200))[1].object_limit == 100
    assert planned("detection-resnet18", lattice(800, 800, 15, 20))[1].object_limit >= 1600
    stated = {"postprocessing.max_num_detections": 7}
    assert planned("detection-resnet18", lattice(400, 400, 30, 200), stated)[1].object_limit == 7


def test_tiles_are_advised_for_tiny_objects_and_sized_from_them(caplog):
    items = lattice(4000, 4000, 24, 500)
    planned("detection-resnet18", items)
    assert "enable_tiling" in caplog.text
    _, tiled = planned("detection-resnet18", items, {"tiling_parameters.enable_tiling": True})
    assert tiled.object_sides[0] >= 16 and tiled.tile_size * tiled.tile_overlap >= 24
    stated = {"enable_tiling": True, "enable_adaptive_params": False, "tile_size": 777}
    assert planned("detection-resnet18", items, {"tiling_parameters": stated})[1].tile_size == 777


def test_tiling_that_is_turned_on_after_training_keeps_the_scale():
    settings, pipeline = planned("detection-resnet18", lattice(600, 600, 60, 200))
    tiled = pipeline.configured(with_values(settings, {"tiling_parameters.enable_tiling": True}, "the test"))
    assert (pipeline.tile_size, tiled.tile_size) == (0, 600)
    assert tiled.configured(settings) == pipeline


def test_reaching_the_limit_is_warned_of_once(caplog):
    items = [scene(64, 96, [(x, 30, 8, 8, 0) for x in range(10, 90, 16)])] * 2
    assert len(DetectionPipeline(**FIELDS).predict(items, {"model": colour_reader})[0].annotations) == 5
    assert not caplog.records
    assert len(DetectionPipeline(**FIELDS, stated_limit=3).predict(items, {"model": colour_reader})[0].annotations) == 3
    assert ["max_num_detections" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("pipeline_class", [DetectionPipeline, RotatedPipeline, InstancePipeline])
@pytest.mark.parametrize("tile_size", [0, 40])
def test_an_empty_image_gives_no_objects(pipeline_class, tile_size):
    (found,) = pipeline_class(**FIELDS, tile_size=tile_size).predict([scene(64, 96, [])], {"model": colour_reader})
    assert found.annotations.boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("template", "boxes", "message"),
    [("detection-resnet18", [], "has an object"), ("instance-resnet18", [(0, 0, 9, 9)], "--task detection")],
)
def test_data_that_cannot_train_the_task_is_refused(template, boxes, message):
    with pytest.raises(InputError, match=message):
        planned(template, [boxes_only(64, 64, boxes)])


def test_rotated_truth_comes_from_masks_where_there_are_no_corners():
    item = scene(100, 100, [(50, 50, 60, 20, 0.5)])
    (corners,) = RotatedPipeline.truth_of(replace(item, truth=replace(item.truth, corners=None))).corners
    np.testing.assert_allclose(enclosing_rectangle(corners), (50, 50, 60, 20, 0.5), rtol=0.08)


@pytest.mark.parametrize(
    ("pipeline_class", "output"),
    [(DetectionPipeline, "boxes"), (RotatedPipeline, "rectangles"), (InstancePipeline, "masks")],
)
def test_the_export_check_overlooks_the_order_of_candidates_and_nothing_else(pipeline_class, output):
    item = scene(64, 96, [(20, 20, 20, 10, 0.3), (60, 40, 30, 12, -1), (80, 10, 10, 10, 0)])
    pipeline, expected = pipeline_class(**FIELDS), colour_reader({"image": item.source.read().transpose(2, 0, 1)[None]})
    shuffled = {name: value if name == "saliency_map" else value[:, ::-1] for name, value in expected.items()}
    assert pipeline.export_spec().mismatch("model", expected, shuffled) == 0
    for name in (output, "saliency_map"):
        assert pipeline.export_spec().mismatch("model", expected, expected | {name: expected[name] * 0.9}) > 0.02
        assert np.isnan(pipeline.export_spec().mismatch("model", expected, expected | {name: expected[name] * np.nan}))
    assert pipeline.export_spec().mismatch("model", expected, expected | {"labels": 1 - expected["labels"]}) > 0.1


def test_rounding_in_a_half_suppressed_duplicate_does_not_fail_an_export():
    rectangles = np.array([[20, 20, 20, 10, 0], [21, 20, 20, 10, 0], [70, 40, 20, 10, 0], [50, 9, 8, 8, 0]], np.float32)
    boxes = np.column_stack([rectangles[:, :2] - rectangles[:, 2:4] / 2, rectangles[:, :2] + rectangles[:, 2:4] / 2])

    def run(*scores):
        scored = np.column_stack([boxes, scores])[None]
        return {"boxes": scored, "labels": np.zeros((1, 4), int), "rectangles": rectangles[None, :, None, None]}

    def passes(expected, actual):
        return RotatedPipeline(**FIELDS).export_spec().mismatch("model", expected, actual) <= TOLERANCES["FP32"]

    assert passes(run(0.138, 0.079, 0.12, 0.01), run(0.138, 0.075, 0.12, 0.01))
    assert passes(run(0.138, 0.138, 0.12, 0.01), run(0.138, 0.134, 0.12, 0.01))
    assert not passes(run(0.138, 0.079, 0.12, 0.01), run(0.138, 0.079, 0.116, 0.01))  # a lone candidate
    assert not passes(run(0.138, 0.079, 0.12, 0.01), run(0.134, 0.079, 0.12, 0.01))  # the rival
    assert not passes(run(0.4, 0.01, 0.12, 0.01), run(0.4, 0.3, 0.12, 0.01))  # nothing suppressed
