"""ConfigurableParameters from and to the layout of configuration.yaml, and copying and checking their values."""

import os
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import yaml

from otx.api.configuration.configurable_parameters import (
    GROUP_FIELDS,
    ConfigurableParameters,
    ParameterGroup,
    check_assignment,
    complete_metadata,
    convert_value,
    is_layout,
    walk_parameters,
)
from otx.api.entities.id import ID
from otx.api.errors import InputError
from otx.api.utils.settings_files import parse_settings, read_settings
from otx.api.utils.values import as_type, naming, to_heading

Layout = Mapping[str, Any] | str | os.PathLike[str]


def create(input_config: Layout, source: str = "the configuration") -> ConfigurableParameters:
    """Build the parameters from a dict, YAML text or the path of a YAML file. `value` wins over `default_value`."""
    layout, source = read_layout(input_config, source)
    with naming(f"In {source}, visible_in_ui"):
        root = ConfigurableParameters(*_read_group_fields(layout, "parameters"), id=layout.get("id"))
    _fill(root, layout, f"In {source}, ")
    return root


def read_layout(config: Layout, source: str) -> tuple[Mapping[str, Any], str]:
    """The layout as a mapping, and what to call it in messages."""
    if isinstance(config, Mapping):
        return config, source
    is_text = isinstance(config, str) and ("\n" in config or ": " in config)
    if is_text and not str(config).endswith((".yaml", ".yml")):
        return parse_settings(str(config).encode(), source), source
    return read_settings(Path(config)), str(config)


def convert(
    config: ParameterGroup, target: type, enum_to_str: bool = False, id_to_str: bool = False, values_only: bool = False
) -> Any:
    """The parameters as a `dict`, or as YAML for `str`. Unless `values_only`, `create` reads the result back."""
    if target is str:
        return yaml.safe_dump(convert(config, dict, True, True, values_only), sort_keys=False, allow_unicode=True)
    if target is not dict:
        raise ValueError(f"Parameters convert to dict or str, not to {target}.")
    return _copy(_to_layout(config, values_only), enum_to_str, id_to_str)


def substitute_values(
    config: ParameterGroup, value_input: ParameterGroup | Layout, allow_missing_values: bool = False
) -> None:
    """Copy each `value` into `config`, all of them or none.

    A name that `config` lacks is an AttributeError. One that the input lacks is a ValueError, unless allowed.
    """
    given = convert(value_input, dict) if isinstance(value_input, ParameterGroup) else value_input
    layout, _ = read_layout(given, "the values")
    changes = list(_list_changes(config, layout, allow_missing_values, prefix=""))
    for group, name, value, is_assigned in changes:
        if is_assigned or not is_layout(layout) or value != getattr(group, name):
            setattr(group, name, value)


def validate(config: ParameterGroup) -> bool:
    """Return True, or raise as assigning the faulty value would."""
    for _, group, name in walk_parameters(config):
        check_assignment(name, group.get_metadata(name), getattr(group, name))
    return True


def _read_group_fields(layout: Mapping[str, Any], name: str) -> tuple[str, str, bool]:
    visible = as_type(bool, layout.get("visible_in_ui", True))
    return layout.get("header", to_heading(name)), layout.get("description", ""), visible


def _fill(group: ParameterGroup, layout: Mapping[str, object], where: str) -> None:
    for name, entry in layout.items():
        if name in GROUP_FIELDS:
            continue
        if not isinstance(entry, Mapping):
            raise InputError(f"{where}{name} must be a group or a parameter with a type and a default_value.")
        try:
            if str(entry.get("type")) == ParameterGroup.type:
                group.add_member(name, ParameterGroup(*_read_group_fields(entry, name)))
            else:
                metadata = complete_metadata(name, entry)
                value = entry.get("value")
                value = metadata["default_value"] if value is None else convert_value(metadata, value)
                group.add_member(name, value, metadata)
                if entry.get("assigned"):
                    setattr(group, name, value)
        except (TypeError, ValueError) as error:
            raise InputError(f"{where}{name} {error}") from error
        if name in group.groups:
            _fill(getattr(group, name), entry, f"{where}{name}.")


def _to_layout(group: ParameterGroup, values_only: bool) -> dict[str, object]:
    layout = {name: getattr(group, name) for name in GROUP_FIELDS if hasattr(group, name)}
    for name in group.parameters:
        value = getattr(group, name)
        layout[name] = value if values_only else {"value": value, **group.get_metadata(name)}
        if not values_only and group.is_assigned(name) and value == layout[name]["default_value"]:
            layout[name]["assigned"] = True  # only needed here: any other value must have been assigned
    return layout | {name: _to_layout(getattr(group, name), values_only) for name in group.groups}


def _copy(value: object, enum_to_str: bool, id_to_str: bool) -> object:
    if isinstance(value, dict):
        return {key: _copy(member, enum_to_str, id_to_str) for key, member in value.items()}
    if isinstance(value, list):
        return [_copy(member, enum_to_str, id_to_str) for member in value]
    return str(value) if (enum_to_str and isinstance(value, Enum)) or (id_to_str and isinstance(value, ID)) else value


def _list_changes(
    group: ParameterGroup, layout: Mapping[str, Any], allow_missing: bool, prefix: str
) -> Iterator[tuple[ParameterGroup, str, object, bool]]:
    for name in layout.keys() - GROUP_FIELDS:
        getattr(group, name)  # raises for an unknown name
    for name in group.parameters:
        entry = layout.get(name)
        value = entry.get("value") if isinstance(entry, Mapping) else entry
        if value is not None:
            with naming(prefix + name):
                value = convert_value(group.get_metadata(name), value)
            yield group, name, value, isinstance(entry, Mapping) and bool(entry.get("assigned"))
        elif not allow_missing:
            raise InputError(f"There is no value for {prefix}{name}. To keep its own, pass allow_missing_values=True.")
    for name in group.groups:
        yield from _list_changes(getattr(group, name), layout.get(name) or {}, allow_missing, f"{prefix}{name}.")
