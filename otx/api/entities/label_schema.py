"""The labels of a task, their groups and their hierarchy."""

from collections.abc import Iterable
from enum import Enum
from typing import Self

from otx.api.entities.id import ID, Identified, new_id
from otx.api.entities.label import LabelEntity


class LabelGroupExistsException(ValueError):
    """The schema already has a group of this name."""


class LabelGroupType(Enum):
    EXCLUSIVE = 1
    EMPTY_LABEL = 2


def natural_sort_label_id(target: LabelEntity) -> tuple[bool, int, str]:
    """The sort key of class order: ids made of digits by number, then the others as text."""
    numeric = target.id_.isdecimal()
    return not numeric, int(target.id_) if numeric else 0, target.id_


def _with_id(label: LabelEntity) -> LabelEntity:
    if not label.id_:
        label.id_ = new_id()
    return label


class LabelGroup(Identified):
    """Labels of which an image or object has at most one."""

    def __init__(
        self,
        name: str,
        labels: Iterable[LabelEntity],
        group_type: LabelGroupType = LabelGroupType.EXCLUSIVE,
        id: str | None = None,
    ) -> None:
        super().__init__(id)
        self.name = name
        self.labels = sorted(map(_with_id, labels), key=natural_sort_label_id)
        self.group_type = group_type

    def is_single_label(self) -> bool:
        return len(self.labels) == 1

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LabelGroup):
            return False
        return (self.id_, self.group_type, set(self.labels)) == (other.id_, other.group_type, set(other.labels))

    def __repr__(self) -> str:
        return f"LabelGroup(id={self.id_}, name={self.name}, group_type={self.group_type}, labels={self.labels})"


class LabelTree:
    """Which label is a kind of which. A label outside the tree has no relatives."""

    def __init__(self) -> None:
        self._children: dict[LabelEntity, list[LabelEntity]] = {}
        self._parents: dict[LabelEntity, LabelEntity] = {}

    @property
    def nodes(self) -> list[LabelEntity]:
        return list(self._children)

    @property
    def edges(self) -> list[tuple[LabelEntity, LabelEntity]]:
        """Pairs of child and parent."""
        return list(self._parents.items())

    def add_node(self, node: LabelEntity) -> None:
        self._children.setdefault(_with_id(node), [])

    def add_child(self, parent: LabelEntity, child: LabelEntity) -> None:
        if child in self.get_ancestors(parent):
            raise ValueError(f"'{child.name}' cannot be a child of '{parent.name}': it would be its own ancestor.")
        if self._parents.get(child, parent) != parent:
            raise ValueError(f"'{child.name}' is already a child of '{self._parents[child].name}'.")
        if child not in self._parents:
            self.add_node(child)
            self.add_node(parent)
            self._parents[child] = parent
            self._children[parent].append(child)

    def get_parent(self, label: LabelEntity) -> LabelEntity | None:
        return self._parents.get(label)

    def get_children(self, parent: LabelEntity) -> list[LabelEntity]:
        return list(self._children.get(parent, ()))

    def get_descendants(self, parent: LabelEntity) -> list[LabelEntity]:
        descendants = self.get_children(parent)
        for label in descendants:  # grows while it is walked, level by level
            descendants.extend(self._children[label])
        return descendants

    def get_ancestors(self, label: LabelEntity) -> list[LabelEntity]:
        """The label itself, its parent, and so on up to the root."""
        line = [label]
        while line[-1] in self._parents:
            line.append(self._parents[line[-1]])
        return line

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LabelTree) and (set(self.nodes), self._parents) == (set(other.nodes), other._parents)


class LabelSchemaEntity:
    def __init__(self, label_tree: LabelTree | None = None, label_groups: Iterable[LabelGroup] | None = None) -> None:
        self.label_tree = label_tree or LabelTree()
        self._groups = list(label_groups or ())

    @classmethod
    def from_labels(cls, labels: Iterable[LabelEntity]) -> Self:
        """A schema of one exclusive group."""
        return cls(label_groups=[LabelGroup("from_label_list", labels)])

    def get_labels(self, include_empty: bool) -> list[LabelEntity]:
        """The labels in class order."""
        labels = dict.fromkeys(label for group in self._groups for label in group.labels)
        return sorted((label for label in labels if include_empty or not label.is_empty), key=natural_sort_label_id)

    def get_label_ids(self, include_empty: bool) -> list[ID]:
        return [label.id_ for label in self.get_labels(include_empty)]

    def get_groups(self, include_empty: bool = False) -> list[LabelGroup]:
        return [group for group in self._groups if include_empty or group.group_type != LabelGroupType.EMPTY_LABEL]

    def add_group(self, label_group: LabelGroup) -> None:
        if self.get_label_group_by_name(label_group.name):
            raise LabelGroupExistsException(f"The schema already has a group named '{label_group.name}'.")
        self._groups.append(label_group)

    def get_label_group_by_name(self, group_name: str) -> LabelGroup | None:
        return next((group for group in self._groups if group.name == group_name), None)

    def get_group_containing_label(self, label: LabelEntity) -> LabelGroup | None:
        return next((group for group in self._groups if label in group.labels), None)

    def add_child(self, parent: LabelEntity, child: LabelEntity) -> None:
        self.label_tree.add_child(parent, child)

    def get_parent(self, label: LabelEntity) -> LabelEntity | None:
        return self.label_tree.get_parent(label)

    def get_children(self, parent: LabelEntity) -> list[LabelEntity]:
        return self.label_tree.get_children(parent)

    def get_descendants(self, parent: LabelEntity) -> list[LabelEntity]:
        return self.label_tree.get_descendants(parent)

    def get_ancestors(self, label: LabelEntity) -> list[LabelEntity]:
        """The label itself, its parent, and so on up to the root."""
        return self.label_tree.get_ancestors(label)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LabelSchemaEntity):
            return False
        return self.label_tree == other.label_tree and self._groups == other._groups

    def __repr__(self) -> str:
        return f"LabelSchemaEntity(label_groups={self._groups})"
