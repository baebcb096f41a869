"""Data for a model that knows classes already: which of those stay, and which each dataset was labelled for."""

from copy import copy
from dataclasses import dataclass, replace
from itertools import count

from otx.api.entities.id import ID
from otx.api.entities.label_schema import LabelGroup, LabelSchemaEntity
from otx.api.entities.task_type import TaskType
from otx.data.checks.reading import Reader
from otx.data.labels import build_schema, label_names


@dataclass(frozen=True)
class EarlierLabels:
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


def mark_unchecked(reader: Reader, schema: LabelSchemaEntity) -> None:
    """An image was not checked for the labels that its dataset neither declares nor uses."""
    names, entries = label_names(schema), [entry for subset in reader.entries.values() for entry in subset]
    checked = {root: {n for n, name in enumerate(names) if name in own} for root, own in reader.declared_by.items()}
    for entry in entries:
        checked[entry.findings.root].update(entry.item.truth.labels.tolist())
    for entry in entries:
        unchecked = set(range(len(names))) - checked[entry.findings.root]
        entry.item = replace(entry.item, ignored_labels=tuple(sorted({*entry.item.ignored_labels, *unchecked})))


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
