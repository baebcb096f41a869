"""How much a changed model may lose on images that validation did not include."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from otx.api.errors import InputError
from otx.runtime.items import Item, Prediction
from otx.runtime.pipeline import Pipeline

_RESAMPLES = 60
_CONFIDENCE = 0.9


def plausible_drop(
    pipeline: Pipeline, items: Sequence[Item], before: Sequence[Prediction], after: Sequence[Prediction]
) -> float:
    """The drop of the main metric that nine in ten resamples of the items stay within.

    A model that gets some images newly wrong and as many newly right shows no drop, but only by luck.
    """
    random, drops = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        drawn = random.integers(len(items), size=len(items))
        with suppress(InputError):  # a small resample may hold nothing to score
            old, new = (
                pipeline.score([items[n] for n in drawn], [found[n] for n in drawn]) for found in (before, after)
            )
            drops.append(next(iter(old.values())) - next(iter(new.values())))
    return float(np.quantile(drops, _CONFIDENCE)) if drops else 0.0
