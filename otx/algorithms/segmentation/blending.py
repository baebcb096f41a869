"""Class probabilities of overlapping tiles, blend into one index map in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import cv2
import numpy as np

from otx.runtime.geometry.tiling import SaliencyCanvas
from otx.runtime.items import Array, Arrays, Prediction
from otx.runtime.media.images import resize_image

BAND_BYTES = 1 << 27
_LONGEST_SALIENCY_SIDE = 256


class Mosaic:
    """An image's tiles, laid on a canvas with the network's resolution.

    Probabilities are held only for a band of one tile's height. A canvas too wide for that is done in stripes,
    and a tile that lies in two stripes is asked for twice.
    """

    def __init__(self, windows: Array, input_size: Sequence[int], classes: int) -> None:
        self.image_size = windows[-1, :1:-1]
        window_size = windows[0, :1:-1]
        self.tile = np.array(input_size) if len(windows) == 1 else np.minimum(input_size, window_size)
        self.corners = np.rint(windows[:, 1::-1] * self.tile / window_size).astype(int)  # top, left
        self.size = self.corners[-1] + self.tile
        self.classes = classes
        step = max(4 * self.tile[1], BAND_BYTES // (4 * classes * self.tile[0]))
        lefts = self.corners[:, 1]
        self.stripes = []  # the left and right of each, and the tiles that reach into it
        for left in range(0, self.size[1], step):
            tiles = np.flatnonzero((lefts < left + step) & (lefts + self.tile[1] > left))
            self.stripes.append((left, min(left + step, self.size[1]), tiles))
        self.windows = np.concatenate([windows[tiles] for *_, tiles in self.stripes])  # in the order they are needed

    def blend(self, answers: Iterator[Arrays]) -> Prediction:
        """Takes the graph's outputs for each of `windows` from `answers`."""
        vectors: list[Array] = []
        explained = SaliencyCanvas(*self.image_size)  # for a graph whose saliency is not its probabilities

        def probabilities() -> Iterator[Array]:
            for window, answer in zip(self.windows, answers, strict=False):
                if "saliency_map" in answer:
                    explained.paste(window, answer["saliency_map"])
                vectors.extend([answer["feature_vector"]] if "feature_vector" in answer else [])
                yield answer["probabilities"]

        indices = np.zeros(self.size, np.uint8 if self.classes <= 256 else np.uint16)
        confidence = np.zeros(self.size, np.float16)
        stride = math.ceil(self.size.max() / _LONGEST_SALIENCY_SIDE)
        rows, columns = (np.arange(min(stride, side) // 2, side, stride) for side in self.size)
        saliency = np.zeros((self.classes - 1, len(rows), len(columns)), np.float32)
        for top, left, block in self._finish_blocks(probabilities()):
            bottom, right = top + block.shape[1], left + block.shape[2]
            confidence[top:bottom, left:right] = _pick_classes(block, indices[top:bottom, left:right])
            if vectors:
                down, across = slice(*rows.searchsorted([top, bottom])), slice(*columns.searchsorted([left, right]))
                saliency[:, down, across] = block[1:, rows[down, None] - top, columns[across] - left]
        confidence = self._enlarge(confidence.view(np.uint16)).view(np.float16)  # OpenCV resizes no 16-bit floats
        found = Prediction(index_map=self._enlarge(indices), confidence_map=confidence)
        saliency = saliency if explained.maps is None else explained.maps
        return replace(found, feature_vector=np.mean(vectors, axis=0), saliency=saliency) if vectors else found

    def _finish_blocks(self, answers: Iterator[Array]) -> Iterator[tuple[int, int, Array]]:
        """Finished parts of the canvas, each with its top and left."""
        if len(self.windows) == 1:
            yield 0, 0, next(answers)
            return
        height, width = self.tile
        # A tile counts least at its edges, where it sees the least context, so that no seam shows.
        weights = np.outer(*(np.minimum(np.arange(side), np.arange(side)[::-1]) + 1 for side in self.tile))
        weights = weights.astype(np.float32)
        for start, end, tiles in self.stripes:
            band = np.zeros((self.classes, height, end - start), np.float32)
            rows = [(top, list(row)) for top, row in groupby(self.corners[tiles], key=lambda corner: corner[0])]
            for (top, row), next_top in zip(rows, [*(top for top, _ in rows[1:]), self.size[0]], strict=True):
                for _, left in row:
                    answer = next(answers)
                    if answer.shape[1:] != (height, width):
                        answer = np.stack([resize_image(single, (height, width)) for single in answer])
                    first, last = max(left, start), min(left + width, end)
                    band[:, :, first - start : last - start] += (answer * weights)[:, :, first - left : last - left]
                done = next_top - top
                yield top, start, band[:, :done] / band[:, :done].sum(0)
                band[:, : height - done] = band[:, done:]
                band[:, height - done :] = 0

    def _enlarge(self, canvas: Array) -> Array:
        """By nearest neighbour, as openvino-model-api does it, so that both give the same mask."""
        if (self.size == self.image_size).all():
            return canvas
        return cv2.resize(canvas, self.image_size[::-1].tolist(), interpolation=cv2.INTER_NEAREST)


def _pick_classes(probabilities: Array, indices: Array) -> Array:
    """Each pixel's highest probability. Its class goes into `indices`: `argmax` is slow across the first axis."""
    highest = probabilities.max(0)
    for index in reversed(range(len(probabilities))):
        np.copyto(indices, index, where=probabilities[index] == highest)
    return highest
