"""Finding pretrained weights and transformers' checkpoints: on disk first, so that no offline machine waits."""

import json
import logging
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm
from safetensors.torch import load_file
from torch import Tensor

from otx.api.errors import InputError
from otx.api.utils.importing import import_extra
from otx.training.checkpoints import check_archive

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
# With these, transformers would import code or ask the Hub for something.
_UNSAFE_WORDS = ("auto_map", "implementation", "kernel_config", "pretrained", "quantization", "custom_pipelines")
_LEGACY_KEYS = ("backbone", "backbone_kwargs", "use_timm_backbone")


class _HiddenBar(tqdm):
    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def fetch_pretrained(repository: str, filename: str = WEIGHTS_FILE) -> Path:
    """A file of a Hugging Face repository or of a local folder."""
    if (local := Path(repository) / filename).is_file():
        return local
    try:
        if isinstance(cached := try_to_load_from_cache(repository, filename), str):
            return Path(cached)
        logger.info("Downloading %s of %s from the Hugging Face Hub.", filename, repository)
        return Path(hf_hub_download(repository, filename, tqdm_class=_HiddenBar))
    except Exception as error:  # the hub client raises the errors of whichever HTTP library it uses
        raise InputError(
            f"The pretrained weights '{repository}' are not on this machine and could not be downloaded "
            f"({type(error).__name__}). Copy {filename} from huggingface.co/{repository} and name it with "
            "`params --model.pretrained_weights FILE`, or start from random weights with "
            "`params --model.pretrained false`."
        ) from error


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors or PyTorch file. Runs no code from it."""
    if path.is_dir():
        path = path / WEIGHTS_FILE
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        if zipfile.is_zipfile(path):  # torch's older format is not one
            with path.open("rb") as file:
                check_archive(file, path)
        stored = torch.load(path, map_location="cpu", weights_only=True)
        return dict(stored.get("state_dict", stored))
    except InputError:
        raise
    except Exception as error:  # unpickling a foreign file can raise anything
        raise InputError(
            f"{path}: cannot be read as weights ({type(error).__name__}). "
            "Give a .safetensors file, or a PyTorch file that holds only tensors."
        ) from error


def import_transformers() -> ModuleType:
    import_extra("scipy", "transformers")  # the losses match with it
    return import_extra("transformers", "transformers")


def sanitize_config(section: object) -> Any:
    """A configuration without the keys that would make transformers run or fetch anything."""
    if not isinstance(section, dict):
        return section
    is_timm = section.get("model_type") == "timm_backbone"
    if section.get("model_type") == "timm_wrapper" or (is_timm and not _is_timm_name(section.get("backbone"))):
        raise InputError("its backbone is neither part of transformers nor a registered timm model.")
    return {
        key: sanitize_config(value)
        for key, value in section.items()
        if not (key.startswith("_") or any(word in key for word in _UNSAFE_WORDS))
        and (key not in _LEGACY_KEYS or (is_timm and key == "backbone"))
    }


def _is_timm_name(name: object) -> bool:
    return isinstance(name, str) and ":" not in name and timm.is_model(name)


def checkpoint_file(name: str, filename: str, others: Sequence[str] = ("config.json",), advice: str = "") -> Path:
    """`others` are the files that such a checkpoint needs beside its weights."""
    try:
        return fetch_pretrained(name, filename)
    except InputError as error:
        raise InputError(
            f"The checkpoint '{name}' has no {filename} on this machine, and it could not be downloaded. Copy "
            f"{', '.join(others)} and {WEIGHTS_FILE} into a folder, and name that with "
            f"`params --model.pretrained_weights FOLDER`.{advice}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: is not a JSON object. Use an intact copy.") from error


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Keep transformers from printing."""
    output = import_transformers().utils.logging
    shown, verbosity = output.is_progress_bar_enabled(), output.get_verbosity()
    output.disable_progress_bar()
    output.set_verbosity_error()
    try:
        yield
    finally:
        output.set_verbosity(verbosity)
        if shown:
            output.enable_progress_bar()
