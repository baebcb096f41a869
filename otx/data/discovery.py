"""From the roots that a user gives to a format and its subsets, without reading them."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from otx.api.errors import InputError, nearest_hint
from otx.data.files import IMAGE_FOLDERS, files_in, folders_in, has_images, subset_named
from otx.data.formats import FORMATS, coco
from otx.data.records import TASK_KINDS, Format, Kind, Part

logger = logging.getLogger(__name__)

Roots = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_INNER_FOLDERS = {name.lower() for name in IMAGE_FOLDERS} | {"annotations", "labels", "labeltxt", "masks"}
_INNER_FOLDERS |= {"imagesets", "gtfine", "leftimg8bit"}
_DEEPEST = 3


@dataclass(frozen=True)
class Dataset:
    root: Path
    format: Format
    parts: list[Part]
    unread: list[Path] = field(default_factory=list)  # folders of images beside the subsets, or in another format

    def subset(self, name: str | None) -> list[Part]:
        return [part for part in self.parts if part.subset == name]

    @property
    def subsets(self) -> set[str | None]:
        return {part.subset for part in self.parts}


def paths_of(roots: Roots | None) -> list[Path]:
    """Absolute paths that exist. Text is split at commas unless it is a path as it stands."""
    paths: list[Path] = []
    for entry in [roots] if isinstance(roots, str | os.PathLike) else roots or ():
        text = os.fspath(entry)
        whole = os.path.exists(text)  # noqa: PTH110 - Path.exists raises on a long list of roots
        for piece in filter(None, [text] if whole else map(str.strip, text.split(","))):
            path = Path(os.path.abspath(Path(piece).expanduser()))  # noqa: PTH100 - a link keeps its own name
            if not os.path.exists(path):  # noqa: PTH110
                hint = nearest_hint(path.name, [folder.name for folder in folders_in(path.parent)])
                raise InputError(f"The data path {piece} does not exist. {hint}".strip())
            paths.append(path)
    return list(dict.fromkeys(paths))


def locate_all(roots: Roots, kind: Kind | None, with_test: bool, ann_files: Roots | None = None) -> list[Dataset]:
    try:
        folders, files = paths_of(roots), paths_of(ann_files)
        if not folders:
            raise InputError("No data root was given. Give the folder of a dataset.")
        if not files:
            return [_locate(folder, kind, with_test) for folder in folders]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if len(folders) not in (1, len(files)):
        raise InputError(f"{len(files)} annotation files do not fit {len(folders)} data roots. Give one for each root.")
    pairs = zip(folders * len(files), files, strict=False)
    return [Dataset(folder, coco.FORMAT, [replace(coco.part(folder, file), subset=None)]) for folder, file in pairs]


def _locate(root: Path, kind: Kind | None, with_test: bool) -> Dataset:
    if not root.is_dir():
        raise InputError(f"The data root {root} is a file. Give the dataset's folder, such as {root.parent}.")
    found = _above(root, kind, with_test) or _at_or_below(root, kind, with_test, _DEEPEST)
    if len(found) == 1:
        if found[0].root != root:
            logger.info("Found the dataset at %s.", found[0].root)
        return found[0]
    if found:
        listed = ", ".join(f"{dataset.root} ({dataset.format.name})" for dataset in found[:10])
        raise InputError(f"{root} holds {len(found)} datasets. Give one, or several separated by commas: {listed}.")
    if kind and (others := _at_or_below(root, None, with_test, _DEEPEST)):
        other = others[0]
        tasks = ", ".join(task.name for task, needed in TASK_KINDS.items() if needed in other.format.kinds - {kind})
        raise InputError(
            f"{other.root} is a dataset in the {other.format.name} format, which lacks the annotations for this task. "
            f"It suits {tasks}. Choose another task or other data."
        )
    raise InputError(f"No labelled dataset was found in {root}. {_advice(root)}")


def _advice(root: Path) -> str:
    if images := files_in(root):
        return (
            f"It holds {len(images)} images without annotations. If they are one class, try {root.parent}; "
            "if they show only good parts, add --task ANOMALY_CLASSIFICATION; "
            "to adapt a backbone to them, add --train-type Selfsupervised."
        )
    names = sorted(path.name + "/" * path.is_dir() for path in root.iterdir())
    held = ", ".join(names[:8]) + ", ..." * (len(names) > 8) if names else "nothing"
    formats = ", ".join(dict.fromkeys(known.name for known in FORMATS))
    return f"It holds {held}. Give a folder with one subfolder of images for each class, or in a format of: {formats}."


def _at_or_below(folder: Path, kind: Kind | None, with_test: bool, depth: int) -> list[Dataset]:
    here = _at(folder, kind, with_test)
    if not depth or (here and _is_certain(here)):
        return [here] if here else []
    inner = [sub for sub in folders_in(folder) if with_test or subset_named(sub.name) != "test"]
    if here is None:
        return [dataset for sub in inner for dataset in _at_or_below(sub, kind, with_test, depth - 1)]
    if kind and any(map(files_in, inner)):
        return [here]
    below = [dataset for sub in inner if (dataset := _at(sub, None, with_test))]
    wrapped = sum(map(has_images, inner)) == 1 and not files_in(folder)
    if not wrapped:
        below = list(filter(_is_certain, below))
    elif below and not _is_certain(below[0]):
        below = _at_or_below(below[0].root, kind, with_test, depth - 1)
    return [dataset for dataset in below if kind is None or kind in dataset.format.kinds] if below else [here]


def _is_certain(dataset: Dataset) -> bool:
    """Almost any tree passes for class folders, so without subsets they give way to a dataset further down."""
    return dataset.format.name != "imagenet" or dataset.subsets != {None}


def _above(root: Path, kind: Kind | None, with_test: bool) -> list[Dataset]:
    """The dataset of which the root is an inner folder, such as images/val, narrowed to that subset."""
    if not _is_inner(root) or _at(root, kind, with_test):
        return []
    folder, subset = root, None
    while _is_inner(folder):
        subset = subset or subset_named(folder.name)
        folder = folder.parent
        dataset = _at(folder, kind, with_test or subset == "test")
        if dataset and dataset.format.name != "imagenet":
            parts = [replace(part, subset=None) for part in dataset.subset(subset)] if subset else dataset.parts
            return [replace(dataset, parts=parts, unread=[])] if parts else []
    return []


def _is_inner(folder: Path) -> bool:
    return bool(subset_named(folder.name)) or folder.name.lower() in _INNER_FOLDERS


def _at(folder: Path, kind: Kind | None, with_test: bool) -> Dataset | None:
    """The dataset whose root this is: in one piece, or with a folder of the same format for each subset."""
    inner = [sub for sub in folders_in(folder) if with_test or subset_named(sub.name) != "test"]
    divided = [sub for sub in inner if subset_named(sub.name) or sub.name == "default"]
    for candidate in FORMATS:
        if kind is not None and kind not in candidate.kinds:
            continue
        found = {sub: candidate.find(sub, kind) for sub in divided}
        if parts := [replace(part, subset=subset_named(sub.name)) for sub in divided for part in found[sub]]:
            unread = [sub for sub in inner if not found.get(sub) and sub.name != "ground_truth" and has_images(sub)]
            return Dataset(folder, candidate, parts, unread)
        if parts := candidate.find(folder, kind):
            return Dataset(folder, candidate, parts)
    return None
