"""Data for a model that knows classes already: which of those stay, and which each dataset was labelled for."""

from dataclasses import dataclass, replace

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.task_type import TaskType
from otx.data.labels import build_schema, label_names
from otx.data.reading import Reader


@dataclass(frozen=True)
class EarlierLabels:
    schema: LabelSchemaEntity
    keep: str = "Auto"  # or Always or Never

    def merged(self, new: LabelSchemaEntity, task: TaskType) -> LabelSchemaEntity:
        """The data's labels, after the model's where those stay."""
        old_names, new_names = label_names(self.schema), label_names(new)
        if self.keep == "Never" or (self.keep == "Auto" and set(old_names) & set(new_names)):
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
