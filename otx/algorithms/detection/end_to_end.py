"""The pre- and post-processing of boxes and of instance masks, as graphs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from otx.algorithms.detection.pipeline import _LEAST_SCORE, DetectionPipeline
from otx.exporting.end_to_end.base import IMAGE_SHAPE, EndToEnd, Outputs
from otx.exporting.end_to_end.builder import Value, resize
from otx.runtime.geometry import masks
from otx.runtime.geometry.tiling import PAD_VALUE
from otx.runtime.items import Arrays, Item, Prediction

_X_AND_Y = [1, 0, 1, 0]  # from a height and a width to the layout of a box
_SAME_PIXELS, _SAME_SCORE = 0.5, 0.01
_FEWEST_PIXELS = 1000  # so that one pixel of a tiny mask is not a large share
_LENIENT_LIMIT = 30  # keeps the check's masks small


class DetectionEndToEnd(EndToEnd[DetectionPipeline]):
    def before(self, image: Value) -> Value:
        filled = self._filled(image.op.Shape(image).take([0, 1]))
        return resize(self.view(image), self.pipeline.input_size, filled, PAD_VALUE)

    def after(self, outputs: Mapping[str, Value], sides: Value) -> Outputs:
        return self._objects(outputs, sides, self._survivors(outputs, sides))

    def expected(self, item: Item, found: Prediction) -> Arrays:
        objects = found.annotations
        assert objects.boxes is not None and objects.scores is not None
        return {"boxes": objects.boxes, "labels": objects.labels, "scores": objects.scores}

    def lenient(self) -> DetectionPipeline:
        limit = min(self.pipeline.object_limit, _LENIENT_LIMIT)
        pipeline = replace(super().lenient(), inherited_thresholds={}, stated_limit=limit)
        pipeline.warned_of.add("limit")  # reaching it is the purpose
        return pipeline

    def mismatch(self, expected: Arrays, actual: Arrays) -> float:
        """The share of objects that only one side has."""
        own, _ = self._pairs(expected, actual)
        total = len(expected["labels"]) + len(actual["labels"])
        return abs(total - 2 * len(own)) / max(total, 1)

    def _pairs(self, expected: Arrays, actual: Arrays) -> tuple[list[int], list[int]]:
        """The rows of the objects that both sides have."""
        apart = np.abs(expected["boxes"][:, None] - actual["boxes"]).max(axis=2) / _SAME_PIXELS
        apart = np.maximum(apart, np.abs(expected["scores"][:, None] - actual["scores"]) / _SAME_SCORE)
        apart[expected["labels"][:, None] != actual["labels"]] = np.inf
        own = np.flatnonzero((apart <= 1).any(axis=1)).tolist()
        return own, [int(apart[row].argmin()) for row in own]

    def _filled(self, sides: Value) -> Value:
        """The height and width that the image takes in the network's input. Integers round alike on every device."""
        op, (height, width) = sides.op, self.pipeline.input_size
        scaled, others = sides * [width, height], sides.take([1, 0])
        whole = scaled // others
        twice_the_rest = (scaled - whole * others) * 2 + op.Mod(whole, 2)  # a half goes to the even number
        return (whole + (twice_the_rest > others).to(np.int64)).clip(1, [height, width])

    def _in_image(self, outputs: Mapping[str, Value], sides: Value) -> Value:
        """All boxes in the image's pixels, not yet clipped."""
        zoom = self._filled(sides).to(np.float32) / sides.to(np.float32)
        return sides.op.Slice(outputs["boxes"], [0], [4], [1]) / zoom.take(_X_AND_Y)

    def _clipped(self, outputs: Mapping[str, Value], sides: Value) -> Value:
        return self._in_image(outputs, sides).clip(0.0, sides.to(np.float32).take(_X_AND_Y))

    def _survivors(self, outputs: Mapping[str, Value], sides: Value) -> Value:
        """The candidates that pass suppression, the limit and the thresholds, in that order. The best come first."""
        op, pipeline = sides.op, self.pipeline
        count = outputs["boxes"].shape[0]
        scores, order = outputs["boxes"].take(4, axis=1).ranked(count)
        boxes = self._clipped(outputs, sides).take(order)
        labels = outputs["labels"].to(np.int64).take(order)

        thresholds = np.maximum(pipeline.thresholds(), _LEAST_SCORE)
        x1, y1, x2, y2 = (boxes.take(column, axis=1) for column in range(4))
        competes = (scores >= thresholds.min()) & (x2 > x1) & (y2 > y1)
        priority = competes.to(np.float32) * np.arange(count, 0, -1.0)  # unlike scores, no two are equal
        overlap = min(pipeline.nms_threshold + 1e-6, 1.0)  # OpenVINO also suppresses at the threshold itself

        def survivors(priorities: Value) -> Value:
            """Which candidates NMS keeps, given a row of priorities for each group that competes."""
            selected = op.NonMaxSuppression(boxes.unsqueeze(0), priorities.unsqueeze(0), [count], [overlap], [0.5])
            rows = selected.take(2, axis=1)
            return op.ScatterElements(np.zeros(count), rows, priority.take(rows)) > 0.0

        alive = survivors(op.Equal(labels, np.arange(len(pipeline.labels))[:, None]).to(np.float32) * priority)
        alive = alive & (op.CumSum(alive.to(np.int64), 0) < pipeline.object_limit + 1)
        if pipeline.class_agnostic_nms:
            alive = survivors((alive.to(np.float32) * priority).unsqueeze(0))
        return order.take((alive & (scores >= op.Gather(thresholds, labels))).nonzero())

    def _objects(self, outputs: Mapping[str, Value], sides: Value, rows: Value) -> Outputs:
        return {
            "boxes": (self._clipped(outputs, sides).take(rows), np.float32, ["count", 4]),
            "labels": (outputs["labels"].to(np.int64).take(rows), np.int64, ["count"]),
            "scores": (outputs["boxes"].take(4, axis=1).take(rows), np.float32, ["count"]),
        }


