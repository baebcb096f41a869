import json
import logging
import os
import re
import subprocess
import threading
import time
import urllib.request
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

import otx
from otx.experiments import trackers
from otx.experiments.trackers import Tracker
from otx.training.events import EpochResult
from tests.support import OTX, as_words, python, quick, read_json

SECRET = "s3cr3t-0123456789"
READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("colours").experiment_id])
curve = {point.step: point.value for point in client.get_metric_history(run.info.run_id, "train/loss")}
print(json.dumps([run.info.run_name, run.info.status, curve, run.data.params["seed"], sorted(run.data.metrics)]))
"""


def test_the_real_clients_get_the_curves_and_no_file_gets_a_secret(colours, tmp_path):
    offline = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "COMET_START_ONLINE": "false",
        "HOME": str(tmp_path),
        "MY_TOKEN": SECRET,
    }
    options = {"env": os.environ | offline, "cwd": tmp_path}
    words = ["--tracker", "MLflow,wandb", "--tracker", "comet", "--tracker-project", "colours", "--run-id", "first"]
    words += ["--note", "password=opensesame", "--note", f"about={SECRET}", "--tag", "a:b", "-o", "run"]
    line = [*OTX, "train", "ConvNeXt-Atto", "--train-data-roots", str(colours), *words, *as_words(quick())]
    done = subprocess.run(line, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    assert "The tracker" not in done.stderr
    losses = {str(each["epoch"]): each["losses"]["loss"] for each in read_json(tmp_path / "run/metrics.json")["epochs"]}

    *facts, names = json.loads(python(READ_MLFLOW, **options).stdout)
    assert facts == ["first", "FINISHED", losses, "0"]
    assert {"best/Accuracy", "val/Recall/青"} <= set(names)
    (journal,) = (tmp_path / "run/logs/wandb").glob("offline-run-*/*.wandb")
    assert all(repr(loss).encode() in journal.read_bytes() for loss in losses.values())
    with zipfile.ZipFile(next((tmp_path / "run/logs/comet").glob("*.zip"))) as archive:
        messages = [json.loads(row)["payload"].get("metric") or {} for row in archive.open("messages.json")]
    assert {str(m["step"]): m["metricValue"] for m in messages if m.get("metricName") == "train/loss"} == losses
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert [file for file in files if re.search(b"opensesame|" + SECRET.encode(), file.read_bytes())] == []


class Broken(Tracker):
    def __init__(self, run):
        pass

    def add(self, result):
        raise ConnectionError("https://me:opensesame@tracker.invalid is away")


class Stuck(Broken):
    released = threading.Event()

    def add(self, result):
        self.released.wait()


def test_a_tracker_that_fails_or_hangs_ends_no_run(train, monkeypatch):
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 1)
    outcome = train("--tracker", f"{__name__}.Broken,{__name__}.Stuck", "-o", "run")
    Stuck.released.set()
    assert outcome.status == 0
    assert outcome.err.count("Broken failed") == outcome.err.count("Stuck does not answer") == 1
    assert "opensesame" not in outcome.err
    assert Path("run/metrics.json").is_file()
    train("--tracker", "mlflo").assert_refused("Did you mean 'mlflow'?")
    monkeypatch.setattr(trackers.CometTracker, "package", ("not_installed", "comet-ml"))
    train("--tracker", "comet").assert_refused("pip install comet-ml")


def test_tensorboard_serves_the_curves_on_loopback_until_the_run_ends(colours, tmp_path, caplog):
    caplog.set_level(logging.INFO, "otx")
    opener, addresses = urllib.request.build_opener(urllib.request.ProxyHandler({})), []

    def look(event):
        deadline = time.monotonic() + 120
        while isinstance(event, EpochResult) and not addresses:
            assert time.monotonic() < deadline
            time.sleep(0.1)
            for address in re.findall(r"curves at (http://127\.0\.0\.1:\d+/)", caplog.text):
                with suppress(OSError), opener.open(f"{address}data/plugin/scalars/tags") as answer:
                    addresses.extend([address] * (b"val/Accuracy" in answer.read()))

    otx.train(
        "ConvNeXt-Atto", train_data_roots=colours, output=tmp_path, tensorboard=True, params=quick(), progress=look
    )
    with pytest.raises(OSError, match="refused"):
        opener.open(addresses[0])
