"""The three methods, trained on real networks."""

import shutil

import cv2
import numpy as np
import pytest
import torch

import otx
from otx.algorithms.anomaly import patchcore
from otx.algorithms.anomaly.thresholds import LEAST_SPREAD
from otx.api.utils.image_files import read_image
from otx.testing.datasets import write_mvtec
from otx.training.events import Progress
from tests.support import as_words, in_model_api, read_json, tiny_backbone


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    root = tmp_path_factory.mktemp("stripes")
    write_mvtec(root)
    return root


@pytest.fixture(scope="module")
def run(stripes, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    return otx.train(task="anomaly_segmentation", train_data_roots=stripes, output=output, params=tiny_backbone())


@pytest.mark.parametrize("method", ["patchcore", "padim", "stfpm"])
def test_each_method_finds_the_blots_with_a_pretrained_backbone(method, stripes, tmp_path):
    params = {"model.input_scale": 96, "learning_parameters.max_epochs": 6}
    run = otx.train(f"anomaly-segmentation-{method}", train_data_roots=stripes, output=tmp_path, params=params)
    scores = otx.eval(load_weights=run, test_data_roots=stripes, output=tmp_path)
    assert scores["image_AUROC"] == 1 and scores["pixel_AUROC"] > 0.9


@pytest.mark.parametrize("method", ["patchcore", "padim", "stfpm"])
def test_each_method_takes_a_transformer(method, stripes, tmp_path):
    params = {"model.backbone": "test_vit", "model.pretrained": False, "model.input_scale": 64}
    params["learning_parameters.max_epochs"] = 10
    run = otx.train(f"anomaly-detection-{method}", train_data_roots=stripes, output=tmp_path, params=params)
    assert run.metrics["validation"]["pixel_AUROC"] > 0.7


def test_a_plain_folder_of_good_images_gives_a_threshold_and_says_how(cli, stripes):
    words = ("--task", "anomaly_classification", "--train-data-roots", stripes / "train" / "good", "-o", "run")
    outcome = cli("train", *words, *as_words({"model.input_scale": 96}))
    assert outcome.status == 0, outcome.err
    assert "false-alarm rate of 0.01 on 2 held-out good images" in outcome.err
    assert otx.load("run").pipeline.least_spread == LEAST_SPREAD
    scores = otx.eval(load_weights="run", test_data_roots=stripes, output="scores")
    assert scores["good_passed"] >= 0.75 and scores["defects_caught"] == 1
    image = stripes / "test" / "good" / "test_0.png"
    strict, lax = (otx.load("run", params={"postprocessing.false_alarm_rate": rate}) for rate in (0.4, 0.001))
    assert strict.predict(image)["anomaly_score"] > lax.predict(image)["anomaly_score"]


def test_model_api_gives_the_same_verdicts_scores_and_masks(run, stripes, tmp_path):
    wrapper, own = in_model_api(otx.export(load_weights=run, output=tmp_path).weights), otx.load(run)
    for kind in ("good", "blot"):
        pixels = read_image(stripes / "test" / kind / "test_1.png")
        theirs, ours = wrapper(pixels), own.predict(pixels)
        assert theirs.pred_label == ours["annotations"][0]["label"] == ("Normal" if kind == "good" else "Anomalous")
        assert theirs.pred_score == pytest.approx(ours["annotations"][0]["score"], abs=0.02)
    assert np.mean(theirs.pred_mask != ours["mask"]) < 0.02 < ours["mask"].mean()


def test_the_pool_stays_bounded_and_selection_shows_progress(stripes, tmp_path, monkeypatch):
    sizes, events, coreset = [], [], patchcore.coreset
    monkeypatch.setattr(patchcore, "POOL_PATCHES", 200)
    monkeypatch.setattr(patchcore, "coreset", lambda pool, *rest: sizes.append(len(pool)) or coreset(pool, *rest))
    params = tiny_backbone() | {"model.memory_size": 50, "learning_parameters.train_batch_size": 1}
    otx.train(
        "PatchCore",
        task="anomaly_detection",
        train_data_roots=stripes,
        output=tmp_path,
        params=params | {"model.input_scale": 80},
        progress=events.append,
    )
    assert len(sizes) > 3 and max(sizes) < 50 + 200 + 100
    assert {"Collecting features", "Validating"} <= {event.activity for event in events if isinstance(event, Progress)}


def test_the_coreset_covers_as_well_as_exact_greedy_selection():
    random = torch.Generator().manual_seed(0)
    centres = torch.randn(300, 16, generator=random) * 10
    crowded = centres[(torch.rand(20_000, generator=random) ** 4 * 300).long()]
    vectors, done = crowded + torch.randn(20_000, 16, generator=random) * 0.1, []
    assert torch.cdist(vectors, vectors[patchcore.coreset(vectors, 300, done.append)]).amin(1).max() < 2
    assert len(done) > 1 and done[-1] == 300


@pytest.mark.parametrize("fault", ["missing", "resized"])
def test_a_faulty_mask_is_named_before_training(cli, stripes, fault):
    shutil.copytree(stripes, "data")
    mask = "data/ground_truth/blot/val_1_mask.png"
    shutil.move(mask, "elsewhere") if fault == "missing" else cv2.imwrite(mask, np.zeros((9, 9), np.uint8))
    cli("train", "anomaly-segmentation-padim", "--train-data-roots", "data", "-o", "run").assert_refused(
        "val_1_mask.png"
    )


def test_the_names_of_otx_1_set_our_parameters(stripes, tmp_path):
    params = tiny_backbone() | {"learning_parameters.train_batch_size": 3, "dataset.num_workers": 0}
    otx.train("ote_anomaly_detection_padim", train_data_roots=stripes, output=tmp_path, params=params)
    saved = read_json(tmp_path / "config.json")["learning_parameters"]
    assert (saved["batch_size"], saved["num_workers"], saved["train_batch_size"]) == (3, 0, 0)


def test_prompts_are_refused(cli, run, stripes):
    cli("predict", "--load-weights", run.weights, "-i", stripes / "test", "--prompts", "a.json").assert_refused(
        "prompts"
    )
