"""Trained classifiers, in torch, in their exports and in openvino-model-api."""

import json
import shutil

import cv2
import numpy as np
import pytest
import torch

import otx
from otx.algorithms.classification.network import PooledBackbone
from otx.algorithms.common.backbones import Backbone
from otx.algorithms.parameters import ModelParameters
from otx.api.errors import InputError
from otx.api.utils.image_files import read_image
from otx.runtime.media.images import write_picture
from tests.support import SHARED, in_model_api, needs_shared, quick, read_json

HIERARCHY = {"kind": ["warm", "cold"], "shade of warm": ["red", "amber"], "mark": ["striped"]}
COLOURS = {"red": (220, 30, 30), "amber": (220, 180, 30), "cold": (30, 60, 220)}


def write_datumaro(root, groups, parents):
    names, random = [name for group in groups.values() for name in group], np.random.default_rng(0)
    categories = {
        "labels": [{"name": name, "parent": parents.get(name, ""), "attributes": []} for name in names],
        "label_groups": [{"name": name, "group_type": "exclusive", "labels": group} for name, group in groups.items()],
        "attributes": [],
    }
    (root / "annotations").mkdir(parents=True)
    for subset, count in {"train": 24, "val": 6}.items():
        items = []
        for number in range(count):
            colour, striped = list(COLOURS)[number % 3], number % 2
            pixels = np.clip(random.normal(COLOURS[colour], 8, (48, 48, 3)), 0, 255).astype(np.uint8)
            pixels[:: 4 if striped else 48] = 255
            write_picture(root / "images" / subset / f"{number}.png", pixels)
            labels = [{"type": "label", "label_id": names.index(name)} for name in [colour, "striped"][: 1 + striped]]
            items.append({"id": str(number), "annotations": labels, "image": {"path": f"{number}.png"}})
        (root / "annotations" / f"{subset}.json").write_text(
            json.dumps({"categories": {"label": categories}, "items": items})
        )


def answers(model, image):
    return {
        annotation["label"].replace(" ", "_"): annotation["score"] for annotation in model.predict(image)["annotations"]
    }


def assert_model_api_agrees(export, images, tolerance=5e-3):
    ours, theirs = otx.load(export), in_model_api(export.weights)
    for image in images:
        found = {label.name: float(label.confidence) for label in theirs(image).top_labels}
        assert found == pytest.approx(answers(ours, image), abs=tolerance)


@pytest.mark.parametrize(
    ("groups", "parents", "main_metric", "amber_striped"),
    [
        (HIERARCHY, {"red": "warm", "amber": "warm"}, "Accuracy", {"warm", "amber", "striped"}),
        ({f"tags___{name}": [name] for name in [*COLOURS, "striped"]}, {}, "mAP", {"amber", "striped"}),
    ],
    ids=["hierarchical", "multi-label"],
)
def test_label_groups_are_learned_and_exported(tmp_path, groups, parents, main_metric, amber_striped):
    write_datumaro(tmp_path / "data", groups, parents)
    params = quick(head_steps=150, head_learning_rate=0.01)
    run = otx.train("ConvNeXt-Atto", train_data_roots=tmp_path / "data", output=tmp_path / "run", params=params)
    images = [read_image(tmp_path / f"data/images/val/{number}.png") for number in range(6)]
    assert (run.metrics["main_metric"], run.metrics["validation"]["Accuracy"]) == (main_metric, 1)
    assert set(answers(otx.load(run), images[1])) == amber_striped
    assert_model_api_agrees(otx.export(load_weights=run, dump_features=True, output=tmp_path / "export"), images)


@pytest.mark.parametrize("export_type", ["openvino", "onnx"])
def test_model_api_gives_our_names_and_scores_on_images_of_any_size(colour_run, colours, tmp_path, export_type):
    export = otx.export(load_weights=colour_run, export_type=export_type, output=tmp_path)
    sizes = [(56, 40), (31, 200), (900, 700)]
    images = [
        cv2.resize(read_image(path), size) for path, size in zip(colours.glob("test/*/0.png"), sizes, strict=True)
    ]
    assert_model_api_agrees(export, images)


