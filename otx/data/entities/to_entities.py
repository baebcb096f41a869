"""Items and predictions to dataset entities."""

import os
from collections.abc import Iterator, Sequence

import numpy as np

from otx.api.entities.annotation import Annotation, AnnotationSceneEntity, AnnotationSceneKind
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.image import Image
from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.metadata import FloatMetadata, FloatType, IMetadata, VideoMetadata
from otx.api.entities.model import ModelEntity
from otx.api.entities.result_media import ResultMediaEntity
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.shapes.ellipse import Ellipse
from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.entities.subset import Subset
from otx.api.entities.task_type import TaskType
from otx.api.entities.tensor import TensorEntity
from otx.data.cache import uncached
from otx.data.index_maps import find_regions
from otx.data.records import WHOLE_IMAGE_KINDS, annotation_kind
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import box_outline
from otx.runtime.items import IGNORED, Annotations, Array, Item, Prediction
from otx.runtime.kinds import IgnoredRegion, MaskPolygon, kinds_in
from otx.runtime.media.images import FileSource
from otx.runtime.media.video import Clip
from otx.runtime.novelty import UNFAMILIAR_ABOVE


class SourceImage(Image):
    """The image of an item, which keeps the item's cache and orientation."""

    def __init__(self, item: Item) -> None:
        super().__init__(data=item.source.read, size=(item.height, item.width))
        self.source = item.source

    @property
    def is_replaced(self) -> bool:
        return not callable(self._data)

    def read(self) -> Array:
        pixels = super().read()
        return pixels if pixels.flags.writeable else pixels.copy()  # a host may draw on it; the cache must not change

    @property
    def path(self) -> str | None:
        source = uncached(self.source)
        return os.fspath(source.path) if isinstance(source, FileSource) and not self.is_replaced else None


def entity_from_item(
    item: Item, schema: LabelSchemaEntity, task: TaskType, subset: Subset = Subset.NONE, with_truth: bool = True
) -> DatasetItemEntity:
    """An entity from which `items_from_entities` gets the same truth back, or an empty one that takes a prediction."""
    labels = schema.get_labels(include_empty=False)
    annotations = list(_convert_objects(item.truth, labels, (item.height, item.width))) if with_truth else []
    if with_truth and annotation_kind(task) in WHOLE_IMAGE_KINDS:
        empty = [label for label in schema.get_labels(include_empty=True) if label.is_empty][:1]
        present = [labels[label] for label in item.truth.labels] or empty
        annotations.append(Annotation(Rectangle.generate_full_box(), [ScoredLabel(label, 1.0) for label in present]))
    if with_truth and item.index_map and task.is_local:
        annotations += _convert_regions(item.index_map(), None, labels)
    ignored = [labels[label] for label in item.ignored_labels]
    kind = AnnotationSceneKind.ANNOTATION if with_truth else AnnotationSceneKind.PREDICTION
    scene = AnnotationSceneEntity(annotations, kind)
    entity = DatasetItemEntity(SourceImage(item), scene, subset=subset, ignored_labels=ignored)
    if isinstance(item.source, Clip):
        entity.append_metadata_item(VideoMetadata(item.name, item.source.key, is_empty_frame=False))
    return entity


