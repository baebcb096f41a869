"""Groups of images that must stay on one side of a split, since a model that learned one would know the others."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePath

import cv2
import numpy as np

from otx.api.errors import InputError
from otx.data.cache import reduce_for_zoom
from otx.data.checks.problems import MALFORMED, cause_of
from otx.data.documents import read_table
from otx.runtime.items import Array, Item
from otx.runtime.machine import map_ahead, usable_cpus
from otx.runtime.media.images import file_of
from otx.runtime.media.video import Clip

NO_LABEL = -1
LARGEST_SHARE = 0.6  # of a class's images, the most that one held-out group may take
_MOST_COPIES = 50  # Roboflow makes no more of one photo, so a commoner name is one such as "image"
_STRETCHES = 10
# Of the names that a group has, the kind that comes first is least likely to change as images are added.
_STATED, _VIDEO, _PHOTO, _CONTENT = range(4)

Link = tuple[tuple[int, str], Sequence[int]]  # a kind of name with the name, and the positions that share it
_TABLE_SUFFIXES = (".csv", ".tsv")
Groups = list[list[int]]  # positions of items
_ROBOFLOW = re.compile(r"(.+?)(_[A-Za-z]{3,4})?\.rf\.[0-9A-Za-z]+")
_NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")
_BEFORE_A_FRAME_NUMBER = re.compile(
    r"(frame|[._](mp4|m4v|mov|avi|mkv|webm)|(video|vid|clip)[-_ ]?\d+[-_ ]f?)[-_ .]*$", re.IGNORECASE
)
_THUMBNAIL = (16, 16)
_LEAST_CORRELATION = 0.8
_MOST_DISTANCE = 0.4  # of the usual distance between two images of a class


@dataclass(frozen=True)
class Group:
    positions: list[int]
    draw: float  # from 0 to 1, by the seed and the group's name alone; the lowest validate


def rarest_labels(labels: Sequence[Collection[int]]) -> list[int]:
    """The stratum of each example: of its labels, the one that the fewest examples have."""
    counts = Counter(label for present in labels for label in present)
    return [min(present, key=lambda label: (counts[label], label), default=NO_LABEL) for present in labels]


def group_images(items: Sequence[Item], seed: int, group_by: str | None = None) -> list[Group]:
    """Identical files, Roboflow's copies of a photo, the frames or clips of a video, and the groups of `group_by`.

    A video that is most of its class would leave nothing to train or to validate on. It is cut into stretches, of
    which the last validate.
    """
    labels = [set(item.truth.labels.tolist()) or {NO_LABEL} for item in items]
    strata = rarest_labels(labels)
    images_with = Counter(label for present in labels for label in present)
    links = list(_find_links(items, group_by))
    videos = [((_VIDEO, name), frames) for name, frames in _find_frame_sequences(items, strata)]
    time_of = {position: time for time, position in enumerate(at for _, frames in videos for at in frames)}
    copies_from = {members[0]: members for _, members in find_connected(len(items), links)}

    groups = []
    for name, members in find_connected(len(items), [*links, *videos]):
        own = Counter(label for position in members for label in labels[position])
        is_most = all(count > LARGEST_SHARE * images_with[label] for label, count in own.items())
        in_order = sorted(members, key=lambda position: time_of.get(position, 0))
        parts = [copies_from[position] for position in in_order if position in copies_from]
        if len(parts) > 1 and (is_most or len(members) > LARGEST_SHARE * len(items)):
            groups += _cut_into_stretches(parts)
        else:
            groups.append(Group(members, _draw(seed, name)))
    return groups


def _find_links(items: Sequence[Item], group_by: str | None) -> Iterator[Link]:
    sharing: dict[tuple[int, str], list[int]] = defaultdict(list)
    first_clips: dict[object, Item] = {}
    for position, item in enumerate(items):
        sharing[_CONTENT, item.digest.hex()].append(position)
        if isinstance(item.source, Clip):
            video_source = item.source.video_source
            digest = video_source.digest or first_clips.setdefault(video_source, item).digest  # a host's video has none
            sharing[_VIDEO, digest.hex()].append(position)
        elif photo := _roboflow_photo(item):
            sharing[_PHOTO, photo].append(position)
    for position, name in enumerate(group_names(items, group_by) if group_by else ()):
        sharing[_STATED, name].append(position)
    return ((name, members) for name, members in sharing.items() if name[0] != _PHOTO or len(members) <= _MOST_COPIES)


def find_connected(count: int, links: Iterable[Link]) -> list[tuple[str, list[int]]]:
    """The smallest sets of positions that part no link, each with the first of its links' names."""
    leader, links = list(range(count)), sorted(links)

    def find(position: int) -> int:
        while leader[position] != position:
            leader[position] = leader[leader[position]]
            position = leader[position]
        return position

    for _, (first, *others) in links:
        for position in others:
            leader[find(position)] = find(first)
    names = {find(linked[0]): name for (_, name), linked in reversed(links)}
    members = defaultdict(list)
    for position in range(count):
        members[find(position)].append(position)
    return [(names[root], positions) for root, positions in members.items()]


