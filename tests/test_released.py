"""What each release stored must open, and resume, in this one. The old code comes from the git history."""

import io
import json
import os
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

import otx
from otx.api.errors import InputError
from otx.api.templates import find_template
from otx.data.loading import read_training_data
from otx.runtime.media.images import write_picture
from otx.runtime.seen_images import image_ids
from otx.testing.datasets import write_coco
from tests.support import REPO, last_state, python, quick, read_json

FIRST_RELEASE, SECOND_RELEASE = "ec4da06", "76f4456"  # of format versions 1 and 2
STORE = """
import json, pathlib, sys
import otx
from otx.data import load_training_data
from otx.training.events import Progress
assert pathlib.Path(otx.__file__).is_relative_to(pathlib.Path.cwd())
folder, params = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
for task in ("classification", "detection", "segmentation"):
    data, output = folder / ("photos" if task == "classification" else "bars"), folder / task
    run = otx.train(task + "-resnet18", train_data_roots=data, output=output, params=params)
    otx.export(load_weights=run, output=output / "export")
    otx.eval(load_weights=run, test_data_roots=folder / ("new" if task == "classification" else "bars"), output=output)
otx.export(load_weights=folder / "detection", output=folder / "onnx", export_type="onnx")
otx.deploy(load_weights=folder / "detection/export", output=folder / "package")
otx.build("ResNet-18", workspace=folder / "workspace", train_data_roots=folder / "photos", params=params)
val = load_training_data(folder / "photos").subsets["val"]
(folder / "val.json").write_text(json.dumps([item.name for item in val]))

def interrupt(event):
    if event == Progress("Folds", 1, 2):
        raise KeyboardInterrupt
try:
    otx.train("ResNet-18", train_data_roots=folder / "photos", output=folder / "folds", cross_validation=2,
              params=params, progress=interrupt)
except KeyboardInterrupt:
    pass
"""
STORE_DEFAULTS = """
import json, pathlib, sys
import otx
from otx.training.events import Progress
assert pathlib.Path(otx.__file__).is_relative_to(pathlib.Path.cwd())
folder, params = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
data = {"train_data_roots": folder / "bars", "task": "detection", "params": params}
run = otx.train(output=folder / "run", **data)
otx.export(load_weights=run, output=folder / "export")
otx.eval(load_weights=run, test_data_roots=folder / "bars", output=folder / "eval")

def interrupt(event):
    if event == Progress("Folds", 1, 2):
        raise KeyboardInterrupt
try:
    otx.train(output=folder / "folds", cross_validation=2, progress=interrupt, **data)
except KeyboardInterrupt:
    pass
"""


def draw(folder, numbers, seed):
    """Classes that overlap, so that scores tell one set of images from another."""
    random = np.random.default_rng(seed)
    for number in numbers:
        pixels = random.integers(0, 90, (40, 56, 3)) + random.integers(0, 90, 3) + 50 * np.eye(3, dtype=int)[number % 3]
        write_picture(folder / "abc"[number % 3] / f"{number}.png", pixels.astype(np.uint8))


def run_release(commit, program, folder):
    archive = subprocess.run(["git", "archive", commit, "otx", "templates"], cwd=REPO, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "old", filter="data")
    write_coco(folder / "bars")
    python(program, folder, json.dumps(quick()), cwd=folder / "old", env=os.environ | {"PYTHONPATH": ""})


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    draw(folder / "photos", range(75), seed=0)
    draw(folder / "new", range(30), seed=1)
    run_release(FIRST_RELEASE, STORE, folder)
    return folder


@pytest.fixture
def old_validation(stored):
    items = read_training_data(stored / "photos").subsets["train"]
    return image_ids(item for item in items if item.name in read_json(stored / "val.json"))