def attach(
    entity: DatasetItemEntity,
    prediction: Prediction,
    schema: LabelSchemaEntity,
    model: ModelEntity | None = None,
    *,
    use_ellipses: bool = False,
    labels: Sequence[LabelEntity] = (),
) -> None:
    """Add a thresholded prediction, in pixels of the item's ROI, to the item. Saliency is left to the caller.

    `labels` are what the prediction's indices mean, where that is not the schema's order.
    """
    labels, found = labels or schema.get_labels(include_empty=False), prediction.annotations
    entity.append_labels(_whole_image_labels(prediction, schema, labels))
    annotations = list(_convert_objects(found, labels, (entity.height, entity.width), use_ellipses))
    domains = {label.domain for label in labels}
    if prediction.index_map is not None and not annotations and domains != {Domain.ANOMALY_CLASSIFICATION}:
        confidence = prediction.anomaly_map if prediction.confidence_map is None else prediction.confidence_map
        annotations = list(_convert_regions(prediction.index_map, confidence, labels))
        if domains == {Domain.ANOMALY_DETECTION}:
            annotations = [Annotation(Rectangle(*each.shape.bounds), each.get_labels()) for each in annotations]
    entity.append_annotations(annotations)
    tensors = {"probabilities": prediction.probabilities, "representation_vector": prediction.feature_vector}
    metadata: list[IMetadata] = [TensorEntity(name, own.ravel()) for name, own in tensors.items() if own is not None]
    if prediction.probabilities is not None:
        *_, second, best = np.sort(np.append(prediction.probabilities, 0)).tolist()
        metadata.append(FloatMetadata("active_score", best - second, FloatType.ACTIVE_SCORE))
    if prediction.novelty is not None:
        metadata.append(FloatMetadata("novelty", float(prediction.novelty)))
        metadata.append(FloatMetadata("unfamiliar", float(prediction.novelty > UNFAMILIAR_ABOVE)))
    if prediction.anomaly_map is not None:
        picture = np.rint(prediction.anomaly_map.clip(0, 1) * 255).astype(np.uint8)
        metadata.append(ResultMediaEntity("Anomaly Map", "anomaly_map", entity.annotation_scene, picture, entity.roi))
    for each in metadata:
        entity.append_metadata_item(each, model)


def _whole_image_labels(
    prediction: Prediction, schema: LabelSchemaEntity, labels: Sequence[LabelEntity]
) -> list[ScoredLabel]:
    found = prediction.annotations
    if len(found) and not kinds_in(found):
        return [ScoredLabel(labels[label], score) for label, score in zip(found.labels, _scores(found), strict=True)]
    if prediction.anomaly_score is not None:
        score = min(max(float(prediction.anomaly_score), 0.0), 1.0)
        anomalous = score >= 0.5
        return [ScoredLabel(x, score if anomalous else 1 - score) for x in labels if x.is_anomalous == anomalous][:1]
    if prediction.probabilities is not None:
        return [ScoredLabel(label, 1.0) for label in schema.get_labels(include_empty=True) if label.is_empty][:1]
    return []


def _scores(found: Annotations) -> list[float]:
    return [1.0] * len(found) if found.scores is None else found.scores.tolist()


def _convert_objects(
    found: Annotations, labels: Sequence[LabelEntity], size: tuple[int, int], use_ellipses: bool = False
) -> Iterator[Annotation]:
    kinds, is_crowd = kinds_in(found), found.is_crowd
    for row, score in enumerate(_scores(found) if kinds else ()):
        label = labels[found.labels[row]]
        if is_crowd[row] and found.boxes is not None:
            outline = box_outline(found.boxes[row])
            if crowd := IgnoredRegion.of(found.masks[row] if found.masks else masks.from_polygons([outline], *size)):
                crowd.crowd_of = label
                yield Annotation(crowd, [])
        elif shape := kinds[0 if use_ellipses else -1].to_entity(found, row, *size):
            yield Annotation(Ellipse(*shape.bounds) if use_ellipses else shape, [ScoredLabel(label, score)])


def _convert_regions(index_map: Array, confidence: Array | None, labels: Sequence[LabelEntity]) -> Iterator[Annotation]:
    """A polygon for each connected region, scored by its mean confidence."""
    scored = confidence if confidence is not None and confidence.shape == index_map.shape else None
    for label, window, left, top in find_regions(index_map):
        rows, columns = window.shape
        score = 1.0 if scored is None else float(scored[top : top + rows, left : left + columns][window].mean())
        polygon = MaskPolygon(window, left, top, *index_map.shape)
        yield Annotation(polygon, [ScoredLabel(labels[label], min(max(score, 0.0), 1.0))])
    if ignored := IgnoredRegion.of(masks.encode(index_map == IGNORED)):
        yield Annotation(ignored, [])
