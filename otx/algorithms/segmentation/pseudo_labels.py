"""Label help for semantic segmentation."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from otx.runtime.items import IGNORED, Array, Item, Prediction
from otx.runtime.pseudo_labels import Answers, LabelIssue, PseudoLabeller

_SURE = 0.8
_KEPT_SHARE = 0.7  # of each class's pixels in an image, however unsure, or hard classes would fade away


def pack_indices(indices: Array) -> Array:
    """An index map, deflated to a small fraction of its size."""
    return np.frombuffer(zlib.compress(indices.astype(np.int16, copy=False).tobytes(), 1), np.uint8)


def unpack_indices(packed: Array, size: tuple[int, int]) -> Array:
    return np.frombuffer(zlib.decompress(packed.tobytes()), np.int16).reshape(size)


class PixelLabeller(PseudoLabeller):
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names  # of the indices, background first

    def kept(self, item: Item, found: Prediction) -> Prediction:
        indices, confidence = found.index_map, found.confidence_map
        assert indices is not None and confidence is not None
        if item.index_map:
            truth, count = item.index_map().astype(int), len(self.names)
            checked = ~np.isin(indices, np.add(item.ignored_labels, 1))
            differing = (confidence >= _SURE) & (truth != IGNORED) & (truth != indices) & checked
            pairs = np.bincount(truth[differing] * count + indices[differing], minlength=1)
            return Prediction(tallies={"worst": np.array([*divmod(pairs.argmax(), count), pairs.max()])})
        guessed = np.full(indices.shape, IGNORED, np.int16)
        for index in np.unique(indices):
            own = indices == index
            guessed[own & (confidence >= min(_SURE, np.quantile(confidence[own], 1 - _KEPT_SHARE)))] = index
        return Prediction(tallies={"packed": pack_indices(guessed)})

    def unknown(self, item: Item, labels: int) -> Item:
        return replace(item, index_map=partial(np.full, (item.height, item.width), IGNORED, np.int16))

    def pseudo_labelled(self, known: Answers, unknown: Answers) -> list[Item]:
        return [
            replace(item, index_map=partial(unpack_indices, found.tallies["packed"], (item.height, item.width)))
            for item, found in unknown
        ]

    def label_issues(self, known: Answers) -> list[LabelIssue]:
        """The share of an image that the model is sure to be of one other class."""
        return [
            LabelIssue(item.name, pixels / (item.width * item.height), self.names[given], self.names[suggested])
            for item, found in known
            for given, suggested, pixels in [found.tallies["worst"].tolist()]
            if pixels
        ]

    def uncertainty(self, found: Prediction) -> float:
        assert found.confidence_map is not None
        return 1 - float(found.confidence_map.mean(dtype=np.float64))
