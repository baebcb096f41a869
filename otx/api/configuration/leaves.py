"""One parameter in the layout of configuration.yaml: its metadata, and the values that this allows."""

import copy
from collections.abc import Mapping
from enum import Enum
from numbers import Integral, Real
from typing import Any

from otx.api.configuration.enums import AutoHPOState, ConfigElementType, ModelLifecycle, option_member
from otx.api.errors import choices_hint
from otx.api.utils.values import as_option, as_type, check_range, readable

_NO_LIMITS = {"min_value": None, "max_value": None}
# For each type: what it converts to, what may be assigned to it, and the metadata that only it has.
_KINDS: dict[str, tuple[type, Any, dict[str, Any]]] = {
    "INTEGER": (int, Integral, _NO_LIMITS),
    "FLOAT": (float, Real, {**_NO_LIMITS, "step_size": None}),
    "BOOLEAN": (bool, bool, {}),
    "STRING": (str, str | Enum, {}),
    "SELECTABLE": (str, str | Enum, {"enum_name": "Options", "options": {}}),
    "FLOAT_SELECTABLE": (float, Real, {"options": []}),
}
_COMMON = {
    "default_value": None,
    "description": "",
    "header": "",
    "warning": None,
    "editable": True,
    "visible_in_ui": True,
    "affects_outcome_of": "NONE",
    "ui_rules": None,
    "type": None,
    "auto_hpo_state": "not_possible",
    "auto_hpo_value": None,
}
_NO_RULES = {"operator": "AND", "action": "DISABLE_EDITING", "type": "UI_RULES", "rules": []}


def complete_metadata(name: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    """The entry without its value: checked, converted by type, and with defaults for what it leaves out."""
    element = ConfigElementType(as_option(_KINDS, entry.get("type")))
    kind, _, own = _KINDS[element]
    given = {key: value for key, value in entry.items() if key not in ("value", "assigned")}
    for key in given.keys() - _COMMON.keys() - own.keys():
        raise ValueError(f"has the unknown key '{key}'. {choices_hint(key, [*_COMMON, *own])}")
    if "default_value" not in given:
        raise ValueError("needs a default_value.")
    metadata = copy.deepcopy({**_COMMON, "header": readable(name), **own, **given, "type": element})
    metadata["ui_rules"] = {**copy.deepcopy(_NO_RULES), **(metadata["ui_rules"] or {})}
    metadata["affects_outcome_of"] = as_option(ModelLifecycle, metadata["affects_outcome_of"])
    metadata["auto_hpo_state"] = as_option(AutoHPOState, metadata["auto_hpo_state"])
    for key in ("editable", "visible_in_ui"):
        metadata[key] = as_type(bool, metadata[key])
    for key in ("min_value", "max_value", "step_size"):
        if metadata.get(key) is not None:
            metadata[key] = as_type(kind, metadata[key])
    if element == ConfigElementType.SELECTABLE:
        options = dict(metadata["options"])
        metadata["options"] = {key: "None" if text is None else as_type(str, text) for key, text in options.items()}
    elif element == ConfigElementType.FLOAT_SELECTABLE:
        metadata["options"] = [as_type(float, number) for number in metadata["options"]]
    metadata["default_value"] = converted(metadata, metadata["default_value"])
    return metadata


def converted(metadata: Mapping[str, Any], value: object) -> Any:
    """A value from a file, as the parameter's type and within its limits, or ValueError."""
    if metadata["type"] == ConfigElementType.SELECTABLE:
        options = metadata["options"]
        return option_member(metadata["enum_name"], tuple(options.items()), as_option(options.values(), value))
    typed = as_type(_KINDS[metadata["type"]][0], value)
    check_range(typed, metadata.get("min_value"), metadata.get("max_value"))
    if "options" in metadata and typed not in metadata["options"]:
        raise ValueError(f"must be one of {metadata['options']}, not {typed}.")
    return typed


def assigned(name: str, metadata: Mapping[str, Any], value: object) -> Any:
    """Check a value that a program assigns. Unlike a value from a file, it must already have the right type."""
    kind, accepted, _ = _KINDS[metadata["type"]]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise TypeError(f"{name} takes {kind.__name__}, not {type(value).__name__}.")
    try:
        return converted(metadata, value)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
