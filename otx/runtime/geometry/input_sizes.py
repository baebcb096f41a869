"""Choosing the size of a network's input."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from otx.api.errors import InputError
from otx.api.parameters import Dataclass

if TYPE_CHECKING:
    from otx.runtime.items import Item

AUTOMATIC = ("Default", "Auto")
SMALLEST_SIDE, LARGEST_SIDE = 28, 4096
LARGEST_ASPECT = 8.0


class _Model(Protocol):
    @property
    def backbone(self) -> str: ...
    @property
    def input_scale(self) -> int: ...
    @property
    def intensity_range(self) -> str: ...


class _Learning(Protocol):
    @property
    def input_size(self) -> str: ...


class InputSettings(Dataclass, Protocol):
    """What the runtime reads of a family's parameters."""

    @property
    def model(self) -> _Model: ...
    @property
    def learning_parameters(self) -> _Learning: ...


def parse_input_size(text: str) -> str:
    """The usual spelling of Default, Auto, SIDE or HEIGHTxWIDTH."""
    if text.strip().capitalize() in AUTOMATIC:
        return text.strip().capitalize()
    match = re.fullmatch(r"\s*(\d+)\s*(?:[xX,]\s*(\d+)\s*)?", text)
    if match is None:
        raise ValueError(f"'{text}' is not Default, Auto or HEIGHTxWIDTH, such as 256x256")
    sides = int(match[1]), int(match[2] or match[1])
    if not all(SMALLEST_SIDE <= side <= LARGEST_SIDE for side in sides):
        raise ValueError(f"each side must be from {SMALLEST_SIDE} to {LARGEST_SIDE} pixels, not {text}")
    return f"{sides[0]}x{sides[1]}"


def size_step(backbone: str) -> int:
    """What a backbone's input sides should be a multiple of."""
    patch = re.search(r"patch(\d+)", backbone)
    return max(int(patch[1]), 14) if patch and int(patch[1]) > 8 else 14 if "dinov2" in backbone else 32


def choose_input_size(settings: InputSettings, items: Sequence["Item"], scale: float | None = None) -> tuple[int, int]:
    """The size that the user set, else one with the data's median shape and the area of a square of side `scale`."""
    step = size_step(settings.model.backbone)
    stated = settings.learning_parameters.input_size
    if stated not in AUTOMATIC:
        height, width = (int(side) for side in stated.split("x"))
        if step < 32:  # a transformer sees whole patches only
            return max(step, round(height / step) * step), max(step, round(width / step) * step)
        return height, width
    if not items:
        raise InputError("There are no training images to choose an input size from.")
    aspect = statistics.median(item.width / item.height for item in items)
    stretch = math.sqrt(min(max(aspect, 1 / LARGEST_ASPECT), LARGEST_ASPECT))
    side = scale or settings.model.input_scale
    return max(2, round(side / stretch / step)) * step, max(2, round(side * stretch / step)) * step
