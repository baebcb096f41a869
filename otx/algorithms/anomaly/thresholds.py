"""Where an anomaly score stops being normal."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from otx.runtime.items import Array, Item, Prediction
from otx.runtime.pipeline import Pipeline

if TYPE_CHECKING:  # a package carries no parameters
    from otx.algorithms.anomaly.parameters import AnomalyParameters  # noqa: F401

TINY = 1e-6
# In thresholds at the time of the feedback: the least that a known defect scores, and how far the threshold may rise.
KNOWN_DEFECT_FACTOR, CEILING_FACTOR = 1.5, 1.2
# Of the mean score: a few alike images must not make every other one a defect. DINOv2's scores vary by little more.
LEAST_SPREAD = 0.03
_EULER = 0.5772
_MOST_EXTRAPOLATION = 2  # times the highest good score: from two or three images, the margin would pass any defect
_MOST_KEPT = 2000
# Pixels are counted by their value as a 16-bit float, whose bits rise with it in steps of at most 0.1%.
LEVELS = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)


def summary(scores: Array) -> list[float]:
    """Sorted, and few enough to keep in a model file."""
    ordered = np.sort(scores)
    return ordered[np.linspace(0, len(ordered) - 1, min(len(ordered), _MOST_KEPT)).round().astype(int)].tolist()


def false_alarm_threshold(good_scores: Sequence[float], rate: float, least_spread: float) -> float:
    """The score that a new good image exceeds with probability `rate`.

    With enough images, that is one of their own scores, whatever their distribution. With fewer, it lies beyond the
    highest, and is read from a Gumbel distribution, which suits a score that is the maximum over many patches.
    """
    count = len(good_scores)
    rank = math.ceil((count + 1) * (1 - rate) - 1e-9)
    if rank <= count:
        return good_scores[rank - 1] * 1.001  # clear of that image itself, in every runtime
    mean = float(np.mean(good_scores))
    deviation = float(np.std(good_scores, ddof=1)) if count > 1 else 0.0
    deviations = -(_EULER + math.log(-math.log(1 - rate))) * math.sqrt(6) / math.pi
    # The mean and the deviation are themselves uncertain, so the margin widens as Student's t does.
    deviations *= math.sqrt(1 + 1 / count) * (1 + (deviations**2 + 1) / (4 * max(1, count - 1)))
    extrapolated = mean + deviations * max(deviation, least_spread * mean)
    return float(np.clip(extrapolated, good_scores[-1] * 1.001, good_scores[-1] * _MOST_EXTRAPOLATION))


def count_pixels(found: Sequence[Prediction]) -> tuple[Array, Array, Array]:
    """Each level that occurs, with how many defective and how many good pixels have it."""
    counts = np.zeros(2 * len(LEVELS))
    for cells, pixels in (one.tallies["pixels"] for one in found if "pixels" in one.tallies):
        counts[cells] += pixels
    occurring = counts[::2] + counts[1::2] > 0
    return LEVELS[occurring], counts[1::2][occurring], counts[::2][occurring]


@dataclass(frozen=True, kw_only=True)
class AnomalyThresholds(Pipeline["AnomalyParameters"]):
    """The part of the pipeline that validation chooses, and that its evaluator and reviewer read."""

    anomalous: int = 1  # the position of that label
    good_scores: Sequence[float] = ()  # of held-out good images, in rising order
    defect_threshold: float | None = None  # if the defects of validation support one
    mask_threshold: float | None = None  # the best on validation, if that had masks
    false_alarm_rate: float = 0.01
    least_spread: float = 0.05  # see `LEAST_SPREAD`; a model of version 1 had this value, and does not store it
    prefers_defects: bool = True
    region: str = ""  # see `parse_region`; the graph applies it
    has_feedback: bool = False  # whether the model was extended, and so learns defects too
    threshold_ceiling: float | None = None  # validation chooses none higher, or a known defect could pass
    # From good training images under cross-validation, which vary more than validation's often do.
    threshold_range: Sequence[float] | None = None
    # For each learned validation defect, its cross-validated distance over the model's. Metrics apply it.
    cross_validated: Mapping[str, float] = field(default_factory=dict)

    model_api_task: ClassVar[str] = "classification"

    @property
    def image_threshold(self) -> float:
        if self.prefers_defects and self.defect_threshold is not None:
            return max(self.defect_threshold, TINY)
        if not self.good_scores:
            return 1.0
        return max(false_alarm_threshold(self.good_scores, self.false_alarm_rate, self.least_spread), TINY)

    @property
    def pixel_threshold(self) -> float:
        """Never above the image threshold, so that an anomalous image shows where."""
        return min(self.image_threshold, self.mask_threshold or np.inf)

    @property
    def verdicts(self) -> list[str]:
        """The names of the normal and of the anomalous label."""
        return [self.labels[1 - self.anomalous], self.labels[self.anomalous]]

    def name_defect(self, item: Item) -> str:
        """The key of `cross_validated`, which is the same for every copy of a labelled image."""
        return (item.pixel_digest or item.digest)[:8].hex()

    def is_defect(self, item: Item) -> bool:
        return self.anomalous in item.truth.labels

    def read_answers(self, truth: Sequence[Item], found: Sequence[Prediction]) -> tuple[Array, Array]:
        """Each image's distance, and whether it is defective."""
        return np.array([float(one.tallies["distance"]) for one in found]), np.array(list(map(self.is_defect, truth)))
