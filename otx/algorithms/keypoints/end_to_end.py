"""The post-processing of keypoints, as a graph."""

from collections.abc import Mapping

import numpy as np

from otx.algorithms.detection.end_to_end import DetectionEndToEnd
from otx.algorithms.keypoints.pipeline import KeypointPipeline
from otx.exporting.end_to_end.base import Outputs
from otx.exporting.end_to_end.builder import Value
from otx.runtime.items import Arrays, Item, Prediction


class KeypointEndToEnd(DetectionEndToEnd):
    pipeline: KeypointPipeline

    def after(self, outputs: Mapping[str, Value], sides: Value) -> Outputs:
        rows, zoom = self._survivors(outputs, sides), self._filled(sides).to(np.float32) / sides.to(np.float32)
        points = outputs["keypoints"] / sides.op.Concat(zoom.take([1, 0]), [1.0], axis=0)
        own: Outputs = {"keypoints": (points.take(rows), np.float32, ["count", len(self.pipeline.keypoint_names), 3])}
        return self._objects(outputs, sides, rows) | own

    def expected(self, item: Item, found: Prediction) -> Arrays:
        names = self.pipeline.keypoint_names
        points = [pose.select(names) for pose in found.annotations.keypoints or ()]
        return super().expected(item, found) | {"keypoints": np.reshape(points, (-1, len(names), 3))}

    def mismatch(self, expected: Arrays, actual: Arrays) -> float:
        """Also the share of the points that are over half a pixel apart."""
        own, other = self._pairs(expected, actual)
        apart = np.abs(expected["keypoints"][own] - actual["keypoints"][other]).max(axis=2) > 0.5
        return max(super().mismatch(expected, actual), float(apart.sum() / max(apart.size, 1)))
