"""How the scores of several labels or groups become one."""

from enum import Enum


class MetricAverageMethod(Enum):
    MICRO = 1  # pool the counts, then divide
    MACRO = 2  # the mean of the separate scores
