"""Amounts of memory, as people write them."""

import re
from fractions import Fraction

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(ib?|b)?|b)?", re.IGNORECASE | re.ASCII)


def parse_size(text: str | int) -> int:
    """Bytes. 7KiB and 2G are powers of two, 3MB is a power of ten."""
    match = _SIZE.fullmatch(str(text).strip().lower())
    if match is None:
        raise ValueError(f"'{text}' is not a size. Write bytes, or a number with a unit such as 7KiB, 3MB or 2G.")
    number, prefix, unit = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Fraction(number) * (1000 if unit == "b" else 1024) ** power)
