"""Quantized linear layers become convolutions, with the same results."""

import numpy as np
import openvino
import pytest
import timm
import torch

from otx.exporting.formats import OPENVINO
from otx.exporting.formats.openvino import convert_linear_layers
from otx.exporting.options import QuantizationParameters
from otx.exporting.recipes import find_first_layers
from otx.runtime.engines.openvino import OpenVINOGraph


def kinds_of(network):
    return [layer.get_type_name() for layer in network.get_ordered_ops()]


@pytest.mark.parametrize("batch", [1, -1], ids=["one image", "any batch"])
def test_a_transformers_linear_layers_become_convolutions_with_the_same_outputs(batch, monkeypatch):
    torch.manual_seed(0)
    module = timm.create_model("test_vit", num_classes=0, global_pool="", img_size=64).eval()
    images = np.random.default_rng(0).normal(size=(4, 1, 3, 64, 64)).astype(np.float32)
    network = openvino.convert_model(module, example_input=torch.from_numpy(images[0]), input=[batch, 3, 64, 64])
    network.output(0).set_names({"tokens"})
    rows = [{network.input(0).any_name: image} for image in images]
    with monkeypatch.context() as patch:
        patch.setattr("otx.exporting.formats.openvino.convert_linear_layers", lambda network: None)
        in_float = find_first_layers(OPENVINO.list_layers(network))
        before = OPENVINO.quantize_layers(network, rows, in_float, QuantizationParameters())

    convert_linear_layers(after := before.clone())
    assert kinds_of(after).count("Convolution") - kinds_of(before).count("Convolution") == 4 * len(module.blocks)
    expected, actual = (OpenVINOGraph(each)(rows[0])["tokens"] for each in (before, after))
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)
