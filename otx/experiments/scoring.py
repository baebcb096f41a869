"""Scoring labelled items through a task's `infer` and `evaluate`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from otx.algorithms.model_task import ModelTask
from otx.api.entities.inference_parameters import InferenceParameters
from otx.api.entities.model import ModelEntity
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.subset import Subset
from otx.api.errors import OTXError
from otx.data.entities.item_dataset import ItemDataset, Row
from otx.experiments.tasks import TaskPredictor, call, scores_in
from otx.reports.results import Results
from otx.runtime.evaluator import WeightedScore, by_repeating
from otx.runtime.items import Item, Prediction


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    results: Results | None  # for a report's curves and mistakes; None where a plugin's own `infer` gave the answers
    weighted_score: Callable[[], WeightedScore]  # of the main metric


def score(predictor: TaskPredictor, items: Sequence[Item], on_row: Callable[[Row], object]) -> Scores:
    """`on_row` gets each item's answer as it comes."""
    task, model, pipeline = predictor.task, predictor.model, predictor.pipeline
    # Whole predictions are as large as their images, so they are kept only for a plugin's own methods to read.
    keeps_all = any(getattr(type(task), name, None) is not getattr(ModelTask, name) for name in ("infer", "evaluate"))
    rows, condensed = [], list[Prediction]()
    with closing(predictor.rows(items, "infer", InferenceParameters(is_evaluation=True))) as answers:
        for item, row in zip(items, answers, strict=True):
            if row.prediction is not None and row.is_unchanged:
                condensed.append(pipeline.evaluator().condense(item, row.prediction))
            rows.append(row if keeps_all else Row(item, row.subset))
            on_row(row)

    has_arrays = len(condensed) == len(items)

    def evaluate(positions: Sequence[int]) -> dict[str, float]:
        predictions = predictor.dataset_of([]).with_rows([rows[position] for position in positions])
        predictions.condensed = [condensed[position] for position in positions] if has_arrays else None
        true_rows = (Row(items[position], Subset.TESTING) for position in positions)
        truth = ItemDataset(true_rows, predictions.schema, predictions.task)
        scored = predictor.environment.model or ModelEntity(truth, predictor.environment.get_model_configuration())
        call(task, "evaluate", resultset := ResultSetEntity(scored, truth, predictions))
        return scores_in(resultset.performance)

    if not (metrics := evaluate(range(len(items)))):
        raise OTXError(f"{type(task).__name__}.evaluate has not set the result set's performance.")
    main_metric = next(iter(metrics.items()))
    through_task = partial(by_repeating, main_metric[0], evaluate)
    if model is None or not has_arrays:
        return Scores(metrics, None, through_task)
    evaluator = pipeline.evaluator()
    is_evaluators = not keeps_all or main_metric == next(iter(evaluator.score(items, condensed).items()))
    results = Results(pipeline, items, condensed, metrics, lambda: model, is_resampled=is_evaluators)
    return Scores(
        metrics, results, partial(evaluator.weighted_score, items, condensed) if is_evaluators else through_task
    )
