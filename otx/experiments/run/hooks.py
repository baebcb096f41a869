"""A user's own functions, called when the folds or the model are finished."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from otx.api.errors import InputError, choices_hint
from otx.api.utils.secrets import redacted

logger = logging.getLogger(__name__)

Hook = Callable[[Any], object]


class Hooks:
    """They are imported before the long work. One that fails is reported when the results are safe."""

    def __init__(self, post_cross_validation_hook: str | Hook | None, deployment_hook: str | Hook | None) -> None:
        given = {"post_cross_validation_hook": post_cross_validation_hook, "deployment_hook": deployment_hook}
        self._functions = {name: load_hook(hook, name) for name, hook in given.items() if hook}
        self.failures: list[str] = []

    def on_folds(self, merged: dict[str, object]) -> None:
        self._call("post_cross_validation_hook", merged)

    def on_finish(self, run: object, regressions: str) -> None:
        """A run that fails its regression test is not deployed."""
        if not regressions:
            self._call("deployment_hook", run)
            return
        self.failures.append(regressions)
        if "deployment_hook" in self._functions:
            self.failures.append("So deployment_hook was not called.")

    def _call(self, name: str, argument: object) -> None:
        try:
            if name in self._functions:
                self._functions[name](argument)
        except (Exception, SystemExit) as error:
            logger.debug("%s failed.", name, exc_info=True)
            self.failures.append(f"{name} failed: {redacted(repr(error))}")


def load_hook(reference: str | Hook, setting: str) -> Hook:
    """From `module:function`, `module.function` or `file.py:function`."""
    if callable(reference):
        return reference
    place, _, name = reference.rpartition(":" if ":" in reference else ".")
    if not (place and name) or reference.endswith(".py"):
        raise InputError(f"{setting} must be module:function or file.py:function, not '{reference}'.")
    try:
        module = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        advice = "Correct it, or name its folder with --extra-code-directory."
        raise InputError(f"{setting}: {place} cannot be imported ({error!r}). {advice}") from error
    if not callable(function := getattr(module, name, None)):
        functions = [each for each, value in vars(module).items() if callable(value)]
        raise InputError(f"{setting}: {place} has no function '{name}'. {choices_hint(name, functions)}")
    return function


def name_hook(hook: str | Hook) -> str | None:
    """What a settings file can hold of it: nothing, for a function that no other process could import."""
    if isinstance(hook, str):
        return hook
    module, name = getattr(hook, "__module__", None) or "", getattr(hook, "__name__", "")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is hook
    return f"{module}:{name}" if is_importable else None


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"otx_hook_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)  # dataclasses look for it there
    spec.loader.exec_module(module)
    return module
