"""The fixed words of configuration.yaml, and the enums made from a parameter's options."""

from enum import Enum, StrEnum
from functools import cache
from typing import Any


class ConfigElementType(StrEnum):
    INTEGER = "INTEGER"
    FLOAT = "FLOAT"
    BOOLEAN = "BOOLEAN"
    STRING = "STRING"
    SELECTABLE = "SELECTABLE"
    FLOAT_SELECTABLE = "FLOAT_SELECTABLE"
    PARAMETER_GROUP = "PARAMETER_GROUP"
    CONFIGURABLE_PARAMETERS = "CONFIGURABLE_PARAMETERS"


class ModelLifecycle(StrEnum):
    """What has to be done again when a parameter changes."""

    NONE = "NONE"
    ARCHITECTURE = "ARCHITECTURE"
    TRAINING = "TRAINING"
    INFERENCE = "INFERENCE"
    TESTING = "TESTING"


class AutoHPOState(StrEnum):
    NOT_POSSIBLE = "not_possible"
    POSSIBLE = "possible"
    OPTIMIZED = "optimized"
    OVERRIDDEN = "overridden"


class ConfigurableEnum(Enum):
    """The value of a SELECTABLE. It equals its own text."""

    def __str__(self) -> str:
        return str(self.value)

    def __eq__(self, other: object) -> bool:
        return bool(self.value == (other.value if isinstance(other, Enum) else other))

    def __hash__(self) -> int:
        return hash(self.value)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        options = tuple((member.name, member.value) for member in type(self))
        return option_member, (type(self).__name__, options, self.value)


@cache
def _option_enum(name: str, options: tuple[tuple[str, str], ...]) -> Any:
    return ConfigurableEnum(name, options)  # type: ignore[call-arg]


def option_member(enum_name: str, options: tuple[tuple[str, str], ...], text: str) -> ConfigurableEnum:
    return _option_enum(enum_name, options)(text)
