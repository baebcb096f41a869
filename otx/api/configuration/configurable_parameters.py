"""The tree of parameters that a host reads and assigns to."""

from collections.abc import Mapping
from typing import Any

from otx.api.configuration.enums import ConfigElementType
from otx.api.configuration.leaves import assigned
from otx.api.entities.id import ID
from otx.api.errors import choices_hint

GROUP_FIELDS = ("header", "description", "visible_in_ui", "id", "type")


def is_layout(entries: Mapping[str, Any]) -> bool:
    """Whether a group is in the layout of configuration.yaml, which lists chosen and unchosen values alike."""
    return entries.get("type") in (ConfigElementType.CONFIGURABLE_PARAMETERS, ConfigElementType.PARAMETER_GROUP)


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

    def get_metadata(self, parameter_name: str) -> dict[str, Any]:
        """The type, limits and texts of a parameter, or nothing if there is none of this name."""
        return dict(self._metadata.get(parameter_name, {}))

    def is_assigned(self, parameter_name: str) -> bool:
        """Whether the host has set it. It then applies to a trained model even if it equals the default."""
        return parameter_name in self._assigned

    def add_member(self, name: str, value: Any, metadata: dict[str, Any] | None = None) -> None:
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._metadata:
            self._members[name] = assigned(name, self._metadata[name], value)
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
