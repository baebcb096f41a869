import json
import socket
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from otx.algorithms.torch_model import TorchModel
from otx.api.errors import InputError
from otx.exporting.formats import open_files
from otx.exporting.options import ExportOptions
from otx.testing.contract import TaskContract, TrainsAndExports
from tests.support import whole_contract_only

transformers = pytest.importorskip("transformers", reason="needs the transformers extra")

TEMPLATE = "detection-detr-resnet50"
LAYERS = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 2}
TINY = {
    "detr": LAYERS | {"num_queries": 10, "backbone_config.backbone": "test_resnet", "dropout": 0.0},
    "d_fine": LAYERS
    | {"encoder_hidden_dim": 32, "encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3, "depth_mult": 0.34}
    | {"num_queries": 20, "num_denoising": 4, "head_dim": 4}
    | {
        "backbone_config": {
            "model_type": "resnet",
            "embedding_size": 8,
            "hidden_sizes": [16] * 4,
            "depths": [1] * 4,
            "out_indices": [2, 3, 4],
        }
    },
    "yolos": {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1, "image_size": [64, 64]},
}
every_type = pytest.mark.parametrize("kind", TINY)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("tried to reach the network"))


@pytest.fixture
def tiny(new_model):
    return lambda kind, **fields: new_model(TEMPLATE, backbone=kind, overrides=TINY[kind], **fields)


def saved(model, folder, **processor):
    model.learner.network.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


@every_type
def test_a_checkpoint_keeps_its_classes_by_name(tiny, new_model, scene, tmp_path, kind, capfd):
    original = tiny(kind, labels=("Traffic light", "cat", "dog"))
    folder = saved(original, tmp_path, do_normalize=True, image_mean=[0.5, 0.4, 0.3], image_std=[0.2] * 3)
    capfd.readouterr()

    learner = new_model(TEMPLATE, labels=("dog", "new", "traffic_light"), backbone=folder, pretrained=True).learner

    assert capfd.readouterr() == ("", "")
    assert torch.allclose(learner.normalize.mean.flatten(), 255 * torch.tensor([0.5, 0.4, 0.3]))
    old, moved = original.learner.state_dict(), 0
    for name, value in learner.network.state_dict(prefix="network.").items():
        if "class_embed" in name or "score_head" in name or ("classifier" in name and len(value) == 4):
            assert torch.equal(value[[0, 2]], old[name][[2, 0]])
            assert torch.equal(value[3:], old[name][3:])  # "no object"
            moved += 1
        elif name in old:
            assert torch.equal(value, old[name]), name
    assert moved >= 2


@every_type
@pytest.mark.parametrize("objects", [0, 2])
def test_every_weight_gets_a_gradient(tiny, scene, loss_of, kind, objects):
    learner = tiny(kind, size=(60, 90)).learner
    loss_of(learner, [scene(0, objects), scene(1, 0)]).backward()
    assert all(weight.grad.isfinite().all() for weight in learner.parameters() if weight.requires_grad)


@pytest.mark.parametrize("kind", ["detr", "d_fine"])
def test_an_unchecked_label_is_not_taught_to_be_absent(tiny, scene, loss_of, kind):
    learner = tiny(kind).learner
    loss_of(learner, [scene(seed, 1, ignored_labels=(1,)) for seed in (0, 1)]).backward()
    biases = [w for name, w in learner.named_parameters() if name.endswith("bias") and learner.has_class_rows(name, w)]
    gradients = torch.stack([bias.grad for bias in biases]).abs().sum(0)
    assert gradients[0] > 0 == gradients[1]


@every_type
def test_training_in_bfloat16_does_not_round_the_boxes(tiny, scene, loss_of, kind):
    learner, found = tiny(kind).learner, []
    learner.network.register_forward_hook(lambda network, inputs, outputs: found.append(outputs.pred_boxes))
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(learner, [scene(0), scene(1)])
    loss.backward()
    assert (found[0] != found[0].bfloat16()).float().mean() > 0.9
    assert all(weight.grad.isfinite().all() for weight in learner.parameters() if weight.requires_grad)


def test_a_diverged_network_gives_a_loss_that_the_loop_skips(tiny, scene, loss_of):
    learner = tiny("detr").learner
    learner.normalize.mean.fill_(float("nan"))
    assert loss_of(learner, [scene(0), scene(1)]).isnan()


def test_boxes_are_those_of_transformers_own_postprocessing(tiny, scene):
    model, item = tiny("detr"), scene(0)
    image = torch.from_numpy(item.source.read()).permute(2, 0, 1)[None].float()
    with torch.no_grad():
        outputs = model.learner.network(pixel_values=image / 255)
        found = model.learner.graphs(False)["model"](image)
    (wanted,) = transformers.DetrImageProcessor().post_process_object_detection(outputs, 0, [(64, 96)])
    best = wanted["scores"].argmax()
    assert found["labels"][0, 0] == wanted["labels"][best]
    assert torch.allclose(found["boxes"][0, 0], torch.cat([wanted["boxes"][best], wanted["scores"][best, None]]))


def test_saliency_survives_export(tiny, scene):
    model = tiny("yolos")
    files = TorchModel.restored(model.stored(), "the test").export(ExportOptions("onnx", dump_features=True))
    runs = (model, open_files(files, "the test"))
    (_, wanted), (_, found) = (next(one.candidates([scene(0)], with_features=True)) for one in runs)
    assert found.saliency.shape == (2, 4, 6)
    assert np.allclose(found.saliency, wanted.saliency, atol=1e-3)


def test_a_stored_configuration_names_no_code(tiny):
    stored = tiny("detr").stored()

    def restored(**changes):
        architecture = stored.metadata.architecture | {"config": stored.metadata.architecture["config"] | changes}
        return TorchModel.restored(
            replace(stored, metadata=replace(stored.metadata, architecture=architecture)), "the file"
        )

    config = restored(auto_map={"AutoConfig": "a.B"}, attn_implementation="someone/kernel").learner.network.config
    assert config._attn_implementation == "sdpa"
    assert not hasattr(config, "auto_map")
    with pytest.raises(InputError, match="registered timm model"):
        restored(backbone_config={"model_type": "timm_backbone", "backbone": "local-dir:somewhere"})


def test_a_trained_detector_refuses_another_configuration(tiny):
    stored = tiny("detr").stored()
    stored.metadata.parameters["model"]["config_overrides"] = '{"dropout": 0.3}'
    with pytest.raises(InputError, match="keeps its"):
        TorchModel.restored(stored, "the file")


def test_bad_checkpoints_are_explained(tiny, new_model, tmp_path, monkeypatch):
    folder = saved(tiny("detr"), tmp_path)
    with pytest.raises(InputError, match="change the shapes"):
        new_model(TEMPLATE, backbone=folder, pretrained=True, overrides={"encoder_ffn_dim": 64})
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot be read"):
        new_model(TEMPLATE, backbone=folder, pretrained=True)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="'bert' is not a detector"):
        new_model(TEMPLATE, backbone=folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r'pip install "\.\[transformers\]"'):
        new_model(TEMPLATE, backbone=folder)


def tiny_parameters(kind):
    model = {"backbone": kind, "pretrained": False, "input_scale": 64, "config_overrides": json.dumps(TINY[kind])}
    return {f"model.{name}": value for name, value in model.items()} | {"learning_parameters.num_iters": 2}


class TestDetr(TaskContract):
    template = TEMPLATE
    params = tiny_parameters("detr")


@whole_contract_only
class TestDFine(TrainsAndExports):
    template = "detection-dfine-small"
    params = tiny_parameters("d_fine")
