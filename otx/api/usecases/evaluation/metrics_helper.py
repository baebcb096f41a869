"""The one place from which hosts compute metrics."""

from otx.api.usecases.evaluation.accuracy import Accuracy
from otx.api.usecases.evaluation.anomaly_metrics import AnomalyDetectionScores, AnomalySegmentationScores
from otx.api.usecases.evaluation.dice import DiceAverage
from otx.api.usecases.evaluation.f_measure import FMeasure


class MetricsHelper:
    """Each takes a ResultSetEntity, and returns an object with `get_performance()`."""

    compute_accuracy = Accuracy
    compute_f_measure = FMeasure
    compute_dice_averaged_over_pixels = DiceAverage
    compute_anomaly_detection_scores = AnomalyDetectionScores
    compute_anomaly_segmentation_scores = AnomalySegmentationScores
