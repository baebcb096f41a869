"""The model of a deployment package: in its archive, or unpacked beside a copy of this runtime."""

import zipfile
import zlib
from functools import partial
from pathlib import Path, PurePosixPath

from otx.api.entities.model_template import ModelTemplate, parse_model_template
from otx.api.errors import InputError
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.runtime.card import OpenedCard, pipeline_class
from otx.runtime.exported import ExportedModel, OpenVINOModel, open_files, read_beside, read_networks

MODEL_FOLDER = "model"


def load_archive(path: Path, template: ModelTemplate | None = None) -> ExportedModel:
    """Only the graphs are read, and in memory. The archive's code is never run."""
    files = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                place = PurePosixPath(member.filename.replace("\\", "/").lower())
                if place.parent.name == MODEL_FOLDER and place.suffix in (".xml", ".bin") and place.name[0] != ".":
                    files[PurePosixPath(member.filename.replace("\\", "/")).stem + place.suffix] = archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path}: is not a zip archive, or is damaged. Run `otx deploy` again.") from error
    if not any(name.endswith(".xml") for name in files):
        raise InputError(f"{path}: holds no {MODEL_FOLDER}/model.xml. Give the openvino.zip that `otx deploy` wrote.")
    return open_files(files, path, template)


def load_unpacked(folder: Path, template_path: Path) -> OpenVINOModel:
    """The pipeline's stored fields are all that inference needs, so the family's parameters stay behind."""
    first = min(folder.glob("[!.]*.xml"), default=None)
    if first is None:
        raise InputError(f"{folder}: holds no model. Unpack the whole archive, and keep its folders together.")
    card, networks, size_bytes = read_networks(first.name, partial(read_beside, first), first)
    template = parse_model_template(template_path)
    if card.template_id != template.model_template_id:
        raise InputError(
            f"{first}: is a {card.template_id} model, but this package runs {template.model_template_id}. "
            "Use the package that was made for it."
        )
    schema, pipeline = LabelSchemaMapper.backward(card.label_schema), pipeline_class(template)(**card.pipeline)
    return OpenVINOModel(OpenedCard(card, template, None, schema, pipeline), networks, size_bytes)
