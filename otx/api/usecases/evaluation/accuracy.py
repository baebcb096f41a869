"""Accuracy of whole-image labels, counted for each label group."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from otx.api.entities.label import LabelEntity, label_positions
from otx.api.entities.metrics import MatrixChartInfo, MatrixMetric, MatrixMetricsGroup, Performance, ScoreMetric
from otx.api.entities.resultset import ResultSetEntity
from otx.api.usecases.evaluation.averaging import MetricAverageMethod
from otx.api.usecases.evaluation.performance_provider_interface import IPerformanceProvider, chart_labels, pair_items


class Accuracy(IPerformanceProvider):
    """In a group of several labels, the images whose truth has one of them count. In a group of one, all do."""

    def __init__(self, resultset: ResultSetEntity, average: MetricAverageMethod = MetricAverageMethod.MICRO) -> None:
        schema = resultset.model.configuration.get_label_schema()
        self._labels = schema.get_labels(include_empty=False)
        self._truth, self._found = _mark_labels(resultset, self._labels)
        columns = {label: column for column, label in enumerate(self._labels)}
        groups = [(each.name, [columns[x] for x in each.labels if x in columns]) for each in schema.get_groups()]
        self._confusions = [self._confusion(name, members) for name, members in groups if members]
        matrices = [confusion.matrix_values.astype(np.float64) for confusion in self._confusions]
        counts = np.array([(matrix.trace(), matrix.sum()) for matrix in matrices if matrix.any()])
        if not len(counts):
            raise ValueError("There is nothing to score: no image of the ground truth has a label of the model.")
        right, counted = counts.T
        value = right.sum() / counted.sum() if average == MetricAverageMethod.MICRO else (right / counted).mean()
        self.accuracy = ScoreMetric("Accuracy", float(value))

    def _confusion(self, name: str, columns: list[int]) -> MatrixMetric:
        """Counts of images, with a row for each true label and a column for each predicted one."""
        truth, found = self._truth[:, columns], self._found[:, columns]
        rows = [self._labels[column].name for column in columns]
        if len(columns) == 1:
            truth, found, rows = np.hstack([truth, ~truth]), np.hstack([found, ~found]), [rows[0], f"~ {rows[0]}"]
        counted = truth.any(axis=1)
        truth, found = truth[counted], found[counted]
        answers = np.where(found.any(axis=1), found.argmax(axis=1), len(rows))
        matrix = np.zeros((len(rows), len(rows) + 1))
        np.add.at(matrix, (truth.argmax(axis=1), answers), 1)
        if matrix[:, -1].any():
            return MatrixMetric(name, matrix, rows, [*rows, "No prediction"])
        return MatrixMetric(name, matrix[:, :-1], rows, rows)

    def get_performance(self) -> Performance:
        shares = [
            MatrixMetric(each.name, each.matrix_values, each.row_labels, each.column_labels, normalize=True)
            for each in self._confusions
        ]
        info = MatrixChartInfo("Confusion matrix", "Confusion", "True label", "Predicted label")
        charts: list[Any] = [MatrixMetricsGroup(shares, info)]
        hits = (self._truth & self._found).sum(axis=0)
        for name, presence in (("Precision per class", self._found), ("Recall per class", self._truth)):
            values = (hits / np.maximum(presence.sum(axis=0), 1)).tolist()
            pairs = zip(self._labels, values, strict=True)
            charts.append(chart_labels(name, (ScoreMetric(label.name, value, label.id_) for label, value in pairs)))
        return Performance(self.accuracy, charts)


def _mark_labels(resultset: ResultSetEntity, labels: list[LabelEntity]) -> NDArray[np.bool_]:
    """2 x images x labels: which labels the truth has, and which the predictions have."""
    pairs, position_of = pair_items(resultset), label_positions(labels)
    presence = np.zeros((2, len(pairs), len(labels)), bool)
    for row, pair in enumerate(pairs):
        for side, item in enumerate(pair):
            columns = [column for column in map(position_of, item.get_roi_labels()) if column is not None]
            presence[side, row, columns] = True
    return presence
