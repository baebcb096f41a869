"""Action classifiers of format version 1 hold a feature memory that today's have dropped."""

import io
import json
import os
import subprocess
import tarfile

import av
import pytest
import torch

import otx
from otx.testing.datasets import write_video_folders
from tests.support import REPO, last_state, python, quick, read_json

STORE = """
import json, pathlib, sys
import otx
assert pathlib.Path(otx.__file__).is_relative_to(pathlib.Path.cwd())
clips, output, params = sys.argv[1:]
run = otx.train("action-classification-resnet18", train_data_roots=clips, output=output, params=json.loads(params))
otx.eval(load_weights=run, test_data_roots=clips, output=output)
"""


@pytest.mark.skipif(int(av.__version__.partition(".")[0]) >= 19, reason="that release cannot run on this PyAV")
def test_a_released_action_classifier_scores_alike_and_resumes(tmp_path):
    archive = subprocess.run(["git", "archive", "ec4da06", "otx", "templates"], cwd=REPO, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "old", filter="data")
    clips, run = tmp_path / "clips", tmp_path / "run"
    write_video_folders(clips)
    params = json.dumps(quick() | {"model.clip_length": 4})
    python(STORE, clips, run, params, cwd=tmp_path / "old", env=os.environ | {"PYTHONPATH": ""})
    assert "memory.packed" in torch.load(run / "models/weights.pth")["weights"]

    scores = otx.eval(load_weights=run, test_data_roots=clips, output=tmp_path / "eval")
    assert scores == pytest.approx(read_json(run / "performance.json"), abs=0.005)
    resumed = otx.train(resume_from=run, params={"learning_parameters.num_iters": 3})
    assert len(resumed.metrics["epochs"]) == 3
    again = otx.train(load_weights=run, train_data_roots=clips, output=tmp_path / "again", params=quick(num_iters=1))
    assert "memory.packed" not in last_state(again.output)["weights"]
