"""PatchCore: a patch is as anomalous as it is far from the nearest one in a memory of good patches."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from otx.algorithms.anomaly.learner import AnomalyLearner, frozen_backbone, patch_vectors
from otx.training.learner import Batch, Blueprint
from otx.training.ranks import Ranks

_POOL_PATCHES = 60_000  # gathered before they are thinned out to the memory's size
_SKETCH_WIDTH = 128
_SHORTLIST, _PICKS = 512, 64


class PatchCore(AnomalyLearner):
    """Memory does not grow with the data: whenever the pool is full, it is replaced by its coreset."""

    scorer: "NearestPatch"

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.extractor = backbone = frozen_backbone(blueprint)
        self.scorer = NearestPatch(self.settings.model.memory_size, sum(backbone.channels))
        self._pool: list[Tensor] = []

    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        self._pool.append(patch_vectors(self.extractor(batches["good"]["image"])).movedim(1, -1).flatten(0, 2))
        if sum(map(len, self._pool)) > len(self.scorer.memory) + _POOL_PATCHES:
            self._pool = [coreset(torch.cat(self._pool), len(self.scorer.memory))]
        return {}

    def after_epoch(self, ranks: Ranks) -> None:
        memory = self.scorer.memory
        own = torch.cat([memory[:0], *self._pool])
        self._pool = []
        own = coreset(own, len(memory), lambda done: ranks.report("Choosing patches", done, len(memory)))
        chosen = coreset(torch.cat(ranks.gather(own.cpu())).to(memory), len(memory))
        memory.copy_(chosen[torch.arange(len(memory)) % len(chosen)])  # few patches repeat, which changes no distance


class NearestPatch(nn.Module):
    memory: Tensor

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("memory", torch.zeros(size, channels))

    def forward(self, maps: list[Tensor]) -> Tensor:
        vectors = patch_vectors(maps)
        likeness = (vectors.flatten(2).transpose(1, 2) @ self.memory.T).amax(dim=2)
        # Vectors of length 1, so this is their distance; the constant keeps rounding from being magnified near 0.
        return ((2 - 2 * likeness).clamp(min=0) + 1e-3).sqrt().view(-1, 1, *map(int, vectors.shape[2:]))


def coreset(vectors: Tensor, size: int, advance: Callable[[int], None] = lambda done: None) -> Tensor:
    """Vectors that leave none of the others far away: greedy k-centre selection, on a random projection.

    Each round picks several from a shortlist of the furthest, so that the pass over all is a matrix product.
    """
    if len(vectors) <= size:
        return vectors
    projection = torch.randn(vectors.shape[1], _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    sketch = vectors @ projection.to(vectors) if vectors.shape[1] > _SKETCH_WIDTH else vectors
    lengths = sketch.square().sum(dim=1)
    gaps = (sketch - sketch[0]).square().sum(dim=1)
    chosen = [0]
    while len(chosen) < size:
        short_gaps, shortlist = gaps.topk(min(_SHORTLIST, len(gaps)))
        among = torch.cdist(sketch[shortlist], sketch[shortlist]).square().cpu().numpy()
        left, picks = short_gaps.cpu().numpy(), []
        # A pick must be about as far as the furthest outside the shortlist, or a tight cluster would take them all.
        floor = left[-1] / 2
        while len(picks) < min(_PICKS, size - len(chosen)) and (not picks or left.max() >= floor):
            picks.append(int(left.argmax()))
            left = left.clip(max=among[picks[-1]])
        new = shortlist[picks]
        gaps = gaps.minimum(torch.addmm(lengths[new], sketch, sketch[new].T, alpha=-2).amin(dim=1) + lengths).clamp(
            min=0
        )
        chosen += new.tolist()
        advance(len(chosen))
    return vectors[chosen]
