"""Running and scoring a learner on items that are divided between the ranks."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from otx.runtime.items import Array, Arrays, Item, Prediction
from otx.runtime.model import Answer, predictions
from otx.runtime.novelty import hide_features
from otx.runtime.pipeline import Pipeline
from otx.training.hardware import prediction_threads, split_on_out_of_memory, without_tf32
from otx.training.learner import Learner
from otx.training.ranks import Ranks

BATCH = 8
_MOST_EMBEDDINGS = 64


class TorchGraph:
    """Always computes in FP32, so that validation measures what will be exported."""

    def __init__(self, module: nn.Module, device: torch.device, hides_features: bool = False) -> None:
        self.module = module.eval()
        self.device, self.hides_features = device, hides_features

    def __call__(self, inputs: Arrays) -> Arrays:
        def run(rows: Sequence[int]) -> list[Arrays]:
            tensors = {name: as_input(value[rows[0] : rows[-1] + 1], self.device) for name, value in inputs.items()}
            with torch.no_grad(), without_tf32(self.device):
                return [{name: value.cpu().numpy() for name, value in self.module(**tensors).items()}]

        parts = split_on_out_of_memory(run, range(len(next(iter(inputs.values())))))
        outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return hide_features(outputs) if self.hides_features else outputs


def as_input(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Pixels travel as uint8, but graphs take floats."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)
    return tensor.float() if tensor.dtype in (torch.uint8, torch.float64) else tensor


def torch_graphs(
    learner: Learner, device: torch.device, with_features: bool = False, with_embedding: bool = False
) -> dict[str, TorchGraph]:
    """`with_embedding` asks for the feature vector alone, to judge novelty on."""
    modules = learner.eval().graphs(with_features or with_embedding)
    return {name: TorchGraph(each, device, with_embedding and not with_features) for name, each in modules.items()}


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, float]
    pipeline: Pipeline  # with the thresholds that suit these weights
    score: list[float]  # compared in order: the monitored metric, then a tiebreak
    answers: list[Prediction]
    embeddings: list[Array]  # of the items' `embedded_part`


def embedded_part(items: Sequence[Item]) -> Sequence[Item]:
    """The validation items whose feature vectors are kept."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(len(items), _MOST_EMBEDDINGS), dtype=int)]


def validate(learner: Learner, pipeline: Pipeline, items: Sequence[Item], ranks: Ranks) -> Validation:
    """Fit the pipeline's thresholds to the items, and compute the metrics with them."""
    pipeline, embedded = replace(pipeline, familiar_features=None), set(embedded_part(items))
    evaluator = pipeline.evaluator()

    def condense(item: Item, found: Prediction) -> Prediction:
        return replace(evaluator.condense(item, found), embedding=found.embedding if item in embedded else None)

    found = [one for _, one in predict_on_ranks(learner, pipeline, items, ranks, condense, "Validating")]
    embeddings = [one.embedding for one in found if one.embedding is not None]
    tuned = evaluator.fit_thresholds(items, found)
    metrics = {name: float(value) for name, value in tuned.evaluator().score(items, found).items()}
    score = [tuned.evaluator().monitored(metrics), float(tuned.evaluator().tiebreak(items, found))]
    return Validation(metrics, tuned, [-math.inf] * 2 if any(map(math.isnan, score)) else score, found, embeddings)


def evaluate(learner: Learner, pipeline: Pipeline, items: Sequence[Item], ranks: Ranks) -> dict[str, float]:
    """The metrics with the pipeline's thresholds as they are."""
    found = [
        one for _, one in predict_on_ranks(learner, pipeline, items, ranks, pipeline.evaluator().condense, "Scoring")
    ]
    return {name: float(value) for name, value in pipeline.evaluator().score(items, found).items()}


def predict_on_ranks(
    learner: Learner,
    pipeline: Pipeline,
    items: Sequence[Item],
    ranks: Ranks,
    condensed: Callable[[Item, Prediction], Prediction],
    activity: str,
    with_features: bool = False,
    should_continue: Callable[[], bool] = lambda: True,
) -> list[Answer]:
    """Predict each item on exactly one rank, while `should_continue` allows. Every rank gets all the predictions."""
    own, found = range(ranks.rank, len(items), ranks.size), {}
    graphs = torch_graphs(learner, ranks.device, with_features, pipeline.can_judge_novelty)
    answers = predictions(pipeline, graphs, (items[index] for index in own), BATCH, prediction_threads(ranks.device))
    with closing(answers):
        for index, (item, prediction) in zip(own, answers, strict=True):
            found[index] = condensed(item, prediction)
            ranks.report(activity, len(found), len(own))
            if ranks.cancel_requested() or not should_continue():
                break
    ranks.stop_if_cancelled()
    merged = {index: one for shard in ranks.gather(found) for index, one in shard.items()}
    return [(items[index], merged[index]) for index in sorted(merged)]
