"""A host's entities to items and predictions, without the broken files, unknown labels and learned images."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from otx.api.entities.annotation import Annotation, labels_in
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.image import Image
from otx.api.entities.label import LabelEntity, label_positions
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.media import IMedia2DEntity
from otx.api.entities.metadata import video_metadata
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.shapes.shape import Shape as ShapeEntity
from otx.api.entities.subset import Subset
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError, OTXError, nearest_hint
from otx.api.utils.image_files import UnreadableImage, as_rgb, read_header, verify_image
from otx.data.digests import with_digests
from otx.data.entities.to_entities import SourceImage
from otx.data.index_maps import PaintedMap, with_painted_map
from otx.data.labels import Hierarchy
from otx.data.records import CLIP_KINDS, OBJECT_KINDS, WHOLE_IMAGE_KINDS, Kind, Shape, annotation_kind, kind_of
from otx.data.shapes import check_objects
from otx.data.splitting.splits import select_for_scoring
from otx.runtime.geometry import masks
from otx.runtime.items import IGNORED, Annotations, Array, Item, Prediction, Source
from otx.runtime.kinds import BOXES, POSES, IgnoredRegion, MaskPolygon, RoiView
from otx.runtime.machine import map_ahead, usable_cpus
from otx.runtime.media.images import FileSource, file_of
from otx.runtime.media.video import Clip, FrameSequence
from otx.runtime.seen_images import SeenImages, image_ids

logger = logging.getLogger(__name__)


def items_from_entities(
    dataset_items: Iterable[DatasetItemEntity], schema: LabelSchemaEntity, task: TaskType
) -> list[Item]:
    """One item for each entity, or for each clip, in order: its ROI, with the task's truth. Nothing is decoded."""
    entities = dataset_items if isinstance(dataset_items, list) else list(dataset_items)
    return list(dict.fromkeys(filter(None, item_of_each(entities, schema, task))))


def item_of_each(entities: Sequence[DatasetItemEntity], schema: LabelSchemaEntity, task: TaskType) -> list[Item | None]:
    """The frames of a clip share its item, and a frame that is marked as empty has none."""
    converter = _Converter(schema, annotation_kind(task))
    if kind_of(task) in CLIP_KINDS:
        items = _convert_clips(entities, converter)
    else:
        items = [converter.item(entity, position) for position, entity in enumerate(entities)]
    for kind, messages in converter.warnings.items():
        logger.warning("%s (%d): %s", kind.capitalize(), len(messages), " ".join(messages[:3]))
    return items


def read_prediction(entity: DatasetItemEntity, labels: Sequence[LabelEntity], task: TaskType) -> Prediction:
    """What a plugin's own `infer` has put on an entity, by falling score. No threshold of the model applies to it."""
    kind, position_of = annotation_kind(task), label_positions(labels)
    rows, shown = [], entity.annotation_scene.annotations
    for annotation in _whole_image_annotations(entity) if kind in WHOLE_IMAGE_KINDS else shown:
        for scored in annotation.get_labels(include_empty=False):
            if (label := position_of(scored.label)) is None:
                raise OTXError(f"The task predicted '{scored.name}', which is not in its label schema.")
            rows.append((label, scored.probability, annotation.shape))
    rows.sort(key=lambda row: -row[1])
    if kind in WHOLE_IMAGE_KINDS:  # the scene may hold the ROI too
        rows = list({row[0]: row for row in rows}.values())

    found, scores = np.array([row[0] for row in rows], np.int64), np.array([row[1] for row in rows], float)
    if kind in WHOLE_IMAGE_KINDS:
        return Prediction(Annotations(found, scores), is_final=True)
    view = RoiView(entity.roi.shape, entity.media.height, entity.media.width)
    columns = {
        each.column: each.to_column([each.from_entity(shape, view) for *_, shape in rows])
        for each in (BOXES, kind.geometry)
    }
    if kind in OBJECT_KINDS:
        return Prediction(Annotations(found, scores, **columns), is_final=True)
    surest_last = PaintedMap(columns["masks"][::-1], (found[::-1] + 1).tolist(), view.size)
    return Prediction(index_map=surest_last(), is_final=True)


