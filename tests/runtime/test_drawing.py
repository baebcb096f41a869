import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.runtime.drawing import fonts as lettering
from otx.runtime.drawing.predictions import GREY, draw_prediction, draw_truth, label_colour
from otx.runtime.geometry import masks
from otx.runtime.items import IGNORED, Annotations, Item, Prediction
from otx.runtime.media.images import ArraySource

PIPELINE = DetectionPipeline(labels=["grün", "青"], input_size=(32, 32))


def item_of(width=200, height=120, **fields):
    return Item(ArraySource(np.zeros((height, width, 3), np.uint8)), "a.png", width, height, **fields)


def tint(colour):
    return pytest.approx(np.multiply(colour, 0.45), abs=1)


def test_a_box_is_drawn_where_it_lies_after_scaling_and_the_image_is_left_alone():
    item, found = item_of(), Annotations(np.array([1]), np.array([0.9]), np.array([[50.0, 40, 150, 100]]))
    picture = draw_prediction(PIPELINE, item, Prediction(found), fit=(400, 400))
    assert picture.shape == (240, 400, 3)
    for x, y in ((100, 150), (300, 150), (200, 200)):
        assert picture[y, x] == pytest.approx(label_colour(1), abs=40)
    assert not picture[90:190, 110:290].any()
    assert picture[66:78, 100:130].any()  # the caption
    draw_prediction(PIPELINE, item, Prediction(found))
    assert not item.source.read().any()


def test_a_mask_keeps_its_hole_and_truth_has_the_colours_of_predictions():
    ring = np.zeros((120, 200), bool)
    ring[30:110, 60:160], ring[60:80, 100:120] = True, False
    truth = Annotations(np.array([0]), boxes=np.array([[60.0, 30, 160, 110]]), masks=[masks.encode(ring)])
    pictures = draw_truth(PIPELINE, item_of(truth=truth)), draw_prediction(PIPELINE, item_of(), Prediction(truth))
    for picture in pictures:
        assert picture[95, 80] == tint(label_colour(0))
        assert not picture[60:80, 100:120].any()
    assert (pictures[0] != pictures[1]).any()  # truth shows no score


def test_an_index_map_shows_classes_and_ignored_pixels_but_not_background():
    indices = np.zeros((120, 200), np.int16)
    indices[60:, :60], indices[60:, 140:] = 2, IGNORED
    picture = draw_truth(PIPELINE, item_of(index_map=lambda: indices))
    assert picture[90, 30] == tint(label_colour(1))
    assert picture[90, 170] == tint(GREY)
    assert not picture[90, 100].any()


@pytest.fixture
def no_fonts(monkeypatch):
    caches = lettering.render_text, lettering._transliterate, lettering._font_file
    monkeypatch.setattr(lettering, "_find_installed_fonts", list)
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


NAMES = ["青", "赤", "кот", "пёс", "고양이", "قطة", "แมว", "γάτα"]


def test_names_in_any_script_look_different():
    assert len({lettering.render_text(name, 14).tobytes() for name in NAMES}) == len(NAMES)


def test_without_any_font_names_are_spelled_in_latin_letters(no_fonts, caplog):
    np.testing.assert_array_equal(lettering.render_text("кот", 14), lettering.render_text("kot", 14))
    assert "'кот', so it is drawn as 'kot'" in caplog.text
    assert len({lettering.render_text(name, 14).tobytes() for name in NAMES}) == len(NAMES)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.none() | st.tuples(st.integers(1, 200), st.integers(1, 200)),
    st.text(st.characters(max_codepoint=0x24F), max_size=70),
    st.lists(st.tuples(*[st.floats(-20, 110)] * 4), max_size=35),
)
def test_any_size_name_and_boxes_can_be_drawn(size, fit, name, boxes):
    pipeline = DetectionPipeline(labels=[name], input_size=(32, 32))
    found = Annotations(np.zeros(len(boxes), int), boxes=np.array(boxes).reshape(-1, 4))
    picture = draw_prediction(pipeline, item_of(*size), Prediction(found, np.ones(size[::-1], np.uint8)), fit)
    assert picture.dtype == np.uint8
    assert np.less_equal(picture.shape[1::-1], fit or size).all()
    assert np.equal(picture.shape[1::-1], fit or size).any()
