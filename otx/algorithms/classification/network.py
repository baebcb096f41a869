"""A linear head on pooled features from several depths of a backbone, and how those features are scaled for it."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from otx.algorithms.common.backbones import Backbone, resize_maps
from otx.algorithms.parameters import ModelParameters
from otx.runtime.items import Array

# The last layer is specialised to its pretraining; earlier ones add the texture and shape that new classes may need.
_BLOCKS = (-7, -5, -3, -1)
_STAGES = (-2, -1)
_REFERENCE_WIDTH = 256
_MOST_VECTORS, _FEWEST_EACH, _MOST_EACH = 4096, 4, 128
_SMALLEST_DEVIATION = 0.1  # of the mean one: a channel that is silent on the training set must not be amplified
_RIDGE = 0.1
_FEWEST_VALIDATION_IMAGES = 20
_STANDARD_ERRORS = 2  # by which scaling each channel has to win, since one factor is the safer choice


class PooledBackbone(nn.Module):
    def __init__(self, settings: ModelParameters, input_size: Sequence[int], pretrained: bool) -> None:
        super().__init__()
        self.body = Backbone(settings, input_size, pretrained, _STAGES, blocks=_BLOCKS)
        self.width = sum(self.body.channels) * (2 if self.body.has_class_token else 1)

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.maps_and_features(image)[1]

    def maps_and_features(self, image: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The one feature is a vector, which begins with the mean of each map, in order."""
        maps, tokens = self.body.maps_and_tokens(image)
        return maps, [torch.cat([level.mean((2, 3)) for level in maps] + tokens, dim=1)]


class Head(nn.Module):
    """One logit for each label. Standardising the features lets one learning rate suit every backbone."""

    def __init__(self, width: int, labels: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(width))
        self.scale = nn.Buffer(torch.ones(width))
        self.typical_size = (_REFERENCE_WIDTH / width) ** 0.5  # of a standardised feature
        self.linear = nn.Linear(width, labels)
        nn.init.normal_(self.linear.weight, std=0.1 / width**0.5)
        nn.init.zeros_(self.linear.bias)

    def forward(self, vector: Tensor, maps: Sequence[Tensor] = ()) -> dict[str, Tensor]:
        logits = self.linear((vector - self.centre) * self.scale)
        return {"logits": logits, "saliency_map": self._map_saliency(maps)} if maps else {"logits": logits}

    @torch.no_grad()
    def standardise(self, moments: Tensor, channel_gain: float | None, keep_logits: bool) -> None:
        """From each channel's count, sum and sum of squares. Without `channel_gain`, one factor scales them all."""
        _, mean, squares = moments / moments[0]
        deviation = (squares - mean**2).clamp(min=0).sqrt()
        divisor = _channel_divisor(deviation) / channel_gain if channel_gain else _common_divisor(deviation)
        centre, scale = mean.to(self.centre), (self.typical_size / divisor.clamp(1e-6)).to(self.scale)
        if keep_logits:
            self.linear.bias.copy_(self(centre)["logits"])
            self.linear.weight.mul_(self.scale / scale)
        self.centre.copy_(centre)
        self.scale.copy_(scale)

    def _map_saliency(self, maps: Sequence[Tensor]) -> Tensor:
        """Each position's part in each logit. The head is linear, so this is exact for the pooled maps."""
        weights, start, shares = self.linear.weight * self.scale, 0, []
        for level in maps:
            channels = int(level.shape[1])
            share = (level.permute(0, 2, 3, 1) @ weights[:, start : start + channels].T).permute(0, 3, 1, 2)
            shares.append(resize_maps(share, maps[0].shape[2:]))
            start += channels
        return torch.stack(shares).sum(0)


class PoolsMaps(Protocol):
    def maps_and_features(self, image: Tensor) -> tuple[list[Tensor], list[Tensor]]: ...


class ClassifierGraph(nn.Module):
    def __init__(self, backbone: PoolsMaps, head: nn.Module, logit_labels: Array, with_features: bool) -> None:
        super().__init__()
        self.backbone = backbone
        self.decode = head  # by this name it stays in floating point, where it costs next to nothing
        self.logit_labels, self.with_features = logit_labels.tolist(), with_features

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        maps, features = self.backbone.maps_and_features(image)
        outputs = self.decode(*features, maps=maps if self.with_features else ())
        if self.logit_labels != sorted(self.logit_labels):
            outputs = {name: value[:, self.logit_labels] for name, value in outputs.items()}
        return outputs | {"feature_vector": features[0]} if self.with_features else outputs


