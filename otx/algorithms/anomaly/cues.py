"""What the nearest good patch misses: a part's place and number, a region's colour, and the look of known defects."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.anomaly.feedback import distances_between, register_growing
from otx.algorithms.anomaly.model import SmoothMap, average_region
from otx.algorithms.common.backbones import resize_maps

CUES = ("nearest patch", "layout", "colour", "counts", "mean patch", "known defects")  # the last may be absent
_WHOLE_IMAGE = (3, 4)
COMPONENTS, KINDS = 32, 20
_CELLS = 16  # of the layout, along a side
_SHARED_COVARIANCE, _SHRINKAGE = 0.3, 0.01
_DARK = 0.06  # of the mean brightness: below it, colour is mostly noise


class View(NamedTuple):
    """What the cues read of a batch."""

    points: Tensor  # batch x h x w x width
    distances: Tensor  # to the nearest good patches, batch x 1 x h x w
    colours: Tensor

    def select(self, rows: Tensor | list[int]) -> "View":
        return View(*(part[rows] for part in self))


class Gaussians(nn.Module):
    """One for each cell of a map. Each borrows covariance from all, since there are few images.

    `noise` is the least deviation, so that rounding raises no alarm where good images are all alike. `favours_steady`
    weighs each direction by how little it varies, so that the number of parts counts for more than their background.
    """

    mean: Tensor
    whitening: Tensor
    accepted: Tensor  # whitened: false alarms x cells x width

    def __init__(self, noise: float, favours_steady: bool = False) -> None:
        super().__init__()
        self.noise, self.favours_steady = noise, favours_steady
        register_growing(self, "mean", "whitening", "accepted")

    def fit(self, maps: Tensor) -> None:
        values = maps.flatten(2).permute(2, 0, 1)
        self.mean = values.mean(dim=1, keepdim=True)
        own = ((values - self.mean).mT @ (values - self.mean)).double() / len(maps)
        shared = own.mean(dim=0)
        least = (_SHRINKAGE * shared.diag().mean() + self.noise**2) * torch.eye(len(shared)).to(shared)
        precision = (own + _SHARED_COVARIANCE * shared + least).inverse()
        if self.favours_steady:
            self.whitening = (precision / precision.diagonal(dim1=1, dim2=2).mean().sqrt()).float()
        else:
            self.whitening = torch.linalg.cholesky(precision).float()

    def whiten(self, maps: Tensor) -> Tensor:
        return ((maps.flatten(2).permute(2, 0, 1) - self.mean) @ self.whitening).transpose(0, 1)

    def forward(self, maps: Tensor) -> Tensor:
        """The Mahalanobis distance of each cell, from its mean or from an accepted image."""
        white = self.whiten(maps)
        squares = white.square().mean(dim=2)
        if len(self.accepted):
            squares = squares.minimum((white[:, None] - self.accepted).square().mean(dim=3).amin(dim=1))
        return (squares + 1e-6).sqrt().reshape(-1, 1, *map(int, maps.shape[2:]))


class Cues(nn.Module):
    """Gives an image a score for each of `CUES`, and joins them into one, in the units of the nearest patch."""

    basis: Tensor  # the directions in which an image's patches differ most from each other
    kinds: Tensor  # clusters of patches in that basis, as the weights and the bias of a softmax
    defects: Tensor  # a linear classifier of patches for each known defect, laid out likewise
    exceptions: Tensor  # good patches that those took for defects
    scales: Tensor  # the median score of good images, and their spread, for each cue
    offsets: Tensor  # by how many spreads each cue must stand out to count as much as the usual nearest patch

    def __init__(self, first_width: int, stride: int, black: float, region: str) -> None:
        super().__init__()
        self.first_width, self.stride, self.black, self.region = first_width, stride, black, region
        register_growing(self, "basis", "kinds", "defects", "exceptions", "scales", "offsets")
        self.layout, self.colour, self.mean_patch = Gaussians(0.01), Gaussians(0.02), Gaussians(0.001)
        self.counts = Gaussians(0.002, favours_steady=True)
        self.gaussians = self.layout, self.colour, self.counts, self.mean_patch

    def to_colours(self, image: Tensor) -> Tensor:
        """Logarithms less their mean, which a change of exposure or of white balance leaves as they are."""
        light = (functional.avg_pool2d(image, self.stride) - self.black).clamp(min=0)
        logarithms = (light + _DARK * average_region(light, self.region).clamp(min=1)).log()
        return logarithms - average_region(logarithms, self.region)

    def project(self, view: View) -> Tensor:
        """The patches in the basis, less their image's mean, as a map."""
        components = functional.linear(view.points, self.basis).movedim(3, 1)
        return components - average_region(components, self.region)

    def describe(self, view: View) -> list[Tensor]:
        """A map for each of `gaussians`. The mean patch is that of the shallowest level."""
        components, first = self.project(view), view.points[..., : self.first_width].movedim(3, 1)
        kinds = _apply_linear(components.movedim(1, 3), self.kinds).softmax(dim=3).movedim(3, 1)
        layout = functional.avg_pool2d(components, [max(1, round(int(side) / _CELLS)) for side in components.shape[2:]])
        return [layout, view.colours, average_region(kinds, self.region), average_region(first, self.region)]

    def classify(self, view: View) -> Tensor:
        """How much each patch resembles any known defect, as a map."""
        likeness = _apply_linear(view.points, self.defects).amax(dim=3)
        if len(self.exceptions):
            gaps = distances_between(view.points, self.exceptions).amin(dim=3)
            likeness = likeness * (gaps / self.scales[0, 0]).clamp(max=1)
        return likeness[:, None]

    def measure(self, view: View) -> list[Tensor]:
        """A map for each cue. Those of the whole image have one cell."""
        maps = [gaussians(each) for gaussians, each in zip(self.gaussians, self.describe(view), strict=True)]
        return [view.distances, *maps, *([self.classify(view)] if len(self.defects) else [])]

    def join(self, values: Tensor, offsets: Tensor, cues: list[int] | slice = slice(None)) -> Tensor:
        """A soft maximum over the last axis, which holds these cues. It is never below the nearest patch's distance."""
        excess = 2 * ((values - self.scales[cues, 0]) / self.scales[cues, 1] - offsets[..., cues])
        highest = excess.amax(dim=-1, keepdim=True)
        soft = highest[..., 0] + (excess - highest).exp().sum(dim=-1).log()
        return self.scales[0, 0] + self.scales[0, 1] * soft / 2

    def accept(self, view: View) -> None:
        """Let these good images pass from now on."""
        for gaussians, each in zip(self.gaussians, self.describe(view), strict=True):
            gaussians.accepted = torch.cat([gaussians.accepted, gaussians.whiten(each)])
        if len(self.defects):
            self.exceptions = torch.cat([self.exceptions, view.points[self.classify(view)[:, 0] > self.scales[-1, 0]]])

    def forward(self, view: View, smooth: SmoothMap, judges_whole: bool = True) -> Tensor:
        """The anomaly map. It shows the cues that have a place, and its peak is the score of all."""
        maps = self.measure(view)
        local = [cue for cue in range(len(maps)) if cue not in _WHOLE_IMAGE]
        counted = list(range(len(maps))) if judges_whole else local
        score = self.join(torch.stack([smooth.score(maps[cue]) for cue in counted], dim=1), self.offsets, counted)
        places = torch.stack([resize_maps(maps[cue], view.distances.shape[2:]) for cue in local], dim=4)
        whole = smooth(self.join(places, self.offsets, local))
        return whole * (score / whole.amax(dim=(1, 2, 3))).view(-1, 1, 1, 1)


def _apply_linear(rows: Tensor, weights_and_bias: Tensor) -> Tensor:
    return functional.linear(rows, weights_and_bias[:, :-1], weights_and_bias[:, -1])
