"""The events that a run sends to its listener. Only rank 0 sends them. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Progress:
    """How far the current activity has come.

    Attributes:
        activity: What is being done, such as "Validating" or "Epoch 2".
        done: The finished units of that activity.
        total: All its units; 0 if that is not known.
        overall: The progress of the whole run, from 0 to 1.
        seconds_left: Of the whole run, at its present pace; None while nothing tells.
    """

    activity: str
    done: int
    total: int
    overall: float = 0.0
    seconds_left: float | None = None


@dataclass(frozen=True)
class FirstModel(Progress):
    """A first model has been saved, part of the way through a long head warm-up."""


@dataclass(frozen=True)
class EpochResult:
    """A finished epoch. It is sent once its checkpoint is written.

    Attributes:
        epoch: Its number, from 1.
        stage: "head" for a head warm-up, "fine-tune", or "collect" for a model that learns without gradients.
        seconds: The time since the run began.
        learning_rate: That of the last step in fine-tuning, and the peak in a head warm-up.
        losses: The mean of each of the learner's losses over the epoch.
        validation: The metrics on the validation set, the main one first; empty if there is no such set.
        is_best: Whether this epoch's model is the best so far.
        other_validation: The metrics on each further set, by its name.
    """

    epoch: int
    stage: str
    seconds: float
    learning_rate: float
    losses: dict[str, float]
    validation: dict[str, float]
    is_best: bool
    other_validation: dict[str, dict[str, float]] = field(default_factory=dict)

    def __str__(self) -> str:
        scores = ", ".join(f"{name} {value:.4f}" for name, value in list(self.validation.items())[:3])
        best = ", best so far" if self.is_best else ""
        loss = f"loss {sum(self.losses.values()):.4f}, " if self.losses else ""
        others = "".join(f"; {name} {next(iter(own.values())):.4f}" for name, own in self.other_validation.items())
        return f"Epoch {self.epoch} ({self.stage}, {self.seconds:.0f} s): {loss}{scores}{best}{others}"

    def curves(self) -> dict[str, float]:
        """The epoch's numbers, under the names that trackers show."""
        losses = {f"train/{name}": value for name, value in self.losses.items()}
        scores = {f"val/{name}": value for name, value in self.validation.items()}
        for subset, own in self.other_validation.items():
            scores |= {f"val_{subset}/{name}": value for name, value in own.items()}
        return losses | scores | {"train/learning_rate": self.learning_rate}


Event = Progress | EpochResult
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener of a caller that gave none."""


def advancing(activity: str, listener: Listener) -> Callable[[int, int], None]:
    """A function that reports how many of a total are done."""
    return lambda done, total: listener(Progress(activity, done, total))
