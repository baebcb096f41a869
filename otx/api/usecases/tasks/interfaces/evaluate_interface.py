from abc import ABC, abstractmethod

from otx.api.entities.resultset import ResultSetEntity


class IEvaluationTask(ABC):
    @abstractmethod
    def evaluate(self, output_resultset: ResultSetEntity, evaluation_metric: str | None = None) -> None:
        """Set the result set's performance. Each task has one metric, so `evaluation_metric` is ignored."""
