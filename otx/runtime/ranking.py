"""Metrics of how well scores rank positives above negatives."""

import numpy as np

from otx.runtime.items import Array


def average_precision(positive: Array, scores: Array) -> float:
    """The precision at each distinct score, weighted by the recall gained there."""
    order = np.argsort(-scores, kind="stable")
    last_of_score = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))
    hits = np.cumsum(positive[order])[last_of_score]
    return float(np.sum(np.diff(hits, prepend=0) * hits / (last_of_score + 1)) / max(1, hits[-1]))
