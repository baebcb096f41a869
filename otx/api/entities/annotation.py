"""Labelled shapes, and all of them on one image."""

from collections.abc import Iterable
from datetime import UTC, datetime

from otx.api.entities.id import ID, Identified, NamedEnum
from otx.api.entities.label import LabelEntity
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.shapes.shape import Shape


class Annotation(Identified):
    __slots__ = ("_labels", "shape")

    def __init__(self, shape: Shape, labels: Iterable[ScoredLabel], id: str | None = None) -> None:
        super().__init__(id)
        self.shape = shape
        self._labels = list(labels)

    def get_labels(self, include_empty: bool = False) -> list[ScoredLabel]:
        return [label for label in self._labels if include_empty or not label.is_empty]

    def get_label_ids(self, include_empty: bool = False) -> set[ID]:
        return {label.id_ for label in self.get_labels(include_empty)}

    def append_label(self, label: ScoredLabel) -> None:
        self._labels.append(label)

    def set_labels(self, labels: Iterable[ScoredLabel]) -> None:
        self._labels = list(labels)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Annotation):
            return False
        return (self.id_, self._labels, self.shape) == (other.id_, other._labels, other.shape)

    def __repr__(self) -> str:
        return f"Annotation(shape={self.shape}, labels={self._labels}, id={self.id_})"


class AnnotationSceneKind(NamedEnum):
    NONE = 0
    ANNOTATION = 1
    PREDICTION = 2
    EVALUATION = 3
    INTERMEDIATE = 4
    TASK_PREDICTION = 5


class AnnotationSceneEntity(Identified):
    """The annotations of one image, by a person or by a model."""

    def __init__(
        self,
        annotations: list[Annotation],
        kind: AnnotationSceneKind,
        editor: str = "",
        creation_date: datetime | None = None,
        id: str | None = None,
    ) -> None:
        super().__init__("" if id is None else id)
        self.annotations = annotations
        self.kind = kind
        self.editor_name = editor
        self.creation_date = creation_date or datetime.now(UTC)

    @property
    def shapes(self) -> list[Shape]:
        return [annotation.shape for annotation in self.annotations]

    def append_annotation(self, annotation: Annotation) -> None:
        self.annotations.append(annotation)

    def append_annotations(self, annotations: Iterable[Annotation]) -> None:
        self.annotations.extend(annotations)

    def get_labels(self, include_empty: bool = False) -> list[LabelEntity]:
        """Each label in the scene, once."""
        return labels_in(self.annotations, include_empty)

    def get_label_ids(self, include_empty: bool = False) -> set[ID]:
        return {label.id_ for label in self.get_labels(include_empty)}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, AnnotationSceneEntity):
            return False
        return (self.id_, self.kind, self.annotations) == (other.id_, other.kind, other.annotations)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(annotations={self.annotations}, kind={self.kind})"


class NullAnnotationSceneEntity(AnnotationSceneEntity):
    """The scene of an image that has not been annotated."""

    def __init__(self) -> None:
        super().__init__([], AnnotationSceneKind.NONE)


def labels_in(annotations: Iterable[Annotation], include_empty: bool) -> list[LabelEntity]:
    """Each label on the annotations once, in order of appearance."""
    return list(dict.fromkeys(scored.label for each in annotations for scored in each.get_labels(include_empty)))
