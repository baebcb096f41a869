"""The model of a deployment package: in its archive, or unpacked beside a copy of this runtime."""

import math
import zipfile
import zlib
from collections.abc import Collection
from functools import partial
from pathlib import Path, PurePosixPath

from otx.api.entities.model_template import parse_model_template
from otx.api.errors import InputError
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.api.utils.importing import get_impl_class
from otx.runtime.engines import ExportedModel, read_beside
from otx.runtime.model_metadata import ModelMetadata, ModelSpec, pipeline_class

MODEL_FOLDER = "model"
MOST_UNPACKED_BYTES = 2 << 30  # every export passes through ONNX, which holds no more
_MOST_RATIO, _ANY_RATIO_BYTES = 20, 100 << 20  # weights hardly compress, but a small file of text or zeros may


def read_archive(path: Path, suffixes: Collection[str]) -> dict[str, bytes]:
    """The model's files that have these suffixes, by name. The archive's code is never read."""
    files = {}
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name: member for member in archive.infolist() if (name := _graph_file_name(member, suffixes))}
            if fault := unpacking_fault(members.values(), path.stat().st_size, MOST_UNPACKED_BYTES):
                raise InputError(f"{path}: {fault}. If you trust it, unpack it and give its folder.")
            for name, member in members.items():
                with archive.open(member) as file:
                    files[name] = file.read(member.file_size)  # without a size, it unpacks past a header that lies
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise InputError(f"{path}: is not a zip archive, or is damaged. Run `otx deploy` again.") from error
    if not files:
        raise InputError(
            f"{path}: holds no {MODEL_FOLDER}/model.xml or other graph. Give the archive that `otx deploy` wrote."
        )
    return files


def unpacking_fault(members: Collection[zipfile.ZipInfo], archive_bytes: int, most_bytes: float = math.inf) -> str:
    """Why these members of a model's zip archive must not be read, going by their headers. Empty if they may be."""
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        return "is compressed by a method other than deflate, whose unpacked size cannot be limited"
    size = sum(member.file_size for member in members)
    limit = min(most_bytes, max(_ANY_RATIO_BYTES, _MOST_RATIO * archive_bytes))
    if size > limit:
        needed, allowed = size / 2**20, limit / 2**20
        return f"would unpack to {needed:,.0f} MiB, and the limit for a file of its size is {allowed:,.0f} MiB"
    return ""


def load_unpacked(folder: Path, template_path: Path) -> ExportedModel:
    """The pipeline's stored fields are all that inference needs, so the family's parameters stay behind."""
    template = parse_model_template(template_path)
    engine: type[ExportedModel] = get_impl_class(str(template.entrypoints.openvino))  # a package needs no task
    first = min(folder.glob(f"[!.]*{engine.suffixes[0]}"), default=None)
    if first is None:
        raise InputError(
            f"{folder}: holds no {engine.suffixes[0]} model. Unpack the whole archive, and keep its folders together."
        )

    def describe(metadata: ModelMetadata) -> ModelSpec:
        if metadata.template_id != template.model_template_id:
            raise InputError(
                f"{first}: is a {metadata.template_id} model, but this package runs {template.model_template_id}. "
                "Use the package that was made for it."
            )
        schema = LabelSchemaMapper.backward(metadata.label_schema)
        return ModelSpec(metadata, template, None, schema, pipeline_class(template)(**metadata.pipeline))

    return engine.read(first.name, partial(read_beside, first), first, describe)


def _graph_file_name(member: zipfile.ZipInfo, suffixes: Collection[str]) -> str | None:
    place = PurePosixPath(member.filename.replace("\\", "/"))
    suffix = place.suffix.lower()
    is_graph = place.parent.name.lower() == MODEL_FOLDER and suffix in suffixes and place.name[0] != "."
    return place.stem + suffix if is_graph else None
