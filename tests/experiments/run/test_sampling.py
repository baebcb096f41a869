import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otx
from otx.algorithms.classification.task import ClassificationLearner
from otx.training.loaders import draw_order
from tests.support import quick, read_json

COUNTS = st.lists(st.integers(1, 40), min_size=2, max_size=5)


@settings(derandomize=True, deadline=None)
@given(COUNTS, st.sampled_from(["Stratified", "Balanced"]), st.integers(0, 99))
def test_every_batch_has_each_class_s_share(counts, sampling, seed):
    strata = np.repeat(np.arange(len(counts)), counts)
    order = draw_order(strata, 160, sampling, np.random.default_rng(seed))
    shares = np.array(counts) / sum(counts) if sampling == "Stratified" else np.full(len(counts), 1 / len(counts))
    for batch in strata[order].reshape(-1, 16):
        assert np.abs(np.bincount(batch, minlength=len(counts)) - 16 * shares).max() < 3
    for label in range(len(counts)):
        draws = np.bincount(order, minlength=len(strata))[strata == label]
        assert draws.max() - draws.min() <= 1


def test_images_without_objects_keep_their_share_when_classes_are_balanced():
    strata = np.repeat([-1, 0, 1], [2, 90, 8])
    assert Counter(strata[draw_order(strata, 100, "Balanced", np.random.default_rng(0))]) == {-1: 2, 0: 49, 1: 49}


def test_both_stages_draw_a_rare_class_as_often_and_an_epoch_may_be_short(colours, tmp_path, monkeypatch):
    data, seen = shutil.copytree(colours, tmp_path / "data"), {"features": [], "image": []}
    for file in sorted((data / "train/grün").iterdir())[1:]:
        file.unlink()
    forward = ClassificationLearner.forward

    def watched(self, batches):
        batch = batches["labeled"]
        seen["image" if "image" in batch else "features"] += [int(row.int().argmax()) for row in batch["present"]]
        return forward(self, batches)

    monkeypatch.setattr(ClassificationLearner, "forward", watched)
    params = quick(sampling="Balanced", batch_size=3, train_fraction=0.4)
    otx.train("ConvNeXt-Atto", train_data_roots=data, output=tmp_path / "run", params=params)
    assert Counter(seen["features"]) == {0: 80, 1: 80, 2: 80}
    assert Counter(seen["image"]) == {0: 2, 1: 2, 2: 2}


def test_one_named_set_chooses_and_the_others_are_scored_or_skipped(train, colours):
    shutil.copytree(colours / "val/grün", "swapped/青")
    sets = ("--validation-set", "wrong=swapped", "--validation-set", "lost=nowhere", "--skip-validation", "lost")
    outcome = train(*sets, "-o", "run", evaluate_on_train=True)
    assert outcome.status == 0, outcome.err
    metrics = read_json("run/metrics.json")
    assert list(metrics["other_validation"]) == ["wrong", "train"]
    model = otx.load("run")
    for name, folder in {"wrong": Path("swapped"), "train": colours / "train"}.items():
        right = [model.predict(file)["annotations"][0]["label"] == file.parent.name for file in folder.glob("*/*.png")]
        assert metrics["other_validation"][name]["Accuracy"] == pytest.approx(np.mean(right))
    assert metrics["validation"]["Accuracy"] > metrics["other_validation"]["wrong"]["Accuracy"]

    assert train(*sets, "--select-on", "wrong", "-o", "other").status == 0
    other = read_json("other/metrics.json")
    assert (other["images"]["val"], list(other["other_validation"])) == (3, ["val"])
    assert other["epochs"][0]["validation"] == metrics["epochs"][0]["other_validation"]["wrong"]
    train(*sets, "--select-on", "wrnog").assert_refused("Did you mean 'wrong'?")
    train(*sets, "--select-on", "lost").assert_refused("is skipped")


def test_without_validation_all_images_train_and_the_last_epoch_is_kept(colours, tmp_path):
    data = shutil.copytree(colours / "train", tmp_path / "photos")
    run = otx.train(
        "ConvNeXt-Atto", train_data_roots=data, skip_validation="val", output=tmp_path / "run", params=quick()
    )
    assert (run.metrics["images"], run.metrics["best_epoch"]) == ({"train": 21, "val": 0}, 2)


def test_a_share_of_validation_keeps_every_class(colours, tmp_path):
    totals = set()
    run = otx.train(
        "ConvNeXt-Atto",
        train_data_roots=colours,
        output=tmp_path,
        params=quick(val_fraction=0.01),
        progress=lambda event: getattr(event, "activity", "") == "Validating" and totals.add(event.total),
    )
    assert totals == {3}
    assert sum(name.startswith("Recall/") for name in run.metrics["validation"]) == 3
