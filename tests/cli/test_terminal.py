import os
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch
import yaml

from otx.cli.terminal import estimate_time_left
from otx.training.events import Progress
from otx.training.parameters import TrainerParameters
from otx.training.ranks import Ranks
from otx.training.state import RunState, TimeBudget
from tests.support import OTX


def report(epochs, limit=0, **state):
    """The event that a run sends 100 s after it began, at the tenth of 100 steps."""
    events, settings = [], TrainerParameters(num_iters=epochs, time_budget=limit)
    job = SimpleNamespace(settings=settings, started=time.time() - 100)
    ranks = Ranks(torch.device("cpu"), listener=events.append)
    TimeBudget(job, RunState(**state), ranks).report_progress("", 10, 100, 0.09)
    return events[0]


FINE_TUNING = {"epoch": 1, "step": 10, "fine_tune_steps": 10, "fine_tune_began": 80, "validation_seconds": 5}


@pytest.mark.parametrize(("epochs", "limit", "left"), [(2, 0, 185), (4, 0, 585), (2, 220, 120), (2, 50, 0)])
def test_the_runs_time_follows_fine_tuning_until_the_budget_ends_it(epochs, limit, left):
    assert report(epochs, limit, **FINE_TUNING).seconds_left == pytest.approx(left, rel=0.05)


def test_the_heads_warm_up_tells_the_runs_time_only_by_a_budget():
    assert report(epochs=2).seconds_left is None
    assert report(epochs=2, limit=36000).seconds_left is None
    assert report(epochs=2, limit=300).seconds_left == pytest.approx(200, rel=0.05)


@pytest.mark.parametrize(("run", "step"), [(None, 117), (500, 117), (10, 10)])
def test_an_activity_goes_on_at_its_own_pace_but_never_outlasts_the_run(run, step):
    assert estimate_time_left(Progress("", 0, 100), Progress("", 10, 100, seconds_left=run), 13) == step


def test_redirected_output_takes_any_label_in_a_narrow_encoding(colours, tmp_path):
    def run(*words):
        environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
        return subprocess.run([*OTX, *words], env=environment, cwd=tmp_path, capture_output=True, check=True).stdout

    assert {"grün", "\\u9752"} <= set(run("check", colours).decode("cp1252").split())
    config = run("train", "ConvNeXt-Atto", "--train-data-roots", colours / "train/青", "--print_config")
    assert yaml.safe_load(config)["train_data_roots"] == [str(colours / "train/青")]
