import copy
import pickle

import cv2
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otx.api.configuration import ConfigurableParameters
from otx.api.entities.annotation import Annotation, AnnotationSceneEntity, AnnotationSceneKind
from otx.api.entities.dataset_item import DatasetItemEntity, DatasetItemEntityWithID
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.image import Image
from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.metadata import FloatMetadata
from otx.api.entities.model import ModelConfiguration, ModelEntity, ModelPrecision
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.shapes.ellipse import Ellipse
from otx.api.entities.shapes.polygon import Point, Polygon
from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.entities.subset import Subset
from otx.api.entities.tensor import TensorEntity
from otx.api.usecases.adapters.model_adapter import IDataSource
from otx.api.utils.segmentation_utils import mask_from_dataset_item
from otx.api.utils.shape_factory import ShapeFactory

CAT, DOG = (LabelEntity(name, Domain.DETECTION, id=id) for id, name in enumerate(["cat", "dog"]))
PIXELS = np.arange(20 * 40 * 3).reshape(20, 40, 3).astype(np.uint8)
TRIANGLE = Polygon([Point(0, 0), Point(0.6, 0), Point(0, 0.6)])


def annotated(shape, *labels):
    return Annotation(shape, [ScoredLabel(label, 1.0) for label in labels])


def item_of(*annotations, kind=DatasetItemEntity, **keywords):
    return kind(Image(PIXELS), AnnotationSceneEntity(list(annotations), AnnotationSceneKind.ANNOTATION), **keywords)


def test_shapes_are_checked():
    for make in (lambda: Rectangle(0.5, 0, 0.5, 1), lambda: Ellipse(0, 0.6, 1, 0.5), lambda: Polygon([])):
        with pytest.raises(ValueError, match=r"no area|at least one point"):
            make()
    with pytest.warns(UserWarning, match="outside the image"):
        overhanging = Rectangle(-0.5, 0, 1.5, 1)
    assert Rectangle.is_full_box(overhanging.clip_to_visible_region())


def test_geometry():
    assert Rectangle(0, 0, 1, 1) == Rectangle.generate_full_box() != Ellipse(0, 0, 1, 1)
    assert (TRIANGLE.get_area(), *TRIANGLE.center) == pytest.approx((0.18, 0.2, 0.2))
    assert ShapeFactory.shape_as_rectangle(TRIANGLE) == Rectangle(0, 0, 0.6, 0.6)
    ellipse = Ellipse(0, 0, 1, 0.5)
    assert ShapeFactory.shape_as_polygon(ellipse).get_area() == pytest.approx(ellipse.get_area(), rel=0.01)
    for region in (TRIANGLE, ellipse):
        assert region.contains_center(Rectangle(0.1, 0.1, 0.3, 0.3))
        assert not region.contains_center(Rectangle(0.9, 0.4, 1, 0.5))


corner, side = st.floats(0, 0.5), st.floats(0.01, 0.5)
boxes = st.builds(lambda x, y, width, height: Rectangle(x, y, x + width, y + height), corner, corner, side, side)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(boxes | boxes.map(ShapeFactory.shape_as_polygon) | boxes.map(ShapeFactory.shape_as_ellipse), boxes)
def test_a_shape_returns_from_an_roi_to_where_it_was(shape, roi):
    returned = shape.denormalize_wrt_roi_shape(roi).normalize_wrt_roi_shape(roi)
    assert type(returned) is type(shape)
    assert returned.bounds == pytest.approx(shape.bounds)


def test_an_image_is_a_file_an_array_or_a_function(tmp_path):
    path = tmp_path / "é.png"
    PIL.Image.fromarray(PIXELS).save(path)
    for image, expected_path in [(Image(file_path=path), str(path)), (Image(PIXELS), None), (Image(PIXELS.copy), None)]:
        assert (image.height, image.width, image.path) == (20, 40, expected_path)
        assert np.array_equal(image.numpy, PIXELS)
    assert Image(PIXELS[..., 0]).numpy.shape == (20, 40, 3)
    assert Image(file_path="not read.png", size=(3, 4)).width == 4
    with pytest.raises(ValueError, match="either data or file_path"):
        Image(PIXELS, path)


def test_the_first_full_box_becomes_the_roi():
    whole = annotated(Rectangle.generate_full_box(), DOG, CAT)
    item = item_of(annotated(TRIANGLE, DOG), whole)
    assert item.roi is whole
    assert item.get_roi_labels() == [CAT, DOG]
    assert item.get_roi_labels(labels=[DOG]) == [DOG]


def test_a_smaller_roi_crops_pixels_and_shapes():
    inside, outside = annotated(Rectangle(0.5, 0.5, 0.75, 1), CAT), annotated(Rectangle(0, 0, 0.6, 0.6), DOG)
    item = item_of(inside, outside, roi=annotated(Rectangle(0.5, 0.5, 1, 1)))
    assert (item.height, item.width) == (10, 20)
    assert np.array_equal(item.numpy, PIXELS[10:, 20:])
    [found] = item.get_annotations(preserve_id=True)
    assert (found.shape, found.id) == (Rectangle(0, 0, 0.5, 1), inside.id)
    item.append_annotations([annotated(Rectangle(0.5, 0, 1, 1), DOG), annotated(Rectangle(0, 0, 0.001, 1), DOG)])
    assert item.annotation_scene.shapes[2:] == [Rectangle(0.75, 0.5, 1, 1)]


