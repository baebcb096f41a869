"""SAM 2 from a transformers checkpoint, or from the configuration that a model file keeps."""

from typing import Any

from otx.algorithms.common.pretrained import WEIGHTS_FILE
from otx.algorithms.common.transformers_library import checkpoint_file, harmless, library, quiet, read_json
from otx.api.errors import InputError

_SECTIONS = ("vision_config", "prompt_encoder_config", "mask_decoder_config")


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
