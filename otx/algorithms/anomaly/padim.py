"""PaDiM: a Gaussian of good features at each position. It suits parts that always lie in the same place."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from otx.algorithms.anomaly.feedback import OnePassLearner, PatchScorer, distances_between, register_growing
from otx.algorithms.anomaly.model import FrozenBackbone, directions, patches
from otx.algorithms.anomaly.parameters import PadimParameters
from otx.training.learner import Blueprint
from otx.training.ranks import Ranks

_SHRINKAGE = 0.1  # of the mean variance, added to each: there are often fewer images than channels
_UNSTATED_COUNT = 100.0  # the images that a stored model stands for, if it does not say


class Padim(OnePassLearner[PadimParameters]):
    """Keeps only running sums, whose size does not depend on the number of images."""

    scorer: "Mahalanobis"
    most_accepted = 2000

    def __init__(self, blueprint: Blueprint[PadimParameters]) -> None:
        super().__init__(blueprint)
        self.extractor = backbone = FrozenBackbone(blueprint)
        height, width = backbone(torch.zeros(1, 3, *self.pipeline.input_size))[0].shape[2:]
        channels = torch.randperm(sum(backbone.channels))[: self.settings.model.feature_channels]
        self.scorer = Mahalanobis(channels, height * width)
        self._moments: Tensor | None = None

    def adopt(self, weights: Mapping[str, Tensor], labels: Sequence[str]) -> None:
        super().adopt(weights, labels)
        self.scorer.fix_shared_whitening()

    def collect(self, maps: list[Tensor], images: Tensor, positions: list[int]) -> None:
        vectors = self.scorer.by_position(directions(patches(maps))).double()
        # With a 1 appended, one product holds the count, the sums and the sums of products.
        vectors = nn.functional.pad(vectors, (0, 1), value=1.0)
        self._moments = self._sums().baddbmm_(vectors.mT, vectors)

    def fit(self, ranks: Ranks) -> None:
        moments, self._moments = ranks.all_reduce_sum(self._sums()), None
        if self.pipeline.has_feedback:
            moments += self._stored_sums()
        count = moments[0, -1, -1].clone()
        moments /= count
        mean = moments[:, -1:, :-1]
        covariance = moments[:, :-1, :-1] - mean.mT @ mean
        variances = covariance.diagonal(dim1=1, dim2=2)
        variances += _SHRINKAGE * variances.mean() + 1e-8
        factor, identity = torch.linalg.cholesky(covariance), torch.eye(mean.shape[2]).to(mean)
        self.scorer.count.copy_(count)
        self.scorer.mean.copy_(mean)
        self.scorer.whitening.copy_(torch.linalg.solve_triangular(factor, identity, upper=False).mT)

    def _sums(self) -> Tensor:
        positions, _, channels = self.scorer.mean.shape
        if self._moments is None:
            return self.scorer.mean.new_zeros(positions, channels + 1, channels + 1, dtype=torch.float64)
        return self._moments

    def _stored_sums(self) -> Tensor:
        """The sums that gave the scorer's Gaussians: `fit` in reverse."""
        factor = torch.linalg.inv(self.scorer.whitening.double())
        covariance = factor.mT @ factor
        variances = covariance.diagonal(dim1=1, dim2=2)
        variances -= (_SHRINKAGE * variances.mean() + 1e-8) / (1 + _SHRINKAGE)
        mean = nn.functional.pad(self.scorer.mean.double(), (0, 1), value=1.0)
        return self.scorer.count * (nn.functional.pad(covariance, (0, 1, 0, 1)) + mean.mT @ mean)


class Mahalanobis(PatchScorer):
    """Patches from feedback count at every position, so they are compared under one whitening for all."""

    channels: Tensor
    mean: Tensor
    whitening: Tensor
    count: Tensor  # of the images behind the Gaussians
    centre: Tensor
    shared_whitening: Tensor
    accepted: Tensor

    def __init__(self, channels: Tensor, positions: int) -> None:
        width = len(channels)
        super().__init__(width)
        self.register_buffer("channels", channels)
        self.register_buffer("mean", torch.zeros(positions, 1, width))
        self.register_buffer("whitening", torch.zeros(positions, width, width))
        register_growing(self, count=torch.tensor([_UNSTATED_COUNT]), accepted=torch.zeros(0, width))
        register_growing(self, centre=torch.zeros(width), shared_whitening=torch.zeros(width, width))

    def by_position(self, vectors: Tensor) -> Tensor:
        """Positions x batch x chosen channels."""
        return vectors[:, self.channels].flatten(2).permute(2, 0, 1)

    def fix_shared_whitening(self) -> None:
        """From the mean of the inverse covariances. It is set once, since the stored patches depend on it."""
        if not self.shared_whitening.any():
            precision = torch.einsum("pik,pjk->ij", self.whitening.double(), self.whitening.double())
            self.shared_whitening.copy_(torch.linalg.cholesky(precision / self.mean.numel()))
            self.centre.copy_(self.mean.mean(dim=(0, 1)))

    def measure(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        vectors = self.by_position(directions(patches(maps)))
        distances = ((vectors - self.mean) @ self.whitening).square().mean(dim=2).sqrt().T
        points = (vectors.transpose(0, 1) - self.centre) @ self.shared_whitening
        if len(self.accepted):
            distances = distances.minimum(distances_between(points, self.accepted).amin(dim=2))
        return points, distances

    def accept(self, points: Tensor) -> None:
        self.accepted = torch.cat([self.accepted, points])
