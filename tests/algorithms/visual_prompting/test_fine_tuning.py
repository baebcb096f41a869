"""Training the decoder of a tiny SAM."""

import pytest
import torch

import otx
from otx.algorithms.visual_prompting.network import Decoder, Encoder, build_sam, read_sam_config
from otx.testing.datasets import write_coco
from otx.training.checkpoints import load_model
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


def test_training_in_bfloat16_does_not_round_where_a_prompt_points():
    folder = tiny_sam()["model.pretrained_weights"]
    sam = build_sam(read_sam_config(folder), 96, folder)
    embeddings, decoder, prompts = Encoder(sam)(torch.zeros(1, 3, 96, 96)), Decoder(sam), []
    decoder.prompt_encoder.register_forward_hook(lambda encoder, inputs, outputs: prompts.append(outputs[0]))
    for half in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            decoder(embeddings, torch.tensor([[[[90.3, 7.1]]]]), torch.ones(1, 1, 1))
    assert torch.equal(*prompts)


def test_what_the_task_cannot_do_is_refused(cli, runs):
    data = runs[0].output.parent / "data"
    cli("predict", "--load-weights", runs[1].weights, "-i", data / "images").assert_refused("--prompts")
    words = ("--train-data-roots", data, "-o", "run")
    cli("train", "--task", "detection", "--train-type", "Zeroshot", *words).assert_refused("Zeroshot")
    oblong = tiny_sam() | {"learning_parameters.input_size": "64x128"}
    cli("train", "SAM_Tiny_ViT", *words, *as_words(oblong)).assert_refused("square")
