"""The few images that stand best for many: those nearest to the k-means centres of a backbone's features."""

import numpy as np
import torch

from otx.algorithms.common.backbones import Backbone
from otx.runtime.items import Array
from otx.runtime.pseudo_labels import at_unit_length
from otx.training.hardware import half_precision_type

_ITERATIONS, _TRIES = 20, 8


def embed_image(backbone: Backbone, pixels: Array) -> Array:
    """The class token, or for a network without one the mean of its last map."""
    in_bfloat16 = half_precision_type(torch.device("cpu")) == torch.bfloat16
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
        maps, tokens = backbone.maps_and_tokens(torch.from_numpy(pixels).permute(2, 0, 1)[None].float())
    return (tokens[-1] if tokens else maps[-1].mean((2, 3)))[0].float().numpy().copy()


def pick_covering(features: Array, count: int, seed: int = 0) -> dict[int, int]:
    """`count` rows, each with how many rows it stands for, the most first."""
    rows = at_unit_length(features - features.mean(0))
    centres = _seed_centres(rows, count, np.random.default_rng(seed))
    for _ in range(_ITERATIONS):
        homes = (rows @ centres.T).argmax(1)
        np.add.at(centres := centres * 1e-6, homes, rows)  # a centre without rows stays where it is
        centres = at_unit_length(centres)
    sizes, picks = np.bincount(homes, minlength=count), dict[int, int]()
    for centre in np.argsort(-sizes, kind="stable"):
        likeness = rows @ centres[centre]
        likeness[list(picks)] = -np.inf
        picks[int(likeness.argmax())] = int(sizes[centre])
    return picks


def _seed_centres(rows: Array, count: int, random: np.random.Generator) -> Array:
    """Greedy k-means++: of a few rows that are far from the centres so far, the one that helps most."""
    gaps, centres = np.full(len(rows), 2.0), []
    for _ in range(count):
        tried = rows[random.choice(len(rows), _TRIES, p=gaps / gaps.sum())]
        after = np.minimum(gaps, 1 - tried @ rows.T).clip(1e-9)
        gaps = after[best := after.sum(1).argmin()]
        centres.append(tried[best])
    return np.stack(centres)
