"""The archive, in the layout of OTX 1.6: the model, a copy of the runtime, and programs in Python and C++."""

import importlib.metadata
import io
import json
import logging
import os
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import yaml

from otx.api import __version__
from otx.api.entities.model_template import FORMAT_VERSION as TEMPLATE_VERSION
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError, OTXError
from otx.api.templates import shipped_folder
from otx.exporting.deployment.documents import CPP_README, model_card, readme
from otx.exporting.deployment.sources import code_for, is_plugin, modules_loaded_by, requirements
from otx.exporting.end_to_end.checking import pack_end_to_end
from otx.exporting.formats import format_of
from otx.exporting.formats.base import Files, strip_paths
from otx.runtime.engines import MODEL_FOLDER, ExportedModel

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_CPP_FILES = ("CMakeLists.txt", "main.cpp", "image.h")
_TRIAL = """
import demo
model = demo.load()
items = model.pipeline.export_spec().example_inputs()[:1]
model.pipeline.record(items[0], model.pipeline.apply_threshold(model.pipeline.predict(items, model.graphs())[0]))
"""


def package(model: ExportedModel) -> bytes:
    """The archive of an export, with its parameters as they are now."""
    spec, export_format = strip_paths(model.spec), format_of(model)
    python = code_for(spec.template) | {
        "demo.py": Path(__file__).with_name("demo.py").read_bytes(),
        "serve.py": Path(__file__).with_name("serve.py").read_bytes(),
        "template.yaml": _template(spec.template, export_format.engine),
        "LICENSE": _licence(),
    }
    files, cpp_section = _cpp(model)
    files["MODEL_CARD.md"] = model_card(spec).encode(errors="replace")
    files |= {f"{MODEL_FOLDER}/{name}": content for name, content in _model_files(model).items()}
    files |= {f"python/{name}": content for name, content in python.items()}
    loaded = _try_out(files, spec.template) if is_plugin(spec.template) else {}
    libraries = requirements(python, loaded, export_format.libraries, takes_video=bool(spec.pipeline.window))
    files["python/requirements.txt"] = _pinned(libraries)
    files["README.md"] = (readme(spec, libraries) + cpp_section).encode()
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in sorted(files):
            member = zipfile.ZipInfo(name)  # without a date, so that the same model gives the same archive
            member.external_attr = 0o100644 << 16
            archive.writestr(member, files[name], zipfile.ZIP_DEFLATED, compresslevel=1)
    return content.getvalue()


def _cpp(model: ExportedModel) -> tuple[Files, str]:
    """The C++ program, with an end-to-end copy of a model that is not one; and its part of the README."""
    if not format_of(model).has_cpp_program:
        return {}, "\n## Other languages\n\n`otx export --end-to-end` gives one file that needs no Python.\n"
    try:
        whole = pack_end_to_end(model)
    except Exception as error:  # a plugin's pipeline may inherit graphs that do not fit it, and still run in Python
        if model.spec.metadata.end_to_end:
            raise
        reason = str(error) if isinstance(error, OTXError) else "Its end-to-end graph cannot be built"
        reason = reason.partition(". ")[0]
        logger.debug("The end-to-end graph failed.", exc_info=True)
        logger.log(logging.INFO if isinstance(error, InputError) else logging.WARNING, "%s. No C++ is packed.", reason)
        return {}, f"\n## C++\n\n{reason}. So this package has no C++ program.\n"
    files = {f"cpp/{name}": (Path(__file__).with_name("cpp") / name).read_bytes() for name in _CPP_FILES}
    if model.spec.metadata.end_to_end:
        return files, CPP_README.format(model=f"../{MODEL_FOLDER}/model.xml")
    xml, weights = model.file_names()
    return files | {"cpp/model.xml": whole[xml], "cpp/model.bin": whole[weights]}, CPP_README.format(model="model.xml")


def _model_files(model: ExportedModel) -> Files:
    own, spec, metadata = format_of(model), model.spec, model.spec.metadata
    # Only C++ needs an end-to-end file, and Python may need a further library to take one apart.
    metadata = replace(metadata, end_to_end=metadata.end_to_end and own.has_cpp_program)
    files = own.repack(model, replace(spec, metadata=metadata))
    for name in model.file_names(metadata.graphs[0]) if len(model.networks) == 1 else ():
        files["model" + Path(name).suffix] = files.pop(name)
    config = {
        "format_version": FORMAT_VERSION,
        "type_of_model": spec.pipeline.export_spec().model_info(metadata.graphs[0], spec.schema).get("model_type"),
        "converter_type": str(spec.template.task_type),
        "model_parameters": {"labels": metadata.label_schema},
        "pipeline": metadata.pipeline,
    }
    return files | {"config.json": json.dumps(config, indent=2).encode()}


def _template(template: ModelTemplate, engine: type[ExportedModel]) -> bytes:
    path = f"{engine.__module__}.{engine.__name__}"
    content = {
        "format_version": TEMPLATE_VERSION,
        "model_template_id": template.model_template_id,
        "name": template.name,
        "task_type": str(template.task_type),
        "entrypoints": {"base": template.entrypoints.base, "pipeline": template.entrypoints.pipeline, "openvino": path},
    }
    return yaml.safe_dump(content, sort_keys=False).encode()


def _pinned(distributions: list[str]) -> bytes:
    lines = [f"# The versions that otx {__version__} ran with. Others may change the last digits of a score."]
    for name in distributions:
        try:
            lines.append(f"{name}=={importlib.metadata.version(name).partition('+')[0]}")
        except importlib.metadata.PackageNotFoundError:  # another build of it is installed, such as conda's
            lines.append(name)
    return "".join(f"{line}\n" for line in lines).encode()


def _licence() -> bytes:
    in_checkout = shipped_folder().with_name("LICENSE")
    if in_checkout.is_file():
        return in_checkout.read_bytes()
    installed = importlib.metadata.distribution("otx").read_text("licenses/LICENSE")
    return (installed or "Apache License, Version 2.0\n").encode()


def _try_out(files: Files, template: ModelTemplate) -> dict[str, str]:
    """Run a plugin's package once, which shows what it imports within functions, and whether it needs a data file."""
    with tempfile.TemporaryDirectory(prefix="otx-") as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "OTX_"))}
        return modules_loaded_by(_TRIAL, str(template.entrypoints.pipeline), Path(folder, "python"), environment)
