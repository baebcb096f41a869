import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score, jaccard_score

from otx.algorithms.segmentation import blending
from otx.algorithms.segmentation.parameters import SegmentationParameters
from otx.algorithms.segmentation.pipeline import SegmentationPipeline
from otx.api.errors import InputError
from otx.api.parameters import with_values
from otx.api.utils.image_files import UnreadableImage
from otx.runtime.inputs import InputReader
from otx.runtime.items import IGNORED, Item, Prediction

quick = settings(max_examples=25, deadline=None, derandomize=True)


def pipeline(**fields):
    return SegmentationPipeline(**{"labels": ["r", "g", "b"], "input_size": (32, 32), "threshold": 0.0} | fields)


def by_colour(inputs):
    """A graph that reads each pixel's class from its colour."""
    image = inputs["image"].astype(np.float32)
    votes = np.concatenate([np.full_like(image[:, :1], 100), image], axis=1)
    return {"probabilities": votes / votes.sum(1, keepdims=True), "feature_vector": image.mean((2, 3))}


def scores(items, maps):
    found = [Prediction(index_map=np.array(indices)) for indices in maps]
    return (
        pipeline()
        .evaluator()
        .score(items, [pipeline().evaluator().condense(*pair) for pair in zip(items, found, strict=True)])
    )


@quick
@given(seed=st.integers(0, 1000), classes=st.integers(2, 4))
def test_metrics_match_scikit_learn(painted, seed, classes):
    random = np.random.default_rng(seed)
    truths = [random.integers(IGNORED, classes, random.integers(5, 20, 2)) for _ in range(3)]
    maps = [random.integers(classes, size=truth.shape) for truth in truths]
    true, found = (np.concatenate([one.ravel() for one in side]) for side in (truths, maps))
    true, found, labels = true[true != IGNORED], found[true != IGNORED], list(range(1, classes))

    result = scores([painted(truth) for truth in truths], maps)

    assert next(iter(result)) == "mIoU"
    assert result["mIoU"] == pytest.approx(jaccard_score(true, found, labels=labels, average="macro"))
    assert result["Dice"] == pytest.approx(f1_score(true, found, labels=labels, average="macro"))
    assert result["mIoU with background"] == pytest.approx(jaccard_score(true, found, average="macro"))
    assert result["Pixel accuracy"] == pytest.approx(accuracy_score(true, found))


def test_a_label_on_background_is_a_mistake_unless_nobody_looked_for_it(painted):
    truth, found = [[1, 0, 0, 2, 2]], [[1, 1, 2, 0, 0]]
    assert scores([painted(truth)], [found])["mIoU"] == pytest.approx(0.25)
    unchecked = scores([painted(truth, ignored_labels=(1,))], [found])
    assert unchecked["mIoU"] == 0.5
    assert "IoU/g" not in unchecked


def test_data_without_a_marked_class_is_refused(painted, schema_of):
    empty = painted([[0, IGNORED]])
    with pytest.raises(InputError, match="nothing to score"):
        scores([empty], [[[0, 1]]])
    with pytest.raises(InputError, match="only background"):
        SegmentationPipeline.from_dataset(SegmentationParameters(), schema_of("r"), [empty])
    with pytest.raises(InputError, match="has no mask"):
        scores([Item(empty.source, "a", 2, 1)], [[[0, 1]]])


@quick
@given(height=st.integers(1, 150), width=st.integers(1, 300), overlap=st.sampled_from([0, 0.2, 0.6]))
def test_tiles_give_back_every_pixel(painted, blocks, height, width, overlap):
    truth = blocks(0, height, width, side=5)
    tiled = pipeline(input_size=(min(32, height), min(32, width)), tile_size=32, tile_overlap=overlap)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blending, "BAND_BYTES", 1)  # images wider than four tiles are done in stripes
        first, second = tiled.predict([painted(truth), painted(truth[::-1])], {"model": by_colour})
    assert (first.index_map == truth).all()
    assert (second.index_map == truth[::-1]).all()
    assert (first.confidence_map > 0.5).all()


