"""Which image files are masks, by their content and their pairing, and whose masks they are."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from otx.api.utils.image_files import UnreadableImage
from otx.data.files import subset_in
from otx.data.index_maps import read_mask_values
from otx.runtime.inputs import fold_name

_WORDS = "masks?|seg|segmentation|labels?|gt|ground[ _-]?truth|anno?|annotations?"
_ENDING = re.compile(rf"[ _.-](?:{_WORDS})(?:[ _-]?\d{{1,3}})?$")
_BEGINNING = re.compile(rf"^(?:{_WORDS})[ _-]")
_NAMED = re.compile(rf"(?<![a-z])(?:{_WORDS})(?![a-z])")
_SAMPLED = 6  # files of a group
_ROUGHEST = 0.25  # the share of a mask's pixels that may differ from their neighbours
_ROUGHER = 2.5  # how many times a photo's share exceeds its mask's


class Texture(NamedTuple):
    size: tuple[int, int]
    roughness: float  # the share of pixels that differ from the next one to the right or below
    is_flat: bool  # made of a few even areas, as a mask is
    is_plain: bool  # flat, and grey or indexed on black
    is_blank: bool
    has_many_values: bool = False


@dataclass
class Pairing:
    masks: dict[Path, list[Path]] = field(default_factory=dict)  # by image
    orphans: list[Path] = field(default_factory=list)
    ambiguous: dict[Path, list[Path]] = field(default_factory=dict)  # the images that a mask fits equally well


def measure_texture(file: Path) -> Texture | None:
    """None for a file that cannot be read."""
    try:
        status = file.stat()
        return _measure_texture(file, status.st_size, status.st_mtime_ns)
    except (OSError, UnreadableImage):
        return None


@lru_cache(maxsize=4096)
def _measure_texture(file: Path, *_version: int) -> Texture:
    values = read_mask_values(file)
    size = values.shape[0], values.shape[1]
    step = max(1, size[0] // 256)
    rows, below = values[:-1:step], values[1::step]
    edges = (rows[:, :-1] != rows[:, 1:]) | (rows[:, :-1] != below[:, :-1])
    roughness = float(edges.mean()) if edges.size else 1.0
    if roughness > _ROUGHEST:
        return Texture(size, roughness, False, False, False, len(np.unique(rows[:, ::step])) > 16)
    levels, counts = np.unique(rows, return_counts=True)
    is_flat = bool(np.sort(counts)[-64:].sum() >= 0.97 * rows.size)
    is_grey = levels.max() < 256 or bool((levels.astype(np.int64) % 0x010101 == 0).all())
    return Texture(size, roughness, is_flat, is_flat and is_grey and levels[0] == 0, not values.any())


def sample_files(files: Sequence[Path]) -> Sequence[Path]:
    return files[:: -(-len(files) // _SAMPLED) or 1]


def are_flat(files: Sequence[Path]) -> bool:
    """Whether a sample of the files could be masks. Most folders of photos are told by their first."""
    textures = filter(None, map(measure_texture, sample_files(files)))
    first = next(textures, None)
    return first is not None and first.is_flat and all(each.is_flat for each in textures)


def are_photos(files: Sequence[Path]) -> bool:
    """Whether a sample of the files can be read and has too many values for masks."""
    return all(each and not each.is_flat and each.has_many_values for each in map(measure_texture, sample_files(files)))


def are_plain(files: Sequence[Path]) -> bool:
    return all(each and each.is_plain for each in map(measure_texture, sample_files(files)))


def is_named_as_mask(name: str) -> bool:
    return _NAMED.search(name.lower()) is not None


def group_alike(files: Iterable[Path]) -> list[list[Path]]:
    """Files that share their folder, their type and any ending that they add to another file's name."""
    stems = {file: fold_name(file.stem) for file in files}
    known, groups = set(stems.values()), defaultdict(list)
    for file, stem in stems.items():
        added = re.fullmatch(r"(.+)[ _.-](\d*[a-z][a-z\d]*)(?:_\d+)?", stem)
        ending = added[2] if added and added[1] in known else ""
        groups[file.parent, file.suffix.lower(), "mask" if _strip_mask_words(stem) != stem else ending].append(file)
    return list(groups.values())


def pick_masks(files: Sequence[Path], root: Path) -> set[Path]:
    """The files that are masks: flat pictures, in groups that pair with the other images."""
    groups = group_alike(files)
    flat = [group for group in groups if are_flat(group)]
    if len(flat) == len(groups):  # drawings, whose masks only a name can tell
        flat = [group for group in flat if _is_named(group, root)]
    candidates = [file for group in flat for file in group]
    if not candidates:
        return set()
    pairing = pair_masks(sorted(set(files) - set(candidates)), candidates, root)
    partners = {mask: image for image, masks in pairing.masks.items() for mask in masks}
    partners |= {mask: images[0] for mask, images in pairing.ambiguous.items()}
    found = [group for group in flat if _fit_their_images(group, partners, root)]
    homes = {group[0].parent for group in found if _is_named(group, root)}
    textures = (measure_texture(file) for group in found for file in sample_files(group))
    if not homes and not any(each.roughness for each in textures if each):  # a class of blank pictures
        return set()
    return {file for group in flat if group in found or group[0].parent in homes for file in group}


def _is_named(group: Sequence[Path], root: Path) -> bool:
    return is_named_as_mask(str(group[0].relative_to(root)))


