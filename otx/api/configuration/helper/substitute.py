"""Copying values from one set of parameters to another."""

from collections.abc import Iterator, Mapping
from typing import Any

from otx.api.configuration.configurable_parameters import GROUP_FIELDS, ParameterGroup, is_layout
from otx.api.configuration.helper.convert import convert
from otx.api.configuration.helper.create import Layout, read_layout
from otx.api.configuration.leaves import converted
from otx.api.errors import InputError


def substitute_values(
    config: ParameterGroup, value_input: ParameterGroup | Layout, allow_missing_values: bool = False
) -> None:
    """Copy each `value` into `config`, all of them or none.

    A name that `config` lacks is an AttributeError. One that the input lacks is a ValueError, unless allowed.
    """
    given = convert(value_input, dict) if isinstance(value_input, ParameterGroup) else value_input
    layout, _ = read_layout(given, "the values")
    changes = list(_changes(config, layout, allow_missing_values, prefix=""))
    for group, name, value, is_assigned in changes:
        if is_assigned or not is_layout(layout) or value != getattr(group, name):
            setattr(group, name, value)


def _changes(
    group: ParameterGroup, layout: Mapping[str, Any], allow_missing: bool, prefix: str
) -> Iterator[tuple[ParameterGroup, str, Any, bool]]:
    for name in layout.keys() - GROUP_FIELDS:
        getattr(group, name)  # raises for an unknown name
    for name in group.parameters:
        entry = layout.get(name)
        value = entry.get("value") if isinstance(entry, Mapping) else entry
        if value is not None:
            try:
                is_assigned = isinstance(entry, Mapping) and bool(entry.get("assigned"))
                yield group, name, converted(group.get_metadata(name), value), is_assigned
            except ValueError as error:
                raise InputError(f"{prefix}{name} {error}") from None
        elif not allow_missing:
            raise InputError(f"There is no value for {prefix}{name}. To keep its own, pass allow_missing_values=True.")
    for name in group.groups:
        yield from _changes(getattr(group, name), layout.get(name) or {}, allow_missing, f"{prefix}{name}.")
