"""The tree of parameters that a host reads and assigns to, with the metadata of configuration.yaml."""

import copy
from collections.abc import Iterator, Mapping
from enum import Enum
from numbers import Integral, Real
from typing import Any

from otx.api.configuration.enums import AutoHPOState, ConfigElementType, ModelLifecycle, option_member
from otx.api.entities.id import ID
from otx.api.errors import choices_hint
from otx.api.utils.values import JsonObject, as_option, as_type, naming, read_value, to_heading

GROUP_FIELDS = ("header", "description", "visible_in_ui", "id", "type")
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


def is_layout(entries: Mapping[str, object]) -> bool:
    """Whether a group is in the layout of configuration.yaml, which lists chosen and unchosen values alike."""
    return entries.get("type") in (ConfigElementType.CONFIGURABLE_PARAMETERS, ConfigElementType.PARAMETER_GROUP)


def complete_metadata(name: str, entry: Mapping[str, object]) -> JsonObject:
    """The entry without its value: checked, converted by type, and with defaults for what it leaves out."""
    element = ConfigElementType(as_option(_KINDS, entry.get("type")))
    kind, _, own = _KINDS[element]
    given = {key: value for key, value in entry.items() if key not in ("value", "assigned")}
    for key in given.keys() - _COMMON.keys() - own.keys():
        raise ValueError(f"has the unknown key '{key}'. {choices_hint(key, [*_COMMON, *own])}")
    if "default_value" not in given:
        raise ValueError("needs a default_value.")
    metadata = copy.deepcopy({**_COMMON, "header": to_heading(name), **own, **given, "type": element})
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
    metadata["default_value"] = convert_value(metadata, metadata["default_value"])
    return metadata


def convert_value(metadata: JsonObject, value: object) -> Any:
    """A value from a file, as the parameter's type and within its limits, or ValueError."""
    if metadata["type"] == ConfigElementType.SELECTABLE:
        options = metadata["options"]
        return option_member(metadata["enum_name"], tuple(options.items()), as_option(options.values(), value))
    typed = read_value(_KINDS[metadata["type"]][0], value, metadata.get("min_value"), metadata.get("max_value"))
    if "options" in metadata and typed not in metadata["options"]:
        raise ValueError(f"must be one of {metadata['options']}, not {typed}.")
    return typed


def check_assignment(name: str, metadata: JsonObject, value: object) -> Any:
    """Check a value that a program assigns. Unlike a value from a file, it must already have the right type."""
    kind, accepted, _ = _KINDS[metadata["type"]]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise TypeError(f"{name} takes {kind.__name__}, not {type(value).__name__}.")
    with naming(name):
        return convert_value(metadata, value)


class ParameterGroup:
    """Parameters and further groups, as attributes. Every assignment is checked."""

    type = ConfigElementType.PARAMETER_GROUP
    header: str
    description: str
    visible_in_ui: bool
    _members: dict[str, Any]
    _metadata: dict[str, dict[str, Any]]
    _assigned: frozenset[str] = frozenset()

    def __init__(self, header: str, description: str = "", visible_in_ui: bool = True) -> None:
        vars(self).update(header=header, description=description, visible_in_ui=visible_in_ui)
        vars(self).update(_members={}, _metadata={})

    @property
    def groups(self) -> list[str]:
        return [name for name in self._members if name not in self._metadata]

    @property
    def parameters(self) -> list[str]:
        return list(self._metadata)

    def get_metadata(self, parameter_name: str) -> JsonObject:
        """The type, limits and texts of a parameter, or nothing if there is none of this name."""
        return dict(self._metadata.get(parameter_name, {}))

    def is_assigned(self, parameter_name: str) -> bool:
        """Whether the host has set it. It then applies to a trained model even if it equals the default."""
        return parameter_name in self._assigned

    def add_member(self, name: str, value: object, metadata: JsonObject | None = None) -> None:
        """Add a group, or a parameter's checked value with its complete metadata."""
        if name in GROUP_FIELDS or hasattr(self, name):
            raise ValueError("has a name that the group itself uses.")
        self._members[name] = value
        if metadata is not None:
            self._metadata[name] = metadata

    def __getattr__(self, name: str) -> Any:
        members = vars(self).get("_members", {})  # absent while pickle or deepcopy builds the object
        if name in members:
            return members[name]
        raise AttributeError(name if name.startswith("_") else self._unknown(name))

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._metadata:
            self._members[name] = check_assignment(name, self._metadata[name], value)
            vars(self)["_assigned"] = self._assigned | {name}
        elif name in self._members:
            if not isinstance(value, ParameterGroup):
                raise TypeError(f"{name} is a group: assign to one of its parameters.")
            self._members[name] = value
        elif name in vars(self):
            vars(self)[name] = value
        else:
            raise AttributeError(self._unknown(name))

    def _unknown(self, name: str) -> str:
        return f"'{self.header}' has no parameter '{name}'. {choices_hint(name, self._members)}".strip()

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._members]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ParameterGroup) and self._members == other._members

    def __repr__(self) -> str:
        members = "".join(f", {name}={value!r}" for name, value in self._members.items())
        return f"{type(self).__name__}(header={self.header!r}{members})"


class ConfigurableParameters(ParameterGroup):
    """The root group. `helper.create` makes a full one; an empty one leaves every parameter at its default."""

    type = ConfigElementType.CONFIGURABLE_PARAMETERS

    def __init__(self, header: str, description: str = "", visible_in_ui: bool = True, id: str | None = None) -> None:
        super().__init__(header, description, visible_in_ui)
        vars(self)["id"] = ID(id)


def walk_parameters(group: ParameterGroup, prefix: str = "") -> Iterator[tuple[str, ParameterGroup, str]]:
    """Each parameter at any depth: its dotted name, its group, and its name there."""
    yield from ((prefix + name, group, name) for name in group.parameters)
    for name in group.groups:
        yield from walk_parameters(getattr(group, name), f"{prefix}{name}.")
