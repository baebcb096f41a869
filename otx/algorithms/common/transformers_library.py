"""Using transformers, an extra, without its printing and without letting a configuration run or fetch anything."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm

from otx.algorithms.common.pretrained import WEIGHTS_FILE, pretrained_file
from otx.api.errors import InputError

# With these, transformers would import code or ask the Hub for something.
_UNSAFE_WORDS = ("auto_map", "implementation", "kernel_config", "pretrained", "quantization", "custom_pipelines")
_LEGACY_KEYS = ("backbone", "backbone_kwargs", "use_timm_backbone")


def library() -> Any:
    try:
        import scipy  # noqa: F401 - the losses match with it
        import transformers
    except ImportError as error:
        raise InputError(
            f"This template needs {error.name}, which is not installed. "
            'Run `pip install ".[transformers]"` in the folder with the source of otx.'
        ) from error
    return transformers


def harmless(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    is_timm = section.get("model_type") == "timm_backbone"
    if section.get("model_type") == "timm_wrapper" or (is_timm and not _is_timm_name(section.get("backbone"))):
        raise InputError("its backbone is neither part of transformers nor a registered timm model.")
    return {
        key: harmless(value)
        for key, value in section.items()
        if not (key.startswith("_") or any(word in key for word in _UNSAFE_WORDS))
        and (key not in _LEGACY_KEYS or (is_timm and key == "backbone"))
    }


def _is_timm_name(name: object) -> bool:
    return isinstance(name, str) and ":" not in name and timm.is_model(name)


def checkpoint_file(name: str, filename: str, others: Sequence[str] = ("config.json",), advice: str = "") -> Path:
    """`others` are the files that such a checkpoint needs beside its weights."""
    try:
        return pretrained_file(name, filename)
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
def quiet() -> Iterator[None]:
    output = library().utils.logging
    shown, verbosity = output.is_progress_bar_enabled(), output.get_verbosity()
    output.disable_progress_bar()
    output.set_verbosity_error()
    try:
        yield
    finally:
        output.set_verbosity(verbosity)
        if shown:
            output.enable_progress_bar()
