"""What the nearest good patch misses: a part's place and number, a region's colour, and the look of known defects."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.anomaly.feedback import distances_between, takes_any_length
from otx.algorithms.anomaly.model import RegionMean, SmoothMap, resampled

CUES = ("nearest patch", "layout", "colour", "counts", "mean patch", "known defects")  # the last may be absent
_WHOLE_IMAGE = (3, 4)
COMPONENTS = KINDS = 32
_CELLS = 16  # of the layout, along a side
_SHARED_COVARIANCE, _SHRINKAGE = 0.3, 0.01
_DARK = 0.06  # of the mean brightness: below it, colour is mostly noise


class View(NamedTuple):
    """What the cues read of a batch."""

    points: Tensor  # batch x patches x width
    distances: Tensor  # to the nearest good patches, batch x 1 x h x w
    colours: Tensor


class Gaussians(nn.Module):
    """One for each cell of a map. Each borrows covariance from all, since there are few images."""

    mean: Tensor
    whitening: Tensor
    accepted: Tensor  # whitened, a row for each cell of each false alarm

    def __init__(self, width: int, noise: float) -> None:
        super().__init__()
        self.noise = noise  # the least deviation, so that rounding raises no alarm where good images are all alike
        for name, shape in {"mean": (1, width), "whitening": (width, width), "accepted": (width,)}.items():
            self.register_buffer(name, torch.zeros(0, *shape))
        takes_any_length(self, "mean", "whitening", "accepted")

    def fit(self, maps: Tensor) -> None:
        values = maps.flatten(2).permute(2, 0, 1)
        self.mean = values.mean(dim=1, keepdim=True)
        own = ((values - self.mean).mT @ (values - self.mean)).double() / len(maps)
        shared = own.mean(dim=0)
        least = (_SHRINKAGE * shared.diag().mean() + self.noise**2) * torch.eye(len(shared)).to(shared)
        self.whitening = torch.linalg.cholesky((own + _SHARED_COVARIANCE * shared + least).inverse()).float()

    def accept(self, maps: Tensor) -> None:
        self.accepted = torch.cat([self.accepted, self._whiten(maps).flatten(0, 1)])

    def forward(self, maps: Tensor) -> Tensor:
        """The Mahalanobis distance of each cell, from its mean or from an accepted image."""
        white = self._whiten(maps)
        squares = white.square().mean(dim=2)
        if len(self.accepted):
            accepted = self.accepted.view(-1, len(self.mean), self.mean.shape[2])
            squares = squares.minimum((white[:, None] - accepted).square().mean(dim=3).amin(dim=1))
        return (squares + 1e-6).sqrt().reshape(-1, 1, *map(int, maps.shape[2:]))

    def _whiten(self, maps: Tensor) -> Tensor:
        return ((maps.flatten(2).permute(2, 0, 1) - self.mean) @ self.whitening).transpose(0, 1)


class Cues(nn.Module):
    """Gives an image a score for each of `CUES`, and joins them into one, in the units of the nearest patch."""

    basis: Tensor  # the directions in which an image's patches differ most from each other
    kinds: Tensor  # clusters of patches in that basis, as the weights and the bias of a softmax
    defects: Tensor  # a linear classifier of patches for each known defect, laid out likewise
    exceptions: Tensor  # good patches that those took for defects
    scales: Tensor  # for each cue: the median score of good images, its spread, and the cue's weight

    def __init__(self, channels: list[int], stride: int, black: float, region: str) -> None:
        super().__init__()
        width, self.first_width, self.black, self.average = sum(channels), channels[0], black, RegionMean(region)
        self.stride, components = stride, min(COMPONENTS, width)
        widths = {"basis": width, "kinds": components + 1, "defects": width + 1, "exceptions": width, "scales": 3}
        for name, length in widths.items():
            self.register_buffer(name, torch.zeros(0, length))
        takes_any_length(self, *widths)
        noises = [(components, 0.005), (3, 0.01), (KINDS, 0.002), (channels[0], 0.001)]
        self.layout, self.colour, self.counts, self.mean_patch = (Gaussians(*each) for each in noises)
        self.gaussians = self.layout, self.colour, self.counts, self.mean_patch

    def to_colours(self, image: Tensor) -> Tensor:
        """Logarithms less their mean, which a change of exposure or of white balance leaves as they are."""
        light = (functional.avg_pool2d(image, self.stride) - self.black).clamp(min=0)
        logarithms = (light + _DARK * self.average(light).clamp(min=1)).log()
        return logarithms - self.average(logarithms)

    def project(self, view: View) -> tuple[Tensor, Tensor]:
        """The patches in the basis, less their image's mean, and the mean patch of the shallowest level."""
        grid = [int(side) for side in view.distances.shape[2:]]
        points = view.points.float()
        components, first = (
            each.transpose(1, 2).reshape(-1, int(each.shape[2]), *grid)
            for each in (functional.linear(points, self.basis), points[..., : self.first_width])
        )
        return components - self.average(components), self.average(first)

    def describe(self, view: View) -> list[Tensor]:
        """A map for each of `gaussians`."""
        components, mean_patch = self.project(view)
        kinds = _apply_linear(components.movedim(1, 3), self.kinds).softmax(dim=3).movedim(3, 1)
        layout = functional.avg_pool2d(components, [max(1, round(int(side) / _CELLS)) for side in components.shape[2:]])
        return [layout, view.colours, self.average(kinds), mean_patch]

    def classify(self, view: View) -> Tensor:
        """How much each patch resembles any known defect, as a map."""
        likeness = _apply_linear(view.points.float(), self.defects).amax(dim=2)
        if len(self.exceptions):
            gaps = distances_between(view.points, self.exceptions).amin(dim=2)
            likeness = likeness * (gaps / self.scales[0, 0]).clamp(max=1)
        return likeness.reshape(-1, 1, *map(int, view.distances.shape[2:]))

    def measure(self, view: View) -> list[Tensor]:
        """A map for each cue. Those of the whole image have one cell."""
        maps = [gaussians(each) for gaussians, each in zip(self.gaussians, self.describe(view), strict=True)]
        return [view.distances, *maps, *([self.classify(view)] if len(self.defects) else [])]

    def join(self, values: Tensor, cues: list[int] | slice = slice(None)) -> Tensor:
        """A soft maximum over the last axis, which holds these cues. It is never below the nearest patch's distance."""
        usual, spread, weight = self.scales[cues].unbind(dim=1)
        excess = 2 * weight * (values - usual) / spread
        highest = excess.amax(dim=-1, keepdim=True)
        soft = highest[..., 0] + (excess - highest).exp().sum(dim=-1).log()
        return self.scales[0, 0] + self.scales[0, 1] * soft / 2

    def accept(self, view: View) -> None:
        """Let these good images pass from now on."""
        for gaussians, each in zip(self.gaussians, self.describe(view), strict=True):
            gaussians.accept(each)
        if len(self.defects):
            self.exceptions = torch.cat(
                [self.exceptions, view.points[self.classify(view).flatten(1) > self.scales[-1, 0]]]
            )

    def forward(self, view: View, smooth: SmoothMap, judges_whole: bool) -> Tensor:
        """The anomaly map. It shows the cues that have a place, and its peak is the score of all."""
        maps = self.measure(view)
        local = [cue for cue in range(len(maps)) if cue not in _WHOLE_IMAGE]
        counted = list(range(len(maps))) if judges_whole else local
        score = self.join(torch.stack([smooth.score(maps[cue]) for cue in counted], dim=1), counted)
        grid = [int(side) for side in view.distances.shape[2:]]
        whole = smooth(self.join(torch.stack([resampled(maps[cue], grid) for cue in local], dim=4), local))
        return whole * (score / whole.amax(dim=(1, 2, 3))).view(-1, 1, 1, 1)


def _apply_linear(rows: Tensor, weights_and_bias: Tensor) -> Tensor:
    return functional.linear(rows, weights_and_bias[:, :-1], weights_and_bias[:, -1])
