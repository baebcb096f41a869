"""An adapted backbone on its own: it gives a feature vector for each image, and no labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError
from otx.runtime.evaluator import Evaluator
from otx.runtime.export_spec import ExportSpec
from otx.runtime.geometry.input_sizes import choose_input_size
from otx.runtime.items import Item, Prediction
from otx.runtime.media.images import resize_image
from otx.runtime.pipeline import MAIN_GRAPH, Graphs, Pipeline

if TYPE_CHECKING:  # a package carries no parameters
    from otx.algorithms.self_supervised.parameters import SelfSupervisedParameters

NO_LABELS = "A self-supervised backbone has no labels to be scored on. Train a task from it with --load-weights."


@dataclass(frozen=True, kw_only=True)
class EmbeddingPipeline(Pipeline["SelfSupervisedParameters"]):
    explainable: ClassVar[bool] = False

    @classmethod
    def plan(
        cls, settings: "SelfSupervisedParameters", schema: LabelSchemaEntity, items: Sequence[Item]
    ) -> dict[str, object]:
        if len(items) < 2:
            raise InputError("Self-supervised training tells images apart, so it needs at least two.")
        return {"input_size": choose_input_size(settings, items), "antialias": True}

    def predict(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        outputs = graphs[MAIN_GRAPH](self.stacked([resize_image(self.view(item), self.input_size) for item in items]))
        return [Prediction(feature_vector=vector) for vector in outputs["feature_vector"]]

    def record(self, item: Item, found: Prediction) -> dict[str, object]:
        assert found.feature_vector is not None
        return super().record(item, found) | {"feature_vector": found.feature_vector.astype(float).round(5).tolist()}

    def evaluator(self) -> "NoEvaluator":
        return NoEvaluator(self)

    def export_spec(self) -> "EmbeddingExport":
        return EmbeddingExport(self)


class EmbeddingExport(ExportSpec[EmbeddingPipeline]):
    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, object]:
        return {"task_type": "embedding"}


class NoEvaluator(Evaluator[EmbeddingPipeline]):
    def split(self, train: Sequence[Item], val: Sequence[Item], seed: int) -> tuple[Sequence[Item], Sequence[Item]]:
        return train, ()

    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        raise InputError(NO_LABELS)
