"""The F-measure of upright boxes, at the best confidence threshold."""

import logging
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.label import LabelEntity, label_positions
from otx.api.entities.media import Array
from otx.api.entities.metrics import CurveMetric, LineChartInfo, LineMetricsGroup, MultiScorePerformance, ScoreMetric
from otx.api.entities.resultset import ResultSetEntity
from otx.api.usecases.evaluation.performance_provider_interface import IPerformanceProvider, chart_labels, pair_items

logger = logging.getLogger(__name__)

THRESHOLDS = np.arange(0.025, 1, 0.025)
FALLBACK_THRESHOLD = 0.1  # when no threshold finds anything
MIN_IOU = 0.5


class FMeasure(IPerformanceProvider):
    """As in OTX 1.6, boxes are not matched one to one, and the score is always that of the best threshold."""

    def __init__(
        self,
        resultset: ResultSetEntity,
        vary_confidence_threshold: bool = False,
        vary_nms_threshold: bool = False,
        cross_class_nms: bool = False,
    ) -> None:
        if vary_nms_threshold or cross_class_nms:
            logger.warning("The NMS threshold is not searched: predictions are scored as they are.")
        labels = resultset.model.configuration.get_label_schema().get_labels(include_empty=False)
        hits, predictions, truths = _count_matches(resultset, labels)
        self.f_measure_per_label = {
            label: ScoreMetric(label.name, float(curve.max()), label.id_)
            for label, curve in zip(labels, _divide(2 * hits, predictions + truths), strict=True)
        }
        hits, predictions, truths = hits.sum(axis=0), predictions.sum(axis=0), truths.sum(axis=0)
        curve = _divide(2 * hits, predictions + truths)
        best = np.flatnonzero(curve == curve.max())[-1]
        self.f_measure = ScoreMetric("f-measure", float(curve[best]))
        self.precision = ScoreMetric("Precision", float(_divide(hits, predictions)[best]))
        self.recall = ScoreMetric("Recall", float(_divide(hits, truths)[best]))
        self.best_confidence_threshold: ScoreMetric | None = None
        self.f_measure_per_confidence: CurveMetric | None = None
        self.best_nms_threshold = self.f_measure_per_nms = None
        if vary_confidence_threshold:
            threshold = float(THRESHOLDS[best]) if curve[best] else FALLBACK_THRESHOLD
            self.best_confidence_threshold = ScoreMetric("Optimal confidence threshold", threshold)
            self.f_measure_per_confidence = CurveMetric("f-measure per confidence", curve.tolist(), THRESHOLDS.tolist())

    def get_performance(self) -> MultiScorePerformance:
        charts = [chart_labels("F-measure per label", self.f_measure_per_label.values())]
        if self.f_measure_per_confidence:
            info = LineChartInfo("F-measure per confidence", "Confidence threshold", "F-measure")
            charts.append(LineMetricsGroup([self.f_measure_per_confidence], info))
        return MultiScorePerformance(self.f_measure, [self.precision, self.recall], charts)


def _divide(part: Array, whole: Array) -> Array:
    # Hits fall below zero where many predictions each cover several truths.
    return np.maximum(part, 0) / np.maximum(whole, 1)


def _count_matches(resultset: ResultSetEntity, labels: list[LabelEntity]) -> Array:
    """3 x labels x thresholds: the hits, the predictions and the truths."""
    position_of = label_positions(labels)
    counts = np.zeros((3, len(labels), len(THRESHOLDS)), np.int64)
    hits, predictions, truths = counts
    for true_item, predicted_item in pair_items(resultset):
        true_boxes = _group_boxes(true_item, position_of)
        for label, boxes in true_boxes.items():
            truths[label] += len(boxes)
        for label, boxes in _group_boxes(predicted_item, position_of).items():
            scores = boxes[:, 4]
            kept = scores[:, None] > THRESHOLDS
            predictions[label] += kept.sum(axis=0)
            if label in true_boxes:
                iou = _compute_iou(true_boxes[label], boxes)
                found_at = np.where(iou >= MIN_IOU, scores, 0).max(axis=1)
                surplus_truths = np.maximum((iou > MIN_IOU).sum(axis=0) - 1, 0)
                hits[label] += (found_at[:, None] > THRESHOLDS).sum(axis=0) - surplus_truths @ kept
    return counts


def _group_boxes(item: DatasetItemEntity, position_of: Callable[[LabelEntity], int | None]) -> dict[int, Array]:
    """Rows of x1, y1, x2, y2 and score."""
    rows = defaultdict(list)
    for annotation in item.get_annotations():
        for scored in annotation.get_labels():
            rows[position_of(scored.label)].append((*annotation.shape.bounds, scored.probability))
    return {label: np.array(boxes, np.float64) for label, boxes in rows.items() if label is not None}


def _compute_iou(first: Array, second: Array) -> Array:
    overlap = np.minimum(first[:, None, 2:4], second[:, 2:4]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = overlap.clip(min=0).prod(axis=2)
    first_areas, second_areas = ((boxes[:, 2:4] - boxes[:, :2]).prod(axis=1) for boxes in (first, second))
    return shared / np.maximum(first_areas[:, None] + second_areas - shared, np.finfo(float).tiny)
