"""Scoring a learner on the validation items, shared out between the ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from otx.runtime.items import Item
from otx.runtime.model import predictions
from otx.runtime.pipeline import Pipeline
from otx.training.graphs import torch_graphs
from otx.training.learner import Learner
from otx.training.ranks import Ranks

BATCH = 8


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, float]
    pipeline: Pipeline  # with the thresholds that suit these weights
    merit: list[float]  # compared in order: the main metric, then the tiebreak


def validate(learner: Learner, pipeline: Pipeline, items: Sequence[Item], ranks: Ranks) -> Validation:
    """Each item is predicted on exactly one rank, and every rank scores them all."""
    own = items[ranks.rank :: ranks.size]
    found = []
    for item, prediction in predictions(pipeline, torch_graphs(learner, ranks.device), own, BATCH, threads=0):
        found.append(pipeline.condensed(item, prediction))
        ranks.report("Validating", len(found), len(own))
        if ranks.cancel_requested():
            break
    ranks.stop_if_cancelled()
    shards = ranks.gather(found)
    found = [shards[index % ranks.size][index // ranks.size] for index in range(len(items))]
    tuned = pipeline.tuned(items, found)
    metrics = {name: float(value) for name, value in tuned.score(items, found).items()}
    merit = [next(iter(metrics.values())), float(tuned.tiebreak(items, found))]
    return Validation(metrics, tuned, [-math.inf] * 2 if any(map(math.isnan, merit)) else merit)
