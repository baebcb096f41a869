"""ONNX from INT8 to a package, and on ONNX Runtime's devices."""

import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import otx
from otx.api.errors import InputError
from otx.api.utils.image_files import read_image
from otx.exporting.formats import ONNX
from otx.exporting.options import QuantizationParameters
from otx.exporting.recipes import RECIPES
from otx.exporting.tracing import Tracer
from otx.runtime.engines.onnx import OnnxGraph
from otx.testing.bench import ISOLATED, run_demo, unpack_package
from tests.support import read_json

WITHOUT_OPENVINO = (*ISOLATED[:2], "import sys; sys.modules['openvino'] = None; " + ISOLATED[2])


class Mixed(nn.Module):
    """Each kind of layer, a dead channel that has only its bias, and one very large channel before a linear layer."""

    def __init__(self, gain):
        super().__init__()
        self.maps = nn.Sequential(
            *(nn.Conv2d(3, 8, 3), nn.ReLU()),
            *(nn.Conv2d(8, 12, 3, groups=2, bias=False), nn.BatchNorm2d(12), nn.ReLU6()),
            *(nn.Conv2d(12, 12, 3, groups=12), nn.SiLU(), nn.Conv2d(12, 16, 1)),
        )
        self.mlp, self.decode = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 8)), nn.Linear(8, 4)
        self.register_buffer("gains", torch.tensor([gain] + [1.0] * 15))
        with torch.no_grad():
            self.maps[-1].weight[1], self.maps[-1].bias[1] = 1e-11, 0.5
            self.mlp[0].weight /= self.gains
            for layer in (*self.mlp[::2], self.decode):
                layer.bias.zero_()

    def forward(self, image):
        return {"tokens": self.decode(self.mlp(self.maps(image).flatten(2).transpose(1, 2) * self.gains))}


def count_kernels(content, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "fused.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(content, options)
    return Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)


def convert_mixed(gain):
    torch.manual_seed(0)
    module, images = Mixed(gain).eval(), torch.rand(9, 1, 3, 20, 20)
    expected = module(images[0])["tokens"].detach().numpy()
    network = ONNX.convert(Tracer(module, {"image": images[0]}, {"tokens": expected}, {}), 18, bool)
    return network.SerializeToString(), [{"image": image.numpy()} for image in images], expected


@pytest.mark.parametrize(
    ("recipe", "gain", "convolutions", "products"), [(0, 300.0, 3, 2), (3, 1.0, 0, 0)], ids=["INT8", "weights"]
)
def test_each_layer_gets_its_kernel_and_keeps_its_result(recipe, gain, convolutions, products, tmp_path):
    content, inputs, expected = convert_mixed(gain)
    network = ONNX.quantize(onnx.load_from_string(content), inputs, RECIPES[recipe], QuantizationParameters())
    onnx.checker.check_model(network, full_check=True)
    kernels = count_kernels(content := network.SerializeToString(), tmp_path)
    assert (kernels["QLinearConv"], kernels["MatMulIntegerToFloat"] + kernels["QGemm"]) == (convolutions, products)
    assert kernels["Erf"] == 0
    assert np.linalg.norm(OnnxGraph(content, "")(inputs[0])["tokens"] - expected) < 0.04 * np.linalg.norm(expected)

    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in network.graph.initializer}
    assert [values.shape for values in constants.values() if values.dtype == np.float32 and values.size > 24] == [
        (8, 4)
    ]
    stored = [constants.get(node.input[0]) for node in network.graph.node if node.op_type == "DequantizeLinear"]
    largest = [int(np.abs(values).max()) for values in stored if values is not None and values.dtype == np.int8]
    assert len(largest) == convolutions + products
    assert all(2 * 255 * weight < 2**15 for weight in largest)  # the sum that AVX2 holds in 16 bits


@pytest.fixture(scope="module")
def int8(colour_run, colours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    return otx.optimize(load_weights=colour_run, export_type="onnx", train_data_roots=colours, output=folder)


@pytest.fixture(scope="module")
def whole(int8, tmp_path_factory):
    return otx.export(load_weights=int8, export_type="onnx", end_to_end=True, output=tmp_path_factory.mktemp("whole"))


def test_weights_become_an_int8_file_that_runs_end_to_end_in_bare_onnx_runtime(int8, whole, colours, tmp_path):
    before, after = int8.metrics["before"], int8.metrics["after"]
    assert (int8.weights.name, int8.metrics["recipe"], after["metrics"]["Accuracy"]) == ("model.onnx", "all layers", 1)
    assert after["size_bytes"] == int8.weights.stat().st_size < 0.5 * before["size_bytes"]
    assert count_kernels(whole.weights, tmp_path)["QLinearConv"]
    image = read_image(colours / "test/青/0.png")
    session, expected = onnxruntime.InferenceSession(whole.weights), otx.load(int8).predict(image)
    labels, scores, novelty = session.run(["labels", "scores", "novelty"], {"image": image})
    assert labels.tolist() == [2]
    np.testing.assert_allclose([*scores, *novelty], [*expected.scores, expected["novelty"]], atol=1e-3)


def test_the_package_needs_no_openvino_and_answers_as_predict_does(whole, colours, cli, tmp_path):
    assert cli("deploy", "--load-weights", whole.output, "--runtime", "onnxruntime", "-o", "package").status == 0
    folder = unpack_package(tmp_path / "package/onnx.zip")
    required = (folder / "requirements.txt").read_text()
    assert "onnxruntime==" in required and "openvino" not in required
    assert json.loads((folder.parent / "model/config.json").read_text())["type_of_model"] == "Classification"

    assert cli("predict", "--load-weights", "package", "-i", colours / "test", "-o", "expected").status == 0
    done = run_demo(folder, "-i", colours / "test", "-o", tmp_path / "out", python=WITHOUT_OPENVINO)
    assert done.returncode == 0, done.stderr
    assert read_json(tmp_path / "out/predictions.json") == read_json(tmp_path / "expected/predictions.json")
    done = run_demo(folder, "-i", colours / "test", "--device", "GPU", python=WITHOUT_OPENVINO)
    assert (done.returncode, "This ONNX Runtime has CPU" in done.stderr) == (2, True)


def test_an_export_keeps_its_format(int8, colour_run, colour_export, colours, cli, tmp_path):
    optimize = ("optimize", "--train-data-roots", colours, "-o", "out", "--load-weights")
    cli(*optimize, int8.output).assert_refused("INT8 already")
    cli(*optimize, colour_export.output, "--export-type", "onnx").assert_refused("format stays", "weights.pth")
    cli(*optimize, colour_run.output, "--export-type", "onnx", "--resume").assert_refused("without training")
    deploy = ("deploy", "-o", "out", "--load-weights", int8.output, "--runtime")
    cli(*deploy, "openvino").assert_refused("format stays")
    cli(*deploy, "onnx").assert_refused("no runtime 'onnx'", "onnxruntime")
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_absent_or_does_not_load_is_an_error_and_never_the_cpu(int8, colours, monkeypatch):
    present = onnxruntime.get_available_providers()
    if "CUDAExecutionProvider" in present:
        pytest.skip("this ONNX Runtime has CUDA")
    for device in ("cuda", "azure"):
        with pytest.raises(InputError, match=f"no device '{device}'.* has .*CPU.* onnxruntime-gpu"):
            otx.load(int8, device=device)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", *present])
    with pytest.raises(InputError, match="The device CUDA cannot run this model"):
        otx.load(int8, device="cuda").predict(colours / "test/青/0.png")
