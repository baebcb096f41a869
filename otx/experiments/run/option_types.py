"""Reading a run's own settings, which are not parameters of the model, from a file or from arguments alike.

Each reader takes the value, the folder at which relative paths start, and the setting's name for its errors.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from otx.api.errors import InputError
from otx.api.utils.secrets import HIDDEN, is_secret_name, redacted
from otx.api.utils.values import as_option, as_type, check_range
from otx.experiments.remote import is_url
from otx.experiments.settings import absolute_paths

Reader = Callable[[Any, Path, str], Any]


def scalar(kind: type, low: float | None = None, high: float | None = None) -> Reader:
    def read(value: Any, base: Path, what: str) -> Any:
        typed = as_type(kind, value)
        check_range(typed, low, high)
        return typed

    return read


def milliseconds(value: object, base: Path, what: str) -> float:
    number = as_type(float, str(value).strip().lower().removesuffix("ms").strip())
    check_range(number, 0.01, 1e6)
    return float(number)


def as_given(value: Any, base: Path, what: str) -> Any:
    """For what is checked where it is used."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def text(value: Any, base: Path, what: str) -> str:
    return as_type(str, value)


def path(value: Any, base: Path, what: str) -> str:
    """Or a URL. The empty text undoes what an earlier layer has set."""
    given = as_type(str, value)
    return given if is_url(given) or not given else str((base / Path(given).expanduser()).absolute())


def template(value: Any, base: Path, what: str) -> str:
    given = as_type(str, value)
    return path(given, base, what) if given.lower().endswith((".yaml", ".yml")) else given


def gpus(value: Any, base: Path, what: str) -> str:
    return (
        as_type(str, value) if isinstance(value, str) or not isinstance(value, Iterable) else ",".join(map(str, value))
    )


def texts(value: Any, base: Path, what: str) -> list[str]:
    return list(dict.fromkeys(as_type(str, each) for each in _listed(value)))


def names(*options: str) -> Reader:
    """Several, in a list or with commas between them; from the options, if there are any."""

    def read(value: Any, base: Path, what: str) -> list[str]:
        words = [word.strip() for given in texts(value, base, what) for word in given.split(",") if word.strip()]
        return [as_option(options, word) if options else word for word in words]

    return read


def run_id(value: Any, base: Path, what: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", given := as_type(str, value)):
        raise ValueError(f"names a folder, so it must be up to 100 letters, digits, dots and dashes; not '{given}'.")
    return given


def notes(value: Any, base: Path, what: str) -> dict[str, str]:
    pairs = _pairs(value).items()
    return {key: HIDDEN if is_secret_name(key) else redacted(as_type(str, given)) for key, given in pairs}


def validation_sets(value: Any, base: Path, what: str) -> dict[str, list[str]]:
    sets = _pairs(value)
    if taken := [name for name in sets if name in ("val", "train")]:
        raise ValueError(f"cannot be called {taken[0]}, which is the name of the usual one. Choose another name.")
    return {name: absolute_paths(roots, base, f"{what}.{name}") for name, roots in sets.items()}


def hook(value: Any, base: Path, what: str) -> Any:
    if callable(value):
        return value
    file, _, function = (given := as_type(str, value)).rpartition(":")
    return f"{path(file, base, what)}:{function}" if file.endswith(".py") else given


def group_by(value: Any, base: Path, what: str) -> str:
    from otx.data.splitting.groups import is_group_table

    given = as_type(str, value)
    return path(given, base, what) if is_group_table(given) else given


def converted(reader: Reader, value: Any, base: Path, what: str) -> Any:
    try:
        return reader(value, base, what)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{what} {error}") from error


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | os.PathLike | Mapping) or not isinstance(value, Iterable) else list(value)


def _pairs(value: Any) -> dict[str, Any]:
    """A mapping, or texts such as key=value."""
    if isinstance(value, Mapping):
        return {str(key): each for key, each in value.items()}
    pairs: dict[str, Any] = {}
    for given in (as_type(str, each) for each in _listed(value)):
        key, equals, rest = given.partition("=")
        if not (equals and key.strip()) or key.strip() in pairs:
            raise ValueError(
                f"gives '{key}' twice." if equals and key.strip() else f"must be name=value, not '{given}'."
            )
        pairs[key.strip()] = rest
    return pairs
