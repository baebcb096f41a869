"""Training examples: whole images or their tiles, moved together with their index maps."""

import math
import threading
import zlib
from collections.abc import Sequence

import numpy as np
import torch

from otx.algorithms.augment import Warp, augment_image, image_tensor, read_coarse_view
from otx.algorithms.segmentation.parameters import SegmentationParameters
from otx.algorithms.segmentation.pipeline import SegmentationPipeline, true_indices
from otx.runtime.items import Array, Item
from otx.training.learner import Example


class PixelExamples:
    def __init__(self, items: Sequence[Item], pipeline: SegmentationPipeline, settings: SegmentationParameters) -> None:
        self.pipeline, self.augmentation = pipeline, settings.augmentation
        self.tiles = [(item, tuple(window)) for item in items for window in pipeline.windows(item).tolist()]
        share = settings.tiling_parameters.tile_sampling_ratio if pipeline.tile_size else 1
        self.size = math.ceil(len(self.tiles) * share)
        self._packed: dict[tuple[Item, tuple[int, ...]], bytes] = {}
        self._lock = threading.Lock()

    def item(self, index: int) -> Item:
        return self.tiles[index * len(self.tiles) // self.size][0]

    def __call__(self, index: int, random: np.random.Generator | None) -> Example:
        # An index stands for a run of tiles, so an epoch that draws only some of them still covers every image.
        first, last = (position * len(self.tiles) // self.size for position in (index, index + 1))
        item, window = self.tiles[int(random.integers(first, last)) if random else first]
        pipeline, (x1, y1, x2, y2) = self.pipeline, window
        plain = Warp.stretch((y2 - y1, x2 - x1), pipeline.input_size)
        warp = plain.jittered(self.augmentation, random) if random else plain
        if (x2 - x1, y2 - y1) != (item.width, item.height):
            pixels, moved = pipeline.pixels(item, item.source.read()[y1:y2, x1:x2]), warp
        else:
            pixels = (
                read_coarse_view(pipeline, item, plain, self.augmentation, random) if random else pipeline.view(item)
            )
            moved = warp.for_pixels(pixels, item)
        image = augment_image(pixels, moved, self.augmentation, random) if random else image_tensor(moved.image(pixels))
        unchecked = torch.zeros(len(pipeline.labels) + 1, dtype=torch.bool)
        unchecked[[label + 1 for label in item.ignored_labels]] = True
        return {
            "image": image,
            "indices": torch.from_numpy(warp.index_map(self._read_indices(item, window))),
            "unchecked": unchecked,
        }

    def _read_indices(self, item: Item, window: tuple[int, ...]) -> Array:
        """A tiled image's mask is decoded once. Its tiles are kept deflated, at a small fraction of their size."""
        shape = window[3] - window[1], window[2] - window[0]
        if shape == (item.height, item.width):
            return true_indices(item)
        with self._lock:
            if (item, window) not in self._packed:
                indices = true_indices(item).astype(np.int16, copy=False)
                for x1, y1, x2, y2 in self.pipeline.windows(item).tolist():
                    self._packed[item, (x1, y1, x2, y2)] = zlib.compress(indices[y1:y2, x1:x2].tobytes(), 1)
        return np.frombuffer(zlib.decompress(self._packed[item, window]), np.int16).reshape(shape)
