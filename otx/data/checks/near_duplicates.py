"""Near-duplicates: one picture that was saved again, resized or brightened.

Parts on a production line look alike too. But there each has many neighbours that are about as near, while a copy's
twin is far nearer than any other image. That is Lowe's ratio test, and the pixels then confirm each pair that passes.
"""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from otx.api.utils.image_files import for_display
from otx.data.checks.problems import Problem
from otx.runtime.items import Array, Item
from otx.runtime.machine import map_ahead, usable_cpus
from otx.runtime.media.images import reduce_source
from otx.runtime.media.video import Clip

NEAR_DUPLICATE = "near-duplicate"
SIDE = 224  # of a thumbnail
FLAT = 0.5  # grey levels of deviation, below which an image shows nothing
_NEIGHBOURS, _RATIO = 8, 1 / 3
_COMPARED_SIDE, _LARGEST_DIFFERENCE = 56, 0.4  # at any one place, in standard deviations of the image
_KD_TREES = 1  # FLANN's number for that algorithm


def read_thumbnail(item: Item) -> Array:
    """SIDE x SIDE x 3 bytes. A reduction that left a remainder would shift the picture."""
    fitting = (n for n in (8, 4, 2) if all(side % n == 0 and side >= n * SIDE for side in (item.width, item.height)))
    pixels = for_display(reduce_source(item.source, next(fitting, 1)).read())
    return cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_AREA if len(pixels) > SIDE else cv2.INTER_LINEAR)


def describe_layout(thumbnail: Array, side: int = 8) -> Array:
    """Its colours on a coarse grid, without its brightness and contrast."""
    grid = cv2.resize(thumbnail.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA).ravel()
    return (grid - grid.mean()) / max(float(grid.std()), FLAT)


def look_the_same(first: Array, second: Array, side: int = _COMPARED_SIDE) -> bool:
    """In grey, since JPEG keeps little of the colours."""
    own, other = (describe_layout(cv2.cvtColor(each, cv2.COLOR_RGB2GRAY), side) for each in (first, second))
    return abs(first.mean() - second.mean()) < 64 and np.abs(own - other).max() < _LARGEST_DIFFERENCE


def find_twins(items: Sequence[Item], layouts: Sequence[Array]) -> dict[int, int]:
    """For the position of each near-duplicate, that of the item that it repeats: a larger, or else an earlier one."""
    if len(items) < 2:
        return {}
    # The trees draw from OpenCV's generator, which a new thread has afresh.
    ((neighbours, squares),) = map_ahead(_find_neighbours, [np.stack(layouts)], 1)
    limits = _RATIO**2 * squares[:, -1:] if len(items) > _NEIGHBOURS else _RATIO**2 * len(layouts[0])
    rows, columns = np.nonzero(squares <= limits)
    pairs = zip(rows.tolist(), neighbours[rows, columns].tolist(), strict=True)
    twins: dict[int, int] = {}
    ranks = [(-item.width * item.height, at) for at, item in enumerate(items)]
    for earlier, later in sorted({tuple(sorted(pair, key=ranks.__getitem__)) for pair in pairs if pair[0] != pair[1]}):
        own, other = items[later], items[earlier]
        side = max(1, min(own.width, own.height, other.width, other.height) // 5)  # resizing blurs anything finer
        if later not in twins and look_the_same(read_thumbnail(own), read_thumbnail(other), min(side, _COMPARED_SIDE)):
            twins[later] = earlier
    return twins


def report_near_duplicates(subsets: dict[str, list[Item]]) -> Iterator[Problem]:
    """Within and across subsets. The same file in two subsets is reported when the data is read."""
    listed = [(name, item) for name, own in subsets.items() for item in own if not isinstance(item.source, Clip)]
    items = [item for _, item in listed]
    layouts = list(map_ahead(lambda item: describe_layout(read_thumbnail(item)), items, usable_cpus()))
    for later, earlier in find_twins(items, layouts).items():
        (subset, item), (home, twin) = listed[later], listed[earlier]
        if subset == home:
            yield Problem("warning", item.name, f"It repeats {twin.name}.", NEAR_DUPLICATE)
        elif item.digest != twin.digest:
            message = f"This {subset} image repeats {twin.name} of {home}, so scores will look too good. Remove one."
            yield Problem("warning", item.name, message, f"{NEAR_DUPLICATE} across splits")


def _find_neighbours(layouts: Array) -> tuple[Array, Array]:
    """For each row, the nearest rows with itself among them, and their squared distances."""
    index = cv2.flann.Index(layouts, {"algorithm": _KD_TREES, "trees": 4})
    return index.knnSearch(layouts, min(len(layouts), _NEIGHBOURS + 1), params={"checks": 64})
