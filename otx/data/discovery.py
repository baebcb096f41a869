"""From the roots that a user gives to a format and its subsets."""

import logging
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError, nearest_hint
from otx.data.archives import is_archive, mark_used, unpack
from otx.data.checks import accounting
from otx.data.checks.problems import Findings
from otx.data.files import IMAGE_FOLDERS, files_in, folders_in, has_images, subset_named
from otx.data.formats import FORMATS, bridge, class_folders, coco, mask_folders
from otx.data.records import CLIP_KINDS, TASK_KINDS, Dataset, Kind, Part, Sample
from otx.runtime.inputs import IMAGE_SUFFIXES, VIDEO_SUFFIXES, walk_files

logger = logging.getLogger(__name__)

Roots = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_INNER_FOLDERS = {name.lower() for name in IMAGE_FOLDERS} | {"annotations", "labels", "labeltxt", "masks"}
_INNER_FOLDERS |= {"imagesets", "gtfine", "leftimg8bit"}
_PEEKED_BYTES = 1 << 20  # a larger file is not parsed twice
_DEEPEST = 3


class NoAnnotations(InputError):
    """A folder of images or videos that nothing labels."""


def resolve_paths(roots: Roots | None) -> list[Path]:
    """Absolute paths that exist. Text is split at commas unless it is a path as it stands."""
    paths: list[Path] = []
    for entry in [roots] if isinstance(roots, str | os.PathLike) else roots or ():
        text = os.fspath(entry)
        whole = os.path.exists(text)  # noqa: PTH110 - Path.exists raises on a long list of roots
        for piece in filter(None, [text] if whole else map(str.strip, text.split(","))):
            path = Path(os.path.abspath(Path(piece).expanduser()))  # noqa: PTH100 - a link keeps its own name
            if not os.path.exists(path):  # noqa: PTH110
                if scheme := re.search(r"\b([a-z][a-z\d]+):[/\\]", piece):  # the rest may hold a password
                    raise InputError(f"A data path is a URL ({scheme[1]}://...). Download the data, and give its path.")
                hint = nearest_hint(path.name, [folder.name for folder in folders_in(path.parent)])
                raise InputError(f"The data path {piece} does not exist. {hint}".strip())
            paths.append(path)
            mark_used(path)
    return list(dict.fromkeys(paths))


def resolve_folders(roots: Roots | None, new: list[Path] | None = None) -> list[Path]:
    """The same, with each archive replaced by the folder that it is unpacked to."""
    return [unpack(path, new) if is_archive(path) else path for path in resolve_paths(roots)]


def locate_all(roots: Roots, kind: Kind | None, with_test: bool, ann_files: Roots | None = None) -> list[Dataset]:
    unpacked: list[Path] = []
    try:
        folders, files = resolve_folders(roots, unpacked), resolve_paths(ann_files)
        if not folders:
            raise InputError("No data root was given. Give the folder of a dataset.")
        if not files:
            return [_locate(folder, kind, with_test, unpacked) for folder in folders]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except InputError:
        for entry in unpacked:
            shutil.rmtree(entry, ignore_errors=True)
        raise
    if len(folders) not in (1, len(files)):
        raise InputError(f"{len(files)} annotation files do not fit {len(folders)} data roots. Give one for each root.")
    pairs = zip(folders * len(files), files, strict=False)
    return [Dataset(folder, coco.FORMAT, [replace(coco.part(folder, file), subset=None)]) for folder, file in pairs]


def _locate(root: Path, kind: Kind | None, with_test: bool, unpacked: list[Path], layers: int = 2) -> Dataset:
    """`layers` is how often archives may still be unpacked, as a download can hold further ones."""
    if not root.is_dir():
        remedy = accounting.why_unread(root) or f"Give a ZIP or TAR archive, or a folder such as {root.parent}."
        raise InputError(f"The data root {root} is a file. {remedy}")
    found = _find_above(root, kind, with_test) or _find_at_or_below(root, kind, with_test, _DEEPEST)
    if len(found) == 1:
        if found[0].root != root:
            logger.info("Found the dataset at %s.", found[0].root)
        _check_surroundings(found[0], root, kind)
        return _drop_unlabelled(replace(found[0], given=root), kind, with_test)
    if found:
        listed = ", ".join(f"{dataset.root} ({dataset.format.name})" for dataset in found[:10])
        raise InputError(f"{root} holds {len(found)} datasets. Give one, or several separated by commas: {listed}.")
    if kind and (others := _find_at_or_below(root, None, with_test, _DEEPEST)):
        other = others[0]
        tasks = ", ".join(task.name for task, needed in TASK_KINDS.items() if needed in other.format.kinds - {kind})
        raise InputError(
            f"{other.root} is a dataset in the {other.format.name} format, which lacks the annotations for this task. "
            f"It suits {tasks}. Choose another task or other data."
        )
    if layers and any(map(is_archive, root.iterdir())):
        return _locate(unpack(root, unpacked), kind, with_test, unpacked, layers - 1)
    is_bare = files_in(root, IMAGE_SUFFIXES | VIDEO_SUFFIXES) and not accounting.annotation_files(root)
    error = NoAnnotations if is_bare else InputError
    raise error(f"No labelled dataset was found in {root}. {_advise_on_layout(root)}")


