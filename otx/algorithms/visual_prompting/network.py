"""SAM 2 cut into an encoder and a decoder, with the inputs and outputs that Model API expects."""

from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.common import pretrained
from otx.algorithms.common.backbones import resize_maps
from otx.api.errors import InputError
from otx.training.hardware import full_precision
from otx.training.ranks import Ranks

EMBEDDINGS = ("image_embeddings", "fine_features", "middle_features")  # at strides 16, 4 and 8
_SECTIONS = ("vision_config", "prompt_encoder_config", "mask_decoder_config")
_SHRINKAGE = 20.0  # times the mean variance: one image says little about a covariance
_WEIGHTS = (1.0, 0.4, 0.4)  # the coarse map knows what a thing is, and the finer ones where it ends


class Encoder(nn.Module):
    def __init__(self, sam: Any) -> None:
        super().__init__()
        self.hiera, self.neck = sam.vision_encoder.backbone, sam.vision_encoder.neck
        self.no_memory = sam.no_memory_embedding
        # These two belong to the decoder, but depend on the image alone, and shrink what has to be cached.
        self.fine, self.middle = sam.mask_decoder.conv_s0, sam.mask_decoder.conv_s1
        del sam.mask_decoder.conv_s0, sam.mask_decoder.conv_s1
        self.mean = nn.Buffer(255 * torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1))
        self.deviation = nn.Buffer(255 * torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1))
        self.requires_grad_(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        stages = self.hiera((image - self.mean) / self.deviation).intermediate_hidden_states
        *_, coarse, middle, fine = self.neck(stages)[0]
        return [coarse + self.no_memory.view(1, -1, 1, 1), self.fine(fine), self.middle(middle)]


class Decoder(nn.Module):
    def __init__(self, sam: Any) -> None:
        super().__init__()
        self.prompt_encoder, self.mask_decoder = sam.prompt_encoder.requires_grad_(False), sam.mask_decoder
        self.mask_decoder.pred_obj_score_head.requires_grad_(False)  # it serves tracking in video
        self.positions = nn.Buffer(sam.get_image_wide_positional_embeddings().detach())

    def forward(
        self, embeddings: list[Tensor], points: Tensor, roles: Tensor, earlier: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """For batch x prompts x points: the logits of three readings of each prompt, and their predicted IoU."""
        with full_precision(points.device):
            sparse, dense = self.prompt_encoder(points, roles.long(), None, None)
        if earlier is not None:  # a mask to refine, and whether there is one
            mask = functional.interpolate(earlier[0], self.prompt_encoder.mask_input_size, mode="bilinear")
            dense = dense + earlier[1].view(-1, 1, 1, 1) * (self.prompt_encoder.mask_embed(mask) - dense)
        masks, quality, *_ = self.mask_decoder(
            image_embeddings=embeddings[0].contiguous(),
            image_positional_embeddings=self.positions.expand_as(embeddings[0]),
            sparse_prompt_embeddings=sparse,
            dense_prompt_embeddings=dense,
            multimask_output=True,
            high_resolution_features=[level.contiguous() for level in embeddings[1:]],
        )
        return masks, quality


class EncoderGraph(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        return dict(zip(EMBEDDINGS, self.encoder(image), strict=True))


class DecoderGraph(nn.Module):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decode = decoder  # by this name it stays in floating point: it is small, and coordinates need precision

    def forward(
        self,
        image_embeddings: Tensor,
        fine_features: Tensor,
        middle_features: Tensor,
        point_coords: Tensor,
        point_labels: Tensor,
        mask_input: Tensor,
        has_mask_input: Tensor,
        orig_size: Tensor,
    ) -> dict[str, Tensor]:
        embeddings, earlier = [image_embeddings, fine_features, middle_features], (mask_input, has_mask_input)
        masks, quality = self.decode(embeddings, point_coords[:, None], point_labels[:, None], earlier)
        masks, quality = (value[:, 0, [0, 0, 1, 2]] for value in (masks, quality))  # Model API skips the first
        height: Any = orig_size[0, 0]  # tensors, so that an export takes any size
        width: Any = orig_size[0, 1]
        longer = height.maximum(width)
        square = functional.interpolate(masks, (longer, longer), mode="bilinear")
        upscaled = square.narrow(2, 0, height).narrow(3, 0, width)  # before 2.13, torch cannot trace such a slice
        return {"upscaled_masks": upscaled, "iou_predictions": quality, "low_res_masks": masks}


def read_sam_config(name: str) -> dict[str, Any]:
    """The parts of a checkpoint's configuration that serve still images."""
    stated = pretrained.read_json(pretrained.checkpoint_file(name, "config.json"))
    if stated.get("model_type") not in ("sam2", "sam2_video"):
        raise InputError(
            f"model.backbone: '{name}' is a {stated.get('model_type')} checkpoint. "
            "Name one of SAM 2, such as facebook/sam2.1-hiera-tiny."
        )
    return {section: pretrained.sanitize_config(stated.get(section, {})) for section in _SECTIONS}


def build_sam(config: dict[str, Any], side: int, checkpoint: str | None) -> Any:
    """For inputs of this side. Without a checkpoint, the weights are random."""
    transformers = pretrained.import_transformers()
    sections = {name: pretrained.sanitize_config(config[name]) for name in _SECTIONS}
    sections["prompt_encoder_config"]["image_size"] = side
    if sections["vision_config"].get("backbone_config", {}).get("model_type") not in (None, "sam2_hiera_det_model"):
        raise InputError("The model's configuration names an encoder that is not SAM 2's. Use an intact copy.")
    folder = checkpoint and pretrained.checkpoint_file(checkpoint, pretrained.WEIGHTS_FILE).parent
    try:
        with pretrained.silence_transformers():
            stated, model = transformers.Sam2Config(**sections), transformers.Sam2Model
            if folder is None:
                return model(stated)
            sam, notes = model.from_pretrained(folder, config=stated, dtype="float32", output_loading_info=True)
    except Exception as error:  # a damaged file or configuration can raise anything
        raise InputError(f"{folder or 'The model'}: cannot be read as SAM 2 ({error}). Use an intact copy.") from error
    if missing := sorted(notes["missing_keys"]):
        raise InputError(f"{folder}: has no '{missing[0]}', so it is not a whole SAM 2. Use an intact copy.")
    return sam


class References(nn.Module):
    """For zero-shot prompting: how like the reference masks each place of an image is.

    Each label has a linear discriminant that is 1 at its masks' mean features, and 0 at the mean of whole images.
    It is fitted against whole images, not against what is unmarked, so marking one of many like objects is enough.
    """

    def __init__(self, labels: int, channels: int) -> None:
        super().__init__()
        self.directions = nn.Buffer(torch.zeros(labels, channels))
        self.offsets = nn.Buffer(torch.zeros(labels))
        self._moments = torch.zeros(channels + 1, channels + 1, dtype=torch.float64)
        self._marked = torch.zeros(labels, channels + 1, dtype=torch.float64)

    def forward(self, embeddings: list[Tensor]) -> Tensor:
        likeness = functional.conv2d(_join_maps(embeddings), self.directions[..., None, None], self.offsets)
        return functional.avg_pool2d(likeness, 3, 1, 1, count_include_pad=False)

    def add(self, embeddings: list[Tensor], masks: Tensor, labels: Tensor, filled: Tensor) -> None:
        """One image, whose masks and `filled` (all but the padding) cover its finest map from 0 to 1."""
        vectors = functional.pad(_join_maps(embeddings)[0].flatten(1).T, (0, 1), value=1.0)
        inside = vectors[filled.flatten() > 0.5]
        self._moments += (inside.T @ inside).cpu() / len(inside)
        means = masks.flatten(1) @ vectors
        self._marked.index_add_(0, labels.cpu(), (means / means[:, -1:].clamp(min=1e-6)).double().cpu())

    def fit(self, ranks: Ranks) -> None:
        moments, marked = ranks.all_reduce_sum(self._moments), ranks.all_reduce_sum(self._marked)
        moments = moments / moments[-1, -1]
        mean = moments[-1, :-1]
        covariance = moments[:-1, :-1] - mean[:, None] * mean
        covariance += (_SHRINKAGE * covariance.diagonal().mean() + 1e-12) * torch.eye(len(mean))
        apart = marked[:, :-1] / marked[:, -1:].clamp(min=1e-6) - mean
        directions = torch.linalg.solve(covariance, apart.T).T
        directions /= (directions * apart).sum(dim=1, keepdim=True).clamp(min=1e-12)
        known = marked[:, -1] > 0  # a label without a new reference keeps the one that it had
        self.directions[known] = directions[known].to(self.directions)
        self.offsets[known] = -(directions @ mean)[known].to(self.offsets)


class FinderGraph(nn.Module):
    def __init__(self, references: References) -> None:
        super().__init__()
        self.decode = references

    def forward(self, image_embeddings: Tensor, fine_features: Tensor, middle_features: Tensor) -> dict[str, Tensor]:
        return {"likeness": self.decode([image_embeddings, fine_features, middle_features])}


def _join_maps(embeddings: list[Tensor]) -> Tensor:
    """All three maps, whatever their lengths, on the finest grid."""
    units = [level * (level.square().sum(dim=1, keepdim=True) + 1e-12).rsqrt() for level in embeddings]
    weighted = [weight * level for weight, level in zip(_WEIGHTS, units, strict=True)]
    return torch.cat([resize_maps(level, embeddings[1].shape[2:]) for level in weighted], dim=1)
