"""Scores, and the curves and charts that go with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray


@dataclass
class ScoreMetric:
    name: str
    value: float
    label_id: str | None = None

    def __post_init__(self) -> None:
        if math.isnan(self.value):
            raise ValueError(f"The score '{self.name}' is NaN.")


class CurveMetric:
    """A line through points. Without `xs`, they count from 1."""

    def __init__(self, name: str, ys: Sequence[float], xs: Sequence[float] | None = None) -> None:
        self.name = name
        self.ys = list(ys)
        self.xs = list(range(1, len(ys) + 1) if xs is None else xs)
        if len(self.xs) != len(self.ys):
            raise ValueError(f"The curve '{name}' has {len(self.xs)} xs for {len(self.ys)} ys.")

    def __repr__(self) -> str:
        return f"CurveMetric(name={self.name}, {len(self.ys)} points)"


class MatrixMetric:
    """A table of numbers, such as a confusion matrix."""

    def __init__(
        self,
        name: str,
        matrix_values: NDArray[Any],
        row_labels: list[str] | None = None,
        column_labels: list[str] | None = None,
        normalize: bool = False,
    ) -> None:
        self.name = name
        self.matrix_values = np.array(matrix_values, np.float32)
        self.row_labels = row_labels
        self.column_labels = column_labels
        for labels, count in zip((row_labels, column_labels), self.matrix_values.shape, strict=True):
            if labels is not None and len(labels) != count:
                raise ValueError(f"The matrix '{name}' has {len(labels)} labels for a side of {count}.")
        if normalize:
            self.normalize()

    def normalize(self) -> None:
        """Make each row that is not all zeros sum to 1."""
        totals = self.matrix_values.sum(axis=1, keepdims=True)
        self.matrix_values /= np.where(totals == 0, 1, totals)

    def __repr__(self) -> str:
        return f"MatrixMetric(name={self.name}, shape={self.matrix_values.shape})"


class VisualizationType(Enum):
    TEXT = 0
    RADIAL_BAR = 1
    BAR = 2
    LINE = 3
    MATRIX = 4


class ColorPalette(Enum):
    DEFAULT = 0
    LABEL = 1


@dataclass
class LineChartInfo:
    name: str
    x_axis_label: str | None = None
    y_axis_label: str | None = None
    palette: ColorPalette = ColorPalette.DEFAULT
    type: ClassVar[VisualizationType] = VisualizationType.LINE


@dataclass
class BarChartInfo:
    name: str
    palette: ColorPalette = ColorPalette.DEFAULT
    visualization_type: VisualizationType = VisualizationType.BAR

    @property
    def type(self) -> VisualizationType:
        return self.visualization_type


@dataclass
class MatrixChartInfo:
    name: str
    header: str | None = None
    row_header: str | None = None
    column_header: str | None = None
    palette: ColorPalette = ColorPalette.DEFAULT
    type: ClassVar[VisualizationType] = VisualizationType.MATRIX


@dataclass
class MetricsGroup:
    """Metrics that are drawn in one chart."""

    metrics: Sequence[Any]
    visualization_info: LineChartInfo | BarChartInfo | MatrixChartInfo


class LineMetricsGroup(MetricsGroup):
    """CurveMetrics, with a LineChartInfo."""


class BarMetricsGroup(MetricsGroup):
    """ScoreMetrics, with a BarChartInfo."""


class MatrixMetricsGroup(MetricsGroup):
    """MatrixMetrics, with a MatrixChartInfo."""


class Performance:
    """How good a model is: one score, and charts that explain it."""

    def __init__(self, score: ScoreMetric, dashboard_metrics: Sequence[MetricsGroup] | None = None) -> None:
        if not isinstance(score, ScoreMetric):
            raise ValueError(f"The score must be a ScoreMetric, not {type(score).__name__}.")
        self.score = score
        self.dashboard_metrics = list(dashboard_metrics or ())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Performance) and self.score == other.score

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.score.name}: {self.score.value})"


class NullPerformance(Performance):
    """The performance of a model that has not been evaluated."""

    def __init__(self) -> None:
        super().__init__(ScoreMetric("Null score", 0.0))


class MultiScorePerformance(Performance):
    """Several scores. Without a primary one, the first additional one is the `score`."""

    def __init__(
        self,
        primary_score: ScoreMetric | None = None,
        additional_scores: Sequence[ScoreMetric] | None = None,
        dashboard_metrics: Sequence[MetricsGroup] | None = None,
    ) -> None:
        self.primary_score = primary_score
        self.additional_scores = list(additional_scores or ())
        if not (primary_score or additional_scores):
            raise ValueError("A MultiScorePerformance needs at least one score.")
        super().__init__(primary_score or self.additional_scores[0], dashboard_metrics)


class AnomalyLocalizationPerformance(MultiScorePerformance):
    """A score for whole images and, where the truth locates defects, one for the regions found."""

    def __init__(
        self,
        global_score: ScoreMetric,
        local_score: ScoreMetric | None,
        dashboard_metrics: Sequence[MetricsGroup] | None = None,
    ) -> None:
        super().__init__(local_score, [global_score], dashboard_metrics)
        self.global_score = global_score
        self.local_score = local_score