def test_empty_and_ignored_labels_are_left_out_unless_asked_for():
    empty = LabelEntity("nothing", Domain.DETECTION, is_empty=True)
    item = item_of(*(annotated(TRIANGLE, label) for label in (CAT, DOG, empty)), ignored_labels=[DOG])
    assert len(item.get_annotations()) == 1
    assert item.get_shapes_labels(include_empty=True, include_ignored=True) == [CAT, DOG, empty]


def test_appended_labels_join_the_scene_once():
    item = item_of()
    for _ in range(2):
        item.append_labels([ScoredLabel(CAT, 0.9)])
    assert item.annotation_scene.annotations == [item.roi]
    assert item.roi.get_labels() == [ScoredLabel(CAT, 0.9)]


def test_predictions_on_emptied_items_leave_the_truth_alone():
    truth = item_of(annotated(Rectangle(0, 0, 1, 1), CAT), kind=DatasetItemEntityWithID, subset=Subset.TESTING)
    [emptied] = DatasetEntity([truth]).with_empty_annotations()
    assert (emptied.media, emptied.subset, emptied.id_) == (truth.media, Subset.TESTING, truth.id_)
    assert emptied.get_annotations() == emptied.get_roi_labels() == []
    emptied.append_labels([ScoredLabel(DOG, 0.9)])
    emptied.append_metadata_item(FloatMetadata("active_score", 0.5))
    assert emptied.get_metadata_by_name_and_model("active_score", None)[0].data.value == 0.5
    assert (truth.get_roi_labels(), truth.get_metadata()) == ([CAT], [])


def test_a_dataset_is_like_a_list():
    items = [item_of(annotated(TRIANGLE, CAT), subset=subset) for subset in Subset]
    dataset = DatasetEntity(items[:2]) + DatasetEntity(items[2:])
    assert dataset[1:3] == items[1:3] == list(dataset.get_combined_subset([Subset.TRAINING, Subset.VALIDATION]))
    assert dataset.get_subset(Subset.TESTING)[0] is items[3]
    dataset.remove_at_indices([0, -1, 0])
    dataset.remove(items[1])
    assert (list(dataset), dataset.get_labels()) == (items[2:-1], [CAT])


def test_masks_hold_more_than_255_labels():
    labels = [LabelEntity(str(id), Domain.SEGMENTATION, id=id) for id in range(300)]
    mask = mask_from_dataset_item(item_of(annotated(Rectangle(0, 0, 0.5, 0.5), labels[-1])), labels)
    assert (mask.shape, (mask == 300).sum()) == ((20, 40, 1), 11 * 21)
    assert mask_from_dataset_item(item_of(), labels[:255]).dtype == np.uint8


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(st.floats(0, 0.99), st.floats(0, 0.99)), min_size=1, max_size=9))
def test_any_polygon_is_filled_as_opencv_fills_it_to_within_a_pixel(points):
    mask = mask_from_dataset_item(item_of(annotated(Polygon([Point(*each) for each in points]), CAT)), [CAT])[..., 0]
    filled = cv2.fillPoly(np.zeros_like(mask), [(np.array(points) * (40, 20)).astype(np.int32)], 1)
    assert (mask <= cv2.dilate(filled, None)).all()
    assert (filled <= cv2.dilate(mask, None)).all()


def empty_model(**keywords):
    configuration = ModelConfiguration(ConfigurableParameters(header="Empty"), LabelSchemaEntity.from_labels([CAT]))
    return ModelEntity(None, configuration, **keywords)


def test_a_model_holds_bytes_or_sources_of_them():
    class Stored(IDataSource):
        data = b"stored"

    model = empty_model(model_adapters={"resume": True})
    assert (model.precision, model.is_optimized(), model.exportable_code) == ([ModelPrecision.FP32], False, None)
    model.set_data("weights.pth", Stored())
    model.exportable_code = b"zip"
    assert (model.get_data("weights.pth"), model.exportable_code) == (b"stored", b"zip")
    model.delete_data("weights.pth")
    model.delete_data("resume")
    with pytest.raises(KeyError):
        model.get_data("weights.pth")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda entity: pickle.loads(pickle.dumps(entity))])
def test_entities_can_be_copied_and_pickled(duplicate):
    item = item_of(*(annotated(shape, CAT) for shape in (TRIANGLE, Ellipse(0, 0, 1, 1), Rectangle(0, 0, 1, 1))))
    item.append_metadata_item(TensorEntity("probabilities", np.ones(2)), empty_model())
    results = duplicate(ResultSetEntity(empty_model(), DatasetEntity([item]), DatasetEntity()))
    [copied] = results.ground_truth_dataset
    assert copied.annotation_scene == item.annotation_scene
    assert copied.roi is copied.annotation_scene.annotations[2]
    assert copied.get_metadata()[0].data == item.get_metadata()[0].data
    assert not results.has_score_metric()
