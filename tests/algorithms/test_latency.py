"""`--max-latency`. Only limits that no machine can miss, or meet, depend on a clock."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otx
from otx.algorithms import latency
from otx.algorithms.latency import find_largest_size
from otx.api.errors import InputError
from otx.api.templates import installed_template
from otx.data.loading import load_training_data
from otx.experiments.run.config import TrainConfig
from otx.experiments.run.inputs import fit_latency
from tests.support import quick

DEFAULT = "classification-dinov2-small"
AREAS = {str(side): side**2 for side in range(64, 321, 32)}


@settings(derandomize=True, deadline=None)
@given(fixed=st.floats(0, 20), per_pixel=st.floats(1e-5, 1e-3), limit=st.floats(0.01, 130))
def test_the_largest_size_that_fits_is_found_in_a_few_tries(fixed, per_pixel, limit):
    tried = []

    def measure(size):
        tried.append(size)
        return fixed + per_pixel * AREAS[size]

    found = find_largest_size(AREAS, measure, limit, tries_smallest=True)
    assert len(tried) <= 4 and (found or tried[-1] == "64")
    assert found == max((size for size in AREAS if measure(size) <= limit), key=AREAS.get, default=None)


@pytest.fixture
def steady_clock(monkeypatch):
    def time_of(spec, data):
        usual = 100 if "dinov2" in spec.template.model_template_id else 12
        return usual * math.prod(spec.pipeline.input_size) / 224**2

    monkeypatch.setattr(latency, "_time_untrained", time_of)


@pytest.mark.parametrize(("limit", "side"), [(200, 224), (60, 168), (30, 117)])
def test_the_default_shrinks_to_fit(colours, steady_clock, limit, side):
    config = TrainConfig(max_latency=limit)
    template, config = fit_latency(config, installed_template(DEFAULT), load_training_data(colours))
    sides = map(int, config.settings(template).learning_parameters.input_size.split("x"))
    assert (template.model_template_id, math.prod(sides)) == (DEFAULT, pytest.approx(side**2, rel=0.15))


def test_a_lighter_template_is_trained_where_the_default_would_see_too_little(colours, tmp_path, steady_clock):
    params = {"model.pretrained": False, "learning_parameters.train_fraction": 0.01}
    spec = otx.load(
        otx.train(train_data_roots=colours, output=tmp_path, max_latency="10ms", epochs=1, params=params)
    ).spec
    assert spec.template.model_template_id == "classification-convnext-atto"
    assert 0.6 < math.prod(spec.pipeline.input_size) / 224**2 <= 10 / 12


def test_a_real_model_is_timed_and_an_impossible_limit_is_refused_with_the_least_one(colours, tmp_path):
    given = {"train_data_roots": colours, "params": quick(num_iters=1), "input_size": "64"}
    with pytest.raises(InputError, match=r"within 0.01 ms.*classification-convnext-atto at 64x64.*at least [\d.]+ms"):
        otx.train("classification-convnext-atto", output=tmp_path / "refused", max_latency="0.01ms", **given)
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("limit", ["fast", "15s", "0", "-3ms", "nan"])
def test_a_limit_that_is_no_time_is_refused(colours, tmp_path, limit):
    with pytest.raises(InputError, match="--max-latency"):
        otx.train(train_data_roots=colours, output=tmp_path, max_latency=limit)
