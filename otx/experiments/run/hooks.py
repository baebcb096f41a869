"""What judges finished results: a comparison with stored outputs, and a user's own functions."""

import csv
import importlib
import json
import logging
import math
import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from otx.api.errors import InputError, choices_hint
from otx.api.utils.secrets import redacted
from otx.api.utils.settings_files import read_settings
from otx.data.documents import csv_delimiter, read_text
from otx.experiments.run.config import CONFIG_FILES, DEPLOYMENT, HOOKS, Hook, TrainConfig
from otx.runtime.inputs import walk_files
from otx.training.checkpoints import load_model

logger = logging.getLogger(__name__)
_TOLERANCE = 1e-3
# These depend on the time or the machine. They are skipped, so that a whole earlier run can be the stored folder.
_UNREPEATABLE = {"logs", "checkpoints", "hpo", "job", "otx.log", "run.json", "cli_report.log", "resource_usage.yaml"}
_UNREPEATABLE_KEYS = {"seconds", "creation_date", "stamp", "hpo"}
_MOST_PER_FILE = 50


class Hooks:
    """They are imported before the long work. One that fails is reported when the results are safe."""

    def __init__(self, config: TrainConfig, output: Path) -> None:
        self._functions = {name: _load_hook(hook, name) for name in HOOKS if (hook := getattr(config, name))}
        self._expectations = Expectations(config, output) if config.regression_test_folder else None
        self.failures: list[str] = []

    def on_finish(self, run: object) -> None:
        """A run that fails its regression test is not deployed."""
        if self._expectations and (differences := self._expectations.differences()):
            self.failures.append("\n  ".join([f"It differs from {self._expectations.folder}:", *differences]))
            if self._functions.pop(DEPLOYMENT, None):
                self.failures.append(f"So {DEPLOYMENT} was not called.")
        self.call(DEPLOYMENT, run)

    def call(self, name: str, argument: object) -> None:
        try:
            if name in self._functions:
                self._functions[name](argument)
        except (Exception, SystemExit) as error:
            logger.debug("%s failed.", name, exc_info=True)
            self.failures.append(f"{name} failed: {redacted(repr(error))}")


def _load_hook(reference: str | Hook, setting: str) -> Hook:
    """From `module:function`, `module.function` or `file.py:function`."""
    if callable(reference):
        return reference
    place, _, name = reference.rpartition(":" if ":" in reference else ".")
    if not (place and name) or reference.endswith(".py"):
        raise InputError(f"{setting} must be module:function or file.py:function, not '{reference}'.")
    try:
        if place.endswith(".py"):
            loader = SourceFileLoader(f"otx_hook_{Path(place).stem}", place)
            sys.modules[loader.name] = module = ModuleType(loader.name)  # dataclasses look for it there
            module.__file__ = place
            loader.exec_module(module)
        else:
            module = importlib.import_module(place)
    except (Exception, SystemExit) as error:
        advice = "Correct it, or name its folder with --extra-code-directory."
        raise InputError(f"{setting}: {place} cannot be imported ({error!r}). {advice}") from error
    if not callable(function := getattr(module, name, None)):
        functions = [each for each, value in vars(module).items() if callable(value)]
        raise InputError(f"{setting}: {place} has no function '{name}'. {choices_hint(name, functions)}")
    return function


class Expectations:
    """The stored outputs. They are read before training, so that a faulty file is reported at once."""

    def __init__(self, config: TrainConfig, output: Path) -> None:
        self.folder = folder = Path(config.regression_test_folder or "")
        self.output = output
        self.tolerance = _TOLERANCE if config.regression_tolerance is None else config.regression_tolerance
        if not folder.is_dir():
            raise InputError(f"{folder}: is not a folder. Give regression_test_folder a copy of a good run's files.")
        if output.resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"{folder}: holds the output too, so a run would be compared with itself. Keep them apart."
            )
        names = (file.relative_to(folder) for file in walk_files(folder))
        self.names = [name for name in names if _UNREPEATABLE.isdisjoint(name.parts) and name.suffix != ".html"]
        if not self.names:
            raise InputError(f"{folder}: holds nothing to compare with. Copy a good run's metrics.json into it.")
        for name in self.names:
            _read_content(folder / name)

    def differences(self) -> list[str]:
        found = []
        for name in self.names:
            own = next((path for path in (self.output / name, self.output / str(name).lower()) if path.is_file()), None)
            if own is None:
                found.append(f"{name}: the run wrote no such file")
                continue
            lines = list(self._compare(_read_content(self.folder / name), _read_content(own), ""))
            found += [f"{name}: {line}" for line in lines[:_MOST_PER_FILE]]
            if len(lines) > _MOST_PER_FILE:
                found.append(f"{name}: and {len(lines) - _MOST_PER_FILE} more")
        return found

    def _compare(self, stored: Any, actual: Any, place: str) -> Iterator[str]:
        """A stored mapping may leave keys out."""
        if isinstance(stored, dict) and isinstance(actual, dict):
            for key in (key for key in stored if key not in _UNREPEATABLE_KEYS):
                inner = f"{place}.{key}" if place else key
                yield from self._compare(stored[key], actual[key], inner) if key in actual else [f"{inner} is missing"]
        elif isinstance(stored, list) and isinstance(actual, list):
            if len(stored) != len(actual):
                yield f"{place or 'it'} has {len(actual)} entries, not {len(stored)}"
            for position, pair in enumerate(zip(stored, actual, strict=False)):
                yield from self._compare(*pair, f"{place}[{position}]")
        elif isinstance(stored, torch.Tensor):
            if stored.shape != actual.shape:
                yield f"{place} has the shape {tuple(actual.shape)}, not {tuple(stored.shape)}"
            elif not torch.allclose(actual.double(), stored.double(), self.tolerance, self.tolerance, equal_nan=True):
                yield f"{place} differs by up to {float((actual.double() - stored.double()).abs().max()):.3g}"
        elif stored != actual and not self._is_close(stored, actual):
            yield "its content differs" if isinstance(stored, bytes) else f"{place} is {actual!r}, not {stored!r}"

    def _is_close(self, stored: object, actual: object) -> bool:
        try:
            first, second = (float(str(value).replace(",", ".")) for value in (stored, actual))
        except ValueError:
            return False
        both_undefined = math.isnan(first) and math.isnan(second)
        return both_undefined or math.isclose(first, second, rel_tol=self.tolerance, abs_tol=self.tolerance)


def _read_content(file: Path) -> object:
    suffix = file.suffix.lower()
    try:
        if file.name.lower() in CONFIG_FILES:  # compare only the parameters, since paths and names differ
            return dict(TrainConfig.read(file).layers[0].values)
        if suffix == ".pth":
            return dict(load_model(file, file).weights)
        if suffix in (".yaml", ".yml"):
            return read_settings(file)
        if suffix not in (".json", ".jsonl", ".csv", ".txt"):
            return file.read_bytes()
        text = read_text(file)
        lines = [line for line in text.splitlines() if line.strip()]
        if suffix == ".csv":
            return list(csv.reader(lines, delimiter=csv_delimiter(lines)))
        if suffix == ".jsonl":
            return [json.loads(line) for line in lines]
        return json.loads(text) if suffix == ".json" else lines
    except (json.JSONDecodeError, UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read {file}: {error}. Copy it again from a good run.") from error