def _whole_image_annotations(entity: DatasetItemEntity) -> list[Annotation]:
    return [each for each in (entity.roi, *entity.annotation_scene.annotations) if each.shape == entity.roi.shape]


class _Converter:
    def __init__(self, schema: LabelSchemaEntity, kind: Kind) -> None:
        self.kind, self.labels, self.hierarchy = kind, schema.get_labels(include_empty=False), Hierarchy(schema)
        self.by_both = {(label.id_, label.name): number for number, label in enumerate(self.labels)}
        self.by_name = {label.name: number for number, label in enumerate(self.labels)}
        # Every dataset has a label 0, so only a generated id can identify a renamed label.
        self.by_id = {label.id_: n for n, label in enumerate(self.labels) if not label.id_.isdecimal() and label.id_}
        self.domains = {label.domain for label in self.labels}
        self.warnings: dict[str, list[str]] = {}

    def item(self, entity: DatasetItemEntity, position: int) -> Item:
        source, height, width = source_of(entity.media)
        view = RoiView(entity.roi.shape, height, width)
        name = Path(entity.media.path).name if entity.media.path else f"item {position}"
        if not min(view.size):
            raise InputError(f"The ROI of {name} covers no pixel. Enlarge it or remove the item.")
        if view.size != (height, width):
            source = CroppedSource(source, view.bounds)
        ignored = tuple(sorted({n for n in map(self._find, entity.ignored_labels) if n is not None}))
        item = Item(source, name, view.size[1], view.size[0], ignored_labels=ignored)
        if self.kind in OBJECT_KINDS:
            return self._with_objects(item, entity, view)
        if self.kind is Kind.PIXELS:
            return self._with_pixels(item, entity, view)
        labels = {label for each in _whole_image_annotations(entity) for label in self._numbers(each, item)}
        if self.kind is Kind.ANOMALY:
            return self._with_defects(item, entity, view, labels)
        labels, undecidable = self.hierarchy.complete(labels - set(ignored))
        if undecidable:
            self._warn(item, "conflicting labels", "labels that exclude one another are left out.")
        truth = Annotations(np.array(sorted(labels - undecidable), np.int64))
        return replace(item, truth=truth, ignored_labels=tuple(sorted({*ignored, *undecidable})))

    def _with_objects(self, item: Item, entity: DatasetItemEntity, view: RoiView) -> Item:
        shapes, labels = [], []
        for label, shape, ignored in self._shapes(entity, item):
            if label is None or not (view.size == view.image_size or entity.roi.shape.contains_center(shape)):
                continue
            mask = view.mask(shape) if isinstance(shape, MaskPolygon) else None
            outline, pose = [] if mask else [view.outline(shape)], POSES.from_entity(shape, view)
            shapes.append(Shape(self.labels[label].name, None, outline, mask, ignored, pose=pose))
            labels.append(label)
        truth = check_objects(shapes, labels, self.kind, view.size, lambda *told: self._warn(item, *told), Counter())
        return replace(item, truth=truth)

    def _with_pixels(self, item: Item, entity: DatasetItemEntity, view: RoiView) -> Item:
        shapes = list(self._shapes(entity, item))
        indices = [IGNORED if ignored or label is None else label + 1 for label, _, ignored in shapes]
        return with_painted_map(item, [view.mask(shape) for _, shape, _ in shapes], indices)

    def _with_defects(self, item: Item, entity: DatasetItemEntity, view: RoiView, labels: set[int]) -> Item:
        defects = [
            (label, mask)
            for label, shape, _ in self._shapes(entity, item)
            if label is not None and self.labels[label].is_anomalous and shape != entity.roi.shape
            if masks.area(mask := view.mask(shape))
        ]
        verdict = sorted({*labels, *(label for label, _ in defects)}, key=lambda n: not self.labels[n].is_anomalous)
        index_map = PaintedMap([mask for _, mask in defects], [label + 1 for label, _ in defects], view.size)
        truth = Annotations(np.array(verdict[:1], np.int64))
        return replace(item, truth=truth, index_map=index_map if defects else None)

    def _shapes(self, entity: DatasetItemEntity, item: Item) -> Iterator[tuple[int | None, ShapeEntity, bool]]:
        """(label, shape, whether it is ignored) for each label on each shape."""
        for annotation in entity.annotation_scene.annotations:
            shape = annotation.shape
            if isinstance(shape, IgnoredRegion):
                yield self._find(shape.crowd_of) if shape.crowd_of else None, shape, True
            for label in self._numbers(annotation, item):
                yield label, shape, label in item.ignored_labels

    def _numbers(self, annotation: Annotation, item: Item) -> Iterator[int]:
        for scored in annotation.get_labels(include_empty=False):
            number = self._find(scored.label)
            if number is not None:
                yield number
            elif scored.domain in self.domains:
                hint = nearest_hint(scored.name, self.by_name)
                raise InputError(f"{item.name} has the label '{scored.name}', which is not in the label schema. {hint}")
            else:  # such as the detection that an ROI came from
                self._warn(item, "label of another task", f"'{scored.name}' ({scored.domain}) is not used.")

    def _find(self, label: LabelEntity) -> int | None:
        return self.by_both.get((label.id_, label.name), self.by_name.get(label.name, self.by_id.get(label.id_)))

    def _warn(self, item: Item, kind: str, message: str) -> None:
        self.warnings.setdefault(kind, []).append(f"In {item.name}, {message}")


