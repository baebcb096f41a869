"""Label schemas, moving items between them, and which names of labels and folders say good or defective."""

import colorsys
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from otx.api.entities.color import Color
from otx.api.entities.id import ID
from otx.api.entities.label import LabelEntity
from otx.api.entities.label_schema import LabelGroup, LabelGroupType, LabelSchemaEntity
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.records import ANOMALOUS, NORMAL
from otx.runtime.items import IGNORED, Array, Item

# Anomaly data in folders, in tables and in memory is all judged by these words.
_GOOD = "good|normal|nominal|ok|okay|pass|passed|flawless|healthy|intact|accept|accepted|gut|io|良品|正常|合格"
_BAD = "bad|ng|nok|ko|nio|defects|defective|anomalies|anomalous|abnormal|fail|failed|faulty|rejects?|rejected"
_BAD += "|broken|damaged|不良|不良品|异常|不合格"
_FAULT = f"{_BAD}|defect|anomaly|faults?"
_NOT = "no|non|not|without"
_END = "(images?|imgs|parts|samples|front|train|test)?"
_GOOD_NAME = re.compile(f"(is|mt|train|test)?({_GOOD}|free|({_FAULT})free|({_NOT})({_FAULT})){_END}")
_BAD_NAME = re.compile(f"(is|has|train|test)?({_FAULT}|({_NOT})({_GOOD})){_END}")
_HINTS_AT_GOOD = re.compile(rf"\b({_GOOD}|({_NOT}) ({_FAULT})|({_FAULT}) free|false (alarm|positive|reject)s?)\b")


def label_names(schema: LabelSchemaEntity) -> list[str]:
    return [label.name for label in schema.get_labels(include_empty=False)]


def defect_labels(schema: LabelSchemaEntity) -> list[int]:
    return [number for number, label in enumerate(schema.get_labels(include_empty=False)) if label.is_anomalous]


def build_schema(
    task: TaskType, names: Sequence[str], groups: Mapping[str, Sequence[str]], parents: Mapping[str, str]
) -> LabelSchemaEntity:
    """Labels numbered in the given order. With `groups`, a label outside them all is present or absent on its own."""
    labels = {
        name: LabelEntity(name, task.domain, _colour(n), id=ID(n), is_anomalous=task.is_anomaly and name == ANOMALOUS)
        for n, name in enumerate(names)
    }
    ungrouped = dict(labels)
    members: dict[str, list[LabelEntity]] = {}
    for group, group_names in (groups or {"labels": names}).items():
        chosen = [name for name in dict.fromkeys(group_names) if name in ungrouped]
        if len(chosen) > 1 or not groups:
            members[group] = [ungrouped.pop(name) for name in chosen]
    members |= {f"labels___{name}": [label] for name, label in ungrouped.items()}
    schema = LabelSchemaEntity()
    for number, (group, group_labels) in enumerate(members.items()):
        schema.add_group(LabelGroup(group, group_labels, id=ID(f"{number:024x}")))
    if len(members) > 1:
        empty = LabelEntity("Empty label", task.domain, Color(42, 43, 46), is_empty=True, id=ID(len(labels)))
        name = "empty_label" if "empty" in members else "empty"
        schema.add_group(LabelGroup(name, [empty], LabelGroupType.EMPTY_LABEL, id=ID(f"{len(members):024x}")))
    for name, parent in parents.items():
        if name in labels and parent in labels:
            schema.add_child(labels[parent], labels[name])
    return schema


def _colour(number: int) -> Color:
    hue = (0.33 + number * 0.618034) % 1  # steps of the golden ratio keep any number of hues far apart
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.75, 0.95))
    return Color(red, green, blue)


class Hierarchy:
    """The rules of a schema for whole-image labels, by position."""

    def __init__(self, schema: LabelSchemaEntity) -> None:
        labels = schema.get_labels(include_empty=False)
        position = {label: number for number, label in enumerate(labels)}
        self.lineages = [{n, *(position[a] for a in schema.get_ancestors(label))} for n, label in enumerate(labels)]
        groups = [{position[label] for label in g.labels if label in position} for g in schema.get_groups()]
        self.exclusive = [group for group in groups if len(group) > 1]
        self.needs_label = len(groups) == 1 and bool(self.exclusive)

    def complete(self, labels: Iterable[int]) -> tuple[set[int], set[int]]:
        """The labels with their ancestors; and all labels of each group that has two of those, and below it."""
        present = set().union(*(self.lineages[label] for label in labels))
        clashing = set().union(*(group for group in self.exclusive if len(group & present) > 1))
        return present, {n for n, lineage in enumerate(self.lineages) if lineage & clashing} if clashing else clashing


