"""The part of a report that each task family supplies. It works on predictions that went through `condense`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from otx.api.errors import InputError
from otx.runtime.evaluator import Evaluator
from otx.runtime.items import Array, Item, Prediction
from otx.runtime.ranking_metrics import Scored

FALSE_POSITIVE, MISSED, WRONG_LABEL = "false positive", "missed", "wrong label"
NOTHING = "(none)"  # in a confusion matrix


class Mistake(NamedTuple):
    kind: str
    severity: float  # an image's are summed, to find the worst images
    truth: str = ""
    predicted: str = ""
    score: float | None = None
    box: Sequence[float] | None = None  # x1, y1, x2, y2
    pixels: int | None = None

    @property
    def group(self) -> tuple[str, str, str]:
        """The same for like mistakes."""
        return self.kind, self.truth, self.predicted


@dataclass(frozen=True, kw_only=True)
class Findings:
    """A report leaves out whatever is empty here."""

    unit: str = "images"  # what is counted
    labels: Sequence[str] = ()
    background: str = NOTHING  # the one of `labels` that stands for no class
    by_label: dict[str, Array] = field(default_factory=dict)  # columns with a row for each label; its count first
    tables: dict[str, Sequence[Sequence[Any]]] = field(default_factory=dict)  # by title: a header, then rows
    confusion: Counter[tuple[str, str]] = field(default_factory=Counter)  # by true and predicted name
    curves: dict[str, Scored] = field(default_factory=dict)
    trade_off: dict[str, Array] = field(default_factory=dict)  # rates at each of THRESHOLDS
    threshold: float | None = None  # the model's own
    rule: str = ""  # what a threshold does, and what counts as right
    unmeasured: Sequence[str] = ()  # what these images cannot show. Default: the labels that they lack
    advice: Sequence[str] = ()  # next steps that only the family can tell from its numbers


def more_detail(shrinking: float, is_tiled: bool) -> str:
    """How to show the network more of images that it sees so many times smaller."""
    if is_tiled:
        return "Train with a smaller tiling_parameters.tile_size."
    if shrinking >= 3:  # an input large enough would cost nine times as much, and more memory than tiles do
        return "Train with tiling: params --tiling_parameters.enable_tiling true."
    return "Train with a larger --input-size."


class _Scores(Protocol):
    def evaluator(self) -> Evaluator[Any]: ...


AnyPipeline = TypeVar("AnyPipeline", bound=_Scores)


class Reviewer(Generic[AnyPipeline]):
    """Serves any task, from its metrics alone: an image that does not get full marks is a mistake."""

    def __init__(self, pipeline: AnyPipeline) -> None:
        self.pipeline = pipeline

    def findings(self, truth: Sequence[Item], found: Sequence[Prediction]) -> Findings:
        return Findings()

    def mistakes(self, item: Item, found: Prediction) -> list[Mistake]:
        try:
            name, value = next(iter(self.pipeline.evaluator().score([item], [found]).items()))
        except InputError:  # such as an image without objects
            return []
        return [Mistake(f"low {name}", 1 - float(value), score=float(value))] if value < 1 else []

    def drawable(self, found: Prediction) -> Prediction | None:
        """The whole prediction, if it can be had back without running the model again."""
        return None