def _check_surroundings(dataset: Dataset, root: Path, kind: Kind | None) -> None:
    """Refuse a dataset if the rest of the root shows that it is not what was meant."""
    if dataset.format is class_folders.FORMAT:
        if kind is None and (files := accounting.annotation_files(root)):
            cause = accounting.describe(files, root)
            raise accounting.UnexplainedFiles(f"{root} holds more than class folders. {cause}")
        accounting.check_images(root, dataset.root, {part.path for part in dataset.parts}, kind is not None)
    wrappers = [folder for folder in dataset.root.parents if folder.is_relative_to(root)]
    beside = [sub for top in wrappers for sub in folders_in(top) if not dataset.root.is_relative_to(sub)]
    if files_in(dataset.root) and (peer := next((sub for sub in beside if files_in(sub)), None)):
        raise accounting.UnexplainedFiles(
            f"{root} is neither class folders nor one dataset: {dataset.root} has annotations in the "
            f"{dataset.format.name} format, and {peer} has none. Give the first as the data root."
        )


def _drop_unlabelled(dataset: Dataset, kind: Kind | None, with_test: bool) -> Dataset:
    """A subset that is empty, or a public test set without its labels, counts as absent."""
    if dataset.format.kinds <= CLIP_KINDS.keys() or len(dataset.parts) == 1:
        return dataset
    task = next((task for task, needed in TASK_KINDS.items() if needed is kind), None)
    unopened = [] if with_test else dataset.subset("test")
    kept = [part for part in dataset.parts if part in unopened or _is_present(part, dataset.root, task)]
    absent = [part for part in dataset.parts if part not in kept]
    return replace(dataset, parts=kept, absent=absent) if kept else dataset


def _advise_on_layout(root: Path) -> str:
    for file in () if has_images(root) else islice(walk_files(root), 1000):
        if cause := accounting.why_unread(file):
            return f"It holds files such as {file.relative_to(root)}. {cause}"
    empty = [file for file in files_in(root, {".json", ".jsonl", ".labels", ".xml", ".csv"}) if not file.stat().st_size]
    if files := accounting.annotation_files(root) or empty:
        return accounting.describe(files, root)
    if images := files_in(root):
        return (
            f"It holds {len(images)} images without annotations. If they are one class, try {root.parent}; "
            "to choose some to label, run `otx select`; "
            "if they show only good parts, add --task ANOMALY_CLASSIFICATION; "
            "to adapt a backbone to them, add --train-type Selfsupervised."
        )
    names = sorted(path.name + "/" * path.is_dir() for path in root.iterdir())
    held = ", ".join(names[:8]) + ", ..." * (len(names) > 8) if names else "nothing"
    if any(subset_named(sub.name) and files_in(sub) for sub in folders_in(root)):
        return (
            f"It holds {held}, but nothing that labels their images. The nearest layouts are a folder for each class "
            "inside each subset's, a table such as train.csv, and a mask named after each image."
        )
    formats = ", ".join(dict.fromkeys(known.name for known in FORMATS if known not in bridge.FORMATS))
    return (
        f"It holds {held}. Give a folder with one subfolder of images for each class, or in a format of: {formats}, "
        "or one of Datumaro's."
    )


