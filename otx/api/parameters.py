"""Parameters as frozen dataclasses. Flags, file checks, the GUI schema and the HPO space all derive from them."""

import dataclasses
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from typing import Any, ClassVar, Protocol, TypeVar, get_type_hints

from otx.api.configuration.configurable_parameters import (
    GROUP_FIELDS,
    ConfigurableParameters,
    ParameterGroup,
    complete_metadata,
    walk_parameters,
)
from otx.api.configuration.helper import create
from otx.api.errors import InputError, nearest_hint
from otx.api.utils.values import JsonObject, as_option, naming, read_value, to_heading

logger = logging.getLogger(__name__)


class Dataclass(Protocol):
    """Any family's parameters, or one group of them."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]


Settings = TypeVar("Settings", bound=Dataclass)

NO_EFFECT = "Has no effect, since this method does not train by gradient."
_LEAF_TYPES: dict[type, str] = {int: "INTEGER", float: "FLOAT", bool: "BOOLEAN", str: "STRING"}


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """All that is known about one parameter."""

    type: type
    default: Any  # as the dataclass declares it
    value: Any  # as the instance holds it
    description: str
    header: str
    low: float | None = None
    high: float | None = None
    options: tuple[str, ...] | None = None
    affects: str = "TRAINING"
    hpo: bool = False
    unused: bool = False
    parse: Callable[[str], Any] | None = None
    stands_for: str | None = None
    turns_off: str | None = None

    @property
    def is_fixed_by_training(self) -> bool:
        return self.affects in ("TRAINING", "ARCHITECTURE")

    def converted(self, value: object) -> Any:
        """The value as this parameter's type and within its limits, or ValueError."""
        if self.options:
            return as_option(self.options, value)
        return read_value(self.type, value, self.low, self.high, self.parse)


def setting(
    default: object,
    description: str,
    *,
    low: float | None = None,
    high: float | None = None,
    options: Sequence[str] | None = None,
    header: str | None = None,
    affects: str = "TRAINING",
    hpo: bool = False,
    unused: bool = False,
    parse: Callable[[str], Any] | None = None,
    turns_off: str | None = None,
) -> Any:
    """Declare an int, float, bool or str field.

    `parse` reads text such as "7KiB", and raises ValueError. `unused` marks a parameter of OTX 1.6 that is accepted
    but has no effect. A subclass that only changes the default may write `name: int = 5`. `turns_off` names the
    switch that would choose this value automatically, and that stating the value turns off.
    """
    if unused:
        description = f"Accepted for OTX 1.6, but has no effect. {description}"
    reading = {"low": low, "high": high, "options": None if options is None else tuple(options), "parse": parse}
    effect = {"affects": affects, "hpo": hpo, "unused": unused, "turns_off": turns_off}
    return field(default=default, metadata={"description": description, "header": header, **reading, **effect})


def old_name(today: str, unset: object) -> Any:
    """Declare the name that OTX 1.6 has for another parameter. A value other than `unset` is handed on to that one."""
    facts = {"description": f"The name of OTX 1.6 for {today}.", "header": None, "stands_for": today}
    return field(default=unset, metadata=facts)


def group(parameters: Callable[[], Settings], description: str, *, header: str | None = None) -> Settings:
    """Declare a field that holds another dataclass of parameters."""
    return field(default_factory=parameters, metadata={"description": description, "header": header})


def declared(settings: Dataclass) -> dict[str, Declaration]:
    """Every parameter by its dotted name, in the order of declaration."""
    found: dict[str, Declaration] = {}
    for name, member in _list_members(settings.__class__).items():
        if is_dataclass(member.type):
            found |= {f"{name}.{inner}": leaf for inner, leaf in declared(getattr(settings, name)).items()}
        else:
            found[name] = replace(member, value=getattr(settings, name))
    for name in getattr(settings, "without_effect", ()):
        if not found[name].unused:
            found[name] = replace(found[name], unused=True, hpo=False, description=NO_EFFECT)
    return found


def values_of(settings: Dataclass) -> JsonObject:
    """The values as nested plain dicts."""
    return dataclasses.asdict(settings)


def flatten(nested: Mapping[str, object]) -> dict[str, Any]:
    """The values of nested mappings by dotted name."""
    return {key: value for key, value in _walk_values(nested) if not isinstance(value, Mapping)}


def with_values(settings: Settings, values: Mapping[str, object], source: str, *, quiet: bool = False) -> Settings:
    """A copy with the given values, under nested or dotted keys. Each fault is an InputError naming `source`.

    Changing a parameter that has no effect logs a warning. Pass `quiet` for values that no user has just stated.
    """
    changed = _replace_values(settings, check_values(settings, values, source))
    if not quiet:
        warn_of_unused(settings, changed, source)
    return changed


