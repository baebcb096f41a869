"""Finding a dataset's files, whatever their letter case or Unicode form."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from operator import eq
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data.checks.problems import Findings
from otx.data.records import Contents, Part, Sample
from otx.runtime.inputs import IMAGE_SUFFIXES, fold_name, is_litter, walk_files

SUBSETS = ("train", "val", "test")
IMAGE_FOLDERS = ("images", "JPEGImages", "image", "imgs", "img", "img_dir")
OTHER_SUBSETS = re.compile(r"dev(el(opment)?)?|eval(uation)?|h[oe]ld[-_ ]?out", re.IGNORECASE)

Pair = tuple[Path, Path | None]  # an image with its annotation file or mask

_SUBSET_WORDS = {"training": "train", "trainval": "train", "valid": "val", "validation": "val", "testing": "test"}
_SUBSET_WORDS |= {subset: subset for subset in SUBSETS} | {f"{subset}set": subset for subset in SUBSETS}
_FILLER_WORDS = {"set", "data", "dataset", "split", "images", "image", "imgs", "img", "obj", "seg", "public"}


def subset_in(name: str) -> str | None:
    """The subset that a file name such as instances_val2017 or trainLabels mentions."""
    words = reversed(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])(?<![Tt]rain(?=Val))", " ", name).lower()))
    return next((_SUBSET_WORDS[word] for word in words if word in _SUBSET_WORDS), None)


@lru_cache(maxsize=1024)
def subset_named(name: str) -> str | None:
    """The subset that a folder name stands for: Train, valid and test2017 do, "test tube" does not."""
    words = [word for word in re.findall(r"[^\W\d_]+", name.lower()) if word not in _FILLER_WORDS]
    return _SUBSET_WORDS.get(words[0]) if len(words) == 1 else None


def subset_of(file: Path, root: Path) -> str | None:
    """The subset that a folder on the way from the root to the file stands for."""
    return next(filter(None, map(subset_named, file.parts[len(root.parts) : -1])), None)


def inner_subsets(classes: Sequence[Path]) -> list[str]:
    """The subsets of a tree that has cat/train and cat/test in place of train/cat and test/cat."""
    named = [{subset_named(sub.name) for sub in folders_in(top) if has_images(sub)} - {None} for top in classes]
    is_divided = all(named) or any(own - {"train"} for own in named)  # vehicles/train may be a kind of vehicle
    return [subset for subset in SUBSETS if is_divided and subset in {"train"}.union(*named)]


def inner_subset_of(file: Path, top: Path) -> str | None:
    is_held_out = any(map(OTHER_SUBSETS.fullmatch, file.parts[len(top.parts) : -1]))
    return subset_of(file, top) or (None if is_held_out else "train")


def outside_test(files: Iterable[Path], root: Path) -> list[Path]:
    """The files that finding a dataset may open: those of a test subset only if there are no others."""
    listed = list(files)
    folders = {file.parent for file in listed}
    tested = {folder for folder in folders if subset_in(str(folder.relative_to(root))) == "test"}
    return [file for file in listed if file.parent not in tested] or listed


def _list_entries(folder: Path | None, keep: Callable[[os.DirEntry[str]], bool]) -> list[Path]:
    if folder is None or not folder.is_dir():
        return []
    with os.scandir(folder) as scan:
        return [folder / name for name in sorted(e.name for e in scan if keep(e) and not is_litter(e.name))]


def folders_in(folder: Path | None) -> list[Path]:
    return _list_entries(folder, lambda entry: entry.is_dir())


def files_in(folder: Path | None, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    endings = tuple(suffixes)
    return _list_entries(folder, lambda entry: entry.name.lower().endswith(endings) and not entry.is_dir())


def files_under(folder: Path | None, suffixes: Collection[str] = IMAGE_SUFFIXES) -> Iterator[Path]:
    return walk_files(folder, endings=tuple(suffixes)) if folder and folder.is_dir() else iter(())


def has_images(folder: Path) -> bool:
    return any(files_under(folder))


def find_child(folder: Path | None, *names: str) -> Path | None:
    """The first of the names that is in the folder, in any letter case."""
    wanted = [name.lower() for name in names]
    found = _list_entries(folder, lambda entry: entry.name.lower() in wanted)
    return min(found, key=lambda path: wanted.index(path.name.lower()), default=None)


def find_subfolder(folder: Path | None, *names: str) -> Path | None:
    found = {path.name.lower(): path for path in folders_in(folder)}
    return next((found[name.lower()] for name in names if name.lower() in found), None)


def subset_pairs(images: Path, annotations: Path) -> list[tuple[str | None, Path, Path | None]]:
    """(subset, images, annotations) for two trees that may each be divided into subset folders."""
    divided = [folder for folder in folders_in(images) if subset_named(folder.name)]
    if not divided:
        return [(None, images, annotations)]
    by_subset = {subset_named(folder.name): folder for folder in folders_in(annotations)}
    return [
        (subset, folder, find_subfolder(annotations, folder.name) or (by_subset.get(subset) if subset else None))
        for folder in folders_in(images)
        for subset in [subset_named(folder.name)]
    ]


def pair_parts(
    images: Path, annotations: Path, read: Callable[..., Contents], task: TaskType | None = None
) -> list[Part]:
    """A part for each of the `subset_pairs`. `read` gets the subset's two folders before its usual arguments."""
    pairs = subset_pairs(images, annotations)
    return [Part(own or source, subset, partial(read, source, own), task) for subset, source, own in pairs]