class FeatureMemory(nn.Module):
    """Feature vectors of each class, kept with the weights, so that classes can be added without the old images.

    They are the latest that training saw: 16-bit floats held as bytes, which weight averaging leaves alone.
    """

    def __init__(self, labels: int, width: int) -> None:
        super().__init__()
        each = min(max(_MOST_VECTORS // labels, _FEWEST_EACH), _MOST_EACH)
        self.packed = nn.Buffer(torch.zeros(labels, each, 2 * width, dtype=torch.uint8))

    @property
    def vectors(self) -> Tensor:
        return self.packed.view(torch.float16)

    def add(self, vectors: Tensor, present: Tensor) -> None:
        """Put each label's new vectors first. A label without any so far repeats them until it is full."""
        labels = present.any(0).nonzero()[:, 0]  # the one place where the CPU waits for a GPU
        marked, earlier = present[:, labels].T, self.packed.index_select(0, labels)
        new = vectors.detach().clamp(-6e4, 6e4).half().contiguous().view(torch.uint8)
        counts, places = marked.sum(1, keepdim=True), torch.arange(self.packed.shape[1], device=labels.device)
        rows = marked.byte().argsort(dim=1, descending=True, stable=True).gather(1, places % counts)
        starts = len(new) + len(places) * torch.arange(len(labels), device=labels.device)[:, None]
        is_new = (places < counts) | (earlier[:, 0].amax(1, keepdim=True) == 0)
        # Choosing among row numbers is far cheaper than choosing among their bytes.
        sources = torch.where(is_new, rows, starts + places - counts).flatten()
        chosen = torch.cat([new, earlier.flatten(0, 1)]).index_select(0, sources)
        self.packed.index_copy_(0, labels, chosen.view_as(earlier))

    def draw(self, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Random vectors of these labels, and the label of each."""
        chosen = labels[torch.randint(len(labels), (count,), device=labels.device)]
        return self.vectors[chosen, torch.randint(self.packed.shape[1], (count,), device=labels.device)].float(), chosen

    def is_complete(self, labels: Sequence[int]) -> bool:
        """Whether it holds all examples of these labels. If so, some of its vectors repeat."""
        return all(len(rows.unique(dim=0)) < len(rows) for rows in self.packed[list(labels)])

    def resize(self, packed: Tensor) -> Tensor:
        """Another memory's content, with as many vectors for each label as this one has."""
        return packed[:, torch.arange(self.packed.shape[1]) % packed.shape[1]]


def _common_divisor(deviation: Tensor) -> Tensor:
    return deviation.square().mean().sqrt().expand_as(deviation)


def _channel_divisor(deviation: Tensor) -> Tensor:
    return deviation.clamp(min=_SMALLEST_DEVIATION * float(deviation.mean()))


def channel_scaling_wins(train: Tensor, train_truth: Tensor, val: Tensor, val_truth: Tensor) -> bool:
    """Whether ridge regression has a clearly lower Brier score with a scale for each channel than with a common one.

    Scaling each channel amplifies early layers, which see colour, texture and background. That gains where new images
    resemble those of training, and loses where they show other scenes. Only validation can tell which holds.

    The features are images x channels, and the truth is images x labels.
    """
    if len(train) < 2 or len(val) < _FEWEST_VALIDATION_IMAGES:
        return False
    centre, deviation, prior = train.mean(0), train.std(0), train_truth.mean(0)
    errors = []
    for divisor in (_common_divisor(deviation), _channel_divisor(deviation)):
        to_unit_length = 1 / (divisor.clamp(1e-6) * len(divisor) ** 0.5)
        known, new = (train - centre) * to_unit_length, (val - centre) * to_unit_length
        # The dual form is the cheaper one, since there are fewer images than channels.
        weights = torch.linalg.solve(known @ known.T + _RIDGE * torch.eye(len(known)), train_truth - prior)
        predicted = new @ known.T @ weights + prior
        errors.append((predicted.clamp(0, 1) - val_truth).square().sum(1))
    gains = errors[0] - errors[1]
    return bool(gains.mean() > _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5)
