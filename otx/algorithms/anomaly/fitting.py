"""Fitting the cues under cross-validation, so that no image is scored by what was learned from it."""

import math
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from otx.algorithms.anomaly.cues import COMPONENTS, KINDS, Cues, View
from otx.algorithms.anomaly.model import SmoothMap

FOLDS, VALIDATION = 5, -1  # the latter is the fold of good images that are never learned
_SAMPLED_PATCHES = 12_000
_SOFTNESS = 0.3  # of the clusters' borders, in mean squared distances from their centres
# A cue that says nothing about some images only adds noise, so unless defects speak for it, it must stand out more.
_FIRST_OFFSETS, _OFFSETS = (0, 0.5, 2, 1.5, 1.25), (-2, -1, 0, 1, 2, 4)
_LEAST_USUAL, _LEAST_SPREAD, _LEAST_SHARE = 0.7, 0.2, 0.03  # in deviations; the nearest patch's spread is a share
_LEAST_GAIN = 0.1  # of a change of offset, in defects that rise above all good images
_COST_OF_OUTWEIGHING = 0.005  # in AUROC: an offset below 0 makes the nearest patch less able to catch new kinds
_DEFECT_PATCHES, _SHRINKAGE = 4, 0.1


def assign_folds(count: int) -> Tensor:
    """Neighbours in a folder often show the same place or batch, so they share a fold."""
    return torch.arange(count) * FOLDS // count