def relabel(items: Iterable[Item], old_names: Sequence[str], new_names: Sequence[str]) -> list[Item]:
    """Items whose labels index `new_names`. Rows of a label that it lacks are dropped, and such pixels ignored."""
    if list(old_names) == list(new_names):
        return list(items)
    position = {name: number for number, name in enumerate(new_names)}
    table = np.array([position.get(name, -1) for name in old_names], np.int64)
    index_table = np.array([0, *np.where(table < 0, IGNORED, table + 1), IGNORED], np.int16)  # -1 finds the last
    moved = []
    for item in items:
        truth = replace(item.truth, labels=table[item.truth.labels])
        truth = truth if truth.labels.min(initial=0) >= 0 else truth[truth.labels >= 0]
        index_map = item.index_map and partial(_renumber, item.index_map, index_table)
        ignored = tuple(int(table[label]) for label in item.ignored_labels if table[label] >= 0)
        moved.append(replace(item, truth=truth, index_map=index_map, ignored_labels=ignored))
    return moved


def _renumber(index_map: Callable[[], Array], table: Array) -> Array:
    return table[index_map()]


@dataclass(frozen=True)
class EarlierLabels:
    """The classes of a starting model, and whether they stay."""

    schema: LabelSchemaEntity
    keep: str = "Auto"  # or Always, which is the same, or Never

    def merged(self, new: LabelSchemaEntity, task: TaskType) -> LabelSchemaEntity:
        """The data's labels, after the model's where those stay."""
        old_names, new_names = label_names(self.schema), label_names(new)
        if self.keep == "Never" or set(old_names) <= set(new_names):
            return new
        if set(new_names) <= set(old_names):
            return self.schema
        groups: dict[str, list[str]] = {}
        parents: dict[str, str] = {}
        for schema in (self.schema, new):
            # New classes without groups of their own are of the kind that the model's are.
            if schema is self.schema or len(schema.get_groups()) > 1 or len(self.schema.get_groups()) == 1:
                for group in schema.get_groups():
                    name = "labels" if len(schema.get_groups()) == 1 else group.name
                    groups.setdefault(name, []).extend(label.name for label in group.labels)
            labels = schema.get_labels(include_empty=False)
            parents |= {label.name: parent.name for label in labels if (parent := schema.get_parent(label))}
        return build_schema(task, list(dict.fromkeys(old_names + new_names)), groups, parents)


def with_old_labels(schema: LabelSchemaEntity, old: LabelSchemaEntity, task: TaskType) -> LabelSchemaEntity:
    """A host's schema, or a new one with the host's own label objects and the model's labels that it lacks."""
    own = {label.name: label for label in schema.get_labels(include_empty=True)}
    ids = {label.id_ for label in own.values()}
    lacking = [label for label in old.get_labels(include_empty=False) if label.name not in own]
    # Every dataset has a label 0, so only a generated id can show that a label was renamed.
    lacking = [label for label in lacking if label.id_.isdecimal() or label.id_ not in ids]
    if not lacking:
        return schema

    merged = EarlierLabels(old).merged(schema, task)
    free_ids = (ID(number) for number in count() if ID(number) not in ids)
    empty = [label for label in merged.get_labels(include_empty=True) if label.is_empty]
    for label in [*lacking, *empty]:
        label = copy(label)
        label.id_ = next(free_ids) if label.id_.isdecimal() else label.id_
        own.setdefault(label.name, label)
    own |= {label.name: theirs for label in empty for theirs in schema.get_labels(True) if theirs.is_empty}

    extended = LabelSchemaEntity()
    for group in merged.get_groups(include_empty=True):
        members = [own[label.name] for label in group.labels if label.name in own]
        extended.add_group(LabelGroup(group.name, members, group.group_type, group.id_))
    for child, parent in merged.label_tree.edges:
        if child.name in own and parent.name in own:
            extended.add_child(own[parent.name], own[child.name])
    return extended


def stated_verdict(name: str) -> str | None:
    """NORMAL or ANOMALOUS, if the name of a folder, a label or a column says so."""
    words = _split_words(name)
    if _GOOD_NAME.fullmatch(words.replace(" ", "")):
        return NORMAL
    names_defect = re.search(rf"\b({_BAD})\b", words) and not _HINTS_AT_GOOD.search(words)
    return ANOMALOUS if names_defect or _BAD_NAME.fullmatch(words.replace(" ", "")) else None


def is_good_name(name: str) -> bool:
    return stated_verdict(name) == NORMAL


def judge(names: Sequence[str], has_good: bool) -> str | None:
    """The verdict on an image by its labels or its folders; None if that is unclear.

    Where the dataset `has_good` images under a name that says so, any other name is a kind of defect.
    """
    if verdicts := set(filter(None, map(stated_verdict, names))):
        return verdicts.pop() if len(verdicts) == 1 else None
    return ANOMALOUS if has_good and names and not _HINTS_AT_GOOD.search(_split_words(names[0])) else None


def unclear_verdict(what: str) -> str:
    return (
        f"it is not clear whether these images are good or defective. Name the {what} good or defective, "
        "whichever they are."
    )


def check_presumed_good(folders: dict[str, frozenset[bytes]], known: Set[bytes]) -> None:
    """Images without a verdict are good only where their folder holds some that are `known` as the model's own."""
    for folder, images in folders.items():
        if images.isdisjoint(known):
            raise InputError(f"{folder}: {unclear_verdict('folder')}")


def _split_words(name: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
