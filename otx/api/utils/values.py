"""Reading a value that a person wrote as its declared type: for parameters, options, templates and job settings.

Every ValueError here reads as the rest of a sentence that starts with the value's name, which `naming` adds.
"""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from enum import Enum, EnumType
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from otx.api.errors import InputError, choices_hint, nearest_hint

JsonObject = dict[str, Any]  # the content of a JSON or YAML file, or a part of it

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Turn such a ValueError into an InputError that starts with `subject`."""
    try:
        yield
    except InputError:  # it is a whole sentence already
        raise
    except ValueError as error:
        raise InputError(f"{subject} {error}") from None


def read_fields(cls: type, entries: Mapping[str, object], name_of: Callable[[str], str]) -> dict[str, Any]:
    """The entries as a dataclass declares them, without those that are None. A field's metadata may hold limits."""
    known, values = {each.name: each for each in fields(cls)}, {}
    for key, value in entries.items():
        if value is not None:
            limits = {name: known[key].metadata.get(name) for name in ("low", "high", "parse")}
            with naming(name_of(key)):
                values[key] = read_value(known[key].type, value, **limits)
    return values


def check_keys(entries: object, valid: Collection[str], where: str, required: Collection[str] = ()) -> None:
    with naming(where):
        given = as_type(dict[str, object], entries)
        for key in given.keys() - set(valid):
            raise ValueError(f"has the unknown key '{key}'. {choices_hint(key, valid)}")
        if missing := [key for key in required if given.get(key) is None]:
            raise ValueError(f"needs {' and '.join(missing)}.")


def read_value(
    kind: object,
    value: object,
    low: float | None = None,
    high: float | None = None,
    parse: Callable[[str], object] | None = None,
) -> Any:
    """The value as that type and within its limits. `parse` first reads text such as 7KiB."""
    if parse and (kind is str or isinstance(value, str)):
        text = as_type(str, value)
        try:
            value = parse(text)
        except ValueError as error:
            raise ValueError(f"is not valid: {error}") from error
    typed = as_type(kind, value)
    if (low is not None and typed < low) or (high is not None and typed > high):
        limits = f"at least {low}" if high is None else f"at most {high}" if low is None else f"from {low} to {high}"
        raise ValueError(f"must be {limits}, not {_quote(typed)}.")
    return typed


def as_type(kind: object, value: object) -> Any:
    """Convert without losing anything: to bool, int, float, str, an Enum, a Literal, or a list or dict of those.

    A value of any other type stays as it is.
    """
    origin, members = get_origin(kind), [each for each in get_args(kind) if each is not NoneType]
    if origin in (UnionType, Union) and len(members) == 1:
        return as_type(members[0], value)
    if origin is list:
        listed = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
        return [as_type(members[0], each) for each in listed]
    if origin is dict:
        if not isinstance(value, Mapping):
            raise ValueError("must hold names with their values, such as 'name: value'.")
        return {str(name): as_type(members[1], each) for name, each in value.items()}
    if origin is Literal:
        return as_option(members, value)
    if isinstance(kind, EnumType):
        return kind[as_option(kind.__members__, value)]
    scalars: dict[object, Callable[[object], object]] = {bool: _as_bool, int: _as_int, float: _as_float, str: _as_text}
    return scalars[kind](value.value if isinstance(value, Enum) else value) if kind in scalars else value


def as_option(options: Iterable[str], value: object) -> str:
    """The option that `value` spells, in any letter case."""
    options = list(options)
    # Other YAML readers turn the words None, no and yes into these.
    words = ("none", "null") if value is None else _TRUE if value is True else (*_FALSE, "none")
    text = as_type(str, value)
    if text in options:
        return options[options.index(text)]
    spellings = words if value is None or isinstance(value, bool) else (text.strip().casefold(),)
    for option in options:
        if option.casefold() in spellings:
            return option
    raise ValueError(f"must be one of {', '.join(options)}, not {_quote(value)}. {nearest_hint(text[:80], options)}")


def to_heading(name: str) -> str:
    """Turn an identifier such as `num_iters` into a heading."""
    return name.replace("_", " ").capitalize()


def _quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _as_bool(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(f"must be true or false, not {_quote(value)}.")
    return word in _TRUE


def _to_number(value: object) -> float:
    """NaN for anything that is not a number."""
    try:
        return float(value) if isinstance(value, str | Real) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def _as_float(value: object) -> float:
    if not math.isfinite(number := _to_number(value)):
        raise ValueError(f"must be a finite number, not {_quote(value)}.")
    return number


def _as_int(value: object) -> int:
    if not (number := _to_number(value)).is_integer():
        raise ValueError(f"must be a whole number, not {_quote(value)}.")
    try:
        return int(str(value))  # exact beyond the 53 bits of a float
    except ValueError:
        return int(number)


def _as_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | Real | os.PathLike):
        raise ValueError(f"must be text, not {_quote(value)}.")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
