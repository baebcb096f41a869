"""The part of a dataset that an item belongs to."""

from enum import Enum


class Subset(Enum):
    NONE = 0
    TRAINING = 1
    VALIDATION = 2
    TESTING = 3
    UNLABELED = 4
    PSEUDOLABELED = 5
    UNASSIGNED = 6

    def __str__(self) -> str:
        return self.name
