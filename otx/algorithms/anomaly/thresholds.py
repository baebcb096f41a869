"""Where an anomaly score stops being normal."""

import math
from collections.abc import Sequence

import numpy as np

from otx.runtime.items import Array
from otx.runtime.ranking_metrics import f1_by_cut

TINY = 1e-6
ENOUGH_DEFECTS = 10
# In thresholds at the time of the feedback: the least that a known defect scores, and how far the threshold may rise.
KNOWN_DEFECT_FACTOR, CEILING_FACTOR = 1.5, 1.2
# Of the mean score: a few alike images must not make every other one a defect. DINOv2's scores vary by little more.
LEAST_SPREAD = 0.03
_EULER = 0.5772
_MOST_EXTRAPOLATION = 2  # times the highest good score: from two or three images, the margin would pass any defect
_MOST_KEPT = 2000


def best_f1_threshold(scores: Array, positives: Array, negatives: Array) -> float:
    return _below(scores, int(f1_by_cut(positives, negatives).argmax()))


def threshold_from_defects(scores: Array, defects: Array, good: Array, by_rate: float) -> float | None:
    """The image threshold that validation's defects support; None if they support none.

    `by_rate` is the threshold that the good images give alone. A few defects can only lower that, and not below any
    good image. With enough of them it is the best F1, among the cuts at which at least half of the alarms are true.
    """
    caught, false_alarms = (np.cumsum(counts[::-1])[::-1] for counts in (defects, good))
    is_few = defects.sum() < ENOUGH_DEFECTS
    allowed = (caught > 0) & (false_alarms <= (0 if is_few else caught))
    if not allowed.any():
        return None
    threshold = _below(scores, int(np.argmax(f1_by_cut(defects, good) * allowed)))
    return min(threshold, by_rate) if is_few else threshold


def _below(scores: Array, cut: int) -> float:
    """Halfway between the lowest score that a cut takes and the highest that it leaves."""
    return float(scores[cut - 1 : cut + 1].mean()) if cut else float(scores[0]) * 0.999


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
