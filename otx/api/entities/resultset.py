"""A model's predictions beside the truth."""

from datetime import UTC, datetime
from enum import Enum

from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.id import Identified
from otx.api.entities.metrics import NullPerformance, Performance
from otx.api.entities.model import ModelEntity


class ResultsetPurpose(Enum):
    EVALUATION = 0
    TEST = 1
    PREEVALUATION = 2


class ResultSetEntity(Identified):
    """Two datasets whose items are paired by position. `evaluate` fills in the performance."""

    def __init__(
        self,
        model: ModelEntity,
        ground_truth_dataset: DatasetEntity,
        prediction_dataset: DatasetEntity,
        purpose: ResultsetPurpose = ResultsetPurpose.EVALUATION,
        performance: Performance | None = None,
        creation_date: datetime | None = None,
        id: str | None = None,
    ) -> None:
        super().__init__("" if id is None else id)
        self.model = model
        self.ground_truth_dataset = ground_truth_dataset
        self.prediction_dataset = prediction_dataset
        self.purpose = purpose
        self.performance = performance or NullPerformance()
        self.creation_date = creation_date or datetime.now(UTC)

    def has_score_metric(self) -> bool:
        return not isinstance(self.performance, NullPerformance)

    def __repr__(self) -> str:
        return f"ResultSetEntity({self.ground_truth_dataset}, performance={self.performance})"
