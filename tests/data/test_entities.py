"""The edge to the entity API, in both directions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from otx.api.entities.annotation import Annotation, AnnotationSceneEntity, AnnotationSceneKind
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.image import Image
from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.shapes.ellipse import Ellipse
from otx.api.entities.shapes.polygon import Point, Polygon
from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.entities.subset import Subset
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.api.utils.segmentation_utils import mask_from_dataset_item
from otx.data import load_dataset
from otx.data.entities.from_entities import items_from_entities
from otx.data.entities.to_entities import attach, entity_from_item
from otx.data.labels import build_schema
from otx.runtime.geometry import masks
from otx.runtime.items import Annotations, Item, Prediction
from otx.runtime.media.images import ArraySource
from tests.data.builders import class_folders, coco, quick, save, stripes

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8)
SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=9)


def schema_for(task, groups=None, parents=None):
    schema = build_schema(task, ["Normal", "Anomalous"] if task.is_anomaly else ["a", "b"], groups or {}, parents or {})
    return schema, *schema.get_labels(False)


def entity(*labelled_shapes, media=None, **options):
    annotations = [Annotation(shape, [ScoredLabel(label)]) for label, shape in labelled_shapes]
    scene = AnnotationSceneEntity(annotations, AnnotationSceneKind.ANNOTATION)
    return DatasetItemEntity(media or Image(PIXELS), scene, **options)


def round_trip(task, size, **truth):
    schema = schema_for(task)[0]
    item = Item(ArraySource(np.zeros((*size, 3), np.uint8)), "", size[1], size[0], **truth)
    return items_from_entities([entity_from_item(item, schema, task)], schema, task)[0]


def scored(item):
    return [(s.name, round(s.probability, 3)) for a in item.annotation_scene.annotations for s in a.get_labels(True)]


@quick
@given(arrays(np.int16, SHAPES, elements=st.integers(-1, 2)))
def test_any_index_map_survives(index_map):
    item = round_trip(TaskType.SEGMENTATION, index_map.shape, index_map=lambda: index_map)
    assert np.array_equal(item.index_map(), index_map)


@quick
@given(arrays(bool, SHAPES).filter(np.any), st.booleans())
def test_any_instance_mask_survives(bitmap, crowd):
    mask = masks.encode(bitmap)
    truth = Annotations(np.array([1]), boxes=masks.box(mask)[None], masks=[mask], crowd=np.array([crowd]))
    back = round_trip(TaskType.INSTANCE_SEGMENTATION, bitmap.shape, truth=truth).truth
    assert (back.labels.tolist(), back.masks, back.crowd is not None) == ([1], [mask], crowd)


def test_load_dataset_gives_lazy_items_in_their_subsets(tmp_path):
    for subset in ("train", "val", "test"):
        coco(tmp_path, [{"bbox": [3, 2, 12, 8]}], subset)
    dataset, schema = load_dataset(tmp_path, test_data_roots=tmp_path)
    assert [item.subset for item in dataset] == [Subset.TRAINING, Subset.VALIDATION, Subset.TESTING]
    assert dataset[0].get_annotations()[0].shape == Rectangle(0.1, 0.1, 0.5, 0.5)
    assert dataset[0].media.path == str(tmp_path / "images/train/a.png")
    dataset[0].numpy[:] = 0
    assert dataset[0].numpy.any()
    assert items_from_entities(dataset, schema, TaskType.DETECTION)[2].truth.boxes.tolist() == [[3, 2, 15, 10]]


def test_load_dataset_takes_a_test_root_alone_and_raises_on_faults(tmp_path):
    dataset, _ = load_dataset(test_data_roots=class_folders(tmp_path / "a", x=1, y=1), task="classification")
    assert [item.get_roi_labels()[0].name for item in dataset] == ["x", "y"]
    with pytest.raises(InputError, match="two classes"):
        load_dataset(class_folders(tmp_path / "b", x=3))


def test_an_roi_crops_pixels_and_shapes():
    schema, a, b = schema_for(TaskType.DETECTION)
    shapes = (a, Rectangle(0.4, 0.5, 0.75, 1)), (b, Ellipse(0.5, 0, 1, 0.5)), (a, Rectangle(0, 0, 0.6, 1))
    cropped = entity(*shapes, roi=Annotation(Rectangle(0.5, 0, 1, 1), []), ignored_labels=[b])
    [item] = items_from_entities([cropped], schema, TaskType.DETECTION)
    assert np.array_equal(item.source.read(), PIXELS[:, 20:])
    assert item.truth.boxes == pytest.approx(np.array([[0, 10, 10, 20], [0, 0, 20, 10]]))
    assert (item.truth.crowd.tolist(), item.ignored_labels) == ([False, True], (1,))


def test_semantic_shapes_are_painted_as_the_dice_metric_paints_them():
    schema, a, b = schema_for(TaskType.SEGMENTATION)
    source = entity((a, Rectangle(0.1, 0.1, 1, 0.6)), (b, Polygon([Point(0, 0), Point(0.7, 0.3), Point(0.2, 0.9)])))
    [item] = items_from_entities([source], schema, TaskType.SEGMENTATION)
    assert np.array_equal(item.index_map(), mask_from_dataset_item(source, [a, b])[..., 0])


def test_labels_are_matched_by_name_and_completed():
    task, whole = TaskType.CLASSIFICATION, Rectangle.generate_full_box()
    schema, _, _ = schema_for(task, {"a": ["a"]}, {"b": "a"})
    twin = LabelEntity("b", Domain.CLASSIFICATION, id="0")
    items = items_from_entities([entity((twin, whole)), entity()], schema, task)
    assert [item.truth.labels.tolist() for item in items] == [[0, 1], []]
    with pytest.raises(InputError, match="item 0 has the label 'c'"):
        items_from_entities([entity((LabelEntity("c", Domain.CLASSIFICATION, id="0"), whole))], schema, task)


def test_files_keep_their_depth(tmp_path):
    media = Image(file_path=save(tmp_path / "deep.png", stripes(1, 2).astype(np.uint16) + 1000))
    [item] = items_from_entities([entity(media=media)], schema_for(TaskType.DETECTION)[0], TaskType.DETECTION)
    assert (item.name, item.source.read().max(), item.truth.boxes.shape) == ("deep.png", 1002, (0, 4))


def test_a_defect_shape_makes_an_image_anomalous():
    task = TaskType.ANOMALY_SEGMENTATION
    schema, normal, anomalous = schema_for(task)
    sources = [entity((normal, Rectangle.generate_full_box())), entity((anomalous, Rectangle(0, 0, 0.5, 0.5)))]
    good, bad = items_from_entities(sources, schema, task)
    assert (good.truth.labels.tolist(), good.index_map) == ([0], None)
    assert (bad.truth.labels.tolist(), np.unique(bad.index_map()).tolist()) == ([1], [0, 2])


def test_whole_image_predictions():
    schema, _, b = schema_for(TaskType.CLASSIFICATION, {"a": ["a"]})
    found, nothing = entity(), entity()
    rows = Annotations(np.array([1]), np.array([0.7]))
    attach(found, Prediction(rows, probabilities=np.array([0.2, 0.7]), feature_vector=np.ones(4)), schema)
    attach(nothing, Prediction(probabilities=np.array([0.2, 0.1])), schema)
    assert found.get_roi_labels()[0] is b
    assert (scored(found), scored(nothing)) == ([("b", 0.7)], [("Empty label", 1.0)])
    assert [m.data.name for m in found.get_metadata()] == ["probabilities", "representation_vector", "active_score"]


def test_object_predictions_are_relative_to_the_roi():
    schema = schema_for(TaskType.DETECTION)[0]
    rows = {"labels": np.array([0]), "scores": np.array([0.9]), "boxes": np.array([[0.0, 5, 10, 25]])}
    corners = np.array([[[0.0, 5], [10, 5], [10, 20], [0, 20]]])
    cases = [({}, False, Rectangle), ({}, True, Ellipse), ({"corners": corners}, False, Polygon)]
    for extra, ellipses, expected in [*cases, ({"masks": [masks.from_polygons(corners, 20, 20)]}, False, Polygon)]:
        item = entity(roi=Annotation(Rectangle(0.5, 0, 1, 1), []))
        attach(item, Prediction(Annotations(**rows, **extra)), schema, use_ellipses=ellipses)
        [shape] = item.annotation_scene.shapes
        assert isinstance(shape, expected)
        assert shape.bounds == pytest.approx((0.5, 0.25, 0.75, 1), abs=1e-3)
        assert scored(item) == [("a", 0.9)]


def test_semantic_predictions_become_scored_regions_that_paint_back():
    schema, a, b = schema_for(TaskType.SEGMENTATION)
    index_map = np.zeros((20, 40), np.int16)
    index_map[2:12, 2:12], index_map[5:8, 5:8], index_map[15:, 30:], index_map[0, 39] = 1, 0, 1, 2
    item = entity()
    attach(item, Prediction(index_map=index_map, confidence_map=np.where(index_map == 1, 0.8, 0.6)), schema)
    assert scored(item) == [("a", 0.8), ("a", 0.8), ("b", 0.6)]
    assert np.array_equal(mask_from_dataset_item(item, [a, b])[..., 0], index_map)


@pytest.mark.parametrize(
    ("task", "regions"),
    [
        (TaskType.ANOMALY_CLASSIFICATION, []),
        (TaskType.ANOMALY_DETECTION, [Rectangle]),
        (TaskType.ANOMALY_SEGMENTATION, [Polygon]),
    ],
)
def test_anomaly_predictions(task, regions):
    schema, heat = schema_for(task)[0], np.zeros((20, 40))
    heat[3:6, 3:6] = 0.9
    good, bad = entity(), entity()
    attach(good, Prediction(anomaly_score=0.2), schema)
    attach(bad, Prediction(index_map=(heat > 0.5) * 2, anomaly_score=0.9, anomaly_map=heat), schema)
    assert (scored(good), scored(bad)) == ([("Normal", 0.8)], [("Anomalous", 0.9)] * (1 + len(regions)))
    assert all(map(isinstance, bad.annotation_scene.shapes[1:], regions))
    assert [(m.data.name, m.data.type) for m in bad.get_metadata()] == [("Anomaly Map", "anomaly_map")]
