"""Object masks as compressed COCO RLE, which keeps holes and separate parts in little memory."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike
from pycocotools import mask as coco

from otx.runtime.items import Array, Rle


def encode(mask: Array) -> Rle:
    """The nonzero pixels of an H x W array."""
    return _as_text(coco.encode(np.asfortranarray(mask != 0).view(np.uint8)))


def encode_window(mask: Array, left: int, top: int, height: int, width: int) -> Rle:
    """A mask that lies at (left, top) in an image of height x width, without making the whole image."""
    x, y = max(left, 0), max(top, 0)
    inside = mask[y - top : max(height - top, 0), x - left : max(width - left, 0)] != 0
    columns, rows = np.nonzero(np.diff(inside.T, axis=1, prepend=False, append=False))
    edges, repeats = np.unique((columns + x) * height + rows + y, return_counts=True)
    edges = edges[(repeats == 1) & (edges < height * width)]  # a run that goes on in the next column has no edge
    return from_runs(np.diff(edges, prepend=0, append=height * width).tolist(), height, width)


def from_grid(grid: Array, level: float, step: Array, origin: Array, box: Sequence[int], size: Sequence[int]) -> Rle:
    """Where a coarse grid exceeds a level, computed only within a box of an image of this height and width.

    The grid's corner lies at `origin`, and one pixel of the image spans `step` of its cells, each along x and y.
    """
    x1, y1, x2, y2 = box
    if x2 <= x1 or y2 <= y1:
        return empty(*size)
    to_grid = np.column_stack([np.diag(step), (np.array([x1, y1]) + 0.5 - origin) * step - 0.5])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    values = cv2.warpAffine(grid, to_grid, (x2 - x1, y2 - y1), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return encode_window(values > level, x1, y1, *size)


def empty(height: int, width: int) -> Rle:
    return from_runs([height * width], height, width)


def from_runs(lengths: Sequence[int], height: int, width: int) -> Rle:
    """From uncompressed RLE: the lengths of alternating runs down the columns, background first."""
    return _as_text(coco.frPyObjects({"size": [height, width], "counts": lengths}, height, width))


def from_polygons(polygons: Sequence[ArrayLike], height: int, width: int) -> Rle:
    """The union of polygons, each N x 2 or flat, drawn as COCO draws them."""
    outlines = [np.asarray(polygon, np.float64).ravel().tolist() for polygon in polygons]
    outlines = [outline for outline in outlines if len(outline) >= 6]
    if not outlines:
        return empty(height, width)
    return union(coco.frPyObjects(outlines, height, width))


def union(masks: Sequence[Rle]) -> Rle:
    return _as_text(coco.merge(masks))


def decode(mask: Rle) -> Array:
    """H x W booleans."""
    lengths = runs(mask)
    return np.ascontiguousarray(np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(mask["size"][::-1]).T)


def decode_window(mask: Rle, x1: int, y1: int, x2: int, y2: int) -> Array:
    """`decode(mask)[y1:y2, x1:x2]`, at a cost that follows the window's size. Outside the image is False."""
    height, width = mask["size"]
    edges = np.cumsum(runs(mask))
    columns = np.arange(x1, x2)
    top, bottom = min(max(y1, 0), height), min(max(y2, 0), height)
    window = np.zeros((y2 - y1, x2 - x1), bool)
    if bottom <= top or x2 <= 0 or x1 >= width:
        return window
    # Move each edge to its place among the window's own pixels, column by column.
    edge_columns, edge_rows = np.divmod(edges, height)
    tall = bottom - top
    moved = ((edge_columns - x1) * tall + edge_rows.clip(top, bottom) - top).clip(0, len(columns) * tall)
    values = np.repeat(np.arange(len(moved) + 1) % 2 == 1, np.diff(moved, prepend=0, append=len(columns) * tall))
    values[moved[-1] :] = False
    window[top - y1 : bottom - y1] = values.reshape(len(columns), tall).T
    return window


def crop(mask: Rle) -> tuple[Array, int, int]:
    """The booleans within the mask's box, with that box's left and top."""
    x1, y1, x2, y2 = box(mask).astype(int).tolist()
    return decode_window(mask, x1, y1, x2, y2), x1, y1


def runs(mask: Rle) -> Array:
    """The run lengths that the text of a mask stands for."""
    text = mask["counts"]
    codes = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("the counts are not compressed COCO RLE")
    # Five bits a character, lowest first; bit 32 continues a number, and bit 16 of its last character is the sign.
    ends = np.flatnonzero(codes & 32 == 0)
    starts = np.append(0, ends[:-1] + 1)
    digits = ends - starts + 1
    lengths = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - np.repeat(starts, digits)), starts)
    lengths -= (codes[ends] >> 4 & 1) << 5 * digits
    # From the fourth on, a number is the difference from the run two places back.
    lengths[1::2] = np.cumsum(lengths[1::2])
    lengths[2::2] = np.cumsum(lengths[2::2])
    return lengths


def area(mask: Rle) -> int:
    return int(coco.area(mask))


def shared_area(first: Rle, second: Rle) -> int:
    return area(coco.merge([first, second], intersect=True))


def innermost_point(mask: Rle) -> Array:
    """x and y of the pixel that lies furthest from the mask's edge."""
    x1, y1, x2, y2 = box(mask).astype(int).tolist()
    depth = cv2.distanceTransform(decode_window(mask, x1 - 1, y1 - 1, x2 + 1, y2 + 1).view(np.uint8), cv2.DIST_L2, 3)
    row, column = np.unravel_index(depth.argmax(), depth.shape)
    return np.array([x1 + column, y1 + row]) - 0.5


def box(mask: Rle) -> Array:
    """x1, y1, x2, y2 around the mask's pixels; zeros for an empty mask."""
    x, y, width, height = coco.toBbox(mask)
    return np.array([x, y, x + width, y + height], np.float32)


def outlines(mask: Rle) -> list[Array]:
    """The outer border of each part as N x 2 pixel positions, largest part first. Holes are left out."""
    window, left, top = crop(mask)
    if not window.size:
        return []
    found, _ = cv2.findContours(window.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))
    return [contour[:, 0] for contour in sorted(found, key=cv2.contourArea, reverse=True)]


def _as_text(mask: Rle) -> Rle:
    return {"size": [int(side) for side in mask["size"]], "counts": mask["counts"].decode()}
