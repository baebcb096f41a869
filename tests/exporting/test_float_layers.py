"""Which layers stay in floating point, whichever way the model was exported."""

import io
import json
import os
import subprocess
import tarfile

import numpy as np
import openvino
import pytest
import torch
from torch import nn

import otx
from otx.algorithms.classification.network import ClassifierGraph
from otx.algorithms.common.quantized_backbones import add_quantizers, can_train_quantized
from otx.api.errors import OTXError
from otx.data.loading import load_training_data
from otx.exporting import quantize
from otx.exporting.export import convert_quantized_networks
from otx.exporting.formats import OPENVINO, open_files
from otx.exporting.formats.openvino import WEIGHTED, convert_directly, convert_through_onnx
from otx.exporting.options import ExportOptions
from otx.exporting.recipes import find_float_layers
from otx.exporting.tracing import Tracer
from otx.runtime.engines.openvino import OpenVINOGraph
from tests.support import REPO, python, quick

RELEASE = "ec4da06"

ROUTES = {
    "directly": convert_directly,
    "dynamo": lambda tracer: convert_through_onnx(tracer, 18),
    "torchscript": lambda tracer: convert_through_onnx(tracer, 17),
}


class Tail(nn.Module):
    def __init__(self):
        super().__init__()
        self.decode = nn.Sequential(nn.Conv2d(6, 7, 1, bias=False), nn.BatchNorm2d(7), nn.ReLU())
        self.last = nn.Conv2d(7, 8, 1, bias=False)

    def not_forward(self, maps):
        return self.last(self.decode(maps))


class Graph(nn.Module):
    """Each convolution is known by its number of output channels."""

    def __init__(self):
        super().__init__()
        self.decoder = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.twice = nn.Conv2d(4, 6, 1)
        self.tail = Tail()

    def forward(self, image):
        maps = self.decoder(image)
        return {"maps": self.tail.not_forward(self.twice(maps) * self.twice(maps.sigmoid()))}


def converted(route, declared):
    graph, image = Graph().eval(), torch.rand(2, 3, 5, 5)
    if declared is not None:
        graph.float_layers = declared
    return ROUTES[route](Tracer(graph, {"image": image}, {"maps": np.zeros((2, 8, 5, 5))}, {}))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("declared", "channels"),
    [(None, [7]), ((), []), (("twice", "tail.last"), [6, 6, 8]), (("tail",), [7, 8]), (("decoder.0",), [4])],
)
def test_the_declared_modules_stay_in_floating_point(route, declared, channels, tmp_path):
    openvino.save_model(converted(route, declared), tmp_path / "model.xml")
    network = openvino.Core().read_model(tmp_path / "model.xml")
    layers, names = network.get_ordered_ops(), find_float_layers(OPENVINO.list_layers(network))
    kept = [layer for layer in layers if layer.get_type_name() in WEIGHTED and layer.friendly_name in names]
    assert sorted(layer.output(0).shape[1] for layer in kept) == channels


def test_a_name_that_matches_nothing_is_an_error():
    with pytest.raises(OTXError, match=r"Graph\.float_layers: there is no submodule 'ail'"):
        converted("directly", ("ail",))


def weighted_in_float(network):
    """The convolutions and matrix products whose weights are not made from 8-bit constants."""

    def is_int8(layer):
        if layer.get_type_name() == "Constant":
            return layer.output(0).element_type.bitwidth == 8
        return is_int8(layer.input_value(0).get_node())

    layers = [layer for layer in network.get_ordered_ops() if layer.get_type_name() in WEIGHTED]
    return [layer.friendly_name for layer in layers if not is_int8(layer.input_value(1).get_node())]


@pytest.fixture(scope="module")
def subsets(colours):
    data = load_training_data(colours).subsets
    return data["train"], data["val"]


def test_int8_follows_the_declaration(colour_run, subsets, monkeypatch):
    monkeypatch.setattr(ClassifierGraph, "float_layers", ("layer2.0.conv2",), raising=False)
    monkeypatch.setattr(quantize, "RECIPES", quantize.RECIPES[:1])
    exported = open_files(otx.load(colour_run).export(ExportOptions()), "")
    (name,) = weighted_in_float(quantize.quantize(exported, *subsets, lambda *_: None).model.networks["model"])
    assert "layer2.0.conv2/" in name


def test_quantization_aware_training_follows_the_declaration_and_converts_faithfully(colour_run, subsets, monkeypatch):
    monkeypatch.setattr(ClassifierGraph, "float_layers", ("decode", "layer2.0.conv2"), raising=False)
    model = otx.load(colour_run)
    inputs = {"image": np.random.default_rng(0).integers(0, 256, (4, 3, 64, 64), np.uint8)}
    add_quantizers(model.learner, model.pipeline, subsets[0], clip_activations=True)

    network = convert_quantized_networks(model.learner, model.pipeline)["model"]

    first, convolution, head = weighted_in_float(network)
    assert "network.conv1.0/" in first and "layer2.0.conv2/" in convolution and "decode" in head
    wanted, original = (each.graphs()["model"](inputs)["logits"] for each in (model, otx.load(colour_run)))
    found = OpenVINOGraph(network)(inputs)["logits"]
    assert np.abs(found - wanted).mean() < 0.25 * np.abs(original - wanted).mean()


def test_a_backbone_in_floating_point_has_no_quantization_aware_training(colour_run, monkeypatch):
    learner = otx.load(colour_run).learner
    assert can_train_quantized(learner)
    monkeypatch.setattr(ClassifierGraph, "float_layers", ("backbone",), raising=False)
    assert not can_train_quantized(learner)


STORE_AN_EXPORT = """
import json, pathlib, sys
import otx
assert pathlib.Path(otx.__file__).is_relative_to(pathlib.Path.cwd())
run = otx.train("ResNet-18", train_data_roots=sys.argv[1], output="run", params=json.loads(sys.argv[2]))
otx.export(load_weights=run, output="export")
"""


def test_an_export_of_the_first_release_keeps_its_head_in_floating_point(colours, subsets, tmp_path, monkeypatch):
    archive = subprocess.run(["git", "archive", RELEASE, "otx", "templates"], cwd=REPO, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    python(STORE_AN_EXPORT, colours, json.dumps(quick(num_iters=1)), cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""})
    monkeypatch.setattr(quantize, "RECIPES", quantize.RECIPES[:1])
    result = quantize.quantize(otx.load(tmp_path / "export"), *subsets, lambda *_: None)
    (name,) = weighted_in_float(result.model.networks["model"])
    assert name.startswith("/network/decode/linear/")
