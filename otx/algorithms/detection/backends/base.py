"""What the detectors of other libraries need to train on this loop and to export."""

import json
import logging
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from otx.algorithms.detection.backends.parameters import MMDetParameters, TransformersParameters
from otx.algorithms.detection.dataset import object_stream
from otx.algorithms.detection.decoding import at_cells
from otx.api.errors import InputError
from otx.runtime.items import Item
from otx.training.learner import Batch, Blueprint, Learner, Stream

Settings = TypeVar("Settings", bound=MMDetParameters | TransformersParameters)

logger = logging.getLogger(__name__)

IMPOSSIBLE = -30.0  # a logit that gets no probability and no gradient
_SIZE_STEP = 32  # pyramids need sides that halve five times
_SALIENCY_STRIDE = 16


class BorrowedDetector(Learner[Settings]):
    def __init__(self, blueprint: Blueprint[Settings]) -> None:
        super().__init__()
        self.settings, self.pipeline = blueprint.settings, blueprint.pipeline
        height, width = self.pipeline.input_size
        bottom, right = -height % _SIZE_STEP, -width % _SIZE_STEP
        self.padded_size = [height + bottom, width + right]
        self.pad = nn.ZeroPad2d((0, right, 0, bottom)) if bottom or right else nn.Identity()

    @abstractmethod
    def losses(self, batch: Batch, unchecked: Tensor) -> dict[str, Tensor]:
        """`unchecked` is batch x labels: true where an image was never checked for a label."""

    @abstractmethod
    def has_class_rows(self, name: str, weight: Tensor) -> bool:
        """Whether a tensor of this model has a row for each label."""

    @abstractmethod
    def scores_and_boxes(self, *outputs: Any) -> tuple[Tensor, Tensor]:
        """From the network's outputs: batch x places x labels, and batch x places x 4 corners in input pixels."""

    def configuration(
        self, blueprint: Blueprint[Settings], name: str, read: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """The one called `name` for a new model, else the stored one: loading reads no other file."""
        origin = [name, self.settings.model.config_overrides]
        self.architecture = dict(blueprint.architecture)
        if blueprint.pretrained:
            self.architecture = {"origin": origin, "config": _overridden(read(), origin[1])}
        if not self.architecture.get("config"):
            raise InputError("The model file holds no configuration of its network. Use an intact copy.")
        if self.architecture.get("origin") != origin:
            raise InputError("A trained detector keeps its model.config and model.config_overrides. Leave them out.")
        return self.architecture["config"]

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        return {"labeled": object_stream(items, self.pipeline, self.settings)}

    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        batch = batches["labeled"]
        labels = torch.arange(len(self.pipeline.labels), device=batch["labels"][0].device)
        losses = self.losses(batch, torch.stack([torch.isin(labels, own) for own in batch["ignored_labels"]]))
        # These networks skip some layers, most often in a batch without objects, but the ranks wait for every gradient.
        first = next(iter(losses))
        idle = sum(weight.sum() for weight in self.parameters() if weight.requires_grad)
        return losses | {first: losses[first] + 0 * idle}

    def adopt(self, weights: Mapping[str, Tensor], labels: Sequence[str]) -> None:
        super().adopt(self.with_own_classes(weights, labels), labels)

    def with_own_classes(self, weights: Mapping[str, Tensor], labels: Sequence[str]) -> dict[str, Tensor]:
        """The weights of a model for `labels`, with the rows of its class layers moved to this model's labels."""
        rows = {name: row for row, name in enumerate(labels)}
        by_name = {_plain(name): row for name, row in rows.items()} | rows
        found = (by_name.get(name, by_name.get(_plain(name))) for name in self.pipeline.labels)
        kept = {row: old_row for row, old_row in enumerate(found) if old_row is not None}
        logger.info("%d of %d labels start from trained class weights.", len(kept), len(self.pipeline.labels))
        moved = dict(weights)
        for name, own in self.state_dict().items():
            if name in weights and self.has_class_rows(name, own):
                moved[name] = _moved_rows(weights[name], own, kept, len(labels), len(self.pipeline.labels))
        return moved


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _moved_rows(old: Tensor, own: Tensor, kept: dict[int, int], old_count: int, count: int) -> Tensor:
    """Rows come in one group for each anchor, and a group may end in a row for "no object"."""
    for extra in (0, 1):
        groups, rest = divmod(len(own), count + extra)
        if not rest and old.shape == (groups * (old_count + extra), *own.shape[1:]):
            rows = kept | {count: old_count} if extra else kept
            merged = own.clone().unflatten(0, (groups, -1))
            merged[:, list(rows)] = old.unflatten(0, (groups, -1))[:, list(rows.values())].to(own)
            return merged.flatten(0, 1)
    return old if old.shape == own.shape else own


def _overridden(config: dict[str, object], overrides: str) -> dict[str, object]:
    """A copy of a configuration as plain JSON, with the values of `model.config_overrides`."""
    config = json.loads(json.dumps(config))
    for key, value in json.loads(overrides or "{}").items():
        *path, last = key.split(".")
        section: Any = config
        for name in path:
            section = section.get(name)
            if not isinstance(section, dict):
                raise InputError(f"model.config_overrides: the configuration has no section '{name}' for '{key}'.")
        section[last] = value
    return config


def freeze_early(backbone_weights: Iterable[Tensor], trainable_fraction: float) -> None:
    weights = list(backbone_weights)
    for weight in weights[: len(weights) - round(len(weights) * trainable_fraction)]:
        weight.requires_grad_(False)


class Normalize(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Sequence[float], deviation: Sequence[float], to_bgr: bool = False) -> None:
        super().__init__()
        self.to_bgr = to_bgr
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, 3, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation, dtype=torch.float32).view(1, 3, 1, 1))

    def forward(self, image: Tensor) -> Tensor:
        return ((image[:, [2, 1, 0]] if self.to_bgr else image) - self.mean) / self.deviation


