import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import otx
from otx.api.utils.secrets import redacted
from otx.data.loading import load_training_data
from otx.experiments.run.data import fingerprint_content
from tests.support import quick, read_json


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout.strip()


def test_a_run_records_its_origin_and_is_listed_and_compared(train, cli):
    git("init", "--initial-branch", "trunk")
    Path("code.txt").write_text("first")
    git("add", "code.txt")
    git("commit", "-m", "First")
    assert train("--run-id", "base", "--tag", "a b", "--note", "why=x=y", "--track-resource-usage", "CPU").status == 0
    Path("code.txt").write_text("second")
    assert train("--run-id", "slow", "--seed", 3, learning_rate=1e-5).status == 0
    train("--run-id", "slow").assert_refused("exists already")

    base, slow = otx.runs()
    record = read_json(Path(base["folder"], "run.json"))
    assert Path(base["folder"]).name == record["run_id"] == "base"
    assert (record["tags"], record["notes"], record["status"]) == (["a b"], {"why": "x=y"}, "finished")
    assert record["command"].startswith("otx train ConvNeXt-Atto --train-data-roots")
    assert record["git"] == {"commit": git("rev-parse", "HEAD"), "branch": "trunk", "dirty": False}
    assert slow["git"]["dirty"]
    assert torch.__version__.startswith(record["packages"]["torch"])
    usage = yaml.safe_load(Path(base["folder"], "resource_usage.yaml").read_text())["cpu"]
    assert 0.1 < float(usage["max_memory_usage"].removesuffix(" GiB")) < 20

    assert [run["run_id"] for run in json.loads(cli("runs", "--tag", "a b", "--json").out)] == ["base"]
    assert "why=x=y" in cli("runs").out
    rows = {
        row[0]: row[1:] for row in map(str.split, cli("runs", "--compare", "base", slow["folder"]).out.splitlines())
    }
    assert (rows["learning_parameters.learning_rate"], rows["seed"]) == (["0.001", "1e-05"], ["0", "3"])
    assert "validation.Accuracy" in rows
    assert not {"data_fingerprint", "learning_parameters.batch_size"} & rows.keys()
    cli("runs", "--compare", "bsae").assert_refused("Did you mean 'base'?")


def test_the_fingerprint_follows_the_pixels_and_not_the_place(colours, colour_run, tmp_path):
    def fingerprint(name):
        otx.train("ConvNeXt-Atto", train_data_roots=data, output=tmp_path / name, params=quick(num_iters=1))
        return read_json(tmp_path / name / "run.json")["data_fingerprint"]

    data, original = shutil.copytree(colours, tmp_path / "data"), read_json(colour_run.output / "run.json")
    assert fingerprint("moved") == original["data_fingerprint"]
    shutil.copy(data / "test/grün/0.png", data / "train/grün/0.png")
    assert fingerprint("edited") != original["data_fingerprint"]


def test_the_fingerprint_follows_each_of_an_images_masks(tmp_path):
    def save(name, rows):
        pixels = np.zeros((32, 32), np.uint8)
        pixels[rows] = 255
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)

    for number in range(4):
        save(f"train/good/{number}.png", number)
    save("validation/crack/a.png", 9)
    save("ground_truth/crack/a/000.png", slice(4))
    fingerprints = set()
    for last in (20, 24):
        save("ground_truth/crack/a/001.png", slice(16, last))
        fingerprints.add(fingerprint_content(load_training_data(tmp_path), ""))
    assert len(fingerprints) == 2


def test_later_layers_win_and_the_saved_settings_repeat_the_run(train, cli):
    Path("one.yaml").write_bytes(
        b"\xef\xbb\xbfseed: '4'\r\nnote: {a: 1, b: 1}\r\n"
        b"learning_parameters:\r\n  learning_rate: 1e-3\r\n  weight_decay: 1\r\n  num_iters: 9\r\n"
    )
    Path("two.json").write_text('{"note": {"b": 2}, "tag": "x", "learning_parameters.weight_decay": "0.5"}')
    assert train("--config", "one.yaml", "two.json", "--run-id", "first", "-o", "run", sampling="balanced").status == 0
    saved = read_json("run/config.json")
    assert saved == yaml.safe_load(Path("run/config.yaml").read_text())
    assert [saved["learning_parameters"][name] for name in ("learning_rate", "weight_decay", "num_iters")] == [
        1e-3,
        0.5,
        2,
    ]
    assert (saved["seed"], saved["note"], saved["tag"]) == (4, {"a": "1", "b": "2"}, ["x"])

    repeat = ("train", "--config", "run/config.yaml", "--regression-test-folder", "run", "--force", "-o")
    assert cli(*repeat, "again", "--regression-tolerance", 0).status == 0
    assert read_json("again/run.json")["run_id"] != "first"
    Path("run/extra.txt").write_text("")
    differing = cli(
        *repeat, "other", "--deployment-hook", "builtins:print", "params", "--learning_parameters.head_steps", 5
    )
    assert differing.status == 1
    for phrase in (
        "config.yaml: learning_parameters.head_steps is 5, not 30",
        "metrics.json: epochs[0].losses.loss is",
        "models/weights.pth: head.linear.weight differs",
        "extra.txt: the run wrote no such file",
        "deployment_hook was not called",
    ):
        assert phrase in differing.err
    assert Path("other/models/weights.pth").is_file()
    cli(*repeat, "run").assert_refused("compared with itself")


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("cross_validaton: 3", "Did you mean 'cross_validation'?"),
        ("hpo_time_ratio: 0.5", "hpo_time_ratio must be at least 1"),
        ("tag: a\ntag: b", "'tag' is given twice"),
        ("run_id: ../up", "run_id names a folder"),
        ("note: [why]", "note must be name=value"),
        ("validation_set: {val: x}", "validation_set cannot be called val"),
        ("track_resource_usage: disk", "track_resource_usage must be one of"),
        ("learning_parameters: {train_fraction: 2}", "train_fraction must be from"),
    ],
)
def test_a_faulty_setting_is_named_with_its_file(train, text, phrase):
    Path("mine.yaml").write_text(text)
    train("--config", "mine.yaml").assert_refused("mine.yaml", phrase)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("at sftp://me:p@ss@host/run.", "at sftp://host/run."),
        ("'https://token@host/a?X-Amz-Signature=abc&b=c' failed", "'https://host/a' failed"),
        ("abfs://container@account.dfs.example/run", "abfs://container@account.dfs.example/run"),
        ("the key hunter2hunter2 is wrong", "the key *** is wrong"),
    ],
)
def test_secrets_are_taken_out_of_text(monkeypatch, text, kept):
    monkeypatch.setenv("MY_API_KEY", "hunter2hunter2")
    assert redacted(text) == kept
