import numpy as np
import pytest
import timm
import torch
from torch import nn

from otx.exporting.formats.openvino import convert_directly
from otx.exporting.tracing import Tracer
from otx.runtime.engines.onnx import OnnxGraph
from otx.runtime.engines.openvino import OpenVINOGraph

BATCH = {0: "batch"}


class ConvNeXt(nn.Module):
    def __init__(self, conv_mlp):
        super().__init__()
        sizes = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}
        self.network = timm.create_model("convnext_tiny", conv_mlp=conv_mlp, ls_init_value=1.0, **sizes)

    def forward(self, image):
        return {"map": self.network.forward_features(image)}


class Branching(nn.Module):
    """Its norm has two readers, one of which mixes positions."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(3), nn.Linear(3, 3)

    def forward(self, image):
        normalised = self.norm(image.permute(0, 2, 3, 1))
        return {"map": self.linear(normalised) + normalised.mean(2, keepdim=True)}


class EndsInItsMLP(Branching):
    def forward(self, image):
        return {"map": self.linear(self.norm(image.permute(0, 2, 3, 1)))}


def converted(module, other_shape, free_axes):
    """The ranks of the OpenVINO model's norms, once both formats have given torch's result for another shape."""
    torch.manual_seed(0)
    example, other = torch.randn(2, 3, 64, 96), torch.randn(other_shape)
    with torch.no_grad():
        outputs, expected = ({"map": module.eval()(image)["map"].numpy()} for image in (example, other))
    map_axes = {max(0, axis - 1): name for axis, name in free_axes.items()}  # the channels move to the end
    tracer = Tracer(module, {"image": example}, outputs, {"image": free_axes, "map": map_axes})
    network = convert_directly(tracer)
    for graph in (OpenVINOGraph(network), OnnxGraph(tracer.to_onnx(18).SerializeToString(), "the test")):
        np.testing.assert_allclose(graph.run({"image": other.numpy()})["map"], expected["map"], atol=1e-3)
    norms = [layer for layer in network.get_ops() if layer.get_type_name() == "MVN"]
    return {len(norm.get_output_partial_shape(0)) for norm in norms}


@pytest.mark.parametrize("build", [lambda: ConvNeXt(False), lambda: ConvNeXt(True), Branching])
def test_layer_norms_of_maps_run_on_three_axes(build):
    torch.manual_seed(0)
    assert converted(build(), (3, 3, 64, 96), BATCH) == {3}


@pytest.mark.parametrize(
    ("build", "shape", "free_axes"),
    [(Branching, (3, 3, 40, 96), BATCH | {2: "height"}), (EndsInItsMLP, (3, 3, 64, 96), BATCH)],
)
def test_a_map_of_free_size_and_an_output_keep_their_axes(build, shape, free_axes):
    torch.manual_seed(0)
    assert converted(build(), shape, free_axes) == {4}


class Video(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv3d(3, 4, 1, bias=False), nn.Conv3d(4, 6, (1, 3, 3), (1, 2, 2), (0, 1, 1), groups=2, bias=False)
        )

    def forward(self, image):
        return {"map": self.layers(image.unflatten(2, (4, 16)))}


def test_3d_convolutions_without_a_bias_convert():
    torch.manual_seed(0)
    assert converted(Video(), (3, 3, 64, 96), BATCH) == set()