class Candidates(nn.Module):
    """The outputs that DetectionPipeline reads. Graphs hold this under the name `decode`, out of INT8."""

    def __init__(self, detector: BorrowedDetector, per_object: int, with_features: bool) -> None:
        super().__init__()
        self.classes, self.size = len(detector.pipeline.labels), detector.pipeline.input_size
        self.count, self.with_features = per_object * detector.pipeline.object_limit, with_features
        self.scores_and_boxes = detector.scores_and_boxes

    def forward(self, features: Tensor, *outputs: object) -> dict[str, Tensor]:
        """`features` is batch x channels x any."""
        scores, boxes = self.scores_and_boxes(*outputs)
        scores, picks = scores.flatten(1).topk(min(self.count, int(scores.shape[1]) * self.classes), dim=1)
        places = picks // self.classes
        boxes, labels = at_cells(boxes, places), picks - places * self.classes
        found = {"boxes": torch.cat([boxes, scores[..., None]], dim=2), "labels": labels}
        if not self.with_features:
            return found
        return found | {
            "feature_vector": features.flatten(2).mean(2),
            "saliency_map": self._saliency(boxes, scores, labels),
        }

    def _saliency(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        """A bell over each box. Its height is the square of the score, so that the many weak candidates fade."""
        bells = []
        for axis, side in enumerate(self.size[::-1]):
            cells = max(1, side // _SALIENCY_STRIDE)
            centres = (torch.arange(cells, device=boxes.device) + 0.5) * (side / cells)
            low, high = boxes[..., axis, None], boxes[..., axis + 2, None]
            bells.append((-((2 * centres - low - high) / (high - low + _SALIENCY_STRIDE)).square() * 2).exp())
        heights = (labels[:, None] == torch.arange(self.classes, device=boxes.device)[:, None]) * scores[:, None] ** 2
        maps = heights @ (bells[1][..., None] * bells[0][:, :, None]).flatten(2)
        return (1 - (-maps).exp()).reshape(-1, self.classes, int(bells[1].shape[2]), int(bells[0].shape[2]))
