"""The Dice score of shapes painted into masks."""

import numpy as np

from otx.api.entities.metrics import Performance, ScoreMetric
from otx.api.entities.resultset import ResultSetEntity
from otx.api.usecases.evaluation.averaging import MetricAverageMethod
from otx.api.usecases.evaluation.performance_provider_interface import IPerformanceProvider, chart_labels, pair_items
from otx.api.utils.segmentation_utils import mask_from_annotation


class DiceAverage(IPerformanceProvider):
    """Pixels are summed over the dataset before dividing. Background and labels that occur nowhere take no part."""

    def __init__(self, resultset: ResultSetEntity, average: MetricAverageMethod = MetricAverageMethod.MACRO) -> None:
        self.average = average
        labels = resultset.model.configuration.get_label_schema().get_labels(include_empty=False)
        shared, total = np.zeros((2, len(labels) + 1), np.int64)
        names = set()
        for pair in pair_items(resultset):
            sides = [item.get_annotations() for item in pair]
            names |= {scored.name for side in sides for annotation in side for scored in annotation.get_labels()}
            truth, found = (mask_from_annotation(side, labels, pair[0].width, pair[0].height).ravel() for side in sides)
            shared += np.bincount(truth[truth == found], minlength=len(shared))
            total += np.bincount(truth, minlength=len(total)) + np.bincount(found, minlength=len(total))
        self.dice_per_label = {
            label: ScoreMetric(label.name, float(2 * shared[value] / max(total[value], 1)), label.id_)
            for value, label in enumerate(labels, start=1)
            if label.name in names
        }
        if average == MetricAverageMethod.MICRO:
            overall = 2 * shared[1:].sum() / max(total[1:].sum(), 1)
        else:
            overall = sum(score.value for score in self.dice_per_label.values()) / max(len(self.dice_per_label), 1)
        self.overall_dice = ScoreMetric("Dice Average", float(overall))

    def get_performance(self) -> Performance:
        return Performance(self.overall_dice, [chart_labels("Dice Average Per Label", self.dice_per_label.values())])
