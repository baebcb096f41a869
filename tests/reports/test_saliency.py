import numpy as np
import pytest

from otx.algorithms.segmentation.pipeline import SegmentationPipeline
from otx.runtime.drawing.saliency import EIGEN_CAM, chosen_maps
from otx.runtime.items import Item, Prediction
from otx.runtime.media.images import ArraySource

RAMP = np.arange(4.0).reshape(1, 2, 2)


@pytest.mark.parametrize(("score", "peak"), [(0.2, 51), (0.6, 153), (3.0, 255)])
def test_an_anomaly_map_is_as_bright_as_its_score(score, peak):
    ((label, picture),) = chosen_maps(Prediction(saliency=RAMP, anomaly_score=score), 2, True)
    assert (label, picture.max(), picture.argmax()) == (None, peak, 3)


def test_a_model_of_one_label_gives_a_class_agnostic_map_without_a_prediction():
    assert list(chosen_maps(Prediction(saliency=RAMP), 1, True)) == []
    assert [label for label, _ in chosen_maps(Prediction(saliency=RAMP), 1, True, EIGEN_CAM)] == [None]


@pytest.mark.parametrize("tile_size", [0, 40])
def test_a_segmenter_s_own_saliency_spans_the_image(tile_size):
    def graph(inputs):
        red = inputs["image"][:, :1].astype(np.float32)
        even = np.full((len(red), 2, 32, 32), 0.5, np.float32)
        return {"probabilities": even, "feature_vector": red[:, 0, 0], "saliency_map": red[:, :, 1::2, 1::2]}

    pixels = np.zeros((60, 120, 3), np.uint8)
    pixels[40:50, 85:95] = 255
    pipeline = SegmentationPipeline(labels=["a"], input_size=(32, 32), tile_size=tile_size, tile_overlap=0.2)
    (found,) = pipeline.predict([Item(ArraySource(pixels), "", 120, 60)], {"model": graph})
    centre = (np.argwhere(found.saliency[0] > 127).mean(0) + 0.5) / found.saliency.shape[1:]
    assert centre == pytest.approx((0.75, 0.75), abs=0.04)
