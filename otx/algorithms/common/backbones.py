"""Any timm model, or DINOv2, as a feature extractor that every family can use."""

import importlib
import inspect
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import timm
import torch
from timm.models import VisionTransformer, group_parameters
from torch import Tensor, nn

from otx.algorithms.common.pretrained import fetch_pretrained, read_weights
from otx.algorithms.parameters import ModelParameters
from otx.api.errors import InputError, nearest_hint
from otx.training.features import FrozenBlocks, OutputCache

# timm runs DINOv2 without the cost of importing transformers; the weights come from Meta's own repositories.
DINOV2 = {f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
_DINOV2_RENAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer.": "blocks.",
    "attention.output.dense": "attn.proj",
    "attention.attention.query": "attn.qkv",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm.": "norm.",
}


class ClipBackbone(nn.Module):
    """Takes batch x 3 x T x H x W. Gives maps of batch x T' x C x h x w, and then the motion, where it measures any."""

    channels: list[int]
    motion_steps = 0


class Backbone(nn.Module):
    """Takes RGB from 0 to 255 and gives feature maps, channels first, from fine to coarse.

    `levels` picks the maps by position: the stages of a convolutional network, or the blocks of a plain
    transformer, whose maps all have one stride; `blocks` picks them for the latter alone. Layers behind the last
    of them are removed.
    """

    mean: Tensor
    deviation: Tensor
    cache: OutputCache | None = None

    def __init__(
        self,
        settings: ModelParameters,
        input_size: Sequence[int],
        pretrained: bool,
        levels: Sequence[int] = (-1,),
        blocks: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.network: Any = _create_network(settings, input_size)
        weights = _fetch_weights(self.network, settings) if pretrained and settings.pretrained else None
        config = self.network.pretrained_cfg
        self.register_buffer("mean", 255 * torch.tensor(config["mean"]).view(1, 3, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(config["std"]).view(1, 3, 1, 1))
        accepted = inspect.signature(self.network.forward_intermediates).parameters
        self.has_class_token = "return_prefix_tokens" in accepted and getattr(self.network, "num_prefix_tokens", 0) > 0
        self.keeps_statistics = settings.pretrained
        has_one_stride = len({level["reduction"] for level in self.network.feature_info}) == 1
        self.levels = self._prune(blocks if blocks and has_one_stride else levels)
        if weights is not None:
            _load_weights(self.network, *weights, settings.backbone)
        self._freeze_early_layers(settings.trainable_fraction)
        with torch.no_grad():
            maps = self.eval()(torch.zeros(1, 3, *input_size))
        self.channels = [int(level.shape[1]) for level in maps]
        self.strides = [round(input_size[0] / level.shape[2]) for level in maps]

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.maps_and_tokens(image)[0]

    def train(self, mode: bool = True) -> Self:
        """Pretrained BatchNorm statistics stay fixed: small batches would spoil them, and the head fitted on them."""
        super().train(mode)
        for module in self.modules():
            if self.keeps_statistics and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def maps_and_tokens(self, image: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The feature maps, and the class token of each where the network has one."""
        if self.cache and torch.is_grad_enabled():  # the weights are about to change
            self.cache = None
        found = self.cache.apply(self._compute, image) if self.cache else self._compute(image)
        return found[: len(self.levels)], found[len(self.levels) :]

    def _compute(self, image: Tensor) -> list[Tensor]:
        found = self.network.forward_intermediates((image - self.mean) / self.deviation, **self.options)
        if not self.has_class_token:
            return list(found)
        return [level for level, _ in found] + [tokens[:, 0] for _, tokens in found]

    def frozen_blocks(self) -> FrozenBlocks | None:
        if not isinstance(self.network, VisionTransformer):
            return None
        frozen = list(takewhile(_is_frozen, self.network.blocks))
        return FrozenBlocks(frozen, self.levels) if frozen else None

    @property
    def options(self) -> dict[str, Any]:
        """What timm is asked for."""
        tokens = {"return_prefix_tokens": True} if self.has_class_token else {}
        return {"indices": self.levels, "norm": True, "intermediates_only": True, **tokens}

    def _prune(self, levels: Sequence[int]) -> list[int]:
        count = len(self.network.feature_info)
        positions = sorted({level % count for level in levels if -count <= level < count})
        self.network.prune_intermediate_layers(positions, prune_norm=False, prune_head=True)
        return positions

    def _freeze_early_layers(self, trainable_fraction: float) -> None:
        grouped = group_parameters(self.network, self.network.group_matcher(coarse=False), return_values=True)
        layers = [weights for _, weights in sorted(grouped.items())]
        for weights in layers[: len(layers) - round(len(layers) * trainable_fraction)]:
            for weight in weights:
                weight.requires_grad_(False)


def resize_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear, to a size that stays a constant in a traced graph."""
    return nn.functional.interpolate(maps, [int(side) for side in size], mode="bilinear")


def _is_frozen(module: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in module.parameters())


def timm_name(backbone: str) -> str:
    return DINOV2.get(backbone, backbone.removeprefix("timm/"))


def name_problem(backbone: str) -> str:
    """Why timm does not know this network or its weights' tag. Empty if it does."""
    name = timm_name(backbone)
    # A registered name only: timm's `hf-hub:` and `local-dir:` forms would let a model file choose what is fetched.
    if ":" in name or not timm.is_model(name):
        hint = nearest_hint(name, [*timm.list_models(), *DINOV2])
        return " ".join(filter(None, [f"'{name}' is not a timm model.", hint, "`otx find --backbone` lists them."]))
    try:
        timm.get_pretrained_cfg(name)
    except RuntimeError:
        network = name.partition(".")[0]
        return f"timm has no weights called '{name}'. `otx find --backbone {network}` lists those that it has."
    return ""


def _create_network(settings: ModelParameters, input_size: Sequence[int]) -> Any:
    if problem := name_problem(settings.backbone):
        raise InputError(f"model.backbone: {problem}")
    name = timm_name(settings.backbone)
    try:
        try:
            network = timm.create_model(name, num_classes=0, img_size=tuple(input_size))
        except TypeError:  # only networks with a fixed grid of positions take a size
            network = timm.create_model(name, num_classes=0)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"model.backbone: '{name}' cannot be built for {tuple(input_size)}: {error}") from error
    if not hasattr(network, "forward_intermediates"):
        raise InputError(f"model.backbone: timm gives no feature maps for '{name}'. Choose another backbone.")
    return network


def _fetch_weights(network: Any, settings: ModelParameters) -> tuple[dict[str, Tensor], Path]:
    repository = settings.backbone if settings.backbone in DINOV2 else network.pretrained_cfg.get("hf_hub_id")
    if not (settings.pretrained_weights or repository):
        raise InputError(
            f"model.backbone: timm has no pretrained weights for '{settings.backbone}'. "
            "Give `--model.pretrained_weights FILE` or `--model.pretrained false`."
        )
    path = Path(settings.pretrained_weights) if settings.pretrained_weights else fetch_pretrained(repository)
    weights = read_weights(path)
    if "embeddings.cls_token" in weights:
        weights = _convert_from_transformers(weights)
    # Each timm family has its own way to fit stored weights, such as resampling position embeddings.
    fit = getattr(importlib.import_module(type(network).__module__), "checkpoint_filter_fn", None)
    try:
        return fit(weights, network) if fit else weights, path
    except (RuntimeError, KeyError) as error:
        raise InputError(f"{path}: these are not weights of '{settings.backbone}'. Name the matching file.") from error


def _load_weights(network: nn.Module, weights: dict[str, Tensor], path: Path, backbone: str) -> None:
    """After pruning, so that a file need not hold the layers that are not used."""
    try:
        missing = network.load_state_dict(weights, strict=False).missing_keys
    except RuntimeError as error:
        raise InputError(f"{path}: these are not weights of '{backbone}'. Name the matching file.") from error
    if missing:
        raise InputError(f"{path}: has no '{missing[0]}', which '{backbone}' needs. Name the matching file.")


def _convert_from_transformers(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    converted = {}
    for name, value in weights.items():
        if ".query." in name:
            value = torch.cat([weights[name.replace("query", part)] for part in ("query", "key", "value")])
        elif ".key." in name or ".value." in name or name.endswith("mask_token"):
            continue
        for old, new in _DINOV2_RENAMES.items():
            name = name.replace(old, new)
        converted[name] = value
    return converted
