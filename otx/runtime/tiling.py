"""The grid of overlapping tiles that covers a large image."""

import math

import numpy as np

from otx.runtime.items import Array


def tile_windows(height: int, width: int, size: int, overlap: float) -> Array:
    """N x 4 integers (x1, y1, x2, y2), row by row.

    Tiles are spread evenly and never leave the image, so all have one shape, and neighbours share at least the
    fraction `overlap` of a side. Along a side shorter than `size` there is one tile, as long as that side.
    """
    return _crossed(_spans(height, size, overlap), _spans(width, size, overlap))


def tile_cores(height: int, width: int, size: int, overlap: float) -> Array:
    """For each of `tile_windows`, the part that is nearer to its centre than to any other. They partition the image."""

    def cores(spans: Array) -> Array:
        seams = (spans[:-1, 1] + spans[1:, 0]) // 2
        return np.column_stack([np.append(0, seams), np.append(seams, spans[-1, 1])])

    return _crossed(cores(_spans(height, size, overlap)), cores(_spans(width, size, overlap)))


def _spans(length: int, size: int, overlap: float) -> Array:
    size = min(size, length)
    step = max(1, math.floor(size * (1 - overlap)))
    gaps = math.ceil((length - size) / step)
    starts = np.arange(gaps + 1) * (length - size) // max(gaps, 1)
    return np.column_stack([starts, starts + size])


def _crossed(rows: Array, columns: Array) -> Array:
    return np.array([(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns], np.int64)
