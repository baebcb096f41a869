"""STFPM: a student learns the teacher's features on good images, and fails to give them on defects."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from otx.algorithms.anomaly.model import BLOCKS, AnomalyLearner, FrozenBackbone, unit
from otx.algorithms.anomaly.parameters import AnomalyParameters
from otx.algorithms.common.backbones import Backbone, resize_maps
from otx.training.learner import Batch, Blueprint

_STAGES = (-4, -3, -2)


class Stfpm(AnomalyLearner[AnomalyParameters]):
    def __init__(self, blueprint: Blueprint[AnomalyParameters]) -> None:
        super().__init__(blueprint)
        untrained = replace(self.settings.model, pretrained=False, trainable_fraction=1.0)
        student = Backbone(untrained, self.pipeline.input_size, False, _STAGES, BLOCKS)
        self.extractor = TeacherAndStudent(FrozenBackbone(blueprint, _STAGES), student)
        self.scorer = Disagreement()

    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        gaps = _gaps(self.extractor(batches["good"]["image"]))
        return {"loss": torch.stack([gap.mean() for gap in gaps]).sum()}


class TeacherAndStudent(nn.Module):
    def __init__(self, teacher: Backbone, student: Backbone) -> None:
        super().__init__()
        self.teacher, self.student = teacher, student

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.teacher(image) + self.student(image)


class Disagreement(nn.Module):
    def forward(self, maps: list[Tensor]) -> Tensor:
        """The geometric mean over the levels: a defect shows on all of them, and noise on one."""
        gaps = _gaps(maps)
        logarithms = [(resize_maps(gap, gaps[0].shape[2:]) + 1e-3).log() for gap in gaps]
        return torch.cat(logarithms, dim=1).mean(dim=1, keepdim=True).exp()


def _gaps(maps: list[Tensor]) -> list[Tensor]:
    taught, learned = maps[: len(maps) // 2], maps[len(maps) // 2 :]
    return [
        (unit(one.float()) - unit(other.float())).square().sum(dim=1, keepdim=True) / 2
        for one, other in zip(taught, learned, strict=True)
    ]
