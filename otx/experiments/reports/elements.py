"""What a page is made of. Each element bounds its own size, so that a page does too."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

MOST_ROWS, MOST_LINES = 1000, 8
_MOST_POINTS, _MOST_DOTS, _MOST_CONFUSED = 1000, 40, 24


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    marked: int | None = None  # a row that stands out

    @classmethod
    def of_metrics(cls, corner: str, rows: Mapping[Any, Mapping[str, Any]]) -> "Table":
        """A row for each set of metrics, without those of single labels."""
        names = list(dict.fromkeys(name for metrics in rows.values() for name in overall(metrics)))
        return cls([corner, *names], [[key, *map(metrics.get, names)] for key, metrics in rows.items()])


class Axis:
    """Round ticks that span some values."""

    def __init__(self, name: str, values: Iterable[float], whole: bool = False) -> None:
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        rough = ((high - low) or abs(high) or 1) / 5
        step = next(size for factor in (1, 2, 5, 10) if (size := factor * 10 ** math.floor(math.log10(rough))) >= rough)
        step = max(step, 1) if whole else step
        first = math.floor(low / step + 1e-9)
        self.ticks = [number * step for number in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)]
        self.name = name

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


class Chart:
    """Named lines, each of x and y values. With `rates`, both axes run from 0 to 1."""

    def __init__(
        self,
        axes: tuple[str, str],
        lines: Mapping[str, tuple[ArrayLike, ArrayLike]],
        *,
        rates: bool = False,
        joined: bool = True,
        marker: tuple[str, float] | None = None,
        note: str = "",
    ) -> None:
        points = {name: np.array(line, float).T for name, line in list(lines.items())[:MOST_LINES]}
        points = {name: rows[np.isfinite(rows).all(1)] for name, rows in points.items()}
        self.lines = {name: rows[:: math.ceil(len(rows) / _MOST_POINTS)] for name, rows in points.items() if len(rows)}
        xs, ys = ([0, 1], [0, 1]) if rates else np.concatenate([np.zeros((0, 2)), *points.values()]).T
        self.x, self.y = Axis(axes[0], xs, whole=not rates), Axis(axes[1], ys)
        self.dotted = not joined or all(len(rows) <= (1 if rates else _MOST_DOTS) for rows in points.values())
        self.joined, self.marker, self.note = joined, marker, note

    def __bool__(self) -> bool:
        return bool(self.lines)


class Matrix:
    """A confusion matrix. Of many labels it shows those that are confused most."""

    def __init__(self, cells: Counter[tuple[str, str]], order: Sequence[str], unit: str) -> None:
        self.totals, wrong = Counter[str](), Counter[str]()
        for (true, given), count in cells.items():
            self.totals[true] += count
            wrong.update(dict.fromkeys((true, given), count * (true != given)))
        shown = {name for name, _ in wrong.most_common(_MOST_CONFUSED)}
        self.names = [name for name in dict.fromkeys([*order, *wrong]) if name in shown]
        self.cells, self.unit, self.left_out = cells, unit, len(wrong) - len(shown)


@dataclass(frozen=True)
class Comparison:
    """An image's truth and prediction as JPEG, each with the boxes that are wrong in it."""

    name: str
    size: tuple[int, int]
    sides: Mapping[str, tuple[bytes, Sequence[Sequence[float]]]]
    remarks: Sequence[str]


@dataclass(frozen=True)
class Section:
    title: str
    elements: Sequence[Table | Chart | Matrix | Comparison | str] = ()
    links: Sequence[str] = field(default_factory=list)  # to files beside the page


def overall(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if "/" not in name}


def by_label(metrics: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Metrics such as AP/cat, by their kind and then by label."""
    kinds: dict[str, dict[str, float]] = {}
    for name, value in metrics.items():
        kind, slash, label = name.partition("/")
        if slash:
            kinds.setdefault(kind, {})[label] = value
    return kinds
