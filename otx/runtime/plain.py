"""The pipeline for answers that a plugin's own `infer` gave: it only reads inputs and lays out results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.runtime.evaluator import Evaluator
from otx.runtime.items import Item, Prediction
from otx.runtime.pipeline import Graphs, Pipeline


@dataclass(frozen=True, kw_only=True)
class PlainPipeline(Pipeline):
    input_size: Sequence[int] = (0, 0)
    threshold: float = 0.0
    has_background: bool = False

    def reported_labels(self) -> list[str]:
        return ["background", *self.labels] if self.has_background else list(self.labels)

    @classmethod
    def plan(cls, settings: object, schema: LabelSchemaEntity, items: Sequence[Item]) -> dict[str, Any]:
        raise NotImplementedError

    def predict(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        raise NotImplementedError

    def evaluator(self) -> Evaluator[Any]:
        raise NotImplementedError


def pipeline_for(found: Prediction, pipeline: Pipeline) -> Pipeline:
    """The model's own, unless the prediction has passed its thresholds already."""
    return PlainPipeline(labels=pipeline.labels) if found.is_final else pipeline


def final_record(pipeline: Pipeline, item: Item, found: Prediction, threshold: float | None = None) -> dict[str, Any]:
    """What passes the thresholds, as an item of predictions.json."""
    pipeline = pipeline_for(found, pipeline)
    return pipeline.record(item, pipeline.apply_threshold(found, threshold))
