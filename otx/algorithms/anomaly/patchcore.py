"""PatchCore: a patch is as anomalous as it is far from the nearest one in a memory of good patches."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.anomaly.coreset import POOL_PATCHES, coreset
from otx.algorithms.anomaly.feedback import OnePassLearner, PatchScorer, root, takes_any_length
from otx.algorithms.anomaly.model import directions, frozen_backbone, patches
from otx.algorithms.anomaly.parameters import PatchCoreParameters
from otx.training.learner import Blueprint
from otx.training.ranks import Ranks

_LEAST_SPREAD = 0.2  # of the mean one: a channel that is silent on good images must not be amplified without limit


class PatchCore(OnePassLearner[PatchCoreParameters]):
    """Memory does not grow with the data: whenever the pool is full, it is replaced by its coreset."""

    scorer: "NearestPatch"

    def __init__(self, blueprint: Blueprint[PatchCoreParameters]) -> None:
        super().__init__(blueprint)
        model = self.settings.model
        blocks = [-int(block) for block in model.feature_blocks.split(",")]
        self.extractor = backbone = frozen_backbone(blueprint, blocks=blocks)
        self.scorer = NearestPatch(model.memory_size, backbone.channels, model.pool_neighbours)
        self.most_accepted = model.memory_size
        self._pool: list[Tensor] = []
        self._moments = torch.zeros(3, sum(backbone.channels), dtype=torch.float64)

    def collect(self, maps: list[Tensor]) -> None:
        if self.pipeline.has_feedback:  # the memory only grows, and its channels keep their scale
            return
        vectors = torch.cat(patches(maps, self.settings.model.pool_neighbours), dim=1).movedim(1, -1).flatten(0, 2)
        self._pool.append(vectors)
        self._moments += torch.stack([vectors.pow(power).sum(0) for power in range(3)]).cpu()
        if sum(map(len, self._pool)) > len(self.scorer.memory) + POOL_PATCHES:
            self.scorer.balance(self._moments)
            self._pool = [self._thinned(self._pool)]

    def fit(self, ranks: Ranks) -> None:
        if self.pipeline.has_feedback:
            return
        memory, (pool, self._pool) = self.scorer.memory, (self._pool, [])
        self.scorer.balance(ranks.all_reduce_sum(self._moments))

        def gives_up(done: int) -> bool:
            ranks.report("Choosing patches", done, len(memory))
            return ranks.cancel_requested()

        own = self._thinned([memory[:0], *pool], gives_up)
        ranks.stop_if_cancelled()
        chosen = self.scorer.comparable(self._thinned([part.to(memory) for part in ranks.gather(own.cpu())]))
        memory.copy_(chosen[torch.arange(len(memory)) % len(chosen)])  # few patches repeat, which changes no distance

    def _thinned(self, parts: list[Tensor], gives_up: Callable[[int], object] = lambda done: False) -> Tensor:
        vectors = torch.cat(parts)
        return vectors[coreset(self.scorer.comparable(vectors), len(self.scorer.memory), gives_up)]


class NearestPatch(PatchScorer):
    memory: Tensor
    scale: Tensor

    # The product with the memory lies between the first two, so INT8 holds the memory in 8 bits.
    float_parts = ("to_points", "to_distances", "known_defects")

    def __init__(self, size: int, channels: list[int], pooled: bool) -> None:
        super().__init__(sum(channels))
        self.channels = channels
        self.to_points, self.to_distances = _ToPoints(channels, pooled), _ToDistances()
        self.register_buffer("memory", torch.zeros(size, sum(channels)))
        self.register_buffer("scale", torch.ones(sum(channels)))
        takes_any_length(self, "memory")

    def balance(self, moments: Tensor) -> None:
        """Give the channels a like spread on good images, or a few loud ones would decide every distance."""
        count, total, squares = moments
        spreads = (squares / count - (total / count).square()).clamp(min=0).sqrt().split(self.channels)
        self.scale.copy_(torch.cat([1 / (level + _LEAST_SPREAD * level.mean() + 1e-6) for level in spreads]))

    def comparable(self, rows: Tensor) -> Tensor:
        return directions((rows * self.scale).split(self.channels, dim=1))

    def measure(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        points = self.to_points(maps, self.scale)
        return points, self.to_distances(functional.linear(points, self.memory))

    def accept(self, points: Tensor) -> None:
        self.memory = torch.cat([self.memory, points])


class _ToPoints(nn.Module):
    def __init__(self, channels: list[int], pooled: bool) -> None:
        super().__init__()
        self.channels, self.pooled = channels, pooled

    def forward(self, maps: list[Tensor], scale: Tensor) -> Tensor:
        scaled = torch.cat(patches(maps, self.pooled), dim=1) * scale.view(-1, 1, 1)
        return directions(scaled.split(self.channels, dim=1)).flatten(2).transpose(1, 2)


class _ToDistances(nn.Module):
    def forward(self, likeness: Tensor) -> Tensor:
        """The vectors have a length of 1, so their product gives their distance."""
        return root(2 - 2 * likeness.amax(dim=2))
