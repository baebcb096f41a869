import os
import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from otx.cli.terminal import estimate_time_left
from otx.training.events import Progress
from tests.support import OTX


def test_the_runs_time_follows_the_present_epoch_and_not_the_quick_head():
    first, now = (Progress("Epoch 2", done, 100, (1 + done / 100) / 4) for done in (0, 10))
    assert estimate_time_left(first, now, 13) == pytest.approx((117, 117 + 2 * 130))


def test_a_time_budget_shortens_the_epoch_too():
    first, now = Progress("Epoch 2", 0, 100, 37 / 60), Progress("Epoch 2", 10, 100, 50 / 60)
    assert estimate_time_left(first, now, 13) == pytest.approx((10, 10))


@settings(derandomize=True)
@given(st.integers(0, 50), st.integers(0, 50), st.floats(0, 1), st.floats(0, 1), st.floats(0, 1e4))
def test_the_run_never_ends_before_its_activity(done, total, overall, later, seconds):
    step, run = estimate_time_left(
        Progress("", 0, total, overall), Progress("", min(done, total), total, later), seconds
    )
    assert run is None or 0 <= step <= run


def test_redirected_output_takes_any_label_in_a_narrow_encoding(colours, tmp_path):
    def run(*words):
        environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
        return subprocess.run([*OTX, *words], env=environment, cwd=tmp_path, capture_output=True, check=True).stdout

    assert {"grün", "\\u9752"} <= set(run("check", colours).decode("cp1252").split())
    config = run("train", "ConvNeXt-Atto", "--train-data-roots", colours / "train/青", "--print_config")
    assert yaml.safe_load(config)["train_data_roots"] == [str(colours / "train/青")]
