"""95% intervals of a score, and of the difference of two, by the bootstrap over images."""

import math
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from otx.runtime.evaluator import WeightedScore
from otx.runtime.items import Array

Interval = tuple[float, float]

FEWEST_IMAGES = 6  # with fewer, even a model that wins on each of them may do so by chance
_RESAMPLES = 500
_COUNTS_AT_ONCE = 1 << 15


def score_interval(value: float, score: WeightedScore, images: int) -> Interval:
    """The range in which the score of all such images probably lies.

    Resampling cannot show a kind of image that the set lacks, so alone it would call a perfect score certain. Half an
    image that is all right and half of one that is all wrong join each resample, as in Jeffreys' interval.

    Args:
        value: The score of the set as it is.
        score: Scores resamples of it.
        images: The size of the set.
    """
    samples = _resample(score, images)
    samples = samples[np.isfinite(samples)]
    if len(samples) < 2:
        return 0.0, 1.0
    samples = (samples - samples.mean() + value).clip(0, 1)  # repeated images raise an interpolated AP
    seen, right, _ = np.random.default_rng(0).dirichlet([images, 0.5, 0.5], (20, len(samples))).transpose(2, 0, 1)
    low, high = np.quantile(seen * samples + right, [0.025, 0.975]).tolist()
    return min(low, value), max(high, value)


def paired_interval(difference: float, first: WeightedScore, second: WeightedScore, images: int) -> Interval:
    """Student's interval of the second score minus the first, with the standard error from shared resamples.

    Args:
        difference: That of the set as it is.
        first: Scores one model on resamples of the set.
        second: Scores the other model on them.
        images: The size of the set.
    """
    samples = _resample(lambda counts: second(counts) - first(counts), images)
    samples = samples[np.isfinite(samples)]
    if images < FEWEST_IMAGES or len(samples) < 2:
        return -1.0, 1.0
    margin = _student_quantile(images - 1) * float(samples.std(ddof=1)) * math.sqrt(images / (images - 1))
    return max(difference - margin, -1.0), min(difference + margin, 1.0)


def _resample(score: WeightedScore, images: int) -> Array:
    return np.concatenate([score(counts) for counts in _draw_counts(images)])


def _draw_counts(images: int) -> Iterator[Array]:
    """How often each image is drawn in each resample. A few resamples at a time, so that memory stays flat."""
    random, step = np.random.default_rng(0), max(1, _COUNTS_AT_ONCE // images)
    for start in range(0, _RESAMPLES, step):
        drawn = random.integers(images, size=(min(step, _RESAMPLES - start), images))
        yield np.array([np.bincount(row, minlength=images) for row in drawn])


def _student_quantile(freedom: int) -> float:
    """At 97.5%, by its series in the normal quantile. That is within 1% from five degrees of freedom on."""
    z = NormalDist().inv_cdf(0.975)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
