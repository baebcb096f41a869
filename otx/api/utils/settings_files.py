"""The one reader of YAML and JSON that people write.

A YAML scalar becomes a number only if that number is written the same way. So `007`, `1.10`, `1e-3` and `no` stay
text, and whoever knows the declared type converts them: see `otx.api.utils.values`.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from otx.api.errors import InputError

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000  # counted with aliases expanded

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG_PREFIX = "tag:yaml.org,2002:"
_DATA_TAGS = {None, "!", *(_TAG_PREFIX + name for name in ("str", "int", "float", "bool", "null", "map", "seq"))}
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_NUMBER = re.compile(r"-?[0-9]{1,40}(?P<fraction>\.[0-9]{1,40}(e[-+][0-9]{1,3})?)?")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a YAML or JSON file. Any fault is an InputError that names the file."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return parse_settings(content, str(path), is_json=Path(path).suffix.lower() == ".json")


def parse_settings(content: bytes, source: str, is_json: bool = False) -> dict[str, Any]:
    """As `read_settings`, for content that is already in memory."""
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB, the limit for settings")
        text = content.decode(json.detect_encoding(content))
        settings = None if not text.strip() else _from_json(text) if is_json else _from_yaml(text)
    except UnicodeError as error:
        raise InputError(f"Cannot read {source}: it is neither UTF-8 nor UTF-16 text. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        advice = "Look for tabs, non-breaking spaces or pasted ``` lines, and quote text that holds ':'."
        raise InputError(f"Cannot read {source}: {_line(error.problem_mark)}: {error.problem}. {advice}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"Cannot read {source}: {str(error).splitlines()[0]}.") from error
    if settings is not None and not isinstance(settings, dict):
        raise InputError(f"Cannot read {source}: it must hold names with their values, such as 'name: value'.")
    return settings or {}


def _from_json(text: str) -> Any:
    try:
        settings = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [settings]
    for _ in range(MAX_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list))
        level = [member for container in containers for member in container if type(member) in (dict, list)]
    if level:
        raise ValueError(_TOO_DEEP)
    return settings


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"'{key}' is given twice")
        mapping[key] = value
    return mapping


def _from_yaml(text: str) -> Any:
    # Built from the parser's events, so that the limits apply before anything large or deep exists.
    events = _expanded(yaml.parse(text, _LOADER))
    documents = [_value(event, events, depth=1) for event in events if isinstance(event, yaml.NodeEvent)]
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise ValueError("it holds several documents; remove the '---' between them")
    return documents[0] if documents else None


def _expanded(events: Iterable[Any]) -> Iterator[Any]:
    """The events, with each alias replaced by those of its anchor."""
    seen: list[Any] = []
    anchors: dict[str, slice] = {}
    starts: list[tuple[str, int]] = []
    for event in events:
        replayed = [event]
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError(f"{_line(event.start_mark)}: *{event.anchor} refers to nothing before it")
            replayed = seen[anchors[event.anchor]]
        elif isinstance(event, yaml.NodeEvent):
            starts.append((event.anchor or "", len(seen)))
        seen += replayed
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, start = starts.pop()
            anchors[anchor] = slice(start, len(seen))
        if len(seen) > MAX_VALUES:
            raise ValueError(f"it expands to more than {MAX_VALUES:,} values")
        yield from replayed


def _value(event: Any, events: Iterator[Any], depth: int) -> Any:
    if event.tag not in _DATA_TAGS:
        raise ValueError(f"{_line(event.start_mark)}: the tag {event.tag} is not allowed, as settings are plain data")
    if isinstance(event, yaml.ScalarEvent):
        return event.value if event.style or event.tag == _TAG_PREFIX + "str" else _scalar(event.value)
    if depth > MAX_DEPTH:
        raise ValueError(f"{_line(event.start_mark)}: {_TOO_DEEP}")
    if isinstance(event, yaml.SequenceStartEvent):
        return [_value(member, events, depth + 1) for member in _members(events)]
    mapping = {}
    for key in _members(events):
        if not isinstance(key, yaml.ScalarEvent) or key.tag not in _DATA_TAGS:
            raise ValueError(f"{_line(key.start_mark)}: a key must be a plain name")
        if key.value in mapping:
            raise ValueError(f"{_line(key.start_mark)}: '{key.value}' is given twice")
        mapping[key.value] = _value(next(events), events, depth + 1)
    return _merged(mapping, event)


def _members(events: Iterator[Any]) -> Iterator[Any]:
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def _merged(mapping: dict[str, Any], event: Any) -> dict[str, Any]:
    """Apply YAML's `<<` key, which supplies the entries that a mapping lacks."""
    bases = mapping.pop("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise ValueError(f"{_line(event.start_mark)}: << must be followed by a mapping")
        for key, value in base.items():
            mapping.setdefault(key, value)
    return mapping


def _scalar(text: str) -> Any:
    if match := _NUMBER.fullmatch(text):
        number = float(text) if match["fraction"] else int(text)
        if str(number) == text.replace(".0e", "e"):  # PyYAML writes 1e-07 as 1.0e-07
            return number
    return _WORDS.get(text.lower(), text)


def _line(mark: Any) -> str:
    return f"line {mark.line + 1}"
