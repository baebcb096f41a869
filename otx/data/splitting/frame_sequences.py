"""Finding the images that are frames of one video."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import cv2
import numpy as np

from otx.data.cache import reduce_for_zoom
from otx.runtime.items import Array, Item
from otx.runtime.machine import map_ahead, usable_cpus
from otx.runtime.media.images import file_of
from otx.runtime.media.video import Clip

_ROBOFLOW = re.compile(r"(.+?)(_[A-Za-z]{3,4})?\.rf\.[0-9A-Za-z]+")
_NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")
_BEFORE_A_FRAME_NUMBER = re.compile(
    r"(frame|[._](mp4|m4v|mov|avi|mkv|webm)|(video|vid|clip)[-_ ]?\d+[-_ ]f?)[-_ .]*$", re.IGNORECASE
)
_THUMBNAIL = (16, 16)
_LEAST_CORRELATION = 0.8
_MOST_DISTANCE = 0.4  # of the usual distance between two images of a class


def path_of(item: Item) -> PurePath:
    file = file_of(item.source)
    return PurePath(file.path if file else item.name)


def roboflow_photo(item: Item) -> str | None:
    """Roboflow names each augmented copy of a photo `<photo>_jpg.rf.<hash>.jpg`."""
    match = _ROBOFLOW.fullmatch(path_of(item).stem)
    return match[1] if match else None


def frame_sequences(items: Sequence[Item], strata: Sequence[int]) -> Iterator[tuple[str, list[int]]]:
    """A name for each video, and the positions of its frames in their order.

    Numbered files are a video if their names say so, as `frame_0012.jpg` does. Other numbered files, such as
    `IMG_0012.jpg`, are one for as long as each looks like the one before.
    """
    unnamed = []
    for (folder, prefix, _), positions in _find_numbered_series(items).items():
        if _BEFORE_A_FRAME_NUMBER.search(prefix):
            yield f"{folder.name}/{prefix}", positions
        elif len(positions) > 1:
            unnamed.append(positions)

    compared = [position for positions in unnamed for position in positions]
    made = map_ahead(_make_thumbnail, (items[position] for position in compared), usable_cpus())
    thumbnails = dict(zip(compared, made, strict=True))
    usual = _usual_distances(thumbnails, strata)
    for positions in unnamed:
        runs = [positions[:1]]
        for position in positions[1:]:
            if _look_alike(thumbnails[runs[-1][-1]], thumbnails[position], usual[strata[position]]):
                runs[-1].append(position)
            else:
                runs.append([position])
        yield from ((items[run[0]].digest.hex(), run) for run in runs if len(run) > 1)


def _find_numbered_series(items: Sequence[Item]) -> dict[tuple[PurePath, str, str], list[int]]:
    """The images of one folder whose names differ only in their last number, in its order."""
    series = defaultdict(list)
    for position, item in enumerate(items):
        path = path_of(item)
        match = _NUMBERED.fullmatch(roboflow_photo(item) or path.stem)
        if match and not isinstance(item.source, Clip):
            series[path.parent, match[1], match[3]].append((int(match[2]), position))
    return {name: [position for _, position in sorted(members)] for name, members in series.items()}


def _make_thumbnail(item: Item) -> Array:
    pixels = reduce_for_zoom(item.source, 4 * max(_THUMBNAIL) / min(item.height, item.width)).read()
    return np.nan_to_num(cv2.resize(pixels, _THUMBNAIL, interpolation=cv2.INTER_AREA))


def _usual_distances(thumbnails: dict[int, Array], strata: Sequence[int]) -> dict[int, float]:
    """For each stratum, the median distance between images that lie far apart in the list.

    Under a fixed camera all images look alike, and neighbours are then no closer than any others.
    """
    by_stratum = defaultdict(list)
    for position, thumbnail in thumbnails.items():
        by_stratum[strata[position]].append(thumbnail)
    return {
        stratum: float(np.median([_distance(own[at], own[at - len(own) // 2]) for at in range(len(own))]))
        for stratum, own in by_stratum.items()
    }


def _distance(first: Array, second: Array) -> float:
    return float(np.linalg.norm(first.astype(float) - second))


def _look_alike(first: Array, second: Array, usual_distance: float) -> bool:
    if _distance(first, second) >= _MOST_DISTANCE * usual_distance:
        return False
    first, second = (pixels - pixels.mean(axis=(0, 1)) for pixels in (first, second))
    return bool((first * second).sum() > _LEAST_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second))
