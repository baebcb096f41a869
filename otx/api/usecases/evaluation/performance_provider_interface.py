"""What the metrics have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.metrics import BarChartInfo, BarMetricsGroup, ColorPalette, MetricsGroup, Performance, ScoreMetric
from otx.api.entities.resultset import ResultSetEntity


class IPerformanceProvider(ABC):
    @abstractmethod
    def get_performance(self) -> Performance:
        """The score, with charts for a dashboard."""


def pair_items(resultset: ResultSetEntity) -> list[tuple[DatasetItemEntity, DatasetItemEntity]]:
    """Each item of the truth with its prediction."""
    truth, predictions = resultset.ground_truth_dataset, resultset.prediction_dataset
    if len(truth) == 0:
        raise ValueError("An empty dataset cannot be scored.")
    if len(truth) != len(predictions):
        raise ValueError(f"There are {len(predictions)} items of predictions for {len(truth)} of ground truth.")
    return list(zip(truth, predictions, strict=True))


def chart_labels(name: str, scores: Iterable[ScoreMetric]) -> MetricsGroup:
    return BarMetricsGroup(list(scores), BarChartInfo(name, ColorPalette.LABEL))
