"""Scores of anomaly tasks: one for whole images, and one for the regions found."""

import copy
from collections.abc import Callable
from functools import partial

from otx.api.entities.annotation import AnnotationSceneEntity
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.metrics import AnomalyLocalizationPerformance
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.usecases.evaluation.averaging import MetricAverageMethod
from otx.api.usecases.evaluation.dice import DiceAverage
from otx.api.usecases.evaluation.f_measure import FMeasure
from otx.api.usecases.evaluation.performance_provider_interface import IPerformanceProvider, pair_items

Pair = tuple[DatasetItemEntity, DatasetItemEntity]


class AnomalyLocalizationScores(IPerformanceProvider):
    """The local score leaves out anomalous images whose truth does not locate the defect."""

    local_metric: Callable[[ResultSetEntity], IPerformanceProvider]

    def __init__(self, resultset: ResultSetEntity) -> None:
        pairs = pair_items(resultset)
        overall = FMeasure(_narrow(resultset, pairs, whole_image=True)).get_performance()
        self.global_score, self.dashboard_metrics = overall.score, overall.dashboard_metrics
        self.local_score = None
        if any(_has_regions(truth) for truth, _ in pairs):
            usable = [(truth, found) for truth, found in pairs if _has_regions(truth) or not _is_anomalous(truth)]
            local = self.local_metric(_narrow(resultset, usable, whole_image=False)).get_performance()
            self.local_score = local.score
            self.dashboard_metrics += local.dashboard_metrics

    def get_performance(self) -> AnomalyLocalizationPerformance:
        return AnomalyLocalizationPerformance(self.global_score, self.local_score, self.dashboard_metrics)


class AnomalyDetectionScores(AnomalyLocalizationScores):
    local_metric = FMeasure


class AnomalySegmentationScores(AnomalyLocalizationScores):
    local_metric = staticmethod(partial(DiceAverage, average=MetricAverageMethod.MICRO))


def _has_regions(item: DatasetItemEntity) -> bool:
    return not all(Rectangle.is_full_box(annotation.shape) for annotation in item.get_annotations())


def _is_anomalous(item: DatasetItemEntity) -> bool:
    return any(label.is_anomalous for label in item.get_shapes_labels())


def _narrow(resultset: ResultSetEntity, pairs: list[Pair], whole_image: bool) -> ResultSetEntity:
    """The pairs with only their whole-image annotations, or with only the others."""
    truth, found = (DatasetEntity(map(copy.copy, side)) for side in zip(*pairs, strict=True))
    for item in truth + found:
        scene = item.annotation_scene
        kept = [each for each in scene.annotations if (each.shape == item.roi.shape) == whole_image]
        item.annotation_scene = AnnotationSceneEntity(kept, scene.kind)
    return ResultSetEntity(resultset.model, truth, found)
