"""A trained model that runs in torch."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch

from otx.algorithms.common.backbones import Backbone, ClipBackbone
from otx.algorithms.common.quantized_backbones import restore_quantizers
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.utils.importing import get_impl_class
from otx.exporting.formats.base import Files
from otx.exporting.options import ExportOptions
from otx.exporting.quantizers import QUANTIZERS
from otx.runtime.drawing.saliency import CLASS_WISE, EIGEN_CAM
from otx.runtime.items import Arrays
from otx.runtime.model import Model
from otx.runtime.model_metadata import ModelSpec
from otx.runtime.pipeline import MAIN_GRAPH, Graphs
from otx.training.checkpoints import StoredModel
from otx.training.devices import Devices
from otx.training.hardware import prediction_threads
from otx.training.learner import Blueprint, Learner
from otx.training.seeding import seeded_torch
from otx.training.validation import BATCH, as_input, torch_graphs


def build_learner(spec: ModelSpec, pretrained: bool) -> Learner:
    """The one place where a template's task class makes a learner."""
    blueprint = Blueprint(spec.settings, spec.pipeline, pretrained, spec.metadata.architecture)
    task_class = get_impl_class(spec.template.entrypoints.base)
    with seeded_torch(torch.device("cpu"), spec.metadata.seed):
        learner = task_class.build_learner(blueprint)
    if QUANTIZERS in blueprint.architecture:
        restore_quantizers(learner, blueprint.architecture[QUANTIZERS])
    return learner


def restore_learner(stored: StoredModel, source: object, template: ModelTemplate | None) -> Learner:
    learner = build_learner(stored.metadata.open(source, template), pretrained=False)
    try:
        learner.load_state_dict(stored.weights)
    except RuntimeError as error:
        raise InputError(
            f"{source}: its weights do not fit the model that it describes. Use an intact copy."
        ) from error
    return learner


class TorchModel(Model):
    def __init__(self, spec: ModelSpec, learner: Learner, device: torch.device) -> None:
        super().__init__(spec)
        self.learner = learner.to(device).eval()
        self.device = device

    @classmethod
    def restored(
        cls, stored: StoredModel, source: object, template: ModelTemplate | None = None, devices: Devices | None = None
    ) -> Self:
        device = (devices or Devices.chosen()).of_rank()
        return cls(stored.metadata.open(source, template), restore_learner(stored, source, template), device)

    def configure(self, params: Mapping[str, object], source: str = "params") -> None:
        super().configure(params, source)
        self.learner.pipeline = self.pipeline

    def stored(self) -> StoredModel:
        return StoredModel(self.spec.metadata, {name: value.cpu() for name, value in self.learner.state_dict().items()})

    def graphs(self, *, with_features: bool = False, throughput: bool = False) -> Graphs:
        return torch_graphs(self.learner, self.device, with_features, self.pipeline.familiar is not None)

    def batch_and_threads(self) -> tuple[int, int]:
        return BATCH, prediction_threads(self.device)

    def explaining_graphs(self, method: str) -> Graphs:
        graphs = self.graphs(with_features=True)
        if method == CLASS_WISE:
            return graphs
        backbone = next((each for each in self.learner.modules() if isinstance(each, Backbone | ClipBackbone)), None)
        if backbone is None:
            raise InputError(f"This model has no timm backbone for {method} to read. Use {CLASS_WISE}.")

        def run(inputs: Arrays) -> Arrays:
            image = as_input(inputs["image"], self.device)
            with torch.no_grad():
                if isinstance(backbone, ClipBackbone):  # the mean over its frames
                    features = backbone(image[:, 0])[len(backbone.channels) - 1].mean(1)
                else:
                    features = backbone(image)[-1]
            maps = (_project_on_first_component(features) if method == EIGEN_CAM else features.mean(1)).cpu().numpy()
            return graphs[MAIN_GRAPH](inputs) | {"saliency_map": np.repeat(maps[:, None], len(self.pipeline.labels), 1)}

        return {**graphs, MAIN_GRAPH: run}

    def export(self, options: ExportOptions) -> Files:
        from otx.exporting.export import export_model  # onnx is slow to import, and predicting does not need it

        if QUANTIZERS in self.learner.architecture:
            raise InputError("This is an unfinished INT8 model. Let `otx optimize --resume` finish and export it.")
        on_cpu = self.device.type == "cpu"
        learner = self.learner if on_cpu else restore_learner(self.stored(), "The model", self.spec.template)
        return export_model(learner, self.spec, options)


def _project_on_first_component(features: torch.Tensor) -> torch.Tensor:
    """Each position's projection on the direction in which the features vary most."""
    positions = features.flatten(2).transpose(1, 2)
    centred = positions - positions.mean(1, keepdim=True)
    projection = torch.linalg.svd(centred, full_matrices=False).U[..., 0]
    # The direction's sign is arbitrary: let the rarer side, usually the object, be the bright one.
    return (projection * projection.pow(3).sum(1, keepdim=True).sign()).view(len(features), *features.shape[2:])