def read_samples(
    pairs: Iterable[Pair], describe: Callable[[Sample, Findings], None], findings: Findings
) -> Iterator[Sample]:
    """Samples of a format with one annotation file for each image, which `describe` reads from `Sample.origin`."""
    for image, file in pairs:
        sample = Sample(image, file or image)
        if file:
            with findings.parsing(file):
                describe(sample, findings)
        yield sample


class ImageFinder:
    """Finds the images that an annotation file names, even by paths from another computer. Stays inside `root`."""

    def __init__(self, root: Path, subset: str | None, findings: Findings, *first: Path | None) -> None:
        self.root, self.subset, self.findings = root, subset, findings
        tops = [top for top in (find_subfolder(root, *IMAGE_FOLDERS, "data"), root) if top]
        self.own = [f for top in tops for f in folders_in(top) if subset and subset_named(f.name) == subset]
        self.folders = [*filter(None, first), *self.own, *tops]
        self.found: dict[str, list[str]] = {}  # each image, with the path that first named it

    def find(self, name: str, origin: Path) -> Path | None:
        """The image, or None after recording an error."""
        parts = [part for part in re.split(r"[\\/]", name.strip()) if part not in ("", ".", "..")]
        direct = (folder.joinpath(*parts) for folder in self.folders if ":" not in name)
        exact = next(filter(os.path.isfile, direct), None)
        matches = [exact] if exact else self._nearest(parts) if parts else []
        if len(matches) == 1:
            first = self.found.setdefault(str(matches[0]), parts)
            if first == parts or all(map(eq, _path_key(first), _path_key(parts))):
                return matches[0]
            message = f"'{name}' and '{'/'.join(first)}' fit only one image. Add the other, or write both alike."
            self.findings.error(origin, "ambiguous image", message)
        elif matches:
            choices = " or ".join(map(self.findings.name, matches[:3]))
            self.findings.error(origin, "ambiguous image", f"'{name}' could be {choices}. Give its relative path.")
        else:
            self.findings.lack_image(origin, name)
        return None

    def _nearest(self, parts: list[str]) -> list[Path]:
        """The images whose paths end most like the given one."""
        key = _path_key(parts)
        depth = next((depth for depth in range(len(key), 0, -1) if key[:depth] in self._by_ending), 0)
        matches = self._by_ending.get(key[:depth], [])
        if len(matches) > 1:
            matches = [path for path in matches if fold_name(path.name) == fold_name(parts[-1])] or matches
            matches = [path for path in matches if any(map(path.is_relative_to, self.own))] or matches
        if len(matches) == 1 and depth < min(len(key), len(matches[0].parts) - len(self.root.parts)):
            meant = matches[0].parents[depth] / parts[-depth - 1]
            return [] if has_images(meant) else matches  # dog/1.jpg does not stand in for a missing cat/1.jpg
        return matches

    @cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[Path]]:
        index = defaultdict(list)
        for path in files_under(self.root):
            folders, key = path.parts[len(self.root.parts) : -1], _path_key(path.parts[len(self.root.parts) - 1 :])
            # Another subset's a.jpg, or the mask a.png, must not stand in for a missing image.
            foreign = self.subset and any(subset_named(name) not in (None, self.subset) for name in folders)
            if not foreign and not re.search("mask|segmentation|annotation|scribble", "/".join(folders[:1]).lower()):
                for depth in range(1, len(key) + 1):
                    index[key[:depth]].append(path)
        return dict(index)


def _path_key(parts: Sequence[str]) -> tuple[str, ...]:
    """An image's stem, and then its folders from the innermost."""
    name, *folders = map(fold_name, reversed(parts))
    stem, _, suffix = name.rpartition(".")
    return stem if f".{suffix}" in IMAGE_SUFFIXES else name, *folders
