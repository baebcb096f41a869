"""The part of label help that each task family supplies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from otx.runtime.items import Item, Prediction

Answers = Sequence[tuple[Item, Prediction]]


@dataclass(frozen=True)
class Doubt:
    image: str
    doubt: float  # higher is more likely wrong
    given: str
    suggested: str
    bbox: Sequence[float] | None = None


class Labeller(ABC):
    uses_features = False  # whether it compares images with one another, labelled ones included

    @abstractmethod
    def kept(self, item: Item, found: Prediction) -> Prediction:
        """Only what `pseudo_labelled` and `doubts` need, so that many predictions fit in memory."""

    @abstractmethod
    def pseudo_labelled(self, known: Answers, unknown: Answers) -> list[Item]:
        """Unlabelled items, with what the model is sure of as their truth. The rest of each is marked as unknown."""

    @abstractmethod
    def doubts(self, known: Answers) -> list[Doubt]:
        """The most doubtful label of each image."""

    @abstractmethod
    def uncertainty(self, found: Prediction) -> float:
        """From 0 to 1: how much a label for this image could teach."""
