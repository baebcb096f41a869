"""The few images that stand best for many: those nearest to the k-means centres of a backbone's features."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch

from otx.algorithms.common.backbones import Backbone
from otx.runtime.items import Array
from otx.runtime.machine import map_ahead
from otx.runtime.pseudo_labels import at_unit_length
from otx.training.hardware import half_precision_type

_ITERATIONS, _TRIES = 20, 8


def embed_images(backbone: Backbone, images: Sequence[Array]) -> Array:
    """For each, the class token, or for a network without one the mean of its last map."""
    in_bfloat16 = half_precision_type(torch.device("cpu")) == torch.bfloat16
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
        maps, tokens = backbone.maps_and_tokens(torch.from_numpy(np.stack(images)).movedim(3, 1).float())
    return (tokens[-1] if tokens else maps[-1].mean((2, 3))).float().numpy().copy()


def pick_covering(features: Array, count: int, seed: int = 0) -> dict[int, int]:
    """`count` rows, each with how many rows it stands for, the most first."""
    rows = at_unit_length(features - features.mean(0)).astype(np.float32)

    def cluster(seed: int) -> tuple[float, Array, Array]:
        cv2.setRNGSeed(seed)  # in a thread of its own, so that the caller's generator stays as it is
        return cv2.kmeans(
            rows, count, np.empty(0), (cv2.TERM_CRITERIA_COUNT, _ITERATIONS, 0), _TRIES, cv2.KMEANS_PP_CENTERS
        )

    ((_, homes, centres),) = map_ahead(cluster, [seed], 1)
    sizes, picks = np.bincount(homes.ravel(), minlength=count), dict[int, int]()
    for centre in np.argsort(-sizes, kind="stable"):
        likeness = rows @ centres[centre]
        likeness[list(picks)] = -np.inf
        picks[int(likeness.argmax())] = int(sizes[centre])
    return picks
