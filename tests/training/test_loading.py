"""Decoding large photos at a reduced size."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import otx
from otx.algorithms.detection.dataset import object_stream
from otx.algorithms.segmentation.task import PixelExamples
from otx.data.cache import ImageCache, reduce_for_zoom
from otx.runtime.media.images import FileSource
from tests.algorithms.detection.scenes import planned, scene
from tests.support import quick


@pytest.mark.parametrize(
    ("name", "zoom", "shape"),
    [
        ("a.JPG", 0.1, (50, 37)),
        ("a.jpg", 0.2, (100, 75)),
        ("a.jpeg", 0.5, (200, 150)),
        ("a.jpg", 0.51, (401, 300)),
        ("a.png", 0.1, (401, 300)),
    ],
)
def test_a_jpeg_is_decoded_no_smaller_than_it_is_shown(tmp_path, name, zoom, shape):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (401, 300), "red").save(tmp_path / name, exif=turned)
    source = ImageCache(10**6).cached(FileSource(tmp_path / name))
    assert reduce_for_zoom(source, zoom).read().shape == (*shape, 3)
    assert source.read().shape == (401, 300, 3)


@pytest.mark.parametrize("template", ["detection-resnet18", "segmentation-resnet18"])
def test_a_reduced_photo_gives_the_example_that_the_whole_one_does(tmp_path, template):
    whole = scene(963, 1283, [(300, 300, 400, 300, 0), (900, 600, 500, 400, 0.3)])
    whole = replace(whole, index_map=lambda: whole.source.read()[..., 0].astype(np.int16) // 255)
    Image.fromarray(whole.source.read()).save(tmp_path / "a.jpg", quality=95, subsampling=0)
    cache, values = ImageCache(10**8), {"learning_parameters.input_size": "96x128", "augmentation.max_rotation": 30}
    chosen, pipeline = planned(
        template, [whole], values | ({"augmentation.mosaic": 0} if "detection" in template else {})
    )
    one, other = (
        object_stream([item], pipeline, chosen).example
        if "detection" in template
        else PixelExamples([item], pipeline, chosen)
        for item in (whole, replace(whole, source=cache.cached(FileSource(tmp_path / "a.jpg"))))
    )
    for seed in range(8):
        expected, actual = (draw(0, np.random.default_rng(seed)) for draw in (one, other))
        assert (expected.pop("image").float() - actual.pop("image")).abs().mean() < 1.5
        torch.testing.assert_close(actual, expected)
    assert 0 < cache.used_bytes < whole.source.read().nbytes / 15


def test_fine_tuning_decodes_large_photos_once_although_they_overflow_the_cache(monkeypatch, tmp_path):
    for number in range(12):
        (folder := tmp_path / "data" / ("train" if number < 8 else "val") / str(number % 2)).mkdir(0o777, True, True)
        Image.new("RGB", (800, 800), (200 * (number % 2), 10 * number, 0)).save(folder / f"{number}.jpg")
    read, reads = FileSource.read, []
    monkeypatch.setattr(FileSource, "read", lambda source: reads.append(source) or read(source))
    params = quick(num_iters=4, num_workers=0) | {"algo_backend.mem_cache_size": 2 * 800 * 800 * 3}
    params["augmentation.horizontal_flip"] = True  # else a few are read to decide that
    otx.train("ConvNeXt-Atto", train_data_roots=tmp_path / "data", output=tmp_path / "run", params=params)
    assert list(Counter(source for source in reads if source.reduction == 8).values()) == [1] * 8
