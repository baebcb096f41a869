"""One image, or a region of it, with its annotations."""

from collections.abc import Iterable, Sequence

from otx.api.entities.annotation import Annotation, AnnotationSceneEntity, labels_in
from otx.api.entities.id import Identified
from otx.api.entities.label import LabelEntity
from otx.api.entities.media import Array, IMedia2DEntity
from otx.api.entities.metadata import IMetadata, MetadataItemEntity
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.entities.subset import Subset


class DatasetItemEntity:
    """Media seen through a region of interest (ROI), whose labels are the whole-image labels.

    Without a `roi`, the scene's first full-box annotation becomes the ROI, or else a new unlabelled full box.
    """

    def __init__(
        self,
        media: IMedia2DEntity,
        annotation_scene: AnnotationSceneEntity,
        roi: Annotation | None = None,
        metadata: Iterable[MetadataItemEntity] | None = None,
        subset: Subset = Subset.NONE,
        ignored_labels: Iterable[LabelEntity] | None = None,
    ) -> None:
        self.media = media
        self.annotation_scene = annotation_scene
        self.roi = roi or next((a for a in annotation_scene.annotations if Rectangle.is_full_box(a.shape)), None)
        self.subset = subset
        self.ignored_labels = set(ignored_labels or ())
        self._metadata = list(metadata or ())

    @property
    def roi(self) -> Annotation:
        return self._roi

    @roi.setter
    def roi(self, roi: Annotation | None) -> None:
        self._roi = roi or Annotation(Rectangle.generate_full_box(), [])

    @property
    def numpy(self) -> Array:
        """The pixels of the ROI."""
        return self.media.roi_numpy(self.roi)

    def roi_numpy(self, roi: Annotation | None = None) -> Array:
        """The pixels of a region that is given relative to the item's own ROI."""
        if roi is None:
            return self.numpy
        return self.media.roi_numpy(Annotation(roi.shape.normalize_wrt_roi_shape(self.roi.shape), []))

    @property
    def width(self) -> int:
        x1, _, x2, _ = self.roi.shape.pixel_bounds(self.media.width, self.media.height)
        return x2 - x1

    @property
    def height(self) -> int:
        _, y1, _, y2 = self.roi.shape.pixel_bounds(self.media.width, self.media.height)
        return y2 - y1

    def get_annotations(
        self,
        labels: Sequence[LabelEntity] | None = None,
        include_empty: bool = False,
        include_ignored: bool = False,
        preserve_id: bool = False,
    ) -> list[Annotation]:
        """Copies of the labelled annotations whose centre lies in the ROI, relative to it."""
        region = self.roi.shape
        is_whole_image = Rectangle.is_full_box(region)
        names = None if labels is None else {label.name for label in labels}
        found = []
        for annotation in self.annotation_scene.annotations:
            kept = self._select(annotation, names, include_empty, include_ignored)
            if kept and (is_whole_image or region.contains_center(annotation.shape)):
                shape = annotation.shape.denormalize_wrt_roi_shape(region)
                found.append(Annotation(shape, kept, annotation.id_ if preserve_id else None))
        return found

    def get_roi_labels(
        self, labels: Sequence[LabelEntity] | None = None, include_empty: bool = False, include_ignored: bool = False
    ) -> list[LabelEntity]:
        """The whole-image labels, sorted by name."""
        names = None if labels is None else {label.name for label in labels}
        kept = dict.fromkeys(scored.label for scored in self._select(self.roi, names, include_empty, include_ignored))
        return sorted(kept, key=lambda label: label.name)

    def get_shapes_labels(
        self, labels: Sequence[LabelEntity] | None = None, include_empty: bool = False, include_ignored: bool = False
    ) -> list[LabelEntity]:
        """Each label on a shape in the ROI, once."""
        return labels_in(self.get_annotations(labels, include_empty, include_ignored), include_empty)

    def _select(
        self, annotation: Annotation, names: set[str] | None, include_empty: bool, include_ignored: bool
    ) -> list[ScoredLabel]:
        return [
            scored
            for scored in annotation.get_labels(include_empty)
            if (names is None or scored.name in names) and (include_ignored or scored.label not in self.ignored_labels)
        ]

    def append_annotations(self, annotations: Iterable[Annotation]) -> None:
        """Add shapes that are given relative to the ROI. One that rounds to no pixels is dropped."""
        for annotation in annotations:
            shape = annotation.shape.normalize_wrt_roi_shape(self.roi.shape)
            x1, y1, x2, y2 = shape.pixel_bounds(self.media.width, self.media.height)
            if x2 > x1 and y2 > y1:
                self.annotation_scene.append_annotation(Annotation(shape, annotation.get_labels(include_empty=True)))

    def append_labels(self, labels: Sequence[ScoredLabel]) -> None:
        """Add whole-image labels: they go on the ROI, which joins the scene if it is not in it."""
        if not labels:
            return
        in_scene = next((each for each in self.annotation_scene.annotations if each == self.roi), None)
        if in_scene is None:
            self.annotation_scene.append_annotation(self.roi)
        for annotation in (self.roi, in_scene or self.roi):  # the scene may hold a copy of the ROI
            for label in labels:
                if label not in annotation.get_labels(include_empty=True):
                    annotation.append_label(label)

    def get_metadata(self) -> list[MetadataItemEntity]:
        return self._metadata

    def set_metadata(self, metadata: Iterable[MetadataItemEntity]) -> None:
        self._metadata = list(metadata)

    def append_metadata_item(self, data: IMetadata, model: object = None) -> None:
        """`model` is the ModelEntity that made the data, if one did."""
        self._metadata.append(MetadataItemEntity(data, model))

    def get_metadata_by_name_and_model(self, name: str, model: object) -> list[MetadataItemEntity]:
        return [entry for entry in self._metadata if entry.data.name == name and entry.model == model]

    def _identity(self) -> tuple[object, ...]:
        return self.media, self.annotation_scene, self.roi, self.subset, set(self.ignored_labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DatasetItemEntity) and self._identity() == other._identity()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.media}, {self.annotation_scene}, subset={self.subset})"


class DatasetItemEntityWithID(DatasetItemEntity, Identified):
    """An item with an `id_`, which is generated if none is given."""

    def __init__(
        self,
        media: IMedia2DEntity,
        annotation_scene: AnnotationSceneEntity,
        roi: Annotation | None = None,
        metadata: Iterable[MetadataItemEntity] | None = None,
        subset: Subset = Subset.NONE,
        ignored_labels: Iterable[LabelEntity] | None = None,
        id_: str | None = None,
    ) -> None:
        super().__init__(media, annotation_scene, roi, metadata, subset, ignored_labels)
        Identified.__init__(self, id_)