@pytest.mark.parametrize("input_size", [(32, 32), (64, 128)])
def test_tiles_of_another_size_than_the_input(painted, blocks, input_size):
    truth = blocks(0, 211, 333, side=40)
    tiled = pipeline(input_size=input_size, tile_size=50, tile_overlap=0.2)
    (found,) = tiled.predict([painted(truth)], {"model": by_colour})
    assert (found.index_map == truth).mean() > 0.94
    assert found.saliency.shape[0] == 3
    assert (found.saliency[1] > 0.5).mean() == pytest.approx((truth == 2).mean(), abs=0.02)


def test_a_tile_is_outvoted_at_its_edges(painted):
    def wrong_at_the_sides(inputs):
        probabilities = by_colour(inputs)["probabilities"]
        probabilities[..., [0, 1, -2, -1]] = np.array([1, 0, 0, 0])[:, None, None]
        return {"probabilities": probabilities}

    tiled = pipeline(tile_size=32, tile_overlap=0.4)
    (found,) = tiled.predict([painted(np.ones((32, 200)))], {"model": wrong_at_the_sides})
    assert (found.index_map[:, 2:-2] == 1).all()


def test_memory_does_not_grow_with_classes_times_pixels(painted, monkeypatch):
    monkeypatch.setattr(blending, "BAND_BYTES", 1 << 20)
    item, classes = painted(np.zeros((128, 4000))), 40
    tiled = pipeline(labels=list(map(str, range(classes - 1))), tile_size=32)
    graph = {"model": lambda inputs: {"probabilities": np.ones((len(inputs["image"]), classes, 32, 32), np.float32)}}
    tracemalloc.start()
    try:
        tiled.predict([item], graph)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * classes * item.width * item.height / 6


def test_unsure_pixels_become_background():
    found = Prediction(index_map=np.array([[1, 2]], np.uint8), confidence_map=np.array([[0.4, 0.9]]))
    assert pipeline().apply_threshold(found).index_map.tolist() == [[1, 2]]
    assert pipeline(threshold=0.5).apply_threshold(found).index_map.tolist() == [[0, 2]]
    assert pipeline(threshold=0.5).apply_threshold(found, 0).index_map.tolist() == [[1, 2]]


def test_an_unreadable_file_is_reported_as_such(tmp_path):
    (tmp_path / "empty.png").touch()
    with pytest.raises(UnreadableImage):
        pipeline().predict(list(InputReader().items(tmp_path)), {"model": by_colour})


def test_sizes_follow_the_data(painted, blocks, schema_of):
    def planned(indices, **tiling):
        chosen = with_values(SegmentationParameters(), {"tiling_parameters": tiling}, "the test")
        return SegmentationPipeline.from_dataset(chosen, schema_of("r", "g", "b"), [painted(indices)])

    assert tuple(planned(blocks(0, 64, 256)).input_size) == (64, 256)
    assert tuple(planned(blocks(0, 500, 2000)).input_size) == (160, 640)
    fine, coarse = (planned(blocks(0, 900, 900, side), enable_tiling=True).tile_size for side in (4, 16))
    assert fine == 320
    assert 600 < coarse < 800
    assert (
        planned(blocks(0, 900, 900), enable_tiling=True, enable_adaptive_params=False, tile_size=128).tile_size == 128
    )


def test_a_model_of_patches_can_be_tiled_over_a_scene(painted, blocks, schema_of):
    model = SegmentationPipeline.from_dataset(SegmentationParameters(), schema_of("r"), [painted(blocks(0, 700, 700))])
    tiled = model.configured(with_values(SegmentationParameters(), {"tiling_parameters.enable_tiling": True}, "test"))
    assert (model.tile_size, tiled.tile_size) == (0, 700)
