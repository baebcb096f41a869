"""Finding the classes that a template names, and the libraries of extras."""

import importlib
from types import ModuleType
from typing import Any

from otx.api.errors import InputError
from otx.api.plugins import code_directories


def get_impl_class(impl_path: str) -> Any:
    """Import `package.module.Class` and return the class."""
    module_name, _, class_name = impl_path.rpartition(".")
    if not module_name or module_name.startswith("."):
        raise InputError(f"'{impl_path}' does not name a class: write package.module.Class.")
    code_directories()  # puts the folders of OTX_EXTRA_CODE_DIRECTORY on sys.path
    return getattr(importlib.import_module(module_name), class_name)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f'Run `pip install ".[{extra}]"` in the folder with the source of otx.'
        raise InputError(f"This needs {module}, which is not installed. {advice}") from error