@pytest.mark.parametrize("task", ["classification", "detection", "segmentation"])
def test_weights_exports_and_checkpoints_still_work(stored, task, tmp_path):
    run = shutil.copytree(stored / task, tmp_path / "run")
    scoring = {"test_data_roots": stored / ("new" if task == "classification" else "bars"), "output": tmp_path}
    for model in (run, run / "export", *([stored / "onnx", stored / "package"] if task == "detection" else [])):
        scores = otx.eval(load_weights=model, **scoring, force=True)
        assert scores == pytest.approx(read_json(run / "performance.json"), abs=0.005)
    for epochs in (3, 4):
        resumed = otx.train(resume_from=run, params={"learning_parameters.num_iters": epochs})
        assert len(resumed.metrics["epochs"]) == epochs
    with pytest.raises(InputError, match="--force spares it"):  # nothing shows that nobody has edited it
        otx.export(load_weights=run, output=run / "export", force=True)


def test_an_old_checkpoint_resumes_with_its_optimizer_and_counters(stored, tmp_path):
    run = shutil.copytree(stored / "classification", tmp_path / "run")
    before = last_state(run)
    assert before["fine_tuning"]["ema"]
    otx.train(resume_from=run, params={"learning_parameters.num_iters": 3})
    after = last_state(run)
    adam_steps = {int(moments["step"]) for moments in after["fine_tuning"]["optimizer"]["moments"].values()}
    assert adam_steps == {after["state"]["fine_tune_steps"]} == {2 * before["state"]["fine_tune_steps"]}


def test_an_old_model_is_not_scored_on_what_it_learned(stored, old_validation, cli):
    export, photos = stored / "classification/export", stored / "photos"
    int8 = otx.optimize(load_weights=export, train_data_roots=photos, max_drop=1)
    old = image_ids(read_training_data(photos).subsets["train"])
    assert otx.load(int8).spec.metadata.seen_images.validated & old == old_validation
    assert "Left out 60 images" in cli("eval", "--load-weights", export, "--test-data-roots", photos).err


def test_an_old_models_images_are_found_among_added_ones(stored, old_validation, tmp_path):
    draw(grown := shutil.copytree(stored / "photos", tmp_path / "grown"), range(75, 87), seed=2)
    run = otx.train(train_data_roots=grown, load_weights=stored / "classification", output=tmp_path, params=quick())
    old = image_ids(read_training_data(stored / "photos").subsets["train"])
    assert otx.load(run).spec.metadata.seen_images.validated & old == old_validation


def test_a_workspace_and_unfinished_folds_go_on(stored):
    assert otx.train(workspace=stored / "workspace").metrics["epochs"][-1]["epoch"] == 2
    (first,) = read_json(stored / "folds/cross_validation/metrics.json")["folds"]
    assert otx.train(resume_from=stored / "folds").metrics["cross_validation"]["folds"][0] == first


@pytest.mark.parametrize("name", ["detection-dfine-small", "detection-mmdet-atss"])
def test_a_stored_template_finds_the_classes_that_have_moved(name, tmp_path):
    line = ["git", "show", f"{SECOND_RELEASE}:templates/{name}/template.yaml"]
    if (shown := subprocess.run(line, cwd=REPO, capture_output=True, check=False)).returncode:
        pytest.skip("the git history lacks the release")
    (tmp_path / "template.yaml").write_bytes(shown.stdout)
    assert find_template(str(tmp_path / "template.yaml")).entrypoints == find_template(name).entrypoints


def test_runs_of_a_default_go_on_with_their_own_recipe_after_the_template_has_changed(tmp_path, caplog):
    run_release(SECOND_RELEASE, STORE_DEFAULTS, tmp_path)
    for model in ("run", "export"):
        scores = otx.eval(load_weights=tmp_path / model, test_data_roots=tmp_path / "bars", output=tmp_path, force=True)
        assert scores == pytest.approx(read_json(tmp_path / "eval/performance.json"), abs=0.005)
    resumed = otx.train(resume_from=tmp_path / "run", params={"learning_parameters.num_iters": 3})
    assert len(resumed.metrics["epochs"]) == 3

    (first,) = read_json(tmp_path / "folds/cross_validation/metrics.json")["folds"]
    folds = otx.train(resume_from=tmp_path / "folds")
    assert folds.metrics["cross_validation"]["folds"][0] == first
    assert not otx.load(folds).spec.settings.learning_parameters.head_int8
    assert "earlier release" not in caplog.text
