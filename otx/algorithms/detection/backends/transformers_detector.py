"""Any object detector of transformers, trained by its own loss."""

import json
import logging
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert

from otx.algorithms.common.pretrained import (
    WEIGHTS_FILE,
    checkpoint_file,
    import_transformers,
    read_json,
    sanitize_config,
    silence_transformers,
)
from otx.algorithms.detection.backends.base import IMPOSSIBLE, BorrowedDetector, Candidates, Normalize, freeze_early
from otx.algorithms.detection.backends.parameters import TransformersParameters
from otx.algorithms.task import OTXTask
from otx.api.errors import InputError
from otx.runtime.items import Item
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.hardware import full_precision
from otx.training.learner import Batch, Blueprint, Learner, Stream

logger = logging.getLogger(__name__)

_CANDIDATES_PER_OBJECT = 3
_FROM_SCRATCH = (
    " To start from random weights, give a type instead: `params --model.backbone d_fine --model.pretrained false`."
)
_checkpoint_file = partial(checkpoint_file, others=("config.json", "preprocessor_config.json"), advice=_FROM_SCRATCH)


class TransformersTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint[TransformersParameters]) -> Learner:
        return TransformersDetector(blueprint)


class TransformersDetector(BorrowedDetector[TransformersParameters]):
    def __init__(self, blueprint: Blueprint[TransformersParameters]) -> None:
        super().__init__(blueprint)
        model = self.settings.model
        source = model.pretrained_weights or model.backbone
        config = self.configuration(blueprint, model.backbone, lambda: checkpoint_config(source))
        self.network = build_network(self._fitted(config))
        self.normalize = Normalize([0] * 3, [255] * 3)
        if blueprint.pretrained and model.pretrained:
            self._load(source, [config["id2label"][row] for row in sorted(config["id2label"], key=int)])
        freeze_early(self.backbone_parameters(), model.trainable_fraction)

    def has_class_rows(self, name: str, weight: Tensor) -> bool:
        return bool(re.search("class|score_head", name)) and len(weight) - len(self.pipeline.labels) in (0, 1)

    def backbone_parameters(self) -> Iterable[Tensor]:
        return (weight for name, weight in self.network.base_model.named_parameters() if name.startswith("backbone."))

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        queries = getattr(self.network.config, "num_queries", None) or self.network.config.num_detection_tokens
        if not self.pipeline.tile_size and (crowded := [item.name for item in items if len(item.truth) > queries]):
            logger.warning(
                "%d images, such as %s, have more objects than the %d that this detector can find. "
                "Set tiling_parameters.enable_tiling, or choose another template.",
                *(len(crowded), crowded[0], queries),
            )
        return super().streams(items)

    def losses(self, batch: Batch, unchecked: Tensor) -> dict[str, Tensor]:
        pixels = self.pad(self.normalize(batch["image"]))
        sides = pixels.new_tensor(self.padded_size[::-1] * 2)
        targets = [
            {"class_labels": labels, "boxes": box_convert(boxes / sides, "xyxy", "cxcywh")}
            for labels, boxes in zip(batch["labels"], batch["boxes"], strict=True)
        ]

        def silenced(layer: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
            mask = functional.pad(unchecked, (0, logits.shape[-1] - unchecked.shape[1]))
            return logits.masked_fill(mask[:, None], IMPOSSIBLE)

        with ExitStack() as hooks:
            for name, layer in self.network.named_modules():
                if isinstance(layer, nn.Linear) and self.has_class_rows(name, layer.weight) and unchecked.any():
                    hooks.enter_context(layer.register_forward_hook(silenced))
                if isinstance(layer, nn.Linear) and "bbox" in name and layer.out_features == 4:
                    hooks.enter_context(layer.register_forward_hook(_unrounded))
            try:
                return {"detection": self.network(pixel_values=pixels, labels=targets).loss}
            except ValueError:  # matching refuses what is not a number, and the loop knows what to do about that
                found = self.network(pixel_values=pixels)
                if (found.logits.sum() + found.pred_boxes.sum()).isfinite():
                    raise
                return {"detection": math.nan * found.logits.sum()}

    def scores_and_boxes(self, *outputs: Tensor) -> tuple[Tensor, Tensor]:
        logits, boxes = outputs
        scores = logits.softmax(2)[..., :-1] if logits.shape[2] > len(self.pipeline.labels) else logits.sigmoid()
        return scores, box_convert(boxes, "cxcywh", "xyxy") * boxes.new_tensor(self.padded_size[::-1] * 2)

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        return {MAIN_GRAPH: TransformersGraph(self, with_features)}

    def _fitted(self, config: dict[str, Any]) -> dict[str, Any]:
        """The configuration for this model's labels and input size."""
        labels = self.pipeline.labels
        fitted = config | {"id2label": {str(row): name for row, name in enumerate(labels)}, "label2id": None}
        fitted |= {key: None for key in ("anchor_image_size", "eval_size") if key in config}
        if "feat_strides" in config and not config.get("learn_initial_query"):  # queries are picked among the cells
            cells = sum(math.prod(self.padded_size) // stride**2 for stride in config["feat_strides"])
            fitted["num_queries"] = min(config["num_queries"], cells)
        if "freeze_backbone_batch_norms" in config and not self.settings.model.pretrained:
            fitted["freeze_backbone_batch_norms"] = False
        return fitted

    def _load(self, source: str, labels: list[str]) -> None:
        self.normalize = Normalize(*checkpoint_normalization(source))
        stored = {f"network.{name}": value for name, value in checkpoint_weights(source).items()}
        try:
            self.load_state_dict(self.with_own_classes(stored, labels), strict=False)
        except RuntimeError as error:
            raise InputError(
                f"model.config_overrides: change the shapes of layers, so the weights of {source} do not fit. "
                "Leave them out, or give `--model.pretrained false`."
            ) from error


def _unrounded(layer: nn.Module, inputs: tuple[Tensor], boxes: Tensor) -> Tensor:
    """Boxes are shares of the image, so bfloat16 would move them by up to a 512th of its side."""
    with full_precision(boxes.device):
        return boxes if boxes.dtype == torch.float32 else layer.forward(inputs[0].float())


class TransformersGraph(nn.Module):
    def __init__(self, detector: TransformersDetector, with_features: bool) -> None:
        super().__init__()
        self.normalize, self.pad, self.network = detector.normalize, detector.pad, detector.network
        self.decode = Candidates(detector, _CANDIDATES_PER_OBJECT, with_features)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        found = self.network(pixel_values=self.pad(self.normalize(image)))
        return self.decode(found.last_hidden_state.transpose(1, 2), found.logits, found.pred_boxes)


def detector_types() -> list[str]:
    import_transformers()
    from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

    return list(MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES)


def checkpoint_config(name: str) -> dict[str, Any]:
    """The configuration of a checkpoint or the default one of a type, in today's layout."""
    stated = {"model_type": name} if name in detector_types() else read_json(_checkpoint_file(name, "config.json"))
    return json.loads(_config_class(stated, name).from_dict(stated).to_json_string(use_diff=False))


def checkpoint_weights(name: str) -> dict[str, Tensor]:
    """Read by transformers, which knows how each layer was named in earlier releases."""
    folder = _checkpoint_file(name, WEIGHTS_FILE).parent
    try:
        with silence_transformers():
            network, notes = import_transformers().AutoModelForObjectDetection.from_pretrained(
                folder, config=_parsed(checkpoint_config(name)), trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"{folder}: cannot be read as a checkpoint ({error}). Use an intact copy.") from error
    if missing := sorted(key for key in notes["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise InputError(
            f"{folder}: has no '{missing[0]}', so it is not a whole detector. Name a detection checkpoint."
        )
    return network.state_dict()


def checkpoint_normalization(name: str) -> tuple[list[float], list[float]]:
    """The mean and deviation on the scale from 0 to 255."""
    stated = read_json(_checkpoint_file(name, "preprocessor_config.json"))
    if not stated.get("do_normalize", "image_mean" in stated):
        return [0.0] * 3, [255.0] * 3
    mean, deviation = stated.get("image_mean", IMAGENET_DEFAULT_MEAN), stated.get("image_std", IMAGENET_DEFAULT_STD)
    return [255 * value for value in mean], [255 * value for value in deviation]


def build_network(config: dict[str, Any]) -> Any:
    """With random weights. Needs no network, and runs only the code of transformers itself."""
    try:
        return import_transformers().AutoModelForObjectDetection.from_config(_parsed(config), trust_remote_code=False)
    except Exception as error:  # the checks of configurations share no base class
        raise InputError(f"transformers cannot build this detector: {error} Check model.config_overrides.") from error


def _parsed(config: dict[str, Any]) -> Any:
    return _config_class(config, "its configuration").from_dict(sanitize_config(config) | {"dtype": "float32"})


def _config_class(config: dict[str, Any], source: str) -> Any:
    if config.get("model_type") not in detector_types():
        raise InputError(
            f"{source}: '{config.get('model_type')}' is not a detector of the installed transformers, which has "
            f"{', '.join(detector_types())}. Name a checkpoint of one of these, or upgrade transformers."
        )
    return import_transformers().CONFIG_MAPPING[config["model_type"]]
