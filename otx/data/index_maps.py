"""Per-pixel truth: what the values of mask files mean, and the lazy maps that items carry."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from otx.api.utils.image_files import read_mask
from otx.data.records import UNNAMED_CLASS, Legend
from otx.runtime.geometry import masks
from otx.runtime.inputs import JPEG_SUFFIXES
from otx.runtime.items import IGNORED, Annotations, Array, Item, Rle
from otx.runtime.kinds import BOXES

logger = logging.getLogger(__name__)

BACKGROUND_NAME, IGNORED_NAME = "background", "ignored"
_BACKGROUND_NAMES = {"background", "_background_", "__background__", "bg", "unlabeled", "unlabelled"}
_WHITE = 0xFFFFFF


def role_of(name: str) -> str:
    """The name itself for a class, or one spelling for background and for ignored pixels."""
    lower = name.lower()
    if lower in ("ignored", "ignore", "__ignore__", "void"):
        return IGNORED_NAME
    return BACKGROUND_NAME if lower in _BACKGROUND_NAMES else name


def class_names(names: Iterable[str]) -> list[str]:
    return [name for name in dict.fromkeys(map(role_of, names)) if name not in (BACKGROUND_NAME, IGNORED_NAME)]


def pack_colours(colours: ArrayLike) -> Array:
    """0xRRGGBB for colours on the last axis."""
    colours = np.asarray(colours)
    return colours[..., 0].astype(np.int32) << 16 | colours[..., 1].astype(np.int32) << 8 | colours[..., 2]


def read_mask_values(path: Path) -> Array:
    values, _ = _read(path)
    return pack_colours(values) if values.ndim == 3 else values


def _read(path: Path) -> tuple[Array, Array | None]:
    """As `read_mask`, but a JPEG that was black and white before saving is black and white again."""
    values, palette = read_mask(path)
    if path.suffix.lower() not in JPEG_SUFFIXES:
        return values, palette
    darkest = brightest = values
    if values.ndim == 3:
        red, green, blue = cv2.split(values)
        darkest, brightest = cv2.min(cv2.min(red, green), blue), cv2.max(cv2.max(red, green), blue)
    # Compression scatters other levels along the edges. A third class would fill an area with them.
    between = ((brightest > 20) & (darkest < 235)).view(np.uint8)
    has_third_class = between.mean() > 0.25 or cv2.erode(between, np.ones((5, 5), np.uint8), borderValue=(0,)).any()
    if brightest.max() < 128 or has_third_class:
        return values, palette
    return np.where(darkest // 2 + brightest // 2 >= 127, np.uint8(255), np.uint8(0)), None


@dataclass(frozen=True, slots=True)
class MaskFile:
    path: Path
    meanings: Mapping[int, int]  # stored value to index

    def __call__(self) -> Array:
        values = read_mask_values(self.path)
        known = np.array(sorted(self.meanings))
        indices = np.array([self.meanings[value] for value in known], np.int16)
        if values.dtype == np.uint8:
            table = np.full(256, IGNORED, np.int16)
            table[known] = indices
            return table[values]
        return indices[np.searchsorted(known, values).clip(max=len(known) - 1)]


@dataclass(frozen=True, slots=True)
class JoinedMasks:
    files: Sequence[MaskFile]

    def __call__(self) -> Array:
        return reduce(np.maximum, (file() for file in self.files))


@dataclass(frozen=True, slots=True)
class PaintedMap:
    """Objects painted in order, later ones over earlier ones."""

    regions: Sequence[Rle]
    indices: Sequence[int]
    size: tuple[int, int]

    def __call__(self) -> Array:
        index_map = np.zeros(self.size, np.int16)
        for region, index in zip(self.regions, self.indices, strict=True):
            x1, y1, x2, y2 = masks.box(region).astype(int).tolist()
            index_map[y1:y2, x1:x2][masks.decode_window(region, x1, y1, x2, y2)] = index
        return index_map


def with_painted_map(item: Item, regions: Sequence[Rle], indices: Sequence[int]) -> Item:
    index_map = PaintedMap(regions, indices, (item.height, item.width))
    return replace(item, truth=classes_present(indices), index_map=index_map)


def classes_present(indices: Iterable[int]) -> Annotations:
    """The classes of an index map as whole-image labels, for counting and splitting without reading it."""
    return Annotations(np.array(sorted({index - 1 for index in indices if index > 0}), np.int64))


def find_regions(index_map: Array) -> Iterator[tuple[int, Array, int, int]]:
    """Each connected region of a class, as its label, its window, and the window's left and top."""
    for index in np.unique(index_map[index_map > 0]).tolist():
        selected = np.ascontiguousarray(index_map == index)
        _, numbers, stats, _ = cv2.connectedComponentsWithStats(selected.view(np.uint8))
        for number, (left, top, width, height, _) in enumerate(stats[1:].tolist(), 1):
            yield index - 1, numbers[top : top + height, left : left + width] == number, left, top


def extract_objects(index_map: Array) -> Annotations:
    """One object for each connected region of a class."""
    found = [(each[0], masks.encode_window(*each[1:], *index_map.shape)) for each in find_regions(index_map)]
    labels, regions = np.array([label for label, _ in found], np.int64), [mask for _, mask in found]
    return Annotations(labels, boxes=BOXES.to_column(list(map(masks.box, regions))), masks=regions)