def warn_of_unused(before: Dataclass, after: Dataclass, source: str) -> None:
    """Log the parameters that were given a new value in `after`, although they have no effect."""
    old, unused = declared(before), {key: leaf for key, leaf in declared(after).items() if leaf.unused}
    if idle := [key for key, new in unused.items() if new.value not in (new.default, old[key].value)]:
        logger.warning("In %s, these parameters have no effect here: %s", source, ", ".join(idle))


def with_switches_for(settings: Settings, stated: Collection[str]) -> Settings:
    """A copy in which no unstated switch overrules a stated value, as a threshold from validation would."""
    switches = (leaf.turns_off for name, leaf in declared(settings).items() if name in stated)
    return _replace_values(settings, {switch: False for switch in switches if switch and switch not in stated})


def check_values(settings: Dataclass, values: Mapping[str, object], source: str) -> dict[str, Any]:
    """The values by today's dotted names, each as its parameter's type."""
    known = declared(settings)
    changes: dict[str, Any] = {}
    for key, value in _walk_values(values):
        if key in changes:
            raise InputError(f"In {source}, {key} is given twice.")
        if key in known:
            with naming(f"In {source}, {key}"):
                changes[key] = known[key].converted(value)
        elif value not in (None, {}) or not any(name.startswith(f"{key}.") for name in known):  # a group may be empty
            raise InputError(f"In {source}, {_explain_unknown(key, known)}")
    for key in [key for key in changes if known[key].stands_for and changes[key] != known[key].default]:
        today = known[key].stands_for or key
        with naming(f"In {source}, {key}"):
            changes[today] = known[today].converted(changes.pop(key))
    return changes


def describe(settings: Dataclass, header: str) -> JsonObject:
    """The parameters in the layout of configuration.yaml, with the instance's values as the defaults."""
    return _describe_group(settings, declared(settings), "", header, "") | {"type": "CONFIGURABLE_PARAMETERS"}


def to_configurable(settings: Dataclass, header: str) -> ConfigurableParameters:
    """The parameters as the object that a host of OTX 1.6 expects."""
    return create(describe(settings, header), source=header)


def hyper_parameters(
    layout: Mapping[str, object], settings: Dataclass, stated: Collection[str] | None = None
) -> ConfigurableParameters:
    """A template's parameters as a host would set them: with the `stated` values assigned, or else all in use."""
    config, known = create(layout), declared(settings)
    names = [name for name, leaf in known.items() if (not leaf.unused if stated is None else name in stated)]
    assign(config, {name: known[name].value for name in names})
    return config


def assign(config: ParameterGroup, values: Mapping[str, object]) -> None:
    """Set parameters by their dotted names. One that a layout of OTX 1.6 lacks is added to it."""
    for name, value in values.items():
        *groups, leaf = name.split(".")
        holder = config
        for each in groups:
            if each not in holder.groups:
                holder.add_member(each, ParameterGroup(to_heading(each)))
            holder = getattr(holder, each)
        if leaf not in holder.parameters:
            entry = {"type": _LEAF_TYPES[type(value)], "default_value": value}
            holder.add_member(leaf, value, complete_metadata(leaf, entry))
        setattr(holder, leaf, value)


def make_parameters_class(values: Mapping[str, object] | ParameterGroup, name: str = "Parameters") -> type:
    """A dataclass for a task that declares none: of a template's plain values, or of a layout of OTX 1.6."""
    members: list[Any] = []
    for key in [*values.parameters, *values.groups] if isinstance(values, ParameterGroup) else values:
        value = getattr(values, key) if isinstance(values, ParameterGroup) else values[key]
        if isinstance(value, Mapping | ParameterGroup):
            kind = make_parameters_class(value, key)
            members.append((key, kind, group(kind, "")))
            continue
        facts = values.get_metadata(key) if isinstance(values, ParameterGroup) else {}
        options = list(facts["options"].values()) if isinstance(facts.get("options"), dict) else None
        default = str(value) if isinstance(value, str) else value
        if type(default) not in _LEAF_TYPES:
            raise InputError(f"The parameter {key} must be a number, a switch or a text, not {value!r}.")
        limits: dict[str, Any] = {"low": facts.get("min_value"), "high": facts.get("max_value"), "options": options}
        affects = str(facts.get("affects_outcome_of", "NONE"))
        members.append((key, type(default), setting(default, facts.get("description", ""), affects=affects, **limits)))
    return dataclasses.make_dataclass(name, members, frozen=True)


