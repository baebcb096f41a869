"""The region in which defects count, and the score that is the mean of the map's top."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import otx
from otx.algorithms.anomaly.model import SmoothMap
from otx.algorithms.anomaly.region import parse_region, region_mask
from otx.api.errors import InputError
from otx.api.utils.image_files import read_image
from otx.runtime.media.images import write_picture
from otx.testing.datasets import write_mvtec
from tests.support import in_model_api, tiny_backbone

REGION = "postprocessing.region_mask"


def left_half(white=255, dtype=np.uint8):
    return np.tile(np.repeat([white, 0], 40), (64, 1)).astype(dtype)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", left_half()),
        ("a.png", left_half(1)),
        ("a.jpg", left_half()),
        ("a.png", left_half(65535, np.uint16)),
        ("röt.png", left_half()[..., None] * np.uint8([1, 0, 0])),
    ],
)
def test_masks_as_users_paint_them(name, pixels, tmp_path):
    write_picture(tmp_path / name, pixels)
    region = parse_region(str(tmp_path / name))
    assert parse_region(region) == region
    assert np.array_equal(region_mask(region, 64, 80), left_half(1))


def test_bad_masks_are_named(tmp_path):
    write_picture(tmp_path / "black.png", left_half(0))
    for text, cause in {
        f"{tmp_path}/black.png": "selects nothing",
        "absent.png": "absent",
        "runs:1,2": "damaged",
    }.items():
        with pytest.raises(ValueError, match=cause):
            parse_region(text)


def test_defects_count_only_in_the_region_in_every_runtime(tmp_path):
    write_mvtec(stripes := tmp_path / "stripes")
    write_picture(mask := tmp_path / "mask.png", left_half())
    params = tiny_backbone() | {REGION: str(mask), "model.input_scale": 160}
    run = otx.train(task="anomaly_segmentation", train_data_roots=stripes, output=tmp_path / "run", params=params)
    mask.unlink()
    inside, outside = (read_image(stripes / "test" / "good" / "test_0.png").copy() for _ in range(2))
    inside[20:38, 8:26] = outside[20:38, 62:80] = (230, 30, 30)

    export = otx.export(load_weights=run, output=tmp_path / "export")
    for model in map(otx.load, (run, export)):
        found = model.predict(inside)
        assert model.predict(outside)["anomaly_score"] < 0.5 < found["anomaly_score"]
        assert found["mask"][:, :40].any() and not found["mask"][:, 40:].any()
    wrapper = in_model_api(export.weights)
    assert (wrapper(inside).pred_label, wrapper(outside).pred_label) == ("Anomalous", "Normal")
    assert otx.load(run, params={REGION: ""}).predict(outside)["anomaly_score"] > 0.5
    with pytest.raises(InputError, match="keeps the region"):
        otx.load(export, params={REGION: ""})


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.floats(0.01, 0.5))
def test_the_peak_of_the_map_is_the_mean_of_its_top(seed, area):
    distances = 1 + torch.rand(2, 1, 12, 16, generator=torch.Generator().manual_seed(seed))
    plain, cut = (SmoothMap((168, 224), each, "")(distances).flatten(1) for each in (0, area))
    top = plain.topk(round(area * plain.shape[1])).values
    assert cut.amax(1) == pytest.approx(top.mean(1), rel=0.015)
    assert (cut.amax(1) < plain.amax(1)).all()
