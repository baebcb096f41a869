"""The score that a task's `evaluate` gives a host: the metric that OTX 1.6 has for each task type."""

from collections.abc import Callable
from itertools import groupby

from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.metadata import video_metadata
from otx.api.entities.metrics import NullPerformance, Performance
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.task_type import TaskType
from otx.api.usecases.evaluation.metrics_helper import MetricsHelper
from otx.api.usecases.evaluation.performance_provider_interface import IPerformanceProvider

_METRICS: dict[TaskType, Callable[[ResultSetEntity], IPerformanceProvider]] = {
    TaskType.CLASSIFICATION: MetricsHelper.compute_accuracy,
    TaskType.ACTION_CLASSIFICATION: MetricsHelper.compute_accuracy,
    TaskType.SEGMENTATION: MetricsHelper.compute_dice_averaged_over_pixels,
    TaskType.VISUAL_PROMPTING: MetricsHelper.compute_dice_averaged_over_pixels,
    TaskType.ANOMALY_DETECTION: MetricsHelper.compute_anomaly_detection_scores,
    TaskType.ANOMALY_SEGMENTATION: MetricsHelper.compute_anomaly_segmentation_scores,
}


def performance_of(results: ResultSetEntity, task: TaskType) -> Performance:
    if task in (TaskType.ACTION_CLASSIFICATION, TaskType.ACTION_DETECTION):
        results = _without_empty_frames(results, one_per_clip=task is TaskType.ACTION_CLASSIFICATION)
    return _METRICS.get(task, MetricsHelper.compute_f_measure)(results).get_performance()


def scores_in(performance: Performance) -> dict[str, float]:
    """The main score first."""
    if isinstance(performance, NullPerformance):
        return {}
    scores = (performance.score, *getattr(performance, "additional_scores", ()))
    return {score.name: float(score.value) for score in scores}


def _without_empty_frames(results: ResultSetEntity, one_per_clip: bool) -> ResultSetEntity:
    """With `one_per_clip`, consecutive frames of a video that have the same truth count once."""

    def clip_key(position: int) -> object:
        truth = results.ground_truth_dataset[position]
        frame = video_metadata(truth)
        return (frame.video_id, truth.get_roi_labels()) if frame and one_per_clip else position

    frames = [video_metadata(item) for item in results.ground_truth_dataset]
    kept = [position for position, frame in enumerate(frames) if not (frame and frame.is_empty_frame)]
    kept = [next(run) for _, run in groupby(kept, clip_key)]
    truth, found = (
        DatasetEntity([dataset[position] for position in kept])
        for dataset in (results.ground_truth_dataset, results.prediction_dataset)
    )
    return ResultSetEntity(results.model, truth, found)
