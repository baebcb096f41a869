"""The colour of a label."""

import os
from dataclasses import dataclass
from typing import Self


@dataclass(unsafe_hash=True)
class Color:
    """Red, green, blue and alpha, each from 0 to 255."""

    red: int
    green: int
    blue: int
    alpha: int = 255

    @classmethod
    def from_hex_str(cls, string: str) -> Self:
        """Read `#rrggbb` or `#rrggbbaa`."""
        channels = bytes.fromhex(string.removeprefix("#"))
        if len(channels) not in (3, 4):
            raise ValueError(f"'{string}' is not a colour: write #rrggbb or #rrggbbaa.")
        return cls(*channels)

    @classmethod
    def random(cls) -> Self:
        """An opaque colour, drawn without advancing the host's random generator."""
        return cls(*os.urandom(3))

    @property
    def rgb_tuple(self) -> tuple[int, int, int]:
        return self.red, self.green, self.blue

    @property
    def bgr_tuple(self) -> tuple[int, int, int]:
        return self.blue, self.green, self.red

    @property
    def hex_str(self) -> str:
        return f"#{self.red:02x}{self.green:02x}{self.blue:02x}{self.alpha:02x}"