def _convert_clips(entities: Sequence[DatasetItemEntity], converter: _Converter) -> list[Item | None]:
    """For each entity its clip, or None for an empty frame, which only serves its neighbours as context."""
    items: list[Item | None] = [None] * len(entities)
    videos = defaultdict(list)
    for position, entity in enumerate(entities):
        frame = video_metadata(entity)
        if not (frame and frame.is_empty_frame):
            items[position] = item = converter.item(entity, position)
            if isinstance(source_of(entity.media)[0], Clip):  # from `load_dataset`: it brings its own frames
                if not isinstance(item.source, Clip):
                    raise InputError(f"{item.name} is a clip, which cannot have an ROI. Give its frames as items.")
                continue
        if frame is None:
            raise InputError(f"Item {position} has no VideoMetadata. An action task needs it on every frame.")
        videos[frame.video_id].append((frame.frame_idx, position))
    for video, frames in videos.items():
        positions = [position for _, position in sorted(frames)]
        own = [(items[position], entities[position]) for position in positions]
        for position, clip in zip(positions, _group_into_clips(str(video), own, converter.kind), strict=True):
            items[position] = clip
    return items


def _group_into_clips(name: str, pairs: list[tuple[Item | None, DatasetItemEntity]], kind: Kind) -> list[Item | None]:
    """Consecutive frames that have the same labels share one item. With boxes, each is a key frame."""
    frames = [item for item, _ in pairs]
    if (first := next(filter(None, frames), None)) is None:
        return frames
    sources = [item.source if item else source_of(entity.media)[0] for item, entity in pairs]
    video = FrameSequence.of(sources, first.height, first.width)
    keys = [item and (item.truth.labels.tolist() if kind is Kind.LABELS else at) for at, item in enumerate(frames)]
    clips: list[Item | None] = []
    for _, (start, *rest) in groupby(range(len(frames)), keys.__getitem__):
        item, stop = frames[start], start + 1 + len(rest)
        if item and (item.height, item.width) != (first.height, first.width):
            raise InputError(f"The frames of the video '{name}' differ in size. Give each video one size and ROI.")
        clip = Clip.spanning(video, start, stop) if kind is Kind.LABELS else Clip(video, 0, len(frames), start)
        clips += [item and replace(item, source=clip, name=name, frame=clip.key)] * (stop - start)
    return clips


