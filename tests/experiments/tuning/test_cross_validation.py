import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otx
from otx.api.errors import InputError
from otx.data.loading import load_training_data
from otx.data.splitting.groups import group_names, make_stratified_folds
from otx.data.splitting.splits import SplitOptions
from otx.experiments.tuning.cross_validation import make_folds
from otx.runtime.items import Annotations, Item
from otx.training.events import Progress
from otx.training.job import TrainingData
from tests.support import quick, read_json

HOOKS = """
import json, pathlib

def folds(merged):
    pathlib.Path("merged.json").write_text(json.dumps(merged))
    raise SystemExit("the hook's own trouble")

def deploy(run):
    pathlib.Path("deployed.pth").write_bytes(run.weights.read_bytes())
"""


def item(name="", label=0):
    return Item(None, name, 1, 1, Annotations(np.array([label])))


def test_folds_resume_and_a_failing_hook_loses_nothing(colours, cli):
    def interrupt(event):
        if event == Progress("Folds", 1, 3):
            raise KeyboardInterrupt

    Path("hooks.py").write_text(HOOKS)
    hooks = {"post_cross_validation_hook": "hooks.py:folds", "deployment_hook": "hooks.py:deploy"}
    words = {"train_data_roots": colours, "cross_validation": 3, "output": "run", "params": quick()}
    with pytest.raises(KeyboardInterrupt):
        otx.train("ConvNeXt-Atto", **words, **hooks, progress=interrupt)
    assert read_json("run/run.json")["status"] == "interrupted"
    (first,) = read_json("run/cross_validation/metrics.json")["folds"]

    outcome = cli("train", "--resume-from", "run")
    assert outcome.status == 1
    assert "post_cross_validation_hook failed" in outcome.err
    assert "the hook's own trouble" in outcome.err
    merged = read_json("run/metrics.json")["cross_validation"]
    assert merged == read_json("merged.json")
    assert merged["folds"][0] == first
    assert Path("deployed.pth").read_bytes() == Path("run/models/weights.pth").read_bytes()

    items = read_json("run/cross_validation/predictions.json")["items"]
    assert len({each["image"] for each in items}) == len(items) == 30
    right = {number: [] for number in (1, 2, 3)}
    for each in items:
        right[each["fold"]].append(each["annotations"][0]["label"] == Path(each["image"]).parent.name)
    scores = [np.mean(own) for own in right.values()]
    assert [fold["validation"]["Accuracy"] for fold in merged["folds"]] == pytest.approx(scores)
    assert merged["std"]["Accuracy"] == pytest.approx(np.std(scores, ddof=1))
    with Path("run/cross_validation/folds.csv").open(encoding="utf-8-sig") as table:
        assert [row["fold"] for row in csv.DictReader(table)] == ["1", "2", "3", "mean", "std"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 3), min_size=5, max_size=60), st.integers(2, 5), st.integers(0, 9))
def test_single_images_are_dealt_evenly_within_each_class(labels, count, seed):
    folds = make_stratified_folds(
        [item(label=label) for label in labels], [[n] for n in range(len(labels))], count, seed
    )
    assert sorted(group[0] for fold in folds for group in fold) == list(range(len(labels)))
    assert all(folds)
    for label in set(labels):
        shares = [Counter(labels[group[0]] for group in fold)[label] for fold in folds]
        assert max(shares) - min(shares) <= 1


def test_no_group_is_on_two_sides_of_a_fold(colours):
    data = load_training_data(colours)
    items = TrainingData(data.schema, data.subsets["train"], data.subsets["val"])
    for fold in make_folds(items, 3, SplitOptions(seed=1, group_by=r"(\d+)\.png")):
        sides = [{Path(each.name).stem for each in side} for side in (fold.train, fold.val, fold.held_out)]
        assert all(sides)
        assert sum(map(len, sides)) == len(set.union(*sides)) == 7


@pytest.mark.parametrize(
    "text",
    [
        "image,group\ncat/1.png,ann\ndog/1.png,bo\n2.png,ann\n",
        "\ufeffGroup;Note;Image\r\nAnn;;C:\\data\\cat\\1.PNG\r\n\r\nbo;x;dog/1.png\r\n ann ;;2.png\r\n",
    ],
)
def test_a_table_gives_the_groups(tmp_path, text):
    (table := tmp_path / "groups.CSV").write_bytes(text.encode())
    items = [item(f"train/{name}") for name in ("cat/1.png", "dog/1.png", "dog/2.png")]
    assert group_names(items, str(table)) == ["ann", "bo", "ann"]
    with pytest.raises(InputError, match=r"no group for 1 images, such as val/cow/1\.png"):
        group_names([item("val/cow/1.png")], str(table))


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--cross-validation 31", "only 30 different images"),
        ("--cross-validation 1", "--cross-validation must be at least 2"),
        ("--cross-validation 3 --group-by (train|val)", "only 2 groups"),
        ("--cross-validation 3 --group-by (", "neither a .csv file nor a regular expression"),
        ("--cross-validation 3 --group-by none.csv", "none.csv"),
        ("--cross-validation 3 --skip-validation val", "has none"),
        ("--deployment-hook json:dump_s", "Did you mean 'dumps'?"),
        ("--deployment-hook nowhere.py:run", "cannot be imported"),
    ],
)
def test_bad_input_is_refused_before_training(train, words, phrase):
    train(*words.split(), "-o", "run").assert_refused(phrase)
    assert not Path("run").exists()
