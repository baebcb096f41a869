"""Reading transformers checkpoints, and building networks from configurations that may come from anyone."""

import json
from functools import partial
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from otx.algorithms.common.pretrained import WEIGHTS_FILE
from otx.algorithms.common.transformers_library import checkpoint_file, harmless, library, quiet, read_json
from otx.api.errors import InputError

_FROM_SCRATCH = (
    " To start from random weights, give a type instead: `params --model.backbone d_fine --model.pretrained false`."
)
_checkpoint_file = partial(checkpoint_file, others=("config.json", "preprocessor_config.json"), advice=_FROM_SCRATCH)


def detector_types() -> list[str]:
    library()
    from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

    return list(MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES)


def checkpoint_config(name: str) -> dict[str, Any]:
    """The configuration of a checkpoint or the default one of a type, in today's layout."""
    stated = {"model_type": name} if name in detector_types() else read_json(_checkpoint_file(name, "config.json"))
    _check_type(stated, name)
    return json.loads(library().CONFIG_MAPPING[stated["model_type"]].from_dict(stated).to_json_string(use_diff=False))


def checkpoint_weights(name: str) -> dict[str, Tensor]:
    """Read by transformers, which knows how each layer was named in earlier releases."""
    folder = _checkpoint_file(name, WEIGHTS_FILE).parent
    try:
        with quiet():
            network, notes = library().AutoModelForObjectDetection.from_pretrained(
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
    _check_type(config, "The model's configuration")
    try:
        return library().AutoModelForObjectDetection.from_config(_parsed(config), trust_remote_code=False)
    except Exception as error:  # the checks of configurations share no base class
        raise InputError(f"transformers cannot build this detector: {error} Check model.config_overrides.") from error


def _parsed(config: dict[str, Any]) -> Any:
    return library().CONFIG_MAPPING[config["model_type"]].from_dict(harmless(config) | {"dtype": "float32"})


def _check_type(config: dict[str, Any], source: str) -> None:
    if config.get("model_type") not in detector_types():
        raise InputError(
            f"{source}: '{config.get('model_type')}' is not a detector of the installed transformers, which has "
            f"{', '.join(detector_types())}. Name a checkpoint of one of these, or upgrade transformers."
        )