@dataclass(frozen=True, slots=True, eq=False)
class MediaSource:
    media: IMedia2DEntity

    def read(self) -> Array:
        return self.media.read() if isinstance(self.media, Image) else as_rgb(self.media.numpy)


@dataclass(frozen=True, slots=True)
class CroppedSource:
    source: Source
    bounds: tuple[int, int, int, int]

    def read(self) -> Array:
        x1, y1, x2, y2 = self.bounds
        return self.source.read()[y1:y2, x1:x2].copy()


def source_of(media: IMedia2DEntity) -> tuple[Source, int, int]:
    """The source of the whole image, with its height and width."""
    if isinstance(media, SourceImage) and not media.is_replaced:
        return media.source, media.height, media.width
    if type(media) is not Image or media.path is None:  # a subclass may read its file in its own way
        return MediaSource(media), media.height, media.width
    header, stated = read_header(media.path), (media.height, media.width)
    if stated != header.upright_size and stated == (header.height, header.width):
        return FileSource(media.path, upright=False), *stated
    return FileSource(media.path), *header.upright_size


def readable_only(items: Sequence[Item]) -> list[Item]:
    """The items whose files decode, with one warning for the others."""
    kept: list[Item] = []
    faults = []
    with closing(map_ahead(_find_fault, items, usable_cpus())) as verdicts:
        for item, fault in zip(items, verdicts, strict=True):
            if fault:
                faults.append(fault)
            else:
                kept.append(item)
    if faults and not kept:
        raise InputError(f"None of the {len(faults)} images can be read. {faults[0]}")
    if faults:
        logger.warning("Skipped %d unreadable images. %s", len(faults), " ".join(faults[:3]))
    return kept


def check_known_labels(dataset: DatasetEntity, schema: LabelSchemaEntity) -> None:
    """A metric would pass over the truth of a class that the model lacks, and so look too good."""
    labels = schema.get_labels(include_empty=False)
    position_of, domains = label_positions(labels), {label.domain for label in labels}
    unknown: Counter[str] = Counter()
    for entity in dataset:
        own = labels_in([entity.roi, *entity.annotation_scene.annotations], include_empty=False)
        unknown.update({label.name for label in own if label.domain in domains and position_of(label) is None})
    for name, count in unknown.most_common(1):
        hint = nearest_hint(name, [label.name for label in labels])
        raise InputError(
            f"{count} items of the ground truth have the label '{name}', which the model does not know. "
            f"Leave those items out, or train on that class first. {hint}".strip()
        )


def without_learned(
    results: ResultSetEntity, seen: SeenImages, task: TaskType, include_training_images: bool
) -> ResultSetEntity:
    """The pairs that may score a model. A host that gives only learned TRAINING items means to score those."""
    truth, predictions = results.ground_truth_dataset, results.prediction_dataset
    if len(truth) != len(predictions):  # which the metric reports
        return results
    items = item_of_each(list(truth.with_empty_annotations()), LabelSchemaEntity(), task)
    distinct = list(dict.fromkeys(filter(None, items)))
    hashed = dict(zip(distinct, with_digests(distinct), strict=True))
    seen = seen.with_copies(hashed.values())
    is_meant = all(entity.subset is Subset.TRAINING for entity in truth) and image_ids(hashed.values()) <= seen.learned
    scored = set(select_for_scoring(list(hashed.values()), seen, include_training_images or is_meant).items)
    kept = [position for position, item in enumerate(items) if item is None or hashed[item] in scored]
    truth, predictions = (DatasetEntity([side[position] for position in kept]) for side in (truth, predictions))
    return ResultSetEntity(results.model, truth, predictions)


def _find_fault(item: Item) -> str:
    try:
        if file := file_of(item.source):
            verify_image(file.path)
    except UnreadableImage as error:
        return str(error)
    return ""
