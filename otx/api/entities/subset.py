"""The part of a dataset that an item belongs to."""

from otx.api.entities.id import NamedEnum


class Subset(NamedEnum):
    NONE = 0
    TRAINING = 1
    VALIDATION = 2
    TESTING = 3
    UNLABELED = 4
    PSEUDOLABELED = 5
    UNASSIGNED = 6
