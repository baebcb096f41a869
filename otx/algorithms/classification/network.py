"""A linear head on pooled features from several depths of a backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.common.backbones import Backbone
from otx.algorithms.parameters import ModelParameters

# The last layer is specialised to its pretraining; earlier ones add the texture and shape that new classes may need.
_BLOCKS = (-7, -5, -3, -1)
_STAGES = (-2, -1)
_REFERENCE_WIDTH = 256
_MOST_VECTORS, _FEWEST_EACH, _MOST_EACH = 4096, 4, 128


class PooledBackbone(nn.Module):
    def __init__(
        self, settings: ModelParameters, input_size: Sequence[int], pretrained: bool, patch_dropout: float = 0
    ) -> None:
        super().__init__()
        self.patch_dropout = patch_dropout
        self.body = Backbone(settings, input_size, pretrained, _STAGES, blocks=_BLOCKS)
        self.width = sum(self.body.channels) * (2 if self.body.has_class_token else 1)

    def forward(self, image: Tensor) -> list[Tensor]:
        return [self.maps_and_vector(image)[1]]

    def maps_and_vector(self, image: Tensor) -> tuple[list[Tensor], Tensor]:
        """The vector begins with the mean of each map, in order."""
        drops = self.training and self.patch_dropout
        maps, tokens = self.body.sample_tokens(image, self.patch_dropout) if drops else self.body.maps_and_tokens(image)
        return maps, torch.cat([level.mean((2, 3)) for level in maps] + tokens, dim=1)


class Head(nn.Module):
    """One logit for each label. Standardising the features lets one learning rate suit every backbone."""

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int, labels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.typical_size = (_REFERENCE_WIDTH / width) ** 0.5  # of a standardised feature
        self.linear = nn.Linear(width, labels)
        nn.init.normal_(self.linear.weight, std=0.1 / width**0.5)
        nn.init.zeros_(self.linear.bias)

    def forward(self, vector: Tensor, maps: Sequence[Tensor] = ()) -> dict[str, Tensor]:
        logits = self.linear((vector - self.centre) * self.scale)
        return {"logits": logits, "saliency_map": self._shares(maps)} if maps else {"logits": logits}

    @torch.no_grad()
    def standardise(self, centre: Tensor, scale: Tensor, keep_logits: bool) -> None:
        centre, scale = centre.to(self.centre), scale.to(self.scale)
        if keep_logits:
            self.linear.bias.copy_(self(centre)["logits"])
            self.linear.weight.mul_(self.scale / scale)
        self.centre.copy_(centre)
        self.scale.copy_(scale)

    def _shares(self, maps: Sequence[Tensor]) -> Tensor:
        """Each position's part in each logit. The head is linear, so this is exact for the pooled maps."""
        weights, start, shares = self.linear.weight * self.scale, 0, []
        size = [int(side) for side in maps[0].shape[2:]]
        for level in maps:
            channels = int(level.shape[1])
            share = (level.permute(0, 2, 3, 1) @ weights[:, start : start + channels].T).permute(0, 3, 1, 2)
            shares.append(functional.interpolate(share, size, mode="bilinear"))
            start += channels
        return torch.stack(shares).sum(0)


class ClassifierGraph(nn.Module):
    def __init__(self, backbone: PooledBackbone, head: Head, logit_labels: list[int], with_features: bool) -> None:
        super().__init__()
        self.backbone = backbone
        self.decode = head  # by this name it stays in floating point, where it costs next to nothing
        self.logit_labels, self.with_features = logit_labels, with_features

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        maps, vector = self.backbone.maps_and_vector(image)
        outputs = self.decode(vector, maps if self.with_features else ())
        if self.logit_labels != sorted(self.logit_labels):
            outputs = {name: value[:, self.logit_labels] for name, value in outputs.items()}
        return outputs | {"feature_vector": vector} if self.with_features else outputs


class FeatureMemory(nn.Module):
    """Feature vectors of each class, kept with the weights, so that classes can be added without the old images.

    They are the latest that training saw: 16-bit floats held as bytes, which weight averaging leaves alone.
    """

    packed: Tensor

    def __init__(self, labels: int, width: int) -> None:
        super().__init__()
        each = min(max(_MOST_VECTORS // labels, _FEWEST_EACH), _MOST_EACH)
        self.register_buffer("packed", torch.zeros(labels, each, 2 * width, dtype=torch.uint8))

    @property
    def vectors(self) -> Tensor:
        return self.packed.view(torch.float16)

    def add(self, vectors: Tensor, present: Tensor) -> None:
        """Put each label's new vectors first. A label without any so far repeats them until it is full."""
        labels = present.any(0).nonzero()[:, 0]  # the one place where the CPU waits for a GPU
        marked, earlier = present[:, labels].T, self.packed[labels]
        new = vectors.detach().clamp(-6e4, 6e4).half().contiguous().view(torch.uint8)
        counts, places = marked.sum(1, keepdim=True), torch.arange(self.packed.shape[1], device=labels.device)
        rows = marked.byte().argsort(dim=1, descending=True, stable=True).gather(1, places % counts)
        shifted = earlier[torch.arange(len(labels), device=labels.device)[:, None], (places - counts).clamp(min=0)]
        is_new = (places < counts) | (earlier.flatten(1).amax(1, keepdim=True) == 0)
        self.packed[labels] = torch.where(is_new[..., None], new[rows], shifted)

    def drawn(self, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Random vectors of these labels, and the label of each."""
        chosen = labels[torch.randint(len(labels), (count,), device=labels.device)]
        return self.vectors[chosen, torch.randint(self.packed.shape[1], (count,), device=labels.device)].float(), chosen

    def is_complete(self, labels: Sequence[int]) -> bool:
        """Whether it holds all examples of these labels. If so, some of its vectors repeat."""
        return all(len(rows.unique(dim=0)) < len(rows) for rows in self.packed[list(labels)])

    def resized(self, packed: Tensor) -> Tensor:
        """Another memory's content, with as many vectors for each label as this one has."""
        return packed[:, torch.arange(self.packed.shape[1]) % packed.shape[1]]
