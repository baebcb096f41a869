"""What `Model.predict` returns."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from otx.runtime.drawing.predictions import draw_prediction
from otx.runtime.geometry import masks as rle
from otx.runtime.items import Array, Item, Prediction
from otx.runtime.media.images import encode_picture
from otx.runtime.pipeline import Pipeline

_NOTEBOOK_SIZE = (1024, 1024)


class Result(dict[str, Any]):
    """An item of predictions.json, with its annotations also as arrays, in the same order."""

    def __init__(self, record: dict[str, object], pipeline: Pipeline, item: Item, found: Prediction) -> None:
        super().__init__(record)
        self._pipeline, self._item, self._found = pipeline, item, found

    @property
    def names(self) -> list[str]:
        """What `labels` and `mask` count in: the model's labels, then any that prompts brought."""
        known = self._pipeline.reported_labels()
        return known + [name for name in dict.fromkeys(self._column("label")) if name not in known]

    @property
    def labels(self) -> Array:
        """N positions in `names`."""
        positions = {name: position for position, name in enumerate(self.names)}
        return np.array([positions[name] for name in self._column("label")], np.int64)

    @property
    def scores(self) -> Array:
        """N, falling."""
        return np.array(self._column("score"), np.float32)

    @property
    def boxes(self) -> Array:
        """N x 4: x1, y1, x2, y2 in the image's pixels. A label of the whole image has no row."""
        boxes = np.array(self._column("bbox"), np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        return boxes

    @cached_property
    def masks(self) -> Array | None:
        """N x H x W booleans, if the model gives each object a mask."""
        if self._found.annotations.masks is None:
            return None
        decoded = [rle.decode(mask) for mask in self._column("segmentation")]
        return np.array(decoded, bool).reshape(-1, self._item.height, self._item.width)

    @property
    def keypoints(self) -> Array | None:
        """N x K x 3: x, y and a score for each of `keypoint_names`, if the model finds keypoints."""
        if (poses := self._found.annotations.keypoints) is None:
            return None
        names = self.keypoint_names
        return np.array([pose.select(names) for pose in poses], np.float32).reshape(len(poses), len(names), 3)

    @property
    def keypoint_names(self) -> list[str]:
        return self._pipeline.legend().get("keypoint_names", [])

    @property
    def mask(self) -> Array | None:
        """H x W positions in `names`, if the model labels each pixel."""
        return self.get("mask")

    @property
    def anomaly_map(self) -> Array | None:
        """H x W, of an anomaly model. Above 0.5 is anomalous."""
        return self._found.anomaly_map

    @property
    def image(self) -> Array:
        """The H x W x 3 RGB bytes that the answer is for. Of a clip, its key frame."""
        return self._pipeline.pixels(self._item)

    def plot(self, fit: Sequence[int] | None = None) -> Array:
        """The image with the answer drawn on it, as RGB bytes.

        Args:
            fit: A width and a height to scale the picture into.
        """
        return draw_prediction(self._pipeline, self._item, self._found, fit)

    def items(self) -> Any:
        """With `mask` as nested lists, since `json.dumps` reads a dict through this method."""
        if self.mask is None:
            return super().items()
        return (dict(self) | {"mask": self.mask.tolist()}).items()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (dict(self), self._pipeline, self._item, self._found)

    def _repr_png_(self) -> bytes:
        """How a notebook shows it."""
        is_large = max(self._item.width, self._item.height) > max(_NOTEBOOK_SIZE)
        return encode_picture(self.plot(_NOTEBOOK_SIZE if is_large else None), ".png")

    def _column(self, key: str) -> list[Any]:
        return [entry[key] for entry in self["annotations"] if key in entry]
