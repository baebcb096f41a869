"""Datasets that hold items as arrays, and make an entity only when it is indexed.

The shipped tasks read the arrays, so a million boxes never become a million entities. A plugin that indexes the
dataset gets real entities, and whatever it changes in them counts.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, MutableSequence, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from otx.api.entities.annotation import AnnotationSceneKind
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.shapes.keypoints import Keypoint
from otx.api.entities.subset import Subset
from otx.api.entities.task_type import TaskType
from otx.data.checks.problems import Problem
from otx.data.entities.to_entities import entity_from_item
from otx.data.labels import label_names
from otx.runtime.items import Item, Prediction
from otx.runtime.seen_images import SeenImages

Attach = Callable[[DatasetItemEntity, Prediction], None]


@dataclass(eq=False, slots=True)
class Row:
    item: Item | None  # None for an entity that was appended
    subset: Subset
    entity: DatasetItemEntity | None = None
    made_as: object = None  # the entity's state when it last agreed with the arrays
    prediction: Prediction | None = None
    attach: Attach | None = None  # puts the prediction on an entity

    @property
    def is_unchanged(self) -> bool:
        return self.item is not None and (self.entity is None or _snapshot_entity(self.entity) == self.made_as)


class ItemDataset(DatasetEntity):
    """What a dataset adapter gives.

    `seen` is set where the subsets were checked and divided for one starting model, whose images it lists. A task then
    trains on them as they are.
    """

    problems: list[Problem] | None = None  # those that were found in its files, for a report
    shows_truth = True

    def __init__(
        self, rows: Iterable[Row], schema: LabelSchemaEntity, task: TaskType, seen: SeenImages | None = None
    ) -> None:
        super().__init__()
        self.schema, self.task, self.seen = schema, task, seen
        self.rows = list(rows)
        self._items = _Entities(self)  # type: ignore[assignment]

    def items(self, schema: LabelSchemaEntity | None = None) -> list[Item] | None:
        """The arrays, unless an entity was changed or `schema` has other labels than theirs."""
        has_same_labels = schema is None or label_names(schema) == label_names(self.schema)
        if has_same_labels and all(row.is_unchanged for row in self.rows):
            return [row.item for row in self.rows if row.item]
        return None

    def get_combined_subset(self, subsets: Collection[Subset]) -> Self:
        return self.with_rows(row for row in self.rows if (row.entity or row).subset in subsets)

    def with_rows(self, rows: Iterable[Row]) -> Self:
        other = copy(self)
        other.rows, other._items = list(rows), _Entities(other)  # type: ignore[assignment]
        return other

    def entity(self, row: Row) -> DatasetItemEntity:
        if row.entity is None:
            assert row.item is not None
            row.entity = entity_from_item(row.item, self.schema, self.task, row.subset, self.shows_truth)
            if row.prediction is not None and row.attach:
                row.attach(row.entity, row.prediction)
            row.made_as = _snapshot_entity(row.entity)
        return row.entity


class PredictionDataset(ItemDataset):
    """What a command gives `infer`. Its entities show no truth, and it keeps a shipped task's predictions as arrays."""

    shows_truth = False
    threshold: float | None = None  # of the predictions that its entities show, in place of the model's own
    condensed: Sequence[Prediction] | None = None  # what the task's own metrics need of each prediction

    def set_predictions(self, predictions: Iterable[Prediction], attach: Attach) -> None:
        for row, prediction in zip(self.rows, predictions, strict=True):
            row.prediction, row.attach = prediction, attach
            if row.entity is not None:
                attach(row.entity, prediction)
                row.made_as = _snapshot_entity(row.entity)

    def with_empty_annotations(
        self, annotation_kind: AnnotationSceneKind = AnnotationSceneKind.PREDICTION
    ) -> DatasetEntity:
        if self.items() is None:
            return super().with_empty_annotations(annotation_kind)
        return self.with_rows(Row(row.item, row.subset) for row in self.rows)


class _Entities(MutableSequence[DatasetItemEntity]):
    """The list that `DatasetEntity` works on."""

    def __init__(self, dataset: ItemDataset) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset.rows)

    def __iter__(self) -> Iterator[DatasetItemEntity]:
        return map(self._dataset.entity, self._dataset.rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Iterable) and list(self) == list(other)

    def __getitem__(self, key: Any) -> Any:
        rows = self._dataset.rows[key]
        return list(map(self._dataset.entity, rows)) if isinstance(key, slice) else self._dataset.entity(rows)

    def __setitem__(self, index: Any, entity: Any) -> None:
        self._dataset.rows[index] = Row(None, entity.subset, entity)

    def __delitem__(self, key: Any) -> None:
        del self._dataset.rows[key]

    def insert(self, index: int, entity: DatasetItemEntity) -> None:
        self._dataset.rows.insert(index, Row(None, entity.subset, entity))


def _snapshot_entity(entity: DatasetItemEntity) -> object:
    """All that a task reads of an entity."""
    annotations = [
        (
            each.shape.bounds,
            [at if isinstance(at, Keypoint) else (at.x, at.y) for at in getattr(each.shape, "points", ())],
            [(scored.name, scored.probability) for scored in each.get_labels(include_empty=True)],
        )
        for each in (entity.roi, *entity.annotation_scene.annotations)
    ]
    return entity.media, getattr(entity.media, "is_replaced", True), annotations, set(entity.ignored_labels)