def _find_at_or_below(folder: Path, kind: Kind | None, with_test: bool, depth: int) -> list[Dataset]:
    here = _find_at(folder, kind, with_test)
    if not depth or (here and _is_certain(here)):
        return [here] if here else []
    inner = [sub for sub in folders_in(folder) if with_test or subset_named(sub.name) != "test"]
    if here is None:
        return [dataset for sub in inner for dataset in _find_at_or_below(sub, kind, with_test, depth - 1)]
    if kind and any(map(files_in, inner)):
        return [here]
    if here.format is mask_folders.BY_CONTENT:
        deeper = (dataset for sub in inner for dataset in _find_at_or_below(sub, None, with_test, min(depth - 1, 1)))
        # Folders such as <patient>/images with <patient>/masks are parts of this one.
        of_this = here.format.name, {None}
        below = [each for each in deeper if _is_certain(each) and (each.format.name, each.subsets) != of_this]
    else:
        below = [dataset for sub in inner if (dataset := _find_at(sub, None, with_test))]
        wrapped = sum(map(has_images, inner)) == 1 and not files_in(folder)
        if not wrapped:
            below = list(filter(_is_certain, below))
        elif below and not _is_certain(below[0]):
            below = _find_at_or_below(below[0].root, kind, with_test, depth - 1)
    fitting = [dataset for dataset in below if kind is None or kind in dataset.format.kinds]
    is_asked_for = kind is not None and all(each.subsets == {None} for each in below) and len(inner) > 1
    return fitting if below and (fitting or not is_asked_for) else [here]


def _is_certain(dataset: Dataset) -> bool:
    """Almost any tree passes for a loose format, so without subset folders it gives way to a dataset further down."""
    is_divided = dataset.subsets != {None} and any(subset_named(sub.name) for sub in folders_in(dataset.root))
    return not dataset.format.is_loose or is_divided


def _find_above(root: Path, kind: Kind | None, with_test: bool) -> list[Dataset]:
    """The dataset of which the root is an inner folder, such as images/val, narrowed to that subset."""
    if not _is_inner(root) or _find_at(root, kind, with_test):
        return []
    folder, subset = root, None
    while _is_inner(folder):
        subset = subset or subset_named(folder.name)
        folder = folder.parent
        dataset = _find_at(folder, kind, with_test or subset == "test")
        if dataset and dataset.format is not class_folders.FORMAT:
            parts = [replace(part, subset=None) for part in dataset.subset(subset)] if subset else dataset.parts
            return [replace(dataset, parts=parts)] if parts else []
    return []


def _is_inner(folder: Path) -> bool:
    return bool(subset_named(folder.name)) or folder.name.lower() in _INNER_FOLDERS


def _find_at(folder: Path, kind: Kind | None, with_test: bool) -> Dataset | None:
    """The dataset whose root this is: in one piece, or with a folder of the same format for each subset."""
    inner = [sub for sub in folders_in(folder) if with_test or subset_named(sub.name) != "test"]
    divided = [sub for sub in inner if subset_named(sub.name) or sub.name == "default"]
    for candidate in (each for each in FORMATS if kind is None or kind in each.kinds):
        parts = [_place_part(sub, part) for sub in divided for part in candidate.find(_unwrap_subset(sub), kind)]
        if parts := parts or candidate.find(folder, kind):
            return Dataset(folder, candidate, parts)
    return None


def _place_part(folder: Path, part: Part) -> Part:
    """A table in train/ may hold some of its rows out."""
    subset = subset_named(folder.name)
    return replace(part, subset=part.subset if subset in ("train", None) and part.subset in ("val", "test") else subset)


def _unwrap_subset(subset: Path) -> Path:
    """Unpacking train.zip often gives train/train."""
    inner = folders_in(subset)
    is_doubled = len(inner) == 1 and inner[0].name == subset.name and not files_in(subset)
    return inner[0] if is_doubled else subset


def _is_present(part: Part, root: Path, task: TaskType | None) -> bool:
    """Whether it is labelled or faulty. Reads up to the first labelled sample, and decodes no image."""
    if part.subset not in ("val", "test"):
        return part.path.is_file() or any(walk_files(part.path))
    if part.path.is_file() and part.path.stat().st_size > _PEEKED_BYTES:
        return True
    findings = Findings(root, [])
    with findings.parsing(part.path):
        if any(_is_labelled(sample, part) for sample in part.read(findings, task or part.task).samples):
            return True
    return any(problem.severity == "error" for problem in findings.problems)


def _is_labelled(sample: Sample, part: Part) -> bool:
    """An annotation file that shows nothing in an image labels it too, except a mere list of the test images."""
    if sample.origin == part.path and (part.subset == "test" or part.path.is_dir()):
        return bool(sample.tags or sample.shapes or sample.mask)
    return bool(sample.tags) or sample.origin != sample.image
