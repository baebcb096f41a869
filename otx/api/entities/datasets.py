"""A list of dataset items."""

import copy
from collections.abc import Collection, Iterable, Iterator
from types import GenericAlias
from typing import overload

from otx.api.entities.annotation import Annotation, AnnotationSceneEntity, AnnotationSceneKind, labels_in
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.id import NamedEnum
from otx.api.entities.label import LabelEntity
from otx.api.entities.subset import Subset


class DatasetPurpose(NamedEnum):
    INFERENCE = 0
    TRAINING = 1
    EVALUATION = 2
    GENERATING_OUTPUT = 3
    TEMPORARY_DATASET = 4
    TASK_INFERENCE = 5


class DatasetEntity:
    """Items of all subsets, in order."""

    def __init__(
        self, items: Iterable[DatasetItemEntity] | None = None, purpose: DatasetPurpose = DatasetPurpose.INFERENCE
    ) -> None:
        self._items = [] if items is None else list(items)
        self.purpose = purpose

    def __class_getitem__(cls, item_type: type) -> GenericAlias:
        return GenericAlias(cls, item_type)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[DatasetItemEntity]:
        return iter(self._items)

    @overload
    def __getitem__(self, key: int) -> DatasetItemEntity: ...
    @overload
    def __getitem__(self, key: slice | list[int]) -> list[DatasetItemEntity]: ...
    def __getitem__(self, key: int | slice | list[int]) -> DatasetItemEntity | list[DatasetItemEntity]:
        return [self._items[index] for index in key] if isinstance(key, list) else self._items[key]

    def __add__(self, other: Iterable[DatasetItemEntity]) -> "DatasetEntity":
        return DatasetEntity([*self, *other], self.purpose)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DatasetEntity) and (self.purpose, self._items) == (other.purpose, other._items)

    def __repr__(self) -> str:
        return f"DatasetEntity(size={len(self)}, purpose={self.purpose})"

    def append(self, item: DatasetItemEntity) -> None:
        self._items.append(item)

    def remove(self, item: DatasetItemEntity) -> None:
        self._items.remove(item)

    def remove_at_indices(self, indices: Iterable[int]) -> None:
        positions = range(len(self))
        for index in sorted({positions[index] for index in indices}, reverse=True):
            del self._items[index]

    def get_subset(self, subset: Subset) -> "DatasetEntity":
        """The items of one subset: the same objects, not copies."""
        return self.get_combined_subset([subset])

    def get_combined_subset(self, subsets: Collection[Subset]) -> "DatasetEntity":
        return DatasetEntity((item for item in self if item.subset in subsets), self.purpose)

    def with_empty_annotations(
        self, annotation_kind: AnnotationSceneKind = AnnotationSceneKind.PREDICTION
    ) -> "DatasetEntity":
        """New items on the same media and without labels, to receive predictions."""
        emptied = DatasetEntity(map(copy.copy, self), self.purpose)
        for item in emptied:
            item.annotation_scene = AnnotationSceneEntity([], annotation_kind)
            item.roi = Annotation(item.roi.shape, [])
            item.ignored_labels = set(item.ignored_labels)
            item.set_metadata(item.get_metadata())  # a list of its own, so that inference leaves the truth alone
        return emptied

    def get_labels(self, include_empty: bool = False) -> list[LabelEntity]:
        """Each label in the items' scenes, once."""
        return labels_in((each for item in self for each in item.annotation_scene.annotations), include_empty)
