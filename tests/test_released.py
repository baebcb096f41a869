"""What each release stored must open, and resume, in this one. The old code comes from the git history."""

import io
import json
import os
import subprocess
import tarfile

import pytest

import otx
from otx.testing.datasets import write_coco
from tests.support import REPO, python, quick, read_json

RELEASES = {"4baaec4": ["classification", "detection"], "cceadd0": ["classification", "segmentation"]}
STORE = """
import json, pathlib, sys
import otx

assert pathlib.Path(otx.__file__).is_relative_to(pathlib.Path.cwd())
for template, (data, output, params) in json.loads(sys.argv[1]).items():
    run = otx.train(template, train_data_roots=data, output=output, params=params)
    otx.export(load_weights=run, output=output + "/export")
    otx.eval(load_weights=run, test_data_roots=data, output=output)
"""


@pytest.mark.parametrize("commit", RELEASES)
def test_weights_exports_and_checkpoints_of_a_release_still_work(commit, colours, tmp_path):
    archive = subprocess.run(["git", "archive", commit, "otx", "templates"], cwd=REPO, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "old", filter="data")
    write_coco(tmp_path / "bars")
    data = {f"{task}-resnet18": colours if task == "classification" else tmp_path / "bars" for task in RELEASES[commit]}
    jobs = {name: (str(root), str(tmp_path / name), quick()) for name, root in data.items()}
    python(STORE, json.dumps(jobs), cwd=tmp_path / "old", env=os.environ | {"PYTHONPATH": ""})
    for name, root in data.items():
        run, scoring = tmp_path / name, {"test_data_roots": root, "output": tmp_path / "scores", "force": True}
        stored = read_json(run / "performance.json")
        exported = otx.eval(load_weights=run / "export", **scoring)
        assert {metric: exported[metric] for metric in stored} == pytest.approx(stored, abs=0.005)
        metric = "AP50" if "AP50" in stored else next(iter(stored))
        assert otx.eval(load_weights=run, **scoring)[metric] >= stored[metric] - 0.02
        assert len(otx.train(resume_from=run, params={"learning_parameters.num_iters": 3}).metrics["epochs"]) == 3
