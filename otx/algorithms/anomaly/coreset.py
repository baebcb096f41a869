"""Choosing a few vectors that stand for many."""

from collections.abc import Callable

import torch
from torch import Tensor

POOL_PATCHES = 60_000  # gathered before they are thinned out
_SKETCH_WIDTH = 128
_SHORTLIST, _PICKS = 512, 64


def coreset(vectors: Tensor, size: int, gives_up: Callable[[int], object] = lambda done: False) -> list[int]:
    """The rows that leave none of the others far away: greedy k-centre selection, on a random projection.

    Each round picks several from a shortlist of the furthest, so that the pass over all is a matrix product.
    """
    if len(vectors) <= size:
        return list(range(len(vectors)))
    projection = torch.randn(vectors.shape[1], _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    sketch = vectors @ projection.to(vectors) if vectors.shape[1] > _SKETCH_WIDTH else vectors
    lengths = sketch.square().sum(dim=1)
    gaps = (sketch - sketch[0]).square().sum(dim=1)
    chosen = [0]
    while len(chosen) < size:
        short_gaps, shortlist = gaps.topk(min(_SHORTLIST, len(gaps)))
        among = torch.cdist(sketch[shortlist], sketch[shortlist]).square().cpu().numpy()
        left, picks = short_gaps.cpu().numpy(), list[int]()
        # A pick must be about as far as the furthest outside the shortlist, or a tight cluster would take them all.
        floor = left[-1] / 2
        while len(picks) < min(_PICKS, size - len(chosen)) and (not picks or left.max() >= floor):
            picks.append(int(left.argmax()))
            left = left.clip(max=among[picks[-1]])
        new = shortlist[picks]
        to_new = torch.addmm(lengths[new], sketch, sketch[new].T, alpha=-2).amin(dim=1) + lengths
        gaps = gaps.minimum(to_new).clamp(min=0)
        chosen += new.tolist()
        if gives_up(len(chosen)):
            break
    return chosen