class InstanceEndToEnd(DetectionEndToEnd):
    def after(self, outputs: Mapping[str, Value], sides: Value) -> Outputs:
        op, rows = sides.op, self._survivors(outputs, sides)
        # One more, since neither runtime multiplies or reduces empty tensors reliably.
        padded = op.Concat(rows, [0], axis=0)
        boxes, grids = self._in_image(outputs, sides).take(padded), outputs["masks"].take(padded)
        x1, y1, x2, y2 = (boxes.take([column], axis=1) for column in range(4))
        _, cells_down, cells_across = outputs["masks"].shape
        down = _enlarging(y1, y2, sides.take(0), cells_down)
        across = _enlarging(x1, x2, sides.take(1), cells_across)
        pasted = (op.MatMul(down, op.MatMul(grids, op.Transpose(across, perm=[0, 2, 1]))) > 0.5).to(np.uint8)

        has_pixels = op.Slice(pasted.max(1, 2), [0], [-1]).to(bool).nonzero()
        with_masks: Outputs = {"masks": (pasted.take(has_pixels), np.uint8, ["count", *IMAGE_SHAPE])}
        return self._objects(outputs, sides, rows.take(has_pixels)) | with_masks

    def expected(self, item: Item, found: Prediction) -> Arrays:
        decoded = np.array([masks.decode(mask) for mask in found.annotations.masks or ()], np.uint8)
        return super().expected(item, found) | {"masks": decoded.reshape(-1, item.height, item.width)}

    def mismatch(self, expected: Arrays, actual: Arrays) -> float:
        """The share of mask pixels that differ. A sliver of a mask may be empty on one side, and so be dropped."""
        if expected["masks"].shape[1:] != actual["masks"].shape[1:]:
            return np.inf
        own, other = self._pairs(expected, actual)
        shared = int(np.count_nonzero(expected["masks"][own] & actual["masks"][other]))
        total = int(np.count_nonzero(expected["masks"]) + np.count_nonzero(actual["masks"]))
        return abs(total - 2 * shared) / max(total, _FEWEST_PIXELS)


def _enlarging(start: Value, end: Value, side: Value, cells: int) -> Value:
    """N x side x cells: the bilinear weight of each cell of a box for each pixel, which is 0 outside the box."""
    op = side.op
    pixels = op.Range(0, side, 1).to(np.float32)
    place = ((pixels + 0.5 - start) * float(cells) / op.Max(end - start, 1e-6) - 0.5).clip(0.0, cells - 1.0)
    place = op.Round(place * 32.0) * (1 / 32)  # as OpenCV's warp does
    inside = ((pixels >= op.Round(start)) & (pixels < op.Round(end))).to(np.float32)
    return op.Relu(inside.unsqueeze(2) - op.Abs(place.unsqueeze(2) - np.arange(float(cells))))
