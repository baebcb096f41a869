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