class Value(NamedTuple):
    """A value in a mask file, with its two possible readings."""

    stored: int
    number: int | None
    colour: int | None
    solid: bool  # fills 2 x 2 pixels somewhere, as the values of a soft edge do not


class Scan(NamedTuple):
    size: tuple[int, int]
    values: list[Value]
    lossy: bool


def scan_mask(path: Path, declared: bool) -> Scan:
    stored, palette = _read(path)
    coloured = stored.ndim == 3
    stored = pack_colours(stored) if coloured else stored
    present = _list_values(stored)
    solid = set(present)
    if not declared:
        corner = stored[1:, 1:]
        is_solid = (corner == stored[:-1, 1:]) & (corner == stored[1:, :-1]) & (corner == stored[:-1, :-1])
        solid = set(_list_values(corner[is_solid]))

    def readings(value: int) -> tuple[int | None, int | None]:
        if coloured:
            return value & 255 if value == (value & 255) * 0x010101 else None, value
        return value, int(pack_colours(palette[value])) if palette is not None and value < len(palette) else None

    values = [Value(value, *readings(value), value in solid) for value in present]
    is_lossy = path.suffix.lower() in JPEG_SUFFIXES and not {*present} <= {0, 255}
    return Scan((stored.shape[0], stored.shape[1]), values, is_lossy)


def _list_values(values: Array) -> list[int]:
    flat = values.ravel()
    return np.unique(flat[np.append(True, flat[1:] != flat[:-1])] if flat.size else flat).tolist()


class MaskReading:
    """Decides what mask values mean. It looks at all masks together, since one file cannot show what 255 is."""

    def __init__(self, scans: Sequence[Scan], model_labels: Sequence[str] | None) -> None:
        values = {value for scan in scans for value in scan.values}
        pairs = {(value.number, value.colour) for value in values if value.colour is not None}
        # Palettes that number one colour differently from file to file leave only the colours to go by.
        numbered = len({number for number, _ in pairs}) == len({colour for _, colour in pairs}) == len(pairs)
        by_number = all(value.number is not None for value in values) and numbered
        self.numbers = {value.number for value in values}
        self.guessed = self._guess(values, by_number, any(scan.lossy for scan in scans), model_labels)
        self.logged: set[str] = set()

    def names(self, scan: Scan, legend: Legend | None) -> dict[int, str | None]:
        """The class of each stored value; None for an undeclared one."""
        legend = legend or self.guessed
        colours = [_grey_or_colour(value) for value in scan.values]
        by_colour = [legend.colours.get(colour) for colour in colours]
        by_number = [self._name_number(value.number, legend) for value in scan.values]
        for position, colour in enumerate(colours):
            if by_colour[position] is None and colour in (0, _WHITE) and legend.colours:
                numbered = Legend(dict(enumerate(legend.colours.values(), 1)))
                by_colour[position] = self._name_number(colour & 255, numbered)
        readings = [by_number, by_colour] if scan.values[0].colour is None else [by_colour, by_number]
        if not any(colour in legend.colours for colour in colours) and legend.indices:
            readings = [by_number]
        best = min(readings, key=lambda names: names.count(None))
        return {value.stored: name and role_of(name) for value, name in zip(scan.values, best, strict=True)}

    def _name_number(self, number: int | None, legend: Legend) -> str | None:
        if number is None:
            return None
        if 0 < legend.instances_per_class <= number:
            number //= legend.instances_per_class
        if number in legend.indices:
            return legend.indices[number]
        if number != 255:
            return None if number else BACKGROUND_NAME
        classes = class_names(legend.indices.values())
        name = classes[0] if len(classes) == 1 and self.numbers <= {0, 255} else IGNORED_NAME
        if name not in self.logged:
            self.logged.add(name)
            logger.info("The mask value 255 is read as '%s'.", name)
        return name

    @staticmethod
    def _guess(values: set[Value], by_number: bool, lossy: bool, model_labels: Sequence[str] | None) -> Legend:
        """Names for masks that declare none. Values that look like soft edges get no name."""
        keyed = [(value.number or 0 if by_number else _grey_or_colour(value), value.solid) for value in values]
        keys = {key for key, _ in keyed} - {0, 255 if by_number else -1}
        if lossy:
            keys = set()
        elif not (by_number and len(keys) == max(keys, default=0) < 200):
            keys &= {key for key, solid in keyed if solid}
        names = {key: f"class_{key}" if by_number else f"colour_{key:06x}" for key in sorted(keys)}
        if len(names) <= 1 and (model_labels is None or len(model_labels) == 1):
            single = model_labels[0] if model_labels else UNNAMED_CLASS
            names = dict.fromkeys(names or [255 if by_number else _WHITE], single)
        return Legend(indices=names) if by_number else Legend(colours=names)


def _grey_or_colour(value: Value) -> int:
    if value.colour is not None:
        return value.colour
    return int(value.stored) * 0x010101 if 0 <= value.stored < 256 else -1


def describe_values(scan: Scan, stored: Sequence[int]) -> str:
    chosen = set(stored)
    texts = [
        f"#{value.colour:06x}" if value.number is None else str(value.number)
        for value in scan.values
        if value.stored in chosen
    ]
    return ", ".join(texts[:12]) + (f" and {len(texts) - 12} more" if len(texts) > 12 else "")
