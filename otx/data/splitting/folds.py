"""Stratified folds that keep groups of images together."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from otx.data.splitting.groups import rarest_labels
from otx.runtime.items import Item

Groups = list[list[int]]  # positions of items


def stratified_folds(items: Sequence[Item], groups: Groups, count: int, seed: int) -> list[Groups]:
    """Each group goes to the fold that has least of its strata; rare strata and large groups choose first."""
    strata = rarest_labels([set(item.truth.labels.tolist()) for item in items])
    totals, held = Counter(strata), [Counter[int]() for _ in range(count)]
    shuffled = [groups[number] for number in np.random.default_rng(seed).permutation(len(groups))]
    folds: list[Groups] = [[] for _ in range(count)]
    for group in sorted(shuffled, key=lambda group: (-len(group), min(totals[strata[at]] for at in group))):
        own = Counter(strata[position] for position in group)
        crowding = [(sum(fold[name] * own[name] / totals[name] for name in own), fold.total()) for fold in held]
        chosen = crowding.index(min(crowding))
        held[chosen] += own
        folds[chosen].append(group)
    return folds
