"""mmdet's single-stage detectors, without its runner: its neck, head and losses, on a timm backbone or its own."""

import re
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from otx.algorithms.common.backbones import Backbone
from otx.algorithms.common.pretrained import read_weights
from otx.algorithms.detection.backends.base import IMPOSSIBLE, BorrowedDetector, Candidates, Normalize, freeze_early
from otx.algorithms.detection.backends.mmdet_configs import build_layers, library, read_config
from otx.algorithms.detection.backends.parameters import OWN_BACKBONE, MMDetParameters
from otx.algorithms.detection.network import STRIDES, choose_strides
from otx.algorithms.task import OTXTask
from otx.api.errors import InputError
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.hardware import full_precision
from otx.training.learner import Batch, Blueprint, Learner

_CANDIDATES_PER_OBJECT = 10  # a dense head finds each object in several cells
_SUPPORTED = "Name a config of ATSS, YOLOX, RTMDet, RetinaNet or FCOS."


class MMDetTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint[MMDetParameters]) -> Learner:
        return MMDetDetector(blueprint)


class MMDetDetector(BorrowedDetector[MMDetParameters]):
    backbone: nn.Module

    def __init__(self, blueprint: Blueprint[MMDetParameters]) -> None:
        super().__init__(blueprint)
        model, is_new = self.settings.model, blueprint.pretrained
        has_own_backbone = model.backbone == OWN_BACKBONE
        strides = [] if has_own_backbone else choose_strides(self.pipeline.object_sides, adaptive_depth=True)
        config = self.configuration(blueprint, model.config, lambda: read_config(model.config, strides))
        necks = config["neck"] if isinstance(config["neck"], list) else [config["neck"]]
        first, *other_necks = config.get("mappers", []) + necks
        head = self._build_head(config, is_new)
        if has_own_backbone:
            self.backbone = self._build_own_backbone(config, is_new)
        elif not isinstance(first.get("in_channels"), list):
            raise InputError(f"model.config: its neck takes no pyramid of feature maps. {_SUPPORTED}")
        else:
            levels = len(first["in_channels"]) - first.get("start_level", 0)
            network = self._build_timm_network([stride for stride, _ in head.prior_generator.strides[:levels]], is_new)
            self.backbone = nn.Sequential(OrderedDict(pad=self.pad, network=network))
            first = first | {"in_channels": network.channels} | {key: 0 for key in first if key == "start_level"}
        self.neck = build_layers([first, *other_necks] if other_necks else first, is_new)
        self.bbox_head = head  # after the neck, since checkpoints know weights by their position
        if is_new and model.pretrained and has_own_backbone:
            self._load(model.pretrained_weights)

    def has_class_rows(self, name: str, weight: Tensor) -> bool:
        return bool(re.fullmatch(r"bbox_head\.\w+_cls(\.\d+)?\.(weight|bias)", name))

    def losses(self, batch: Batch, unchecked: Tensor) -> dict[str, Tensor]:
        from mmengine.structures import InstanceData

        outputs = self.bbox_head(self.neck(self.features(batch)))
        logits, codes, *factors = ([level.float() for level in levels] for levels in outputs)
        by_label = unchecked.repeat(1, logits[0].shape[1] // unchecked.shape[1])[..., None, None]
        # Most of mmdet's assigners pass over ignored boxes, so the scores in them are taken out of the loss here.
        for level, (stride, _) in enumerate(self.bbox_head.prior_generator.strides):
            inside = partial(_cells_inside, shape=logits[level].shape[2:], stride=stride)
            ignored = inside(batch["ignored_boxes"]) & ~inside(batch["boxes"])
            logits[level] = logits[level].masked_fill(by_label | ignored, IMPOSSIBLE)
            for factor in factors:
                factor[level] = factor[level].masked_fill(ignored, IMPOSSIBLE)
        objects = [InstanceData(bboxes=b, labels=n) for b, n in zip(batch["boxes"], batch["labels"], strict=True)]
        shapes = [dict.fromkeys(("img_shape", "pad_shape"), tuple(self.padded_size)) for _ in objects]
        with full_precision(unchecked.device):
            losses = self.bbox_head.loss_by_feat(logits, codes, *factors, objects, shapes)
        return {
            name.removeprefix("loss_"): (torch.stack(loss) if isinstance(loss, list) else loss).sum()
            for name, loss in losses.items()
            if "loss" in name
        }

    def scores_and_boxes(self, *outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """What the head's `predict_by_feat` computes before suppression, for a whole batch and in fixed shapes."""
        head, (logits, code_maps, *factors) = self.bbox_head, outputs
        scores, codes = _by_prior(logits, len(self.pipeline.labels)).sigmoid(), _by_prior(code_maps, 4)
        for factor in factors:  # centredness or objectness
            scores = scores * _by_prior(factor, 1).sigmoid()
        sizes = [(int(level.shape[2]), int(level.shape[3])) for level in logits]
        grid_priors = partial(head.prior_generator.grid_priors, sizes, device=codes.device)
        if isinstance(head, library().models.YOLOXHead):
            return scores, head._bbox_decode(torch.cat(grid_priors(with_stride=True)), codes)
        priors = torch.cat(grid_priors()) + torch.zeros_like(codes[..., :1])
        return scores, head.bbox_coder.decode(priors.flatten(0, 1), codes.flatten(0, 1)).reshape(codes.shape)

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        return {MAIN_GRAPH: MMDetGraph(self, with_features)}

    def _build_own_backbone(self, config: dict[str, Any], is_new: bool) -> nn.Module:
        """The config's backbone, behind the config's channel order and normalization."""
        stated, network = config["data_preprocessor"], build_layers(config["backbone"], is_new)
        freeze_early(network.parameters(), self.settings.model.trainable_fraction)
        takes_bgr = not (stated.get("bgr_to_rgb") or stated.get("rgb_to_bgr"))
        normalize = Normalize(stated.get("mean") or [0] * 3, stated.get("std") or [1] * 3, takes_bgr)
        return nn.Sequential(OrderedDict(normalize=normalize, pad=self.pad, network=network))

    def _build_timm_network(self, strides: list[int], is_new: bool) -> Backbone:
        model, stages = self.settings.model, [STRIDES.index(s) - len(STRIDES) for s in STRIDES if s in strides]
        network = Backbone(model, self.padded_size, is_new, stages)
        if network.strides != strides:
            raise InputError(f"model.backbone: '{model.backbone}' gives no pyramid of feature maps. Choose another.")
        return network

    def _build_head(self, config: dict[str, Any], is_new: bool) -> Any:
        fitted = {"num_classes": len(self.pipeline.labels), "train_cfg": config["train_cfg"] or None}
        head, models = build_layers(config["bbox_head"] | fitted, is_new), library().models
        usual = all(
            getattr(type(head), method, None) is getattr(models.dense_heads.base_dense_head.BaseDenseHead, method)
            for method in ("predict_by_feat", "_predict_by_feat_single")
        )
        if not (usual or isinstance(head, models.YOLOXHead)) or not head.use_sigmoid_cls:
            raise InputError(
                f"model.config: {type(head).__name__} decodes its boxes in a way that cannot be exported. {_SUPPORTED}"
            )
        return head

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


def _cells_inside(boxes_by_image: Sequence[Tensor], shape: Sequence[int], stride: int) -> Tensor:
    """Batch x 1 x rows x columns: whether a cell's centre lies in any of its image's boxes."""
    ys, xs = ((torch.arange(count, device=boxes_by_image[0].device) + 0.5) * stride for count in shape)
    sides = (boxes.T[..., None, None] for boxes in boxes_by_image)
    inside = [(x1 <= xs) & (xs <= x2) & (y1 <= ys[:, None]) & (ys[:, None] <= y2) for x1, y1, x2, y2 in sides]
    return torch.stack([cells.any(dim=0, keepdim=True) for cells in inside])


def _by_prior(levels: Sequence[Tensor], width: int) -> Tensor:
    return torch.cat([level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, width) for level in levels], dim=1)


class MMDetGraph(nn.Module):
    def __init__(self, detector: MMDetDetector, with_features: bool) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = detector.backbone, detector.neck, detector.bbox_head
        self.decode = Candidates(detector, _CANDIDATES_PER_OBJECT, with_features)
        # The head's output layers cost little, and rounding their inputs blurs the scores and the boxes.
        layers = (name for name, layer in self.head.named_modules(prefix="head") if isinstance(layer, nn.Conv2d))
        self.float_layers = ("decode", *(name for name in layers if not name.endswith(".conv")))

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        maps = self.backbone(image)
        return self.decode(maps[-1], *self.head(self.neck(maps)))
