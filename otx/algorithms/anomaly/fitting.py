"""Fitting the cues under cross-validation, so that no image is scored by what was learned from it."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from otx.algorithms.anomaly.cues import COMPONENTS, CUES, KINDS, Cues, View
from otx.algorithms.anomaly.model import SmoothMap

FOLDS = 5
_SAMPLED_PATCHES = 12_000
_SOFTNESS = 0.3  # of the clusters' borders, in mean squared distances from their centres
_LEAST_SPREADS = (0.03, 0.1, 0.1, 0.1, 0.1, 0.1)  # of each cue's median
_FIRST_WEIGHT, _WEIGHTS = 0.6, (0.3, 0.6, 1.0, 2.0)
_LEAST_GAIN = 0.1  # of a change of weight, in defects that rise above all good images
_COST_OF_OUTWEIGHING = 0.01  # in AUROC: a weight above 1 makes the nearest patch less able to catch new kinds
_DEFECT_PATCHES, _SHRINKAGE = 4, 0.1


def assign_folds(count: int) -> Tensor:
    """Neighbours in a folder often show the same place or batch, so they share a fold."""
    return torch.arange(count) * FOLDS // count


def fit_to_good(cues: Cues, good: Sequence[View], folds: Tensor, smooth: SmoothMap) -> Tensor:
    """Returns images x cues: each image's scores, had its fold not been learned. Its distances are already so."""
    rows = _sample_patches(good, lambda view: view.points[0] - view.points[0].float().mean(dim=0))
    cues.basis = torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -COMPONENTS:].T.contiguous()
    cues.kinds = _cluster(_sample_patches(good, lambda view: cues.project(view)[0].flatten(2)[0].T))
    columns = [smooth.score(torch.cat([view.distances for view in good]))]
    for gaussians, parts in zip(cues.gaussians, zip(*map(cues.describe, good), strict=True), strict=True):
        maps, scores = torch.cat(parts), torch.empty_like(columns[0])
        for fold in folds.unique():
            gaussians.fit(maps[folds != fold])
            scores[folds == fold] = smooth.score(gaussians(maps[folds == fold]))
        gaussians.fit(maps)
        columns.append(scores)
    cues.scales = _measure_scales(held_out := torch.stack(columns, dim=1))
    return held_out


def fit_to_defects(
    cues: Cues,
    good: Sequence[View],
    good_scores: Tensor,
    val: Sequence[View],
    masks: Sequence[Tensor],
    folds: Tensor,
    smooth: SmoothMap,
) -> tuple[Tensor, Tensor]:
    """Learn the defects among `val` if cross-validation shows a gain, and choose the weights of all cues.

    Args:
        cues: Fitted to `good`.
        good: Training images.
        good_scores: What `fit_to_good` returned.
        val: Validation images, the defective ones first.
        masks: For each defect, the share of each patch that it covers; empty if that is not known.
        folds: Of each defect.
        smooth: Turns a map into a score.

    Returns:
        `good_scores` for the cues that are kept, and each defect's cross-validated score over its final one.
    """
    rows = _sample_patches(good, lambda view: view.points[0])
    centre, covariance = rows.mean(dim=0), rows.T.cov()
    precision = (
        covariance + (_SHRINKAGE * covariance.diag().mean() + 1e-8) * torch.eye(len(centre)).to(rows)
    ).inverse()

    def learn(chosen: Tensor) -> None:
        known = [(val[at], masks[at]) for at in chosen.nonzero()[:, 0].tolist()]
        weights = discriminate_defects(known, precision)
        cues.defects = torch.cat([weights, -weights @ centre[:, None]], dim=1)

    def classify(views: Sequence[View]) -> Tensor:
        return smooth.score(torch.cat([cues.classify(view) for view in views]))

    unlearned = good_scores.new_zeros(len(masks))
    for fold in folds.unique():
        learn(folds != fold)
        unlearned[folds == fold] = classify([val[at] for at in (folds == fold).nonzero()[:, 0].tolist()])
    learn(folds >= 0)
    good_scores = torch.cat([good_scores, classify(good)[:, None]], dim=1)
    final = torch.cat([torch.stack([smooth.score(each) for each in cues.measure(view)], dim=1) for view in val])
    learned, held_out = final[: len(masks)], torch.cat([final[: len(masks), :-1], unlearned[:, None]], dim=1)

    cues.scales = _measure_scales(good_scores)
    _choose_weights(cues, held_out, good_scores, final[len(masks) :])
    kept = len(cues.scales)
    if kept < len(CUES):
        cues.defects = cues.defects[:0]
    return good_scores[:, :kept], (cues.join(held_out[:, :kept]) / cues.join(learned[:, :kept])).clamp(max=1)


