"""Pixels mean the same in training and in prediction."""

import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import arrays

import otx
from otx.api.errors import InputError
from otx.api.utils.image_files import read_image
from otx.runtime.inputs import image_item
from otx.runtime.media.images import write_picture
from otx.runtime.media.intensity import measure_window, to_uint8
from tests.support import tiny_backbone


@settings(derandomize=True, deadline=None)
@given(arrays(np.uint8, (4, 4, 3)))
def test_8_bit_pixels_come_back_from_any_type(pixels):
    assert np.array_equal(to_uint8(pixels * np.uint16(257)), pixels)
    assert np.array_equal(to_uint8(np.float32(pixels / 255)), pixels)
    if pixels.max() > 1:
        assert np.array_equal(to_uint8(np.float32(pixels)), pixels)


def test_an_8_bit_model_converts_by_type_and_refuses_the_rest(colour_run, colours):
    model, pixels = otx.load(colour_run), read_image(colours / "test/青/0.png")
    for same in (pixels * np.uint16(257), pixels / 255, pixels.astype(float)):
        assert model.predict(same) == model.predict(pixels)
    for unclear in (pixels * np.uint16(16), pixels.astype(np.uint16), pixels / 127.5 - 1):
        with pytest.raises(InputError, match=r"model\.intensity_range"):
            model.predict(unclear)
    twelve_bits = otx.load(colour_run, params={"model.intensity_range": "0,4080"})
    assert twelve_bits.predict(pixels * np.uint16(16)) == model.predict(pixels)


def test_the_window_covers_one_hot_image_among_many_and_keeps_order_beyond():
    random = np.random.default_rng(0)
    images = [random.normal(9000 if number == 51 else 3000, 50, (16, 16)).astype(np.uint16) for number in range(200)]
    window, pixel_type = measure_window(list(map(image_item, images)), headroom=0.25)
    levels = to_uint8(np.array([0, 3000, 6000, 9000, 12000, 20000, 60000], np.uint16), window, pixel_type)
    assert window[0] < 3000 and window[1] > 9000 and (np.diff(levels.astype(int)) > 0).all()


def test_overheated_parts_are_caught_by_a_model_of_cool_ones(tmp_path, caplog):
    random = np.random.default_rng(0)

    def part(heat):
        pixels = random.normal(1000, 30, (64, 64))
        pixels[16:48, 16:48] += heat - 1000
        return pixels.astype(np.uint16)

    for number in range(20):
        write_picture(tmp_path / f"good/{number}.png", part(3000))
    with caplog.at_level(logging.INFO, "otx"):
        run = otx.train(
            "anomaly-classification-padim",
            train_data_roots=tmp_path / "good",
            output=tmp_path / "run",
            params=tiny_backbone(),
        )
    assert "The model's window is" in caplog.text
    for model in map(otx.load, (run, otx.export(load_weights=run, output=tmp_path / "export"))):
        cool, hot = (model.predict(part(heat))["anomaly_score"] for heat in (3000, 30000))
        assert cool < 0.5 < hot
        assert model.predict(part(3000) / 65535)["anomaly_score"] < 0.5
        with pytest.raises(InputError, match="it has 8 bits"):
            model.predict(np.zeros((64, 64), np.uint8))
