import numpy as np
import pytest
import shapely
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import batched_nms

from otx.runtime.geometry.iou import box_iou, nms, rotated_iou
from otx.runtime.geometry.rectangles import bounds, corners_of, enclosing_rectangle, polygon_areas, shared_areas
from otx.runtime.items import Annotations

quick = settings(max_examples=150, derandomize=True, deadline=None)
# Whole numbers and simple angles, so that shared edges and corners come up often.
places, sides = st.integers(-6, 6), st.integers(1, 12)
angles = st.sampled_from([0, np.pi / 2, np.pi / 4]) | st.floats(-4, 4)
rectangles = st.tuples(places, places, sides, sides, angles).map(np.array)


@quick
@given(rectangles, rectangles, st.booleans(), st.sampled_from([0, 9000]))
def test_shared_area_is_that_of_shapely(first, second, mirrored, offset):
    first, second = corners_of(first), corners_of(second)[:: -1 if mirrored else 1]
    expected = shapely.intersection(shapely.Polygon(first), shapely.Polygon(second), grid_size=1e-9).area
    assert shared_areas(first[None] + offset, second[None] + offset)[0] == pytest.approx(expected, abs=1e-3)


@quick
@given(rectangles, st.integers(0, 3), st.booleans())
def test_any_order_of_corners_gives_one_rectangle(rectangle, start, mirrored):
    corners = corners_of(rectangle)
    found = enclosing_rectangle(np.roll(corners, start, axis=0)[:: -1 if mirrored else 1])
    assert found[2] >= found[3] and -np.pi / 2 <= found[4] < np.pi / 2
    assert polygon_areas(corners_of(found)) == pytest.approx(rectangle[2] * rectangle[3], rel=1e-4)
    assert shared_areas(corners_of(found)[None], corners[None])[0] == pytest.approx(polygon_areas(corners), rel=1e-4)


def test_a_positive_angle_turns_clockwise_on_the_screen():
    falling_to_the_right = np.array([(0, 0), (10, 10), (9, 11), (-1, 1)])
    rectangle = enclosing_rectangle(falling_to_the_right)
    assert np.degrees(rectangle[4]) == pytest.approx(45)
    np.testing.assert_allclose(corners_of(rectangle), falling_to_the_right, atol=1e-4)


@pytest.mark.parametrize("count", [0, 1, 1500])
def test_suppression_is_that_of_torchvision(count):
    random = np.random.default_rng(0)
    starts = random.uniform(0, 300, (count, 2))
    boxes, labels = np.hstack([starts, starts + random.uniform(20, 60, (count, 2))]), random.integers(3, size=count)
    scores = np.linspace(1, 0, count)
    expected = batched_nms(*map(torch.tensor, (boxes, scores, labels)), 0.5)
    assert nms(Annotations(labels, scores, boxes), box_iou, 0.5).tolist() == sorted(expected.tolist())


def test_slanted_neighbours_survive_although_their_upright_boxes_overlap():
    corners = corners_of(np.array([(50, 50, 80, 6, 0.8), (55, 45, 80, 6, 0.8), (50, 51, 80, 6, 0.8)]))
    ships = Annotations(np.zeros(3, int), boxes=bounds(corners), corners=corners)
    assert nms(ships, box_iou, 0.5).tolist() == [0]
    assert nms(ships, rotated_iou, 0.5).tolist() == [0, 1]
