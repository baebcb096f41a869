"""What the network is shown of a photo that is many times as large as its input."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import otx
from otx.algorithms.anomaly.pipeline import AnomalyPipeline
from otx.algorithms.augment import load_whole_image
from otx.algorithms.detection.dataset import object_stream
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.segmentation.pipeline import SegmentationPipeline
from otx.algorithms.segmentation.task import PixelExamples
from otx.api.templates import installed_template
from otx.api.utils.image_files import read_image
from otx.data.cache import ImageCache
from otx.runtime.export_spec import example_image
from otx.runtime.inputs import image_item
from otx.runtime.media.images import resize_image
from otx.runtime.model_metadata import ModelMetadata

FIELDS = {"labels": ["a", "b"], "input_size": (100, 120), "antialias": True}
NOISE = np.random.default_rng(0).integers(0, 256, (1000, 1200, 3), np.uint8)


class Shown(Exception):
    pass


def network_input(pipeline, item):
    def graph(inputs):
        raise Shown(inputs["image"][0])

    with pytest.raises(Shown) as raised:
        pipeline.predict([item], {"model": graph})
    return raised.value.args[0]


@pytest.mark.parametrize(("shape", "side"), [((1005, 1207), 8), ((799, 1300), 4), ((399, 2600), 1), ((1000, 1000), 1)])
@pytest.mark.parametrize(("suffix", "levels"), [("png", 0), ("jpg", 1)])
def test_a_file_its_bytes_and_its_array_are_averaged_alike(tmp_path, shape, side, suffix, levels):
    Image.fromarray(example_image(*shape, np.random.default_rng(0))).save(path := tmp_path / f"a.{suffix}", quality=95)
    pipeline, cache, whole = AnomalyPipeline(**FIELDS), ImageCache(1 << 22), read_image(path)
    rows, columns = shape[0] // side, shape[1] // side
    means = whole[: rows * side, : columns * side].reshape(rows, side, columns, side, 3).mean((1, 3))
    assert np.abs(pipeline.view(image_item(whole)) - means).max() <= 0.5
    items = image_item(path), image_item(path.read_bytes()), *cache.wrap([image_item(path)])
    views = [pipeline.view(item) for item in items]
    assert all(np.array_equal(view, views[0]) for view in views)
    assert np.abs(views[0] - means.round()).mean() <= levels
    assert cache.used_bytes == views[0].nbytes


@pytest.mark.parametrize("family", [AnomalyPipeline, DetectionPipeline, SegmentationPipeline])
def test_training_and_prediction_see_the_same_smooth_image(family):
    pipeline, item = family(**FIELDS), replace(image_item(NOISE), index_map=lambda: np.zeros((1000, 1200), np.int16))
    task = "detection" if family is DetectionPipeline else "segmentation"
    settings = installed_template(f"{task}-resnet18").default_settings()
    example = {
        AnomalyPipeline: lambda random: load_whole_image(pipeline, item, settings.augmentation, random),
        DetectionPipeline: lambda random: object_stream([item], pipeline, settings).example(0, random)["image"],
        SegmentationPipeline: lambda random: PixelExamples([item], pipeline, settings)(0, random)["image"],
    }[family]
    predicted = network_input(pipeline, item)
    assert np.abs(example(None).numpy() - predicted.astype(int)).max() <= 1
    assert predicted.std() < 12 and example(np.random.default_rng(0)).float().std() < 20
    assert network_input(replace(pipeline, antialias=False), item).std() > 30


@pytest.mark.parametrize("family", [DetectionPipeline, SegmentationPipeline])
def test_tiles_are_cut_from_the_whole_image(family):
    tiled = family(**FIELDS, tile_size=900)
    item = image_item(NOISE)
    assert np.array_equal(network_input(tiled, item), network_input(replace(tiled, antialias=False), item))


def test_only_a_new_model_averages(colour_export):
    spec = otx.load(colour_export).spec
    stored = json.loads(spec.metadata.to_json()) | {"format_version": 2}
    del stored["pipeline"]["antialias"], stored["pipeline"]["training_image_size"]
    old, photo = ModelMetadata.from_json(json.dumps(stored), "").open("").pipeline, NOISE
    assert np.array_equal(network_input(old, image_item(photo)), resize_image(photo, old.input_size).transpose(2, 0, 1))
    assert network_input(spec.pipeline, image_item(photo)).std() < 12
