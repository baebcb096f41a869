"""The two files that training writes: `weights.pth`, a model alone, and `last.pth`, a run to resume."""

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from otx.api.errors import InputError, check_version
from otx.api.migrations import migrate_checkpoint_v1
from otx.runtime.engines import unpacking_fault
from otx.runtime.files import atomic_write
from otx.runtime.model_metadata import ModelMetadata

WEIGHTS, CHECKPOINT = "otx-weights", "otx-checkpoint"
FORMAT_VERSIONS = {WEIGHTS: 1, CHECKPOINT: 2}


@dataclass(frozen=True)
class StoredModel:
    metadata: ModelMetadata
    weights: Mapping[str, Tensor]

    def packed(self) -> dict[str, object]:
        return {"card": self.metadata.to_json(), "weights": dict(self.weights)}

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        _dump(WEIGHTS, self.packed(), buffer)
        return buffer.getvalue()

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            _dump(WEIGHTS, self.packed(), file)


def unpack_model(packed: Mapping[str, Any], source: object) -> StoredModel:
    weights = packed.get("weights")
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise InputError(f"{source}: holds no trained weights yet. Let training finish its first epoch.")
    return StoredModel(ModelMetadata.from_json(packed.get("card", ""), source), weights)


def load_model(content: Path | bytes, source: object) -> StoredModel:
    """The model of a weights file, or the best one of a checkpoint."""
    return unpack_model(_load(content, source), source)


def save_checkpoint(path: Path, best: StoredModel | None, run: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        _dump(CHECKPOINT, (best.packed() if best else {}) | {"run": run}, file)


def load_checkpoint(path: Path) -> tuple[StoredModel | None, dict[str, Any]]:
    """The best model so far, if there is one, and what the trainer needs to resume."""
    stored = _load(path, path)
    if stored["format"] != CHECKPOINT:
        raise InputError(f"{path}: holds a model, not a run. Resume from the run's folder, or use --load-weights.")
    best = unpack_model(stored, path) if "card" in stored else None
    return best, migrate_checkpoint_v1(stored["run"]) if stored["format_version"] == 1 else stored["run"]


def check_archive(file: IO[bytes], source: object) -> None:
    """A .pth is a zip archive. torch would unpack one of any size, and does not notice corrupt bytes."""
    damaged = "is damaged, cut short or not a model file"
    try:
        size = file.seek(0, io.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            fault = unpacking_fault(archive.infolist(), size)
            if not fault and archive.testzip() is not None:
                fault = damaged
    except Exception:  # a damaged archive fails in zlib, struct and codecs too
        fault = damaged
    if fault:
        raise InputError(f"{source}: {fault}. Use an intact copy.")


def _dump(kind: str, content: dict[str, object], file: IO[bytes]) -> None:
    torch.save({"format": kind, "format_version": FORMAT_VERSIONS[kind]} | content, file)


def _load(content: Path | bytes, source: object) -> dict[str, Any]:
    foreign = InputError(
        f"{source}: was not written by this otx, and nothing in it was run. Give the models/weights.pth of an "
        "`otx train` run; a backbone's own weights go in `params --model.pretrained_weights`."
    )
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        check_archive(file, source)
        file.seek(0)
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # unpickling a foreign file can raise anything
            raise foreign from error
    if not isinstance(stored, dict) or stored.get("format") not in (WEIGHTS, CHECKPOINT):
        raise foreign
    check_version(stored.get("format_version"), FORMAT_VERSIONS[stored["format"]], source)
    return stored