def _cut_into_stretches(parts: Sequence[list[int]]) -> list[Group]:
    count = min(_STRETCHES, len(parts))
    stretches = [Group([], 1 - (number + 0.5) / count) for number in range(count)]
    for place, part in enumerate(parts):
        stretches[place * count // len(parts)].positions.extend(part)
    return stretches


def _draw(seed: int, name: str) -> float:
    digest = hashlib.sha256(f"{seed} {name}".encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:8]) / 2**64


def is_group_table(group_by: str) -> bool:
    r"""Whether it names a file. A regular expression may end in the same letters, as `\.csv` does."""
    return group_by.lower().endswith(_TABLE_SUFFIXES) and not group_by[:-4].endswith("\\")


def group_names(items: Sequence[Item], group_by: str) -> list[str]:
    """Each item's group: from a table, or what a regular expression or its first group finds in the item's path."""
    if is_group_table(group_by):
        table = _read_groups(Path(group_by))
        names = [next(filter(None, map(table.get, _endings(item.name))), "") for item in items]
    else:
        try:
            matches = [re.search(group_by, item.name) for item in items]
        except re.error as error:
            message = f"group_by '{group_by}' is neither a .csv file nor a regular expression: {error}."
            raise InputError(message) from error
        names = [match[min(1, match.re.groups)] if match else "" for match in matches]
    if lost := [item.name for item, name in zip(items, names, strict=True) if not name]:
        raise InputError(f"group_by '{group_by}' gives no group for {len(lost)} images, such as {', '.join(lost[:3])}.")
    return names


def _endings(path: str) -> Iterable[str]:
    """The path, then the path without its first folder, and so on down to the file name."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").casefold().split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _read_groups(file: Path) -> dict[str, str]:
    """The group for each ending of each image's path. An ending that two groups share is left out."""
    try:
        header, rows = read_table(file, "group")
        columns = {name.casefold(): position for position, name in reversed(list(enumerate(header)))}
        image, group = columns["image"], columns["group"]
    except MALFORMED as error:
        advice = "Give a CSV file in UTF-8 with the columns image and group."
        raise InputError(f"Cannot read {file}: {cause_of(error)}. {advice}") from error
    stated: dict[str, str] = {}
    implied = defaultdict(set)
    for number, row in rows:
        if len(row) <= max(image, group) or not (row[image] and row[group]):
            raise InputError(f"{file}: line {number} needs both an image and a group.")
        whole, *shorter = _endings(row[image])
        name = unicodedata.normalize("NFKC", row[group]).casefold()
        if stated.setdefault(whole, name) != name:
            raise InputError(f"{file}: line {number} puts {row[image]} in a second group. Keep one of the two.")
        for ending in shorter:
            implied[ending].add(name)
    return {ending: min(names) for ending, names in implied.items() if len(names) == 1} | stated


def make_stratified_folds(items: Sequence[Item], groups: Groups, count: int, seed: int) -> list[Groups]:
    """Each group goes to the fold that has least of its strata; rare strata and large groups choose first."""
    strata = rarest_labels([set(item.truth.labels.tolist()) for item in items])
    totals, held = Counter(strata), [Counter[int]() for _ in range(count)]
    shuffled = [groups[number] for number in np.random.default_rng(seed).permutation(len(groups))]
    folds: list[Groups] = [[] for _ in range(count)]
    for group in sorted(shuffled, key=lambda group: (-len(group), min(totals[strata[at]] for at in group))):
        own = Counter(strata[position] for position in group)
        crowding = [(sum(fold[name] * own[name] / totals[name] for name in own), fold.total()) for fold in held]
        chosen = crowding.index(min(crowding))
        held[chosen] += own
        folds[chosen].append(group)
    return folds


def path_of(item: Item) -> PurePath:
    file = file_of(item.source)
    return PurePath(file.path if file else item.name)


def _roboflow_photo(item: Item) -> str | None:
    """Roboflow names each augmented copy of a photo `<photo>_jpg.rf.<hash>.jpg`."""
    match = _ROBOFLOW.fullmatch(path_of(item).stem)
    return match[1] if match else None


def _find_frame_sequences(items: Sequence[Item], strata: Sequence[int]) -> Iterator[tuple[str, list[int]]]:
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
        for previous, position in pairwise(positions):
            if not _look_alike(thumbnails[previous], thumbnails[position], usual[strata[position]]):
                runs.append([])
            runs[-1].append(position)
        yield from ((items[run[0]].digest.hex(), run) for run in runs if len(run) > 1)


def _find_numbered_series(items: Sequence[Item]) -> dict[tuple[PurePath, str, str], list[int]]:
    """The images of one folder whose names differ only in their last number, in its order."""
    series = defaultdict(list)
    for position, item in enumerate(items):
        path = path_of(item)
        match = _NUMBERED.fullmatch(_roboflow_photo(item) or path.stem)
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
