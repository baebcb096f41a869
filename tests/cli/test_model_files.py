"""A corrupt, foreign or newer model file gets a clear error, and never runs code."""

import json
import pickle
import shutil
import socket
from pathlib import Path

import onnx
import pytest
import torch

import otx
from otx.api.errors import InputError
from tests.support import python


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung").absolute(),)


def restated(source, metadata=None, **changes):
    stored = torch.load(source) | changes
    torch.save(stored | {"card": json.dumps(json.loads(stored["card"]) | (metadata or {}))}, "model.pth")


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes(255 - byte for byte in content[middle : middle + 200]) + content[middle + 200 :]


TORCH_FAULTS = {
    "empty": (lambda good: Path("model.pth").touch(), "damaged"),
    "cut short": (lambda good: Path("model.pth").write_bytes(good.read_bytes()[:5000]), "damaged"),
    "flipped bytes": (lambda good: Path("model.pth").write_bytes(flipped(good.read_bytes())), "damaged"),
    "bare pickle": (lambda good: Path("model.pth").write_bytes(pickle.dumps(Trap())), "not a model file"),
    "code": (lambda good: restated(good, extra=Trap()), "nothing in it was run"),
    "foreign": (lambda good: torch.save({"model": {"w": torch.ones(1)}}, "model.pth"), "not written by this otx"),
    "newer file": (lambda good: restated(good, format_version=2), "Upgrade otx"),
    "newer card": (lambda good: restated(good, {"format_version": 9, "novelty": 1}), "Upgrade otx"),
    "template by path": (lambda good: restated(good, {"template_id": "./template.yaml"}), "not installed"),
    "no pipeline": (lambda good: restated(good, {"pipeline": {}}), "damaged"),
    "other weights": (lambda good: restated(good, weights={"w": torch.ones(1)}), "do not fit"),
}


@pytest.mark.parametrize("fault", TORCH_FAULTS)
def test_a_bad_torch_file(cli, colour_run, colours, fault):
    write, phrase = TORCH_FAULTS[fault]
    write(colour_run.weights)
    cli("predict", "--load-weights", "model.pth", "-i", colours / "test").assert_refused("model.pth", phrase)
    assert [path.name for path in Path().iterdir()] == ["model.pth"]


@pytest.mark.parametrize(
    ("name", "damage", "phrase"),
    [
        ("openvino.bin", flipped, "damaged"),
        ("openvino.bin", lambda content: content[:100], "damaged"),
        ("openvino.bin", None, "is missing"),
        ("openvino.xml", lambda content: content[:900], "damaged"),
        ("openvino.xml", lambda content: b"", "damaged"),
        ("openvino.xml", lambda content: content.replace(b"otx_card", b"other"), "not exported by this otx"),
        (
            "openvino.xml",
            lambda content: content.replace(b"format_version&quot;: 3", b"format_version&quot;: 9"),
            "Upgrade",
        ),
    ],
)
def test_a_bad_openvino_export(cli, colour_export, colours, name, damage, phrase):
    file = Path(shutil.copytree(colour_export.output, "export")) / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    cli("eval", "--load-weights", "export", "--test-data-roots", colours).assert_refused("openvino.", phrase)


def test_a_bad_onnx_export(cli, colour_run, colours):
    path = otx.export(load_weights=colour_run, export_type="ONNX", output="export").weights
    cli("export", "--load-weights", path).assert_refused("export already")
    cli("train", "--load-weights", path, "--train-data-roots", colours).assert_refused("cannot be trained")
    model = onnx.load(path)
    del model.metadata_props[:]
    onnx.save(model, path)
    cli("predict", "--load-weights", path, "-i", colours).assert_refused(path, "not exported by this otx")
    path.write_text("text")
    cli("predict", "--load-weights", path, "-i", colours).assert_refused(path, "not an ONNX model")


def test_a_renamed_model_loads_alone_and_without_a_network(colour_run, colour_export, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("loading used the network"))
    shutil.copy(colour_run.weights, tmp_path / "MODEL.PTH")
    shutil.copy(colour_export.weights, tmp_path / "Modèle 1.XML")
    shutil.copy(colour_export.weights.with_suffix(".bin"), tmp_path / "Modèle 1.BIN")
    for path in tmp_path.iterdir():
        assert otx.load(path).predict(colours / "test/青/0.png")["annotations"][0]["label"] == "青"


def test_a_model_keeps_what_training_fixed(cli, colour_run, colours):
    with pytest.raises(InputError, match="fixed by training"):
        otx.load(colour_run, params={"learning_parameters.input_size": "96x96"})
    cli("eval", "DeiT-Tiny", "--load-weights", colour_run.weights, "--test-data-roots", colours).assert_refused(
        "convnext-atto"
    )
    cli("train", "DeiT-Tiny", "--load-weights", colour_run.weights, "--train-data-roots", colours).assert_refused(
        "backbone"
    )


def test_absent_pretrained_weights_say_how_to_supply_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    code = """
from otx.algorithms.common.pretrained import fetch_pretrained
try:
    fetch_pretrained("timm/resnet18.a1_in1k")
except ValueError as error:
    print(error)
"""
    assert "--model.pretrained_weights FILE" in python(code).stdout
