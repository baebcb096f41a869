"""Labelled folders to checked items."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otx.data.adapter import load_dataset as load_dataset


def __getattr__(name: str) -> object:
    """Imported on first use, so that importing one module does not load every reader."""
    if name != "load_dataset":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    from otx.data.adapter import load_dataset

    return load_dataset
