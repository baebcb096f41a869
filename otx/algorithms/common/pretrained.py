"""Finding pretrained weights, on disk first, so that a machine without a network never waits for one."""

import logging
import zipfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm
from safetensors.torch import load_file
from torch import Tensor

from otx.api.errors import InputError
from otx.training.checkpoints import check_archive

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"


class _HiddenBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def pretrained_file(repository: str, filename: str = WEIGHTS_FILE) -> Path:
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