class CueFitter:
    """Fits the cues to good images at once. `scores` then has each one's, had its fold not been learned."""

    def __init__(self, cues: Cues, smooth: SmoothMap, good: View, folds: Tensor) -> None:
        self.cues, self.smooth, self.good, self.is_learned = cues, smooth, good, folds != VALIDATION
        rows, images = self._sample_patches(good.points)
        rows -= good.points.mean(dim=(1, 2))[images]
        cues.basis = torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -COMPONENTS:].T.contiguous()
        cues.kinds = _cluster(self._sample_patches(cues.project(good).movedim(1, 3))[0])
        self.scores = smooth.score(good.distances)[:, None].repeat(1, len(_FIRST_OFFSETS))
        for cue, (gaussians, maps) in enumerate(zip(cues.gaussians, cues.describe(good), strict=True), 1):
            for fold in folds.unique().flip(0):  # validation's comes last, and so its fit stays
                gaussians.fit(maps[(folds != fold) & self.is_learned])
                self.scores[folds == fold, cue] = smooth.score(gaussians(maps[folds == fold]))
        cues.scales, cues.offsets = _measure_scales(self.scores), rows.new_tensor(_FIRST_OFFSETS)

    def learn_defects(self, defects: View, masks: Tensor, folds: Tensor) -> Tensor:
        """Choose the offsets, and keep a classifier if it gains. Returns cross-validated over final scores."""
        cues, score, rows = self.cues, self.smooth.score, self._sample_patches(self.good.points)[0]
        covariance = rows.T.cov()
        covariance.diagonal().add_(_SHRINKAGE * covariance.diag().mean() + 1e-8)
        precision, centre, unlearned = covariance.inverse(), rows.mean(dim=0), rows.new_zeros(len(folds))
        for fold in [*folds.unique(), VALIDATION]:  # the last learns all
            weights = discriminate_defects(defects.select(folds != fold), masks[folds != fold], precision)
            cues.defects = torch.cat([weights, -weights @ centre[:, None]], dim=1)
            unlearned[folds == fold] = score(cues.classify(defects))[folds == fold]
        learned = torch.stack([score(each) for each in cues.measure(defects)], dim=1)
        held_out = torch.column_stack([learned[:, :-1], unlearned])
        self.scores = torch.column_stack([self.scores, score(cues.classify(self.good))])
        cues.scales = _measure_scales(self.scores)

        offsets = self._choose_offsets(held_out)
        honest = cues.join(held_out, offsets)
        for fold in folds.unique():  # the offsets are learned too
            others = self._choose_offsets(held_out[folds != fold])
            honest[folds == fold] = cues.join(held_out, others).minimum(honest)[folds == fold]
        ratios, is_kept = (honest / cues.join(learned, offsets)).clamp(max=1), offsets.isfinite()
        cues.scales, cues.offsets, self.scores = cues.scales[is_kept], offsets[is_kept], self.scores[:, is_kept]
        cues.defects = cues.defects if is_kept.all() else cues.defects[:0]
        return ratios

    def _choose_offsets(self, defects: Tensor) -> Tensor:
        """Change one offset at a time while the defects stand out more. The classifier starts out absent."""
        best = defects.new_tensor([*_FIRST_OFFSETS, math.inf])
        while True:
            tried = best.repeat(len(best) * len(_OFFSETS), 1, 1)  # the last rows stay as they are
            for row, (cue, offset) in enumerate(product(range(1, len(best)), _OFFSETS)):
                tried[row, 0, cue] = offset
            # A smooth AUROC, against whichever good images are the harder: those of training or of validation.
            good = self.cues.join(self.scores, tried)[..., None]
            softness = (good.quantile(0.9, 1, keepdim=True) - good.quantile(0.5, 1, keepdim=True)) / 4 + 1e-6
            passed = ((self.cues.join(defects, tried)[:, None] - good) / softness).sigmoid().mean(dim=2)
            merits = passed[:, self.is_learned].mean(dim=1).minimum(passed[:, ~self.is_learned].mean(dim=1))
            merits += _COST_OF_OUTWEIGHING * tried.amin(dim=(1, 2))
            if not merits.max() > merits[-1] + _LEAST_GAIN / len(defects):
                return best
            best = tried[merits.argmax(), 0]

    def _sample_patches(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Random patches of the images that are learned, as rows, and the image of each."""
        places = self.is_learned[:, None, None].expand(points.shape[:3]).nonzero()
        order = torch.randperm(len(places), generator=torch.Generator().manual_seed(0))
        images, rows, columns = places[order[:_SAMPLED_PATCHES]].T
        return points[images, rows, columns], images


def discriminate_defects(defects: View, masks: Tensor, precision: Tensor) -> Tensor:
    """Linear discriminants between good patches and each defect, drawn halfway to that of all the defects.

    `masks` has the defective share of each patch. Where they are all 0, a defect lies at first where the nearest
    patch is furthest, and then where the others' look is.
    """

    def normalise(rows: Tensor) -> Tensor:
        return rows * (((rows @ precision) * rows).sum(dim=-1, keepdim=True) + 1e-12).rsqrt()

    points, likely = defects.points.flatten(1, 2), defects.distances.flatten(1)
    for _ in range(3):
        guessed = likely >= likely.topk(min(_DEFECT_PATCHES, likely.shape[1])).values[:, -1:]
        shares = functional.normalize(masks.where(masks.any(dim=1, keepdim=True), guessed), p=1)
        # Less the rest of its image, or the classifier would learn where and when the defects were taken.
        own = normalise(((shares - 1 / shares.shape[1])[:, None] @ points)[:, 0])
        common = normalise(own.mean(dim=0))
        likely = points @ (precision @ common)
    return normalise(own + common) @ precision


def _measure_scales(scores: Tensor) -> Tensor:
    """Both have a floor, or rounding to INT8 would stand out where good images are all alike."""
    usual, high = scores.quantile(scores.new_tensor([0.5, 0.9]), dim=0)
    usual[1:].clamp_(min=_LEAST_USUAL)
    least = functional.pad(_LEAST_SHARE * usual[:1], (0, len(usual) - 1), value=_LEAST_SPREAD)
    return torch.stack([usual, (high - usual).maximum(least)], dim=1)


def _cluster(rows: Tensor) -> Tensor:
    """K-means, as the weights and the bias of a softmax that shares a row among the clusters."""
    centres = rows[torch.arange(KINDS) % len(rows)]
    for _ in range(15):
        gaps, nearest = torch.cdist(rows, centres).min(dim=1)
        members = functional.one_hot(nearest, KINDS).float()
        centres = members.T @ rows / members.sum(dim=0).clamp(min=1)[:, None]
    softness = _SOFTNESS * gaps.square().mean() + 1e-3
    return torch.cat([2 * centres, -centres.square().sum(dim=1, keepdim=True)], dim=1) / softness
