"""The anchor-free detector, for upright and for rotated boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.common.backbones import Backbone
from otx.algorithms.detection.assignment import Assignment, Objects, assign
from otx.algorithms.detection.dataset import object_stream
from otx.algorithms.detection.decoding import Peaks, RotatedOutputs, UprightOutputs
from otx.algorithms.detection.geometry import Geometry, Rotated, Upright
from otx.algorithms.detection.network import STRIDES, Dense, Grid, Head, by_cell, choose_strides
from otx.algorithms.detection.parameters import DetectorParameters
from otx.algorithms.detection.transformer_pyramid import TokensAndPixels, TransformerPyramid
from otx.api.errors import InputError
from otx.runtime.geometry.input_sizes import size_step
from otx.runtime.items import Item
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.learner import Batch, Blueprint, Learner, Stream, TeacherHead, with_rows_by_label

Settings = TypeVar("Settings", bound=DetectorParameters)

_BOX_WEIGHT, _CLASS_WEIGHT = 2.0, 0.5
_MEMORY_WEIGHT = 4.0
_CANDIDATES_PER_OBJECT = 2


@dataclass(frozen=True)
class Step:
    """What a training step has computed by the time that losses are taken."""

    batch: Batch
    maps: list[Tensor]
    dense: Dense
    logits: Tensor  # batch x cells x classes
    codes: Tensor
    shapes: Tensor
    objects: Objects
    assignment: Assignment


class Detector(Learner[Settings]):
    backbone: nn.Module
    geometry: Geometry = Upright()
    needs_finest_map = False
    earlier: TeacherHead | None = None

    def __init__(self, blueprint: Blueprint[Settings]) -> None:
        super().__init__()
        self.settings, self.pipeline = blueprint.settings, blueprint.pipeline
        model, size = self.settings.model, self.pipeline.input_size
        strides = blueprint.architecture.get("strides") or choose_strides(
            self.pipeline.object_sides, model.adaptive_depth
        )
        self.architecture = {"strides": strides}
        self.neck: nn.Module = nn.Identity()  # learns with the head
        stages = {*strides, STRIDES[0]} if self.needs_finest_map else strides
        self.channels = self.build_backbone(blueprint, sorted(STRIDES.index(s) - len(STRIDES) for s in stages))
        if len(self.channels) < len(strides):
            raise InputError(f"model.backbone: '{model.backbone}' has too few stages for a pyramid. Choose another.")
        channels = dict(zip(strides, self.channels[-len(strides) :], strict=True))
        self.grid = Grid(size, strides)
        self.head = Head(
            channels, model.head_width, model.head_depth, len(self.pipeline.labels), self.geometry.code_size
        )

    def build_backbone(self, blueprint: Blueprint[Settings], stages: Sequence[int]) -> list[int]:
        """Set `backbone` and perhaps `neck`, and return the channels of the maps that the head gets."""
        model, size, patch = self.settings.model, self.pipeline.input_size, size_step(self.settings.model.backbone)
        # A stored model without this entry resizes a transformer's last maps.
        if patch >= STRIDES[-1] or (blueprint.architecture and "fine_branch" not in blueprint.architecture):
            self.backbone = backbone = Backbone(model, size, blueprint.pretrained, stages)
            return backbone.channels
        self.architecture["fine_branch"] = True
        self.backbone = backbone = TokensAndPixels(model, size, blueprint.pretrained, patch)
        self.neck = neck = TransformerPyramid(backbone.channels[1:], model.head_width, stages)
        return neck.channels

    def features(self, batch: Batch) -> list[Tensor]:
        return self.neck(super().features(batch))

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        return {"labeled": object_stream(items, self.pipeline, self.settings)}

    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        batch = batches["labeled"]
        if self.earlier:
            self.earlier.hold_statistics()
            self.neck.eval()
        maps = self.features(batch)
        dense = self.head(maps, self.grid.shapes)
        logits, codes = by_cell(dense.logits), by_cell(dense.codes)
        shapes = self.geometry.shapes(codes, self.grid.centres, self.grid.strides)
        images = torch.cat([torch.full_like(labels, image) for image, labels in enumerate(batch["labels"])])
        objects = Objects(images, *(torch.cat(batch[key]) for key in ("labels", "boxes", self.geometry.target_key)))
        assignment = assign(logits, shapes, objects, self.grid, self.geometry)
        step = Step(batch, maps, dense, logits, codes, shapes, objects, assignment)
        if self.teacher and "image" in batch:
            return self.losses(step) | self.distillation_losses(step)
        if self.earlier is None:
            return self.losses(step)
        before = self.earlier(maps, self.grid.shapes)
        return self.losses(step) | {"memory": self.memory_loss(step, before, self.earlier.labels)}

    def losses(self, step: Step) -> dict[str, Tensor]:
        objects, cells, quality = step.objects, step.assignment.cells, step.assignment.quality
        positives, labels = (objects.images[:, None], cells), objects.labels[:, None].expand_as(cells)

        _, cell_count, classes = step.logits.shape
        places = (objects.images[:, None] * cell_count + cells) * classes + labels
        wanted = step.logits.new_zeros(step.logits.numel()).scatter_reduce(
            0, places.flatten(), quality.flatten(), "amax"
        )
        wanted = wanted.view_as(step.logits)
        # Quality focal loss: the score learns the overlap, so that ranking by score also ranks by fit.
        entropy = functional.binary_cross_entropy_with_logits(step.logits, wanted, reduction="none")
        focal = entropy * (step.logits.sigmoid() - wanted).square() * (self._checked(step) | (wanted > 0))

        # Every object weighs the same, however few cells it covers.
        weights = quality / quality.sum(dim=1, keepdim=True).clamp(min=1e-30) / max(1, len(quality))
        misfit = self.geometry.loss(step.codes[positives], step.shapes[positives], objects.shapes[:, None])
        # The focal term fades while look-alike classes are still confused; this one keeps setting them apart.
        confusion = -step.logits[positives].log_softmax(2).gather(2, labels[..., None])[..., 0]
        return {
            "score": focal.sum() / quality.sum().clamp(min=len(step.logits)),
            "class": _CLASS_WEIGHT * (confusion * weights).sum(),
            "box": _BOX_WEIGHT * (misfit * weights).sum(),
        }

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        return {MAIN_GRAPH: DetectorGraph(self, with_features)}

    def decoder(self) -> nn.Module:
        return UprightOutputs(self.peaks())

    def peaks(self) -> Peaks:
        count = _CANDIDATES_PER_OBJECT * self.pipeline.object_limit
        return Peaks(self.grid, self.geometry, min(count, len(self.grid.centres) * len(self.pipeline.labels)))

    def adopt(self, weights: Mapping[str, Tensor], labels: Sequence[str]) -> None:
        own = self.head.classifier.state_dict(prefix="head.classifier.")
        super().adopt(with_rows_by_label(weights, labels, own, self.pipeline.labels), labels)

    def prepare_replay(self, labels: Sequence[int]) -> bool:
        self.earlier = TeacherHead(self.head, labels)
        self.neck.requires_grad_(False)  # the earlier head reads its maps too
        return True

    def memory_loss(self, step: Step, before: Dense, labels: list[int]) -> Tensor:
        """The old classes' scores stay everywhere, and their boxes wherever the earlier head saw one."""
        wanted, logits = by_cell(before.logits)[..., labels], step.logits[..., labels]
        seen = wanted.sigmoid().amax(dim=2)
        drift = (logits - wanted).square().mean(dim=2)
        moved = (step.codes - by_cell(before.codes)).abs().mean(dim=2)
        where_seen = ((drift + moved) * seen.square()).sum() / seen.square().sum().clamp(min=1)
        return _MEMORY_WEIGHT * (drift.mean() + where_seen)

    def obstacle_to_distilling(self, teacher: Learner) -> str:
        if type(teacher) is not type(self) or not isinstance(self.backbone, Backbone):
            return super().obstacle_to_distilling(teacher)
        if tuple(teacher.pipeline.input_size) != tuple(self.pipeline.input_size):
            size = "x".join(map(str, teacher.pipeline.input_size))
            return f"a detector needs its teacher's input size. Add --input-size {size}."
        return ""

    def distillation_losses(self, step: Step) -> dict[str, Tensor]:
        """The teacher's scores in every cell, and its boxes where it is sure, on the levels that both have."""
        assert self.teacher is not None
        teacher = self.teacher.learner
        wanted = teacher.head(self.teacher.features(step.batch["image"]), teacher.grid.shapes)
        own_strides, its_strides = self.architecture["strides"], teacher.architecture["strides"]

        def shared(levels: Sequence[Tensor], strides: Sequence[int]) -> Tensor:
            return by_cell([levels[strides.index(stride)] for stride in own_strides if stride in its_strides])

        logits, scores = shared(step.dense.logits, own_strides), shared(wanted.logits, its_strides).sigmoid()
        entropy = functional.binary_cross_entropy_with_logits(logits, scores, reduction="none")
        moved = (shared(step.dense.codes, own_strides) - shared(wanted.codes, its_strides)).abs().sum(dim=2)
        sureness = scores.amax(dim=2).square()
        total = sureness.sum().clamp(min=1)
        return {
            "distilled_score": (entropy * (logits.sigmoid() - scores).square()).sum() / total,
            "distilled_box": (moved * sureness).sum() / total,
        }

    def _checked(self, step: Step) -> Tensor:
        """Where the absence of an object is known."""
        checked = torch.ones_like(step.logits, dtype=torch.bool)
        centres = self.grid.centres[:, None]
        for image, boxes, labels in zip(
            checked, step.batch["ignored_boxes"], step.batch["ignored_labels"], strict=True
        ):
            if len(boxes):
                image &= ~((centres >= boxes[:, :2]) & (centres <= boxes[:, 2:])).all(dim=2).any(dim=1, keepdim=True)
            if len(labels):
                image.index_fill_(1, labels, False)
        return checked


