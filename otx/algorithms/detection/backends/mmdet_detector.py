"""mmdet's single-stage detectors, without its runner: its neck, head and losses, on a timm backbone or its own."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from otx.algorithms.common.backbones import Backbone
from otx.algorithms.common.pretrained import read_weights
from otx.algorithms.detection.backends.base import (
    IMPOSSIBLE,
    BorrowedDetector,
    Candidates,
    Normalize,
    freeze_early_weights,
    padded,
)
from otx.algorithms.detection.backends.mmdet_configs import build_layers, library, read_config
from otx.algorithms.detection.backends.parameters import OWN_BACKBONE, MMDetParameters
from otx.algorithms.parameters import ModelParameters
from otx.algorithms.task import OTXTask
from otx.api.errors import InputError
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.hardware import full_precision
from otx.training.learner import Batch, Blueprint, Learner

_CANDIDATES_PER_OBJECT = 10  # a dense head finds each object in several cells
_SUPPORTED = "Name a config of ATSS, YOLOX, RTMDet, RetinaNet or FCOS."
_MOSTLY_INSIDE = 0.5  # an anchor with this much of its area in an ignored box is not taken for background


class MMDetTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint[MMDetParameters]) -> Learner:
        return MMDetDetector(blueprint)


class MMDetDetector(BorrowedDetector[MMDetParameters]):
    backbone: nn.Module

    def __init__(self, blueprint: Blueprint[MMDetParameters]) -> None:
        super().__init__(blueprint)
        model, is_new = self.settings.model, blueprint.pretrained
        config = self.configuration(blueprint, model.config, lambda: read_config(model.config))
        first, *other_necks = config["neck"] if isinstance(config["neck"], list) else [config["neck"]]
        if model.backbone == OWN_BACKBONE:
            self.backbone = OwnBackbone(config, self.pipeline.input_size, is_new)
            freeze_early_weights(self.backbone, model.trainable_fraction)
        elif not isinstance(first.get("in_channels"), list):
            raise InputError(f"model.config: its neck takes no pyramid of feature maps. {_SUPPORTED}")
        else:
            levels = len(first["in_channels"]) - first.get("start_level", 0)
            self.backbone = PaddedBackbone(model, self.pipeline.input_size, self.padded_size, is_new, levels)
            first = first | {"in_channels": self.backbone.channels} | {key: 0 for key in first if key == "start_level"}
        self.neck = build_layers([first, *other_necks] if other_necks else first, is_new)
        fitted = {"num_classes": len(self.pipeline.labels), "train_cfg": config["train_cfg"] or None}
        self.bbox_head = build_layers(config["bbox_head"] | fitted, is_new)
        self._check_head()
        if getattr(getattr(self.bbox_head, "assigner", None), "ignore_iof_thr", 1) <= 0:
            self.bbox_head.assigner.ignore_iof_thr = _MOSTLY_INSIDE
        if is_new and model.pretrained and model.backbone == OWN_BACKBONE:
            self._load(model.pretrained_weights)

    def has_class_rows(self, name: str, weight: Tensor) -> bool:
        return bool(re.fullmatch(r"bbox_head\.\w+_cls(\.\d+)?\.(weight|bias)", name))

    def losses(self, batch: Batch, unchecked: Tensor) -> dict[str, Tensor]:
        from mmengine.structures import InstanceData

        outputs = self.bbox_head(self.neck(self.features(batch)))
        logits, *others = ([level.float() for level in levels] for levels in outputs)
        mask = unchecked.repeat(1, logits[0].shape[1] // unchecked.shape[1])[..., None, None]
        logits = [level.masked_fill(mask, IMPOSSIBLE) for level in logits]
        objects = [InstanceData(bboxes=b, labels=n) for b, n in zip(batch["boxes"], batch["labels"], strict=True)]
        shapes = [dict.fromkeys(("img_shape", "pad_shape"), tuple(self.padded_size)) for _ in objects]
        ignored = [InstanceData(bboxes=boxes) for boxes in batch["ignored_boxes"]]
        with full_precision(unchecked.device):
            losses = self.bbox_head.loss_by_feat(logits, *others, objects, shapes, ignored)
        return {
            name.removeprefix("loss_"): (torch.stack(loss) if isinstance(loss, list) else loss).sum()
            for name, loss in losses.items()
            if "loss" in name
        }

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        return {MAIN_GRAPH: MMDetGraph(self, with_features)}

    def _check_head(self) -> None:
        from mmdet.models.dense_heads.base_dense_head import BaseDenseHead

        head = type(self.bbox_head)
        usual = all(
            getattr(head, method, None) is getattr(BaseDenseHead, method)
            for method in ("predict_by_feat", "_predict_by_feat_single")
        )
        if not (usual or _is_yolox(self.bbox_head)) or not self.bbox_head.use_sigmoid_cls:
            raise InputError(
                f"model.config: {head.__name__} decodes its boxes in a way that cannot be exported. {_SUPPORTED}"
            )

    def _load(self, file: str) -> None:
        if not file:
            raise InputError(
                f"model.backbone is '{OWN_BACKBONE}', which has no weights of its own. Name an mmdet checkpoint with "
                "`--model.pretrained_weights FILE`, or give `--model.pretrained false`."
            )
        weights = {
            name.replace("backbone.", "backbone.network.", 1) if name.startswith("backbone.") else name: value
            for name, value in read_weights(Path(file)).items()
        }
        weights = self.with_own_classes(weights, _class_names(Path(file)))
        for name, own in self.named_parameters():
            if name not in weights or weights[name].shape != own.shape:
                raise InputError(f"{file}: has no '{name}' that fits model.config. Name the matching checkpoint.")
        self.load_state_dict(weights, strict=False)


def _class_names(checkpoint: Path) -> Sequence[str]:
    """As a checkpoint of mmdet 3 or 2 states them. Those that state none are nearly always trained on COCO."""
    from mmdet.evaluation.functional import coco_classes

    stored = torch.load(checkpoint, "cpu", weights_only=True) if checkpoint.suffix in (".pth", ".pt") else {}
    notes = stored.get("meta", {})
    notes = notes.get("dataset_meta", notes)
    return notes.get("classes") or notes.get("CLASSES") or coco_classes()


def _is_yolox(head: nn.Module) -> bool:
    return isinstance(head, library().models.YOLOXHead)


class PaddedBackbone(nn.Module):
    def __init__(
        self, settings: ModelParameters, size: Sequence[int], padded_size: Sequence[int], pretrained: bool, levels: int
    ) -> None:
        super().__init__()
        self.size, self.network = size, Backbone(settings, padded_size, pretrained, range(-levels, 0))
        self.channels = self.network.channels
        if self.network.strides != [32 >> level for level in reversed(range(levels))]:
            raise InputError(f"model.backbone: '{settings.backbone}' gives no pyramid of feature maps. Choose another.")

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.network(padded(image, self.size))


class OwnBackbone(nn.Module):
    """The config's backbone, behind the config's channel order and normalization."""

    def __init__(self, config: dict[str, Any], size: Sequence[int], initialized: bool) -> None:
        super().__init__()
        stated = config["data_preprocessor"]
        self.size, self.takes_bgr = size, not (stated.get("bgr_to_rgb") or stated.get("rgb_to_bgr"))
        self.normalize = Normalize(stated.get("mean") or [0] * 3, stated.get("std") or [1] * 3)
        self.network = build_layers(config["backbone"], initialized)

    def forward(self, image: Tensor) -> list[Tensor]:
        return list(self.network(padded(self.normalize(image[:, [2, 1, 0]] if self.takes_bgr else image), self.size)))


class DenseCandidates(Candidates):
    """What the head's `predict_by_feat` computes before suppression, for a whole batch and in fixed shapes."""

    def __init__(self, detector: MMDetDetector, with_features: bool) -> None:
        super().__init__(detector.pipeline, _CANDIDATES_PER_OBJECT * detector.pipeline.object_limit, with_features)
        head = detector.bbox_head
        self.generator, self.is_yolox = head.prior_generator, _is_yolox(head)
        self.coder = head._bbox_decode if self.is_yolox else head.bbox_coder.decode

    def scores_and_boxes(self, *outputs: Any) -> tuple[Tensor, Tensor]:
        logits, codes, *factors = outputs
        scores, codes = _by_prior(logits, self.classes).sigmoid(), _by_prior(codes, 4)
        for factor in factors:  # centredness or objectness
            scores = scores * _by_prior(factor, 1).sigmoid()
        sizes = [(int(level.shape[2]), int(level.shape[3])) for level in logits]
        options = {"with_stride": True} if self.is_yolox else {}
        priors = torch.cat(self.generator.grid_priors(sizes, device=codes.device, **options))
        if self.is_yolox:
            return scores, self.coder(priors, codes)
        priors = priors + torch.zeros_like(codes[..., :1])
        return scores, self.coder(priors.flatten(0, 1), codes.flatten(0, 1)).reshape(codes.shape)


def _by_prior(levels: Sequence[Tensor], width: int) -> Tensor:
    return torch.cat([level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, width) for level in levels], dim=1)


class MMDetGraph(nn.Module):
    def __init__(self, detector: MMDetDetector, with_features: bool) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = detector.backbone, detector.neck, detector.bbox_head
        self.decode = DenseCandidates(detector, with_features)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        maps = self.backbone(image)
        return self.decode(maps[-1], *self.head(self.neck(maps)))
