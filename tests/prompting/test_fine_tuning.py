"""Training the decoder of a tiny SAM."""

import pytest
import torch

import otx
from otx.testing.datasets import write_coco
from otx.training.storage import load_model
from tests.support import as_words, tiny_sam


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("sam")
    write_coco(root / "data")
    changes = {"plain": {"model.trainable_decoder": False}, "tuned": {"learning_parameters.head_steps": 80}}
    return [
        otx.train("SAM_Tiny_ViT", train_data_roots=root / "data", output=root / name, params=tiny_sam() | params)
        for name, params in changes.items()
    ]


def test_only_the_mask_decoder_changes_and_dice_rises(runs):
    plain, tuned = (load_model(run.weights, "").weights for run in runs)
    changed = {name.split(".")[1] for name in plain if not torch.equal(plain[name], tuned[name])}
    assert changed == {"mask_decoder"}
    before, after = (run.metrics["validation"]["object_Dice"] for run in runs)
    assert after > before + 0.2


def test_what_the_task_cannot_do_is_refused(cli, runs):
    data = runs[0].output.parent / "data"
    cli("predict", "--load-weights", runs[1].weights, "-i", data / "images").assert_refused("--prompts")
    words = ("--train-data-roots", data, "-o", "run")
    cli("train", "--task", "detection", "--train-type", "Zeroshot", *words).assert_refused("Zeroshot")
    oblong = tiny_sam() | {"learning_parameters.input_size": "64x128"}
    cli("train", "SAM_Tiny_ViT", *words, *as_words(oblong)).assert_refused("square")