def discriminate_defects(known: Sequence[tuple[View, Tensor]], precision: Tensor) -> Tensor:
    """Linear discriminants between good patches and each defect, drawn halfway to that of all the defects.

    Without a mask, a defect lies at first where the nearest patch is furthest, and then where the others' look is.
    """

    def normalise(rows: Tensor) -> Tensor:
        return rows * (((rows @ precision) * rows).sum(dim=-1, keepdim=True) + 1e-12).rsqrt()

    common = torch.zeros_like(precision[0])
    for _ in range(3):
        looks = []
        for view, mask in known:
            points = view.points[0].float()
            if not mask.any():
                likely = points @ (precision @ common) if common.any() else view.distances.flatten()
                mask = (likely >= likely.topk(min(_DEFECT_PATCHES, len(likely))).values[-1]).float()
            # Less the rest of its image, or the classifier would learn where and when the defects were taken.
            looks.append(mask @ points / mask.sum() - points.mean(dim=0))
        own = normalise(torch.stack(looks))
        common = normalise(own.mean(dim=0))
    return normalise(own + common) @ precision


def _choose_weights(cues: Cues, defects: Tensor, *good_sets: Tensor) -> None:
    """Change one weight at a time while the defects stand out more. The classifier starts out absent."""
    scales = cues.scales

    def rate(weights: tuple[float, ...]) -> float:
        """A smooth AUROC, against whichever good images are the harder. It leaves these weights in place."""
        kept = len(weights) - (not weights[-1])
        cues.scales = torch.cat([scales[:, :2], scales.new_tensor(weights)[:, None]], dim=1)[:kept]
        found, *goods = (cues.join(each[:, :kept]) for each in (defects, *good_sets))
        softness = (goods[0].quantile(0.9) - goods[0].quantile(0.5)).clamp(min=1e-6) / 4
        auroc = min(float(((found[:, None] - good) / softness).sigmoid().mean()) for good in goods)
        return auroc - _COST_OF_OUTWEIGHING * (max(weights) > 1)

    best = (*scales[:-1, 2].tolist(), 0.0)
    while True:
        changes = product(range(1, len(best)), _WEIGHTS)
        changed = max(((*best[:cue], weight, *best[cue + 1 :]) for cue, weight in changes), key=rate)
        if rate(changed) < rate(best) + _LEAST_GAIN / len(defects):  # `best` is rated last, and so stays
            return
        best = changed


def _measure_scales(scores: Tensor) -> Tensor:
    usual = scores.quantile(0.5, dim=0)
    spread = (scores.quantile(0.9, dim=0) - usual).maximum(usual.abs() * usual.new_tensor(_LEAST_SPREADS[: len(usual)]))
    return torch.stack([usual, spread + 1e-6, usual.new_tensor([1] + [_FIRST_WEIGHT] * (len(usual) - 1))], dim=1)


def _cluster(rows: Tensor) -> Tensor:
    """K-means, as the weights and the bias of a softmax that shares a row among the clusters."""
    centres = rows[torch.linspace(0, len(rows) - 1, KINDS).long()]
    for _ in range(15):
        gaps, nearest = torch.cdist(rows, centres).min(dim=1)
        members = functional.one_hot(nearest, KINDS).float()
        centres = members.T @ rows / members.sum(dim=0).clamp(min=1)[:, None]
    softness = _SOFTNESS * gaps.square().mean() + 1e-3
    return torch.cat([2 * centres, -centres.square().sum(dim=1, keepdim=True)], dim=1) / softness


def _sample_patches(views: Sequence[View], read: Callable[[View], Tensor]) -> Tensor:
    random, each = torch.Generator().manual_seed(0), math.ceil(_SAMPLED_PATCHES / len(views))
    return torch.cat([rows[torch.randperm(len(rows), generator=random)[:each]] for rows in map(read, views)]).float()
