from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otx
from otx.algorithms.detection.instance_pipeline import InstancePipeline
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.detection.rotated_pipeline import RotatedPipeline
from otx.runtime.geometry import masks
from otx.runtime.geometry.tiling import tile_windows
from otx.testing.bench import Bench
from tests.algorithms.detection.scenes import LABELS, colour_reader, scene, scores_on
from tests.support import quick

GRAPHS = {"model": colour_reader}
TILED = {"labels": LABELS, "input_size": (128, 128), "tile_size": 128}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(40, 200), st.floats(0, 0.7))
def test_tiles_of_one_shape_cover_the_image(height, width, size, overlap):
    windows = tile_windows(height, width, size, overlap)
    assert (windows[:, 2:] - windows[:, :2] == (min(size, width), min(size, height))).all()
    assert windows.min() == 0 and (windows[:, 2:] <= (width, height)).all()
    assert (np.diff(np.unique(windows[:, 0])) <= size * (1 - overlap)).all()
    owners = np.zeros((height, width), int)
    for x1, y1, x2, y2 in windows:
        owners[y1:y2, x1:x2] += 1
    assert owners.all()


@pytest.mark.parametrize("overlap", [0, 0.2, 0.55])
@pytest.mark.parametrize("pipeline_class", [DetectionPipeline, RotatedPipeline, InstancePipeline])
def test_each_object_is_found_once_wherever_the_seams_fall(pipeline_class, overlap):
    random = np.random.default_rng(1)
    centres = np.array([(x, y) for x in range(32, 384, 64) for y in range(32, 256, 64)])
    items = []
    for _ in range(2):
        rectangles = np.hstack(
            [centres + random.uniform(0, 25, 2), random.uniform((30, 18, -1.5), (48, 30, 1.5), (24, 3))]
        )
        items.append(scene(300, 420, rectangles))
    pipeline = pipeline_class(**TILED, tile_overlap=overlap)
    assert [len(found.annotations) for found in pipeline.predict(items, GRAPHS)] == [24] * 2
    assert scores_on(items, pipeline, GRAPHS)["AP75"] == 1


@pytest.mark.parametrize("overlap", [0, 0.25])
def test_an_object_larger_than_a_tile_is_joined_with_its_hole(overlap):
    item = scene(256, 384, [(190, 130, 250, 150, 0.1)], holes=True)
    (found,) = InstancePipeline(**TILED, tile_overlap=overlap).predict([item], GRAPHS)
    np.testing.assert_allclose(found.annotations.boxes, item.truth.boxes, atol=1)
    drawn, true = masks.decode(found.annotations.masks[0]), masks.decode(item.truth.masks[0])
    assert (drawn & true).sum() / (drawn | true).sum() > 0.97


@pytest.mark.parametrize("tile_size", [0, 128])
def test_boxes_and_saliency_refer_to_the_whole_image_without_padding(tile_size):
    item = scene(200, 600, [(500, 150, 60, 40, 0)])
    (found,) = replace(DetectionPipeline(**TILED), tile_size=tile_size).predict([item], GRAPHS)
    np.testing.assert_allclose(found.annotations.boxes, [(470, 130, 530, 170)], atol=4)
    rows, columns = np.nonzero(found.saliency[0] > 0.5)
    centre = (np.array([rows.mean(), columns.mean()]) + 0.5) / found.saliency.shape[1:]
    np.testing.assert_allclose(centre, (150 / 200, 500 / 600), atol=0.05)
    assert found.saliency[1].max() < 0.5


@pytest.mark.parametrize("template", ["detection-resnet18", "segmentation-resnet18"])
def test_an_image_far_larger_than_those_of_training_is_warned_of_once(template, tmp_path, caplog):
    bench = Bench(template, quick(num_iters=1, head_steps=1), tmp_path)
    model = otx.load(bench.run)
    image = next(model.pipeline.input_reader().items(bench.images)).source.read()
    model.predict(image)
    assert "as wide as" not in caplog.text
    model.predict([np.tile(image, (5, 5, 1))] * 2)
    assert caplog.text.count("times as wide as the training images") == 1
