"""What a page is made of. Each element bounds its own size, so that a page does too."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

MOST_ROWS, MOST_LINES = 1000, 8
_MOST_POINTS, _MOST_DOTS, _MOST_CONFUSED = 1000, 40, 24
_PHONE_LETTERS = 56  # that fit across a table on a phone

Side = tuple[bytes, Sequence[Sequence[float]]]  # a JPEG, and the boxes that are wrong in it


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    marked: int | None = None  # a row that stands out

    @property
    def phone_columns(self) -> int:
        """How many numbers fit side by side under each row's name on a phone. 0 for a table that holds text."""
        cells = [cell for row in self.rows[:MOST_ROWS] for cell in row[1:] if cell is not None]
        if not cells or not all(isinstance(cell, Real) for cell in cells):
            return 0
        words = re.findall(r"\S+", " ".join(self.header[1:]))
        words += [f"{cell:,.3f}" if isinstance(cell, float) else f"{cell:,}" for cell in cells]
        fitting = max(1, _PHONE_LETTERS // (1 + max(map(len, words))))
        columns = len(self.header) - 1
        return math.ceil(columns / math.ceil(columns / fitting))

    @cached_property
    def has_prose(self) -> bool:
        """Whether its texts are too long to stand side by side on a phone."""
        texts = ("".join(cell for cell in row if isinstance(cell, str)) for row in self.rows[:MOST_ROWS])
        return any(len(text) > _PHONE_LETTERS // 2 for text in texts)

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
    """Pictures of one image, such as its truth and a prediction."""

    name: str
    size: tuple[int, int]
    sides: Mapping[str, Side]
    remarks: Sequence[str]


@dataclass(frozen=True)
class ColourKey:
    """A name for each RGB colour, or for a scale, names that are spread along it."""

    title: str
    names: Sequence[str]
    colours: Sequence[Sequence[int]]
    is_scale: bool = False


@dataclass(frozen=True)
class Steps:
    steps: Sequence[str]


@dataclass(frozen=True)
class Section:
    title: str
    elements: Sequence[Table | Chart | Matrix | Comparison | ColourKey | Steps | str] = ()
    links: Sequence[str] = ()  # to files beside the page


def overall(metrics: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if "/" not in name}


def by_label(metrics: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Metrics such as AP/cat, by their kind and then by label."""
    kinds: dict[str, dict[str, float]] = {}
    for name, value in metrics.items():
        kind, slash, label = name.partition("/")
        if slash:
            kinds.setdefault(kind, {})[label] = value
    return kinds


def pair_scores(old: Mapping[str, float], new: Mapping[str, float]) -> list[list[Any]]:
    """A row for each metric that both have: its name, both values, and the change."""
    return [[name, old[name], new[name], new[name] - old[name]] for name in old if name in new]


def pair_costs(old: Mapping[str, float], new: Mapping[str, float]) -> list[tuple[str, float, float]]:
    units = ("Size, MB", "size_bytes", 1e6), ("Latency, ms", "latency_ms", 1)
    return [(name, old[key] / unit, new[key] / unit) for name, key, unit in units]
