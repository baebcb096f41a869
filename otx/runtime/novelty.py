"""Whether an image is unlike those that a model learned, by the feature vector that its network computes anyway.

The vectors of one set of images lie near a few principal directions, and an image is unfamiliar if its own lies far
from them: the residual of ViM (Wang et al., 2022). That separates sets better than the distance to the nearest
training vectors, and the mean over an image's tiles is never stranger than the strangest tile.
"""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from otx.runtime.items import Array, Arrays

EMBEDDING = "novelty_features"  # the feature vector where nobody asked for it; a file keeps it out of its outputs
UNFAMILIAR_ABOVE, TINY = 0.5, 1e-12
MARGIN = 1.05  # by which the limit exceeds the distance of most held-out images

_DIRECTIONS, _MOST_VALUES = 12, 65_536  # for each set that is learned, and in all directions together
_QUANTILE = 0.9  # of the distances of held-out images
_FEWEST_HELD_OUT, _FOLDS = 20, 4
# The images of a fixed camera are so alike that another day's would pass the limit. So it is at least this share of
# a blank frame's distance.
_LEAST_LIMIT = 0.4
_STORED_AS = {"centre": "<f4", "directions": "<f2", "blanks": "<f4", "radii": "<f4"}


def find_embedding(outputs: Mapping[str, Any]) -> Any:
    """The feature vector among a graph's outputs, under either name. None if it has none."""
    return outputs.get(EMBEDDING, outputs.get("feature_vector"))


def hide_features(outputs: Arrays) -> Arrays:
    """The outputs of a graph with features, as those of one without, but for `EMBEDDING`."""
    plain = {name: value for name, value in outputs.items() if name not in ("feature_vector", "saliency_map")}
    return plain if (vector := find_embedding(outputs)) is None else plain | {EMBEDDING: vector}


@dataclass(frozen=True)
class FamiliarFeatures:
    """Where the feature vectors of the training images lie."""

    centre: Array
    directions: Array  # orthonormal rows
    limit: float  # on the distance from them
    blanks: Array  # the vectors of the frames of a failed camera, which may well lie along the directions
    radii: Array  # within which a vector counts as such a frame

    @classmethod
    def fit(
        cls, learned: Array, held_out: Array, blanks: Array, margin: float = MARGIN, earlier: Self | None = None
    ) -> "FamiliarFeatures":
        """Each array has a row for each image. What is familiar to `earlier` stays so."""
        vectors = np.concatenate([learned, held_out])

        def span(rows: Array) -> FamiliarFeatures:
            start = earlier or cls(rows.mean(0), rows[:0], TINY, blanks, np.full(len(blanks), np.inf))
            return start._extend(rows)

        distances = span(learned).measure(held_out).tolist() if len(learned) else []
        if len(distances) < _FEWEST_HELD_OUT and len(vectors) > 1:
            for fold in range(_FOLDS):
                distances += span(np.delete(vectors, np.s_[fold::_FOLDS], 0)).measure(vectors[fold::_FOLDS]).tolist()
        fitted = span(vectors)
        limits = margin * np.quantile(distances or 0, _QUANTILE), _LEAST_LIMIT * fitted.measure(blanks[:3]).min()
        radii = np.minimum(_measure_radii(vectors, blanks), np.resize(fitted.radii, len(blanks)))
        return replace(fitted, limit=float(max(*limits, fitted.limit)), blanks=blanks, radii=radii)

    def measure(self, vectors: Array) -> Array:
        """The length of what the directions leave unexplained."""
        centred = vectors - self.centre
        return np.linalg.norm(centred - centred @ self.directions.T @ self.directions, axis=-1)

    def score(self, vector: Array) -> float:
        """The novelty, from 0 to 1. It is 0.5 at the limit, and at a blank frame's radius."""
        distance, to_blanks = self.measure(vector), np.linalg.norm(vector - self.blanks, axis=1)
        scores = distance / (distance + self.limit), *(self.radii / (self.radii + to_blanks + TINY))
        return round(float(np.nan_to_num(np.max(scores), nan=1)), 6)

    def shift(self, before: Array, after: Array, blanks: Array) -> Self:
        """Follow a network that gives `after` for the images for which it gave `before`, as INT8 does."""
        moves = after - before
        noise = np.sqrt(np.square(self.measure(self.centre + moves - moves.mean(0))).mean())
        # INT8 clips a blank frame's extreme activations, which brings it nearer to real images.
        radii = np.minimum(self.radii, _measure_radii(after, blanks))
        limit = float(np.hypot(self.limit, noise))
        return replace(self, centre=self.centre + moves.mean(0), limit=limit, blanks=blanks, radii=radii)

    def to_json(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name).astype(kind).tobytes() for name, kind in _STORED_AS.items()}
        return {name: base64.b64encode(content).decode() for name, content in arrays.items()} | {"limit": self.limit}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        centre, directions, blanks, radii = (
            np.frombuffer(base64.b64decode(stored[name]), kind).astype(np.float32) for name, kind in _STORED_AS.items()
        )
        return cls(centre, directions.reshape(-1, len(centre)), stored["limit"], blanks.reshape(-1, len(centre)), radii)

    def _extend(self, vectors: Array) -> Self:
        """Add the principal directions of what the present ones leave unexplained."""
        width, centred = len(self.centre), (vectors - self.centre).astype(np.float64)
        _, spreads, directions = np.linalg.svd(centred - centred @ self.directions.T @ self.directions, False)
        room = min(width // 4, _MOST_VALUES // width) - len(self.directions)
        count = np.clip(room, 0, min(_DIRECTIONS, (spreads > 1e-3 * np.linalg.norm(centred)).sum()))
        return replace(self, directions=np.concatenate([self.directions, directions[:count]]))


def _measure_radii(vectors: Array, blanks: Array) -> Array:
    """Half the way from each blank frame to the nearest images."""
    return np.quantile(np.linalg.norm(vectors[:, None] - blanks, axis=2), 0.05, axis=0) / 2


def draw_blank_frames(size: Sequence[int]) -> list[Array]:
    """What a failed camera gives: black, white and noise, and then the first two with a sensor's grain."""
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    return [noise * 0, noise | 255, noise, noise // 64, ~(noise // 64)]
