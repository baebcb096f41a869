"""The real facebook/sam2.1-hiera-tiny, mostly at a small input size."""

import json

import cv2
import numpy as np
import pytest
import torch

import otx
from otx.algorithms.common.pretrained import fetch_pretrained, silence_transformers
from otx.commands.quickstart import draw_background
from otx.runtime.geometry import masks
from otx.runtime.media.images import write_picture
from tests.support import in_model_api, read_json, whole_contract_only

DISCS = [(50, 60), (190, 130)]


def scene(discs, squares, seed):
    pixels, drawn = draw_background(180, 240, np.random.default_rng(seed)), []
    for x, y in squares:
        pixels[y - 22 : y + 22, x - 22 : x + 22] = (60, 90, 240)
    for centre in discs:
        drawn.append(cv2.circle(np.zeros((180, 240), np.uint8), centre, 24, 1, -1) > 0)
        pixels[drawn[-1]] = (240, 200, 40)
    return pixels, drawn


def iou(entry, mask):
    found = masks.decode(entry["segmentation"])
    return (found & mask).sum() / (found | mask).sum()


def zero_shot(root, **params):
    """From one image in which one of two discs is marked. Its decoder is SAM's own."""
    pixels, drawn = scene([(60, 120), (170, 40)], [(170, 130)], 0)
    write_picture(root / "data" / "images" / "a.png", pixels)
    write_picture(root / "data" / "masks" / "a.png", drawn[0].astype(np.uint8) * 255)
    words = {"task": "visual_prompting", "train_type": "Zeroshot", "params": params}
    return otx.train(train_data_roots=root / "data", output=root / "run", **words)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return zero_shot(tmp_path_factory.mktemp("small"), learning_parameters={"input_size": 256})


@pytest.fixture(scope="module")
def model(run):
    return otx.load(run)


@pytest.fixture(scope="module")
def export(run, tmp_path_factory):
    return otx.export(load_weights=run, output=tmp_path_factory.mktemp("export"))


def test_zero_shot_finds_the_discs_and_not_the_squares(tmp_path):
    model = otx.load(zero_shot(tmp_path))
    pixels, drawn = scene(DISCS, [(170, 40), (70, 140)], 1)
    found = model.predict(pixels)["annotations"]
    assert len(found) == 2
    assert all(max(iou(entry, mask) for entry in found) > 0.85 for mask in drawn)


def test_an_image_is_encoded_once_for_all_its_prompts(model):
    (pixels, drawn), calls = scene(DISCS, [], 1), []
    prompts = [{"bbox": [25, 35, 50, 50], "label": "sun"}, {"points": [DISCS[1]], "background_points": [[120, 20]]}]
    with model.learner.backbone.register_forward_hook(lambda *_: calls.append(1)):
        found = sorted(model.predict(pixels, prompts=prompts)["annotations"], key=lambda entry: entry["prompt"])
    assert len(calls) == 1 and [entry["label"] for entry in found] == ["sun", "object"]
    assert min(map(iou, found, drawn)) > 0.85


def test_the_two_halves_compute_what_transformers_does(model):
    from transformers import Sam2Config, Sam2Model

    config = Sam2Config(**json.loads(json.dumps(model.learner.architecture)))
    config.prompt_encoder_config.image_size = 256
    config.vision_config.backbone_feature_sizes = [[64, 64], [32, 32], [16, 16]]
    with silence_transformers():
        whole = Sam2Model.from_pretrained(fetch_pretrained("facebook/sam2.1-hiera-tiny").parent, config=config)
    encoder, box = model.learner.backbone, torch.tensor([[[25.0, 35, 75, 85]]])
    image = torch.from_numpy(cv2.resize(scene(DISCS, [], 1)[0], (256, 256))).permute(2, 0, 1)[None].float()
    with torch.no_grad():
        theirs = whole(pixel_values=(image - encoder.mean) / encoder.deviation, input_boxes=box)
        ours = model.learner.decoder(encoder(image), box.view(1, 1, 2, 2), torch.tensor([[[2, 3]]]))
    torch.testing.assert_close(ours, (theirs.pred_masks, theirs.iou_scores), atol=1e-3, rtol=1e-3)


@whole_contract_only
def test_the_export_answers_a_prompts_file_as_model_api_does(cli, export, tmp_path):
    from model_api.models import Prompt, SAMVisualPrompter

    pixels, drawn = scene(DISCS, [], 1)
    write_picture(tmp_path / "a.png", pixels)
    prompts = [{"bbox": [25, 35, 50, 50]}, {"points": [DISCS[1]]}]
    (tmp_path / "p.json").write_text(json.dumps({"items": [{"image": "a.png", "annotations": prompts}]}))
    assert (
        cli("predict", "--load-weights", export.output, "-i", "a.png", "--prompts", "p.json", "-o", "out").status == 0
    )
    ours = sorted(read_json("out/predictions.json")["items"][0]["annotations"], key=lambda entry: entry["prompt"])
    halves = [in_model_api(export.output / f"visual_prompting_{name}.xml") for name in ("image_encoder", "decoder")]
    boxes, points = [Prompt(np.array([25, 35, 75, 85]), 0)], [Prompt(np.array(DISCS[1]), 0)]
    theirs = SAMVisualPrompter(*halves)(pixels, boxes, points).processed_mask
    assert min(map(iou, ours, drawn)) > 0.85
    assert min(iou(entry, np.squeeze(mask) > 0) for entry, mask in zip(ours, theirs, strict=True)) > 0.97