def test_a_narrow_16_bit_range_keeps_its_contrast_through_export(tmp_path):
    random = np.random.default_rng(0)
    for name, level in {"dim": 3000, "bright": 3100}.items():
        for number in range(10):
            write_picture(
                tmp_path / "data" / name / f"{number}.png", random.normal(level, 15, (64, 64)).astype(np.uint16)
            )
    run = otx.train("ConvNeXt-Atto", train_data_roots=tmp_path / "data", output=tmp_path / "run", params=quick())
    export = otx.export(load_weights=run, output=tmp_path / "export")
    for name in ("dim", "bright"):
        assert list(answers(otx.load(export), tmp_path / "data" / name / "0.png")) == [name]
    assert_model_api_agrees(export, [read_image(path) for path in tmp_path.glob("data/*/0.png")], tolerance=0.02)


def test_saliency_peaks_where_the_class_is(colour_export, colours, tmp_path):
    halves = [cv2.resize(read_image(colours / "test" / name / "0.png"), (48, 64)) for name in ("red one", "青")]
    write_picture(tmp_path / "both.png", np.hstack(halves))
    otx.explain(load_weights=colour_export, input=tmp_path / "both.png", explain_all_classes=True, output=tmp_path)
    red, blue = (read_image(tmp_path / f"both_{name}_saliency_map.tiff")[..., 0].mean(0) for name in ("red one", "青"))
    assert red.argmax() < len(red) / 2 <= blue.argmax()


def test_one_class_is_refused(colours, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "only").symlink_to(colours / "train" / "grün")
    with pytest.raises(InputError, match=r"(?i)class"):
        otx.train("ConvNeXt-Atto", train_data_roots=tmp_path / "data", output=tmp_path / "run", params=quick())


@pytest.mark.parametrize(
    "name",
    ["test_convnext", "test_efficientnet", "test_vit", "test_byobnet", "test_mambaout", "swin_tiny_patch4_window7_224"],
)
def test_timm_families_give_a_vector_in_which_every_trainable_weight_takes_part(name):
    backbone = PooledBackbone(ModelParameters(backbone=name, pretrained=False), (64, 96), pretrained=False).train()
    (vector,) = backbone(255 * torch.rand(2, 3, 64, 96))
    vector.sum().backward()
    assert vector.shape == (2, backbone.width)
    assert [name for name, weight in backbone.named_parameters() if weight.requires_grad and weight.grad is None] == []


def test_dinov2_in_timm_computes_what_it_does_in_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=56, layerscale_value=0.3)
    original = transformers.Dinov2Model(config).eval()
    original.save_pretrained(tmp_path)
    ours = Backbone(ModelParameters(backbone="facebook/dinov2-small", pretrained_weights=str(tmp_path)), (56, 56), True)
    image = 255 * torch.rand(1, 3, 56, 56)
    with torch.no_grad():
        expected = original((image - ours.mean) / ours.deviation).pooler_output
        torch.testing.assert_close(ours.maps_and_tokens(image)[1][0], expected, atol=1e-4, rtol=1e-4)


@needs_shared
def test_real_photos_become_an_int8_classifier(tmp_path):
    params = {"model.input_scale": 64, "learning_parameters.num_iters": 1, "pot_parameters.stat_subset_size": 32}
    params |= {"nncf_optimization.maximal_accuracy_degradation": 5}
    result = otx.quickstart(
        SHARED / "data/trashnet", template="ResNet-18", output=tmp_path, time_budget=0, params=params
    )
    assert result["int8"]["Accuracy"] > 0.45  # chance is 0.18
    assert len(read_json(result["predictions"])["items"]) == 201


@pytest.mark.parametrize(("learned", "first_stage"), [(4, "fine-tune"), (2, "head")])
def test_a_model_that_has_learned_a_third_of_the_images_keeps_its_head(colours, tmp_path, learned, first_stage):
    few = shutil.copytree(colours, tmp_path / "few")
    for file in few.glob("train/*/*.png"):
        if int(file.stem) >= learned:
            file.unlink()
    first = otx.train("ConvNeXt-Atto", train_data_roots=few, output=tmp_path / "first", params=quick())
    second = otx.train(load_weights=first, train_data_roots=colours, output=tmp_path / "second", epochs=2)
    assert [epoch["stage"] for epoch in second.metrics["epochs"]] == [first_stage, "fine-tune"]
