import json

import numpy as np
import pytest
import torch

import otx
from otx.api.errors import OTXError
from otx.data.loading import load_training_data
from otx.exporting import quantize, recipes
from otx.exporting.formats import OPENVINO, format_of, open_files
from otx.exporting.options import ExportOptions
from otx.runtime.engines.openvino import OpenVINOGraph, fix_batch_size
from tests.support import python


@pytest.fixture(scope="module", params=[ExportOptions(), ExportOptions("onnx")], ids=["openvino", "onnx"])
def outlier_model(colour_run, request):
    """One huge channel that the next layer ignores: harmless in floating point, ruinous in 8 bits."""
    model = otx.load(colour_run)
    network = model.learner.backbone.body.network
    with torch.no_grad():
        network.bn1.bias[0] = 1e4
        for layer in (network.layer1[0].conv1, *(network.layer1[0].downsample or ())):
            if isinstance(layer, torch.nn.Conv2d):
                layer.weight[:, 0] = 0
        if network.layer1[0].downsample is None:  # the block adds its input back
            network.layer1[0].bn2.bias[0] = -1e4
    return open_files(model.export(request.param), "")


@pytest.fixture(scope="module")
def subsets(colours):
    data = load_training_data(colours).subsets
    return data["train"], data["val"]


def test_int8_finds_the_layers_that_must_stay_in_floating_point(outlier_model, subsets):
    report = quantize.quantize(outlier_model, *subsets, lambda *_: None).report
    assert report["attempts"][0]["Accuracy"] < report["before"]["metrics"]["Accuracy"] - 0.3
    assert report["drop"] <= 0.01
    assert "most sensitive" in report["recipe"]
    assert all(attempt["size_bytes"] > 0 and attempt["latency_ms"] > 0 for attempt in report["attempts"])
    image = np.random.default_rng(0).integers(0, 256, (1, 3, 64, 64))
    own = format_of(outlier_model)
    first, worst, *_ = own.rank_layers(own.copy_network(outlier_model, "model"), [{"image": image}])
    # ONNX rounds a convolution's output too, so there the layer that makes the channel comes before its reader.
    assert "network.conv1.0/" in first and ("layer1.0.conv1/" if own is OPENVINO else "network.conv1.6/") in worst


def test_int8_tells_apart_pixels_beyond_the_range_that_it_was_calibrated_on(colour_export):
    model = otx.load(colour_export)
    network, settings = model.networks["model"], model.spec.settings.pot_parameters
    dull = [{"image": image} for image in np.random.default_rng(0).integers(100, 140, (8, 1, 3, 64, 64))]
    quantized = OPENVINO.quantize(network, dull, recipes.RECIPES[0], settings)
    assert any(layer.get_type_name() == "FakeQuantize" for layer in quantized.get_ordered_ops())
    dark, darker = dull[0]["image"].copy(), dull[0]["image"].copy()
    dark[..., ::4, ::4], darker[..., ::4, ::4] = 70, 0
    graph = OpenVINOGraph(quantized)
    assert not np.array_equal(graph({"image": dark})["logits"], graph({"image": darker})["logits"])


def test_it_fails_if_nothing_stays_within_the_drop(outlier_model, subsets, monkeypatch):
    monkeypatch.setattr(quantize, "RECIPES", recipes.RECIPES[:1])
    with pytest.raises(OTXError, match=r"No smaller model stays within --max-drop 0\.111"):
        quantize.quantize(outlier_model, *subsets, lambda *_: None)


def test_the_default_limit_is_one_image_and_a_stated_one_is_exact(colour_export):
    spec = otx.load(colour_export).spec
    stated = spec.with_parameters({"nncf_optimization.maximal_accuracy_degradation": 1.0}, "params")
    assert quantize.allowed_drop(spec.settings.nncf_optimization, 36) == 1 / 36
    assert quantize.allowed_drop(spec.settings.nncf_optimization, 500) == 0.01
    assert quantize.allowed_drop(stated.settings.nncf_optimization, 36) == 0.01


@pytest.mark.parametrize("recipe", recipes.RECIPES[2:4], ids=lambda recipe: recipe.name)
def test_layers_in_floating_point_have_8_bit_weights_and_answer_alike_on_any_streams(
    colour_export, subsets, monkeypatch, recipe
):
    monkeypatch.setattr(quantize, "RECIPES", [recipe])
    original = otx.load(colour_export)
    result = quantize.quantize(original, *subsets, lambda *_: None)
    assert result.report["after"]["metrics"]["Accuracy"] == 1
    assert result.model.spec.metadata.precision == recipe.precision
    assert len(result.files["openvino.bin"]) < 0.3 * colour_export.weights.with_suffix(".bin").stat().st_size
    assert_alike_on_any_streams(result.model)


def test_a_model_that_ends_as_fp16_is_named_so_and_can_be_replaced(cli, colour_export, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "RECIPES", recipes.RECIPES[-1:])
    words = ["optimize", "--load-weights", colour_export.weights, "--train-data-roots", colours, "-o", "small"]
    outcome = cli(*words, "--max-drop", 0.01)
    assert outcome.status == 0 and "FP16" in outcome.out and "INT8" not in outcome.out
    assert otx.load(tmp_path / "small").spec.metadata.precision == "FP16"
    assert json.loads((tmp_path / "small" / "metrics.json").read_text())["max_drop"] == 0.01
    assert "INT8" not in (tmp_path / "small" / "report.html").read_text()
    assert cli(*words, "--force").status == 0


def test_a_transformer_falls_back_to_int8_weights(colours, subsets, tmp_path, monkeypatch):
    params = {
        "model.backbone": "test_vit",
        "model.pretrained": False,
        "learning_parameters.num_iters": 1,
        "model.input_scale": 64,
    }
    run = otx.train("ResNet-18", train_data_roots=colours, output=tmp_path, params=params)
    model = open_files(otx.load(run).export(ExportOptions()), "")
    monkeypatch.setattr(quantize, "RECIPES", recipes.RECIPES[3:4])
    result = quantize.quantize(model, *subsets, lambda *_: None)
    assert result.report["after"]["size_bytes"] < 0.7 * result.report["before"]["size_bytes"]
    assert_alike_on_any_streams(result.model)


def assert_alike_on_any_streams(model):
    inputs = {"image": np.random.default_rng(0).integers(0, 256, (1, 3, 64, 64))}
    expected, network = model.graphs()["model"](inputs)["logits"], fix_batch_size(model.networks["model"])
    for _ in range(15):  # a fault in sharing weights between streams shows in only some compilations
        np.testing.assert_allclose(OpenVINOGraph(network, throughput=True)(inputs)["logits"], expected, atol=0.01)


def test_nncf_prints_nothing_opens_no_connection_and_leaves_logging_alone(colour_export, colours, tmp_path):
    code = """
import logging, sys
def refuse(event, details):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        print(event, details)
        raise OSError("refused by the test")
sys.addaudithook(refuse)
import otx
root = logging.getLogger()
state = lambda: (logging.getLoggerClass(), root.level, list(root.handlers), list(root.filters))
before = state()
otx.optimize(load_weights=sys.argv[1], train_data_roots=sys.argv[2], output="int8", max_drop=1)
assert "nncf" in sys.modules and state() == before
assert not logging.getLogger("nncf").disabled
"""
    done = python(code, colour_export.weights, colours, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("", "")