class RotatedDetector(Detector[Settings]):
    geometry = Rotated()

    def decoder(self) -> nn.Module:
        return RotatedOutputs(self.peaks(), self.pipeline.nms_threshold)


class DetectorGraph(nn.Module):
    # The output layers cost little, and rounding their inputs blurs the scores and the boxes.
    float_layers: tuple[str, ...] = ("decode", "head.classifier", "head.regressor")

    def __init__(self, detector: Detector, with_features: bool, crop_head: nn.Module | None = None) -> None:
        """`crop_head.outputs` adds to those of the candidates."""
        super().__init__()
        self.backbone, self.neck = detector.backbone, detector.neck
        self.head, self.decode = detector.head, detector.decoder()
        self.crop_head: Any = crop_head
        self.shapes, self.with_features = detector.grid.shapes, with_features

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        maps = self.neck(self.backbone(image))
        dense = self.head(maps, self.shapes)
        outputs, cells = self.decode(dense.logits, dense.codes)
        if self.crop_head is not None:
            outputs |= self.crop_head.outputs(maps[0], dense, outputs, cells)
        if self.with_features:
            levels = [functional.interpolate(level, self.shapes[0], mode="bilinear") for level in dense.logits]
            outputs["saliency_map"] = torch.stack(levels).amax(dim=0).sigmoid()
            outputs["feature_vector"] = maps[-1].mean(dim=(2, 3))
        return outputs
