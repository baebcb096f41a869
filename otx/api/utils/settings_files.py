"""Reading the YAML and JSON files that people write.

A YAML scalar becomes a number only if that number is written the same way. So `007`, `1.10`, `1e-3` and `no` stay
text, and are converted later, by their declared type: see `otx.api.utils.values`.
"""

import json
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from otx.api.errors import InputError
from otx.api.utils.values import JsonObject

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000  # counted with aliases expanded

_TAG = "tag:yaml.org,2002:"
_UNQUOTED, _MERGE, _TEXT = "!unquoted", f"{_TAG}merge", f"{_TAG}str"
_SCALAR_TAGS = (_UNQUOTED, _MERGE, *(_TAG + name for name in ("int", "float", "bool", "null")))
_ALLOWED_TAGS = {*_SCALAR_TAGS, _TEXT, f"{_TAG}map", f"{_TAG}seq"}
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_NUMBER = re.compile(r"-?[0-9]{1,40}(?P<fraction>\.[0-9]{1,40}(e[-+][0-9]{1,3})?)?")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def read_settings(path: str | os.PathLike[str]) -> JsonObject:
    """The mapping in a YAML or JSON file. Any fault is an InputError that names the file."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return parse_settings(content, str(path), is_json=Path(path).suffix.lower() == ".json")


def parse_settings(content: bytes, source: str, is_json: bool = False) -> JsonObject:
    """As `read_settings`, for content that is already in memory."""
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB, the limit for settings")
        text = decode_text(content)
        settings = None if not text.strip() else _from_json(text) if is_json else _from_yaml(text)
    except UnicodeError as error:
        raise InputError(f"Cannot read {source}: it is neither UTF-8 nor UTF-16 text. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        advice = "Look for tabs, non-breaking spaces or pasted ``` lines, and quote text that holds ':'."
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"Cannot read {source}: {_name_line(error.problem_mark)}: {cause}. {advice}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"Cannot read {source}: {str(error).splitlines()[0]}.") from error
    if settings is not None and not isinstance(settings, dict):
        raise InputError(f"Cannot read {source}: it must hold names with their values, such as 'name: value'.")
    return settings or {}


def decode_text(content: bytes, errors: str = "strict") -> str:
    """Decode UTF-8 or UTF-16, with or without a byte order mark. Annotation files are decoded here too."""
    return content.decode(json.detect_encoding(content), errors)


def _from_json(text: str) -> object:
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


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"'{key}' is given twice")
        mapping[key] = value
    return mapping


def _from_yaml(text: str) -> object:
    documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    if len(documents) > 1:
        raise ValueError("it holds several documents; remove the '---' between them")
    # The copy keeps an edit of one aliased value from changing the others.
    return json.loads(json.dumps(documents[0])) if documents else None


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """PyYAML's safe loader, with our limits and our reading of unquoted scalars."""

    yaml_constructors = yaml.SafeLoader.yaml_constructors | dict.fromkeys(
        _SCALAR_TAGS, lambda loader, node: _read_scalar(loader.construct_scalar(node))
    )
    depth = 0

    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            return _MERGE if value == "<<" else _UNQUOTED
        return super().resolve(kind, value, implicit)

    def descend_resolver(self, parent: yaml.Node | None, index: object) -> None:
        """Called on entering each node, in time to stop a deep file from overflowing the C stack."""
        if self.depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        self.depth += 1

    def ascend_resolver(self) -> None:
        self.depth -= 1

    def construct_document(self, root: yaml.Node) -> Any:
        for count, node in enumerate(_expand(root), 1):
            if count > MAX_VALUES:
                raise ValueError(f"it expands to more than {MAX_VALUES:,} values")
            if node.tag not in _ALLOWED_TAGS:
                raise ValueError(f"{_name_line(node.start_mark)}: the tag {node.tag} is not allowed in settings")
            if isinstance(node, yaml.MappingNode):
                _make_keys_text(node)
        return super().construct_document(root)


def _expand(node: yaml.Node, depth: int = 1) -> Iterator[yaml.Node]:
    """The node and all below it, with an aliased node once for each use."""
    yield node
    if isinstance(node, yaml.CollectionNode):
        if depth > MAX_DEPTH:
            raise ValueError(f"{_name_line(node.start_mark)}: {_TOO_DEEP}")
        for child in chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value:
            yield from _expand(child, depth + 1)


def _make_keys_text(mapping: yaml.MappingNode) -> None:
    """Also refuses a repeated key, of which PyYAML would silently keep the last."""
    names = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"{_name_line(key.start_mark)}: a key must be a plain name")
        if key.value in names:
            raise ValueError(f"{_name_line(key.start_mark)}: '{key.value}' is given twice")
        names.add(key.value)
        if key.tag in _SCALAR_TAGS and key.tag != _MERGE:
            key.tag = _TEXT


def _read_scalar(text: str) -> object:
    if match := _NUMBER.fullmatch(text):
        number = float(text) if match["fraction"] else int(text)
        if str(number) == text.replace(".0e", "e"):  # PyYAML writes 1e-07 as 1.0e-07
            return number
    return _WORDS.get(text.lower(), text)


def _name_line(mark: Any) -> str:
    return f"line {mark.line + 1}"
