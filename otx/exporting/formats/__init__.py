"""The export formats. Nothing here imports torch, or a format's library before it is used."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError, choices_hint
from otx.exporting.formats.base import ExportFormat
from otx.exporting.formats.onnx import ONNX
from otx.exporting.formats.openvino import OPENVINO
from otx.runtime.engines import ExportedModel, read_archive, read_beside

FORMATS: tuple[ExportFormat, ...] = (OPENVINO, ONNX)
GRAPH_SUFFIXES = tuple(each.engine.suffixes[0] for each in FORMATS)  # of the files that open a graph
FILE_SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.engine.suffixes)


def find_format(name: str, *, by_runtime: bool = False) -> ExportFormat:
    known = {each.runtime if by_runtime else each.name: each for each in FORMATS}
    if name.lower() not in known:
        kind = "runtime" if by_runtime else "export type"
        raise InputError(f"There is no {kind} '{name}'. {choices_hint(name, known)}")
    return known[name.lower()]


def format_of(model: ExportedModel) -> ExportFormat:
    return next(each for each in FORMATS if isinstance(model, each.engine))


def load_export(path: Path, template: ModelTemplate | None = None) -> ExportedModel:
    """Open a deployment package, or any file of an export, whose other files lie beside it."""
    for each in FORMATS:
        if path.suffix.lower() in each.engine.suffixes:
            return each.engine.read(path.name, partial(read_beside, path), path, lambda own: own.open(path, template))
    return open_files(read_archive(path, FILE_SUFFIXES), path, template)


def open_files(files: Mapping[str, bytes], source: object, template: ModelTemplate | None = None) -> ExportedModel:
    """Open an export that is held in memory, by file name."""

    def read(name: str) -> bytes:
        if name not in files:
            raise InputError(f"{source}: has no '{name}'. Keep all the data that the export set.")
        return files[name]

    for each in FORMATS:
        if first := next((name for name in files if name.endswith(each.engine.suffixes[0])), None):
            return each.engine.read(first, read, source, lambda own: own.open(source, template))
    usual = " nor ".join(f"'{each.engine.file_names()[0]}'" for each in FORMATS)
    raise InputError(f"{source}: holds neither {usual}. Give a model that `export` filled.")
