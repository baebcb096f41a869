from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from otx.algorithms.augment import image_tensor, whole_view
from otx.algorithms.task import OTXTask
from otx.api.errors import InputError
from otx.runtime.items import Item
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.learner import Batch, Blueprint, Example, Learner, Stream
from small_net.parameters import SmallNetParameters


class Graph(nn.Module):
    """What is validated and exported. The pipeline reads its outputs by name."""

    def __init__(self, body: nn.Module, head: nn.Module, with_features: bool) -> None:
        super().__init__()
        self.body, self.head, self.with_features = body, head, with_features

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        features = self.body(image / 127.5 - 1)
        votes = self.head(features)
        extras = {"saliency_map": votes, "feature_vector": features.mean((2, 3))} if self.with_features else {}
        return {"logits": votes.mean((2, 3))} | extras


class SmallNet(Learner[SmallNetParameters]):
    def __init__(self, blueprint: Blueprint[SmallNetParameters]) -> None:
        super().__init__()
        self.settings, self.pipeline, width = blueprint.settings, blueprint.pipeline, blueprint.settings.model.width
        if not self.pipeline.is_multi_class:
            raise InputError("SmallNet needs exactly one label for each image. Choose another template.")
        convolutions = (nn.Conv2d(channels, width, 3, stride=2, padding=1) for channels in (3, width, width))
        self.body = nn.Sequential(*(layer for each in convolutions for layer in (each, nn.ReLU())))
        self.head = nn.Conv2d(width, len(self.pipeline.labels), 1)

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        def example(index: int, random: np.random.Generator | None) -> Example:
            pixels = whole_view(self.pipeline, items[index], self.settings.augmentation, random)
            return {"image": image_tensor(pixels), "label": torch.tensor(items[index].truth.labels[0])}

        return {"labeled": Stream(len(items), example)}

    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        logits = self.graphs(with_features=False)[MAIN_GRAPH](batches["labeled"]["image"])["logits"]
        return {"loss": nn.functional.cross_entropy(logits, torch.stack(batches["labeled"]["label"]))}

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        return {MAIN_GRAPH: Graph(self.body, self.head, with_features)}


class SmallNetTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return SmallNet(blueprint)
