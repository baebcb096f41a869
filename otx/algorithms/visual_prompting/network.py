"""SAM 2 cut into an encoder and a decoder, with the inputs and outputs that Model API expects."""

from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.common.pretrained import WEIGHTS_FILE
from otx.algorithms.common.transformers_library import checkpoint_file, harmless, library, quiet, read_json
from otx.api.errors import InputError
from otx.training.hardware import full_precision

EMBEDDINGS = ("image_embeddings", "fine_features", "middle_features")  # at strides 16, 4 and 8
_SECTIONS = ("vision_config", "prompt_encoder_config", "mask_decoder_config")


class Encoder(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, sam: Any) -> None:
        super().__init__()
        self.hiera, self.neck = sam.vision_encoder.backbone, sam.vision_encoder.neck
        self.no_memory = sam.no_memory_embedding
        # These two belong to the decoder, but depend on the image alone, and shrink what has to be cached.
        self.fine, self.middle = sam.mask_decoder.conv_s0, sam.mask_decoder.conv_s1
        del sam.mask_decoder.conv_s0, sam.mask_decoder.conv_s1
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1))
        self.requires_grad_(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        stages = self.hiera((image - self.mean) / self.deviation).intermediate_hidden_states
        *_, coarse, middle, fine = self.neck(stages)[0]
        return [coarse + self.no_memory.view(1, -1, 1, 1), self.fine(fine), self.middle(middle)]


class Decoder(nn.Module):
    positions: Tensor

    def __init__(self, sam: Any) -> None:
        super().__init__()
        self.prompt_encoder, self.mask_decoder = sam.prompt_encoder.requires_grad_(False), sam.mask_decoder
        self.mask_decoder.pred_obj_score_head.requires_grad_(False)  # it serves tracking in video
        self.register_buffer("positions", sam.get_image_wide_positional_embeddings().detach())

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


def checkpoint_config(name: str) -> dict[str, Any]:
    """The parts of a checkpoint's configuration that serve still images."""
    stated = read_json(checkpoint_file(name, "config.json"))
    if stated.get("model_type") not in ("sam2", "sam2_video"):
        raise InputError(
            f"model.backbone: '{name}' is a {stated.get('model_type')} checkpoint. "
            "Name one of SAM 2, such as facebook/sam2.1-hiera-tiny."
        )
    return {section: harmless(stated.get(section, {})) for section in _SECTIONS}


def build_sam(config: dict[str, Any], side: int, checkpoint: str | None) -> Any:
    """For inputs of this side. Without a checkpoint, the weights are random."""
    transformers, sections = library(), {name: harmless(config[name]) for name in _SECTIONS}
    sections["prompt_encoder_config"]["image_size"] = side
    if sections["vision_config"].get("backbone_config", {}).get("model_type") not in (None, "sam2_hiera_det_model"):
        raise InputError("The model's configuration names an encoder that is not SAM 2's. Use an intact copy.")
    folder = checkpoint and checkpoint_file(checkpoint, WEIGHTS_FILE).parent
    try:
        with quiet():
            if folder is None:
                return transformers.Sam2Model(transformers.Sam2Config(**sections))
            sam, notes = transformers.Sam2Model.from_pretrained(
                folder, config=transformers.Sam2Config(**sections), dtype="float32", output_loading_info=True
            )
    except Exception as error:  # a damaged file or configuration can raise anything
        raise InputError(f"{folder or 'The model'}: cannot be read as SAM 2 ({error}). Use an intact copy.") from error
    if missing := sorted(notes["missing_keys"]):
        raise InputError(f"{folder}: has no '{missing[0]}', so it is not a whole SAM 2. Use an intact copy.")
    return sam
