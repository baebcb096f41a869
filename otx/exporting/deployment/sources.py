"""The Python files and the libraries that a package needs: the runtime, one family's pipeline, and any plugin."""

import importlib.metadata
import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path

from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.utils.secrets import holds_secret
from otx.exporting.formats.base import Files
from otx.runtime.model_metadata import pipeline_class

logger = logging.getLogger(__name__)

FOR_THE_SERVER = ("fastapi", "prometheus-client", "python-multipart", "starlette", "uvicorn")
_NAMED_AS_MODULES = ("anyascii", "filelock", "numpy", "pycocotools", *FOR_THE_SERVER)
_LIBRARIES = {"cv2": "opencv-python-headless", "PIL": "pillow", "yaml": "pyyaml"}  # by module
_LIBRARIES |= {name.replace("-", "_"): name for name in _NAMED_AS_MODULES}
_FOR_TRAINING = ("torch", "torchvision", "timm", "transformers", "nncf", "mmcv", "mmdet", "mmengine")
_REPORT = """
import json, sys
before = set(sys.modules)
{statement}
print("\\n" + json.dumps({{name: getattr(sys.modules[name], "__file__", None) for name in set(sys.modules) - before}}))
"""


def is_plugin(template: ModelTemplate) -> bool:
    return not str(template.entrypoints.pipeline).startswith("otx.")


def code_for(template: ModelTemplate) -> Files:
    """All of otx.api, otx.runtime and a plugin's package, and the other modules that importing the pipeline loads."""
    named = str(template.entrypoints.pipeline)
    root = Path(__file__).parents[2]
    files = _python_files(root / "api", "otx/api") | _python_files(root / "runtime", "otx/runtime")
    files["otx/runtime/serving/page.html"] = (root / "runtime/serving/page.html").read_bytes()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    loaded = modules_loaded_by(f"import {named.rpartition('.')[0]}", named, root.parent, environment)
    own = {"otx", named.partition(".")[0], pipeline_class(template).__module__.partition(".")[0]}
    libraries = {*importlib.metadata.packages_distributions(), *sys.stdlib_module_names} if is_plugin(template) else ()
    for name, file in loaded.items():
        top = name.partition(".")[0]
        if file and file.endswith(".py") and (top in own or (libraries and top not in libraries)):
            place = name.replace(".", "/") + ("/__init__.py" if Path(file).name == "__init__.py" else ".py")
            files[place] = Path(file).read_bytes()
    for package in own - {"otx"}:  # whole, since it may import within functions
        for folder in getattr(import_module(package), "__path__", ()):
            files = _without_secrets(_python_files(Path(folder), package)) | files
    for program in ("demo", "serve"):
        if f"{program}.py" in files or f"{program}/__init__.py" in files:
            raise InputError(f"{named}: imports a module called {program}, as a program of the package is. Rename it.")
    return files


def modules_loaded_by(statement: str, pipeline: str, folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Run a statement in a new process, and return the file of each module that it has imported."""
    line = [sys.executable, "-c", _REPORT.format(statement=statement)]
    done = subprocess.run(
        line, cwd=folder, env=environment, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        raise InputError(
            f"{pipeline}: does not run from a package ({done.stderr.strip().splitlines()[-1]}). "
            "Only Python files travel, so keep any data that it needs in its fields."
        )
    loaded = json.loads(done.stdout.splitlines()[-1])
    if heavy := [name for name in _FOR_TRAINING if name in loaded]:
        raise InputError(
            f"{pipeline}: imports {heavy[0]}, which a deployment package does not carry. "
            "Keep the pipeline in a module that needs no training library, also through its __init__.py."
        )
    return loaded


def requirements(files: Files, loaded: Iterable[str], for_engine: Sequence[str], takes_video: bool) -> list[str]:
    """The runtime's and the engine's libraries, and those of the `loaded` modules that do not travel as `files`."""
    carried = {Path(name).parts[0].removesuffix(".py") for name in files}
    others = {name.partition(".")[0] for name in loaded} - carried - _LIBRARIES.keys() - sys.stdlib_module_names
    providers = importlib.metadata.packages_distributions() if others else {}
    further = {each for name in others for each in providers.get(name, ())} | ({"av"} if takes_video else set())
    return [*sorted(_LIBRARIES.values()), *for_engine, *sorted(further.difference(for_engine))]


def _python_files(folder: Path, place: str) -> Files:
    names = (path.relative_to(folder) for path in folder.rglob("*.py"))
    return {
        f"{place}/{name.as_posix()}": (folder / name).read_bytes()
        for name in names
        if all(part.isidentifier() for part in name.with_suffix("").parts)  # not .venv, for one
    }


def _without_secrets(files: Files) -> Files:
    unsafe = [name for name, content in files.items() if holds_secret(content.decode(errors="replace"))]
    if unsafe:
        logger.warning("Left out of the package, since they seem to hold a secret: %s.", ", ".join(unsafe))
    return {name: content for name, content in files.items() if name not in unsafe}
