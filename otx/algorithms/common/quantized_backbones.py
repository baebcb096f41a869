"""Learners whose timm backbones compute as INT8 will, for quantization-aware training."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from otx.algorithms.common.backbones import Backbone
from otx.exporting import quantizers
from otx.exporting.tracing import find_float_modules
from otx.runtime.items import Item
from otx.runtime.pipeline import Pipeline
from otx.training.learner import Learner
from otx.training.validation import torch_graphs


class Intermediates(nn.Module):
    """A timm network whose `forward` gives the feature maps, since NNCF follows that method alone."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.network, self.options = backbone.network, backbone.options

    def forward(self, image: Tensor) -> object:
        return self.network.forward_intermediates(image, **self.options)

    def forward_intermediates(self, image: Tensor, **_: object) -> object:
        return self(image)


def can_train_quantized(learner: Learner) -> bool:
    return bool(_list_backbones(learner)) and any(weight.requires_grad for weight in learner.parameters())


def add_quantizers(learner: Learner, pipeline: Pipeline, items: Sequence[Item], clip_activations: bool) -> None:
    """Calibrated on what the backbones get when the model predicts on these items."""
    inputs: dict[nn.Module, list[Tensor]] = {}
    for backbone in _list_backbones(learner):
        backbone.network = Intermediates(backbone)
        inputs[backbone.network] = []
    hooks = [
        network.register_forward_pre_hook(lambda own, given: inputs[own].append(given[0][:1])) for network in inputs
    ]
    graphs = torch_graphs(learner, torch.device("cpu"))
    for item in items:
        if min(map(len, inputs.values())) < len(items):
            pipeline.predict([item], graphs)
    for hook in hooks:
        hook.remove()
    layouts, in_float = [], _float_modules(learner)
    for network, given in inputs.items():
        is_like_a_transformer = any(isinstance(module, nn.LayerNorm) for module in network.modules())
        # As in post-training INT8, the first layer must take pixels beyond the range of those that calibrate it.
        first = [module for module in network.modules() if isinstance(module, nn.Conv2d)][:1]
        layout = quantizers.calibrate(network, given, is_like_a_transformer, {*in_float, *first}, clip_activations)
        layouts.append(layout)
    learner.architecture = learner.architecture | {quantizers.QUANTIZERS: layouts}


def restore_quantizers(learner: Learner, layouts: Sequence[dict[str, Any]]) -> None:
    for backbone, layout in zip(_list_backbones(learner), layouts, strict=True):
        backbone.network = Intermediates(backbone)
        quantizers.restore(backbone.network, layout)
    learner.architecture = learner.architecture | {quantizers.QUANTIZERS: layouts}


def _list_backbones(learner: Learner) -> list[Backbone]:
    """Those that may be quantized."""
    in_float = _float_modules(learner)
    return [module for module in learner.modules() if isinstance(module, Backbone) and module.network not in in_float]


def _float_modules(learner: Learner) -> set[nn.Module]:
    return {module for graph in learner.graphs(with_features=False).values() for module in find_float_modules(graph)}