def from_configurable(settings: Settings, config: ParameterGroup) -> Settings:
    """A copy with the values that `config` holds. Those that have no counterpart give one warning."""
    known, held = declared(settings), {key: getattr(holder, name) for key, holder, name in walk_parameters(config)}
    if foreign := [key for key in held if key not in known]:
        logger.warning("This task has no such parameters, and ignores them: %s", ", ".join(foreign))
    return with_values(settings, {key: held[key] for key in held if key in known}, "the hyper-parameters", quiet=True)


def find_stated(defaults: Dataclass, config: ParameterGroup) -> frozenset[str]:
    """The parameters that a host has assigned, or that differ from the template's defaults."""
    known = declared(defaults)
    held = [(key, holder, name) for key, holder, name in walk_parameters(config) if key in known]
    values = check_values(defaults, {key: getattr(holder, name) for key, holder, name in held}, "the hyper-parameters")
    assigned = {known[key].stands_for or key for key, holder, name in held if holder.is_assigned(name)}
    return frozenset(name for name, value in values.items() if name in assigned or value != known[name].value)


@cache
def _list_members(cls: type) -> dict[str, Declaration]:
    """The direct ones, groups included."""
    types = get_type_hints(cls)
    facts: dict[str, Mapping[str, Any]] = {}
    for base in reversed(cls.__mro__):  # a field redeclared with a bare default keeps the facts of its base
        facts |= {each.name: each.metadata for each in (fields(base) if is_dataclass(base) else ()) if each.metadata}
    members = {}
    for each in fields(cls):
        name, kind = each.name, types[each.name]
        if name not in facts or not (kind in _LEAF_TYPES or is_dataclass(kind)):
            raise TypeError(f"{cls.__name__}.{name} must be a group(), or a setting() of int, float, bool or str.")
        if name in GROUP_FIELDS or hasattr(ParameterGroup, name):
            raise TypeError(f"{cls.__name__}.{name} needs another name: configuration.yaml uses this one.")
        texts = {**facts[name], "header": facts[name]["header"] or to_heading(name)}
        members[name] = Declaration(type=kind, default=each.default, value=each.default, **texts)
    return members


def _walk_values(nested: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in nested.items():
        if isinstance(value, Mapping) and value:
            yield from _walk_values(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _explain_unknown(key: str, known: Mapping[str, Declaration]) -> str:
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return f"{key} is a group. Give a value to one of its parameters, such as {inside[0]}."
    namesakes = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f"Did you mean '{namesakes[0]}'?" if len(namesakes) == 1 else nearest_hint(key, namesakes or known)
    return " ".join(filter(None, [f"there is no parameter '{key}'.", hint, "`params --help` lists them."]))


def _replace_values(settings: Settings, changes: Mapping[str, object], prefix: str = "") -> Settings:
    values = {}
    for each in fields(settings):
        key, old = prefix + each.name, getattr(settings, each.name)
        is_group = is_dataclass(type(old))
        values[each.name] = _replace_values(old, changes, f"{key}.") if is_group else changes.get(key, old)
    return replace(settings, **values)


def _describe_group(
    settings: Dataclass, leaves: Mapping[str, Declaration], prefix: str, header: str, description: str
) -> dict[str, object]:
    members = {
        name: _describe_group(getattr(settings, name), leaves, f"{prefix}{name}.", member.header, member.description)
        if is_dataclass(member.type)
        else _describe_leaf(name, leaves[prefix + name])
        for name, member in _list_members(settings.__class__).items()
    }
    visible = any(member["visible_in_ui"] for member in members.values())
    return {"type": "PARAMETER_GROUP", "header": header, "description": description, "visible_in_ui": visible} | members


def _describe_leaf(name: str, leaf: Declaration) -> dict[str, object]:
    layout = {
        "type": "SELECTABLE" if leaf.options else _LEAF_TYPES[leaf.type],
        "header": leaf.header,
        "description": leaf.description,
        "default_value": leaf.value,
        "value": leaf.value,
        "warning": None,
        "editable": True,
        "visible_in_ui": not (leaf.unused or leaf.stands_for),
        "affects_outcome_of": "NONE" if leaf.unused else leaf.affects,
        "auto_hpo_state": "possible" if leaf.hpo else "not_possible",
    }
    if leaf.options:
        options = {re.sub(r"\W+", "_", text).strip("_").upper(): text for text in leaf.options}
        if len(options) < len(leaf.options):
            options = {text: text for text in leaf.options}
        layout |= {"enum_name": name.title().replace("_", ""), "options": options}
    elif leaf.type in (int, float):
        layout |= {"min_value": leaf.low, "max_value": leaf.high}
    return layout
