"""Contrastive learning, as in SimCLR: two views of an image must find each other among those of the batch."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.augment import load_whole_image
from otx.algorithms.common.backbones import Backbone
from otx.algorithms.self_supervised.parameters import SelfSupervisedParameters
from otx.algorithms.task import OTXTask
from otx.runtime.items import Item
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.learner import Batch, Blueprint, Example, Learner, Stream

_HIDDEN, _PROJECTED = 512, 128


class ContrastiveLearner(Learner[SelfSupervisedParameters]):
    """It has no `backbone` in the loop's sense, since there is no head to fit first."""

    def __init__(self, blueprint: Blueprint[SelfSupervisedParameters]) -> None:
        super().__init__()
        self.settings, self.pipeline = blueprint.settings, blueprint.pipeline
        self.adapted = Backbone(self.settings.model, self.pipeline.input_size, blueprint.pretrained)
        width = self.adapted.channels[-1]
        self.projector = nn.Sequential(
            nn.BatchNorm1d(width), nn.Linear(width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _PROJECTED)
        )

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        def example(index: int, random: np.random.Generator | None) -> Example:
            item, settings = items[index], self.settings.augmentation
            views = [load_whole_image(self.pipeline, item, settings, random) for _ in range(2)]
            return {"image": torch.stack(views)}

        return {"unlabeled": Stream(len(items), example)}

    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        views = batches["unlabeled"]["image"].flatten(0, 1).contiguous(memory_format=torch.channels_last)
        vectors = functional.normalize(self.projector(self.adapted(views)[-1].mean((2, 3))).float())
        likeness = (vectors @ vectors.T / self.settings.learning_parameters.temperature).fill_diagonal_(-1e4)
        return {"loss": functional.cross_entropy(likeness, torch.arange(len(views), device=views.device) ^ 1)}

    def backbone_parameters(self) -> Iterable[Tensor]:
        return self.adapted.parameters()

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        return {MAIN_GRAPH: EmbeddingGraph(self.adapted)}


class EmbeddingGraph(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        return {"feature_vector": self.backbone(image)[-1].mean((2, 3))}


class SelfSupervisedTask(OTXTask):
    build_learner = ContrastiveLearner