def _fit_their_images(group: Sequence[Path], partners: dict[Path, Path], root: Path) -> bool:
    paired = [file for file in group if file in partners]
    named = _is_named(group, root)
    if not paired or (not named and 2 * len(paired) < len(group)):
        return False
    verdicts = []
    for file in sample_files(paired):
        if (mask := measure_texture(file)) and (image := measure_texture(partners[file])):
            is_smoother = not image.is_flat and image.roughness > _ROUGHER * mask.roughness
            if named:
                verdicts.append(is_smoother or (mask.is_plain and not image.is_plain))
            else:
                verdicts.append(is_smoother and sorted(mask.size) == sorted(image.size))
    return 2 * sum(verdicts) > len(verdicts)


def pair_masks(images: Sequence[Path], masks: Sequence[Path], root: Path, others: Collection[Path] = ()) -> Pairing:
    """Give each mask to the image that its path fits best.

    Args:
        images: The images that may have masks.
        masks: Each is named after its image, perhaps with an ending, or lies in a folder that is.
        root: The folder that holds both.
        others: Further images. A mask that lies in a folder named like theirs goes to none of `images`.
    """
    words = {folder: _name_folders(folder, root) for folder in {file.parent for file in (*images, *masks, *others)}}
    of_images = set().union(*(words[file.parent] for file in (*images, *others)))
    of_masks = set().union(*(words[file.parent] for file in masks))
    telling = of_images & of_masks  # folder names that both sides use must agree

    def fit(image: Path, mask: Path) -> tuple[int, bool, bool]:
        shared = words[image.parent] & words[mask.parent]
        return len(shared), image.parent == mask.parent, image.stem == mask.stem

    pairing, fits = Pairing(), {}
    for mask, named in _find_namesakes(images, masks, root, of_images).items():
        fitting = [image for image in named if words[image.parent] & telling == words[mask.parent] & telling]
        best = max((fit(image, mask) for image in fitting), default=None)
        chosen = [image for image in fitting if fit(image, mask) == best]
        if len(chosen) == 1:
            pairing.masks.setdefault(chosen[0], []).append(mask)
            fits[mask] = fit(chosen[0], mask)[0]
        elif chosen:
            pairing.ambiguous[mask] = chosen
        else:
            pairing.orphans.append(mask)
    for image, own in pairing.masks.items():
        most = max(fits[mask] for mask in own)
        pairing.orphans += [mask for mask in own if fits[mask] < most]
        pairing.masks[image] = [mask for mask in own if fits[mask] == most]
    return pairing


def _name_folders(folder: Path, root: Path) -> set[str]:
    """The folder names on a path. Those that mention a subset, such as train_masks, stand for it."""
    names = [fold_name(name) for name in folder.relative_to(root).parts]
    return {subset_in(name.removesuffix("annot")) or _strip_mask_words(name) for name in names}


def _strip_mask_words(name: str) -> str:
    return _BEGINNING.sub("", _ENDING.sub("", name))


def _find_namesakes(
    images: Sequence[Path], masks: Sequence[Path], root: Path, image_folders: Collection[str]
) -> dict[Path, list[Path]]:
    """For each mask, the images that it could be named after."""
    by_name = defaultdict(list)
    for image in images:
        by_name[fold_name(image.stem)].append(image)
        by_name[fold_name(image.name)].append(image)
    found = {}
    for mask in masks:
        stem = fold_name(mask.stem)
        folders = [fold_name(name) for name in reversed(mask.parent.relative_to(root).parts)]
        # In ground_truth/000/001.png, 000 is the image and 001 only counts its masks.
        by_folder = [name for name in folders[:1] if name not in image_folders]
        names = [*by_folder, stem, _strip_mask_words(stem), *folders[1:2]]
        found[mask] = next((by_name[name] for name in names if name in by_name), [])
    if any(found.values()):
        return found
    # Each side has an affix of its own, as 21_training.tif and 21_manual1.gif do.
    for keys in (_strip_affixes(masks, beginning=False), _strip_affixes(masks)):
        if any(key in by_name for key in keys.values()):
            return {mask: by_name.get(key, []) for mask, key in keys.items()}
    by_core = defaultdict(list)
    for image, core in _strip_affixes(images).items():
        by_core[core].append(image)
    return {mask: by_core.get(core, []) if core else [] for mask, core in _strip_affixes(masks).items()}


def _strip_affixes(files: Sequence[Path], beginning: bool = True) -> dict[Path, str]:
    """Each stem without the start and the end that its whole folder shares. A number is never cut."""
    by_folder, cores = defaultdict(list), dict[Path, str]()
    for file in files:
        by_folder[file.parent].append(file)
    for group in by_folder.values():
        stems = [fold_name(file.stem) for file in group]
        end = os.path.commonprefix([stem[::-1] for stem in stems])[::-1]  # noqa: RUF071
        if len(set(stems)) == 1:
            end = "".join(re.findall(r"[ _.-][^ _.-]*[a-z][^ _.-]*$", end))
        end = "".join(re.findall(r"[ _.-]?\d*[^\W\d_].*", end.lstrip("0123456789"))[:1])
        stems = [stem.removesuffix(end) for stem in stems]
        start = os.path.commonprefix(stems).rstrip("0123456789") if beginning else ""  # noqa: RUF071
        cores |= {file: stem.removeprefix(start) for file, stem in zip(group, stems, strict=True)}
    return cores
