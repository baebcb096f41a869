"""Folders of unlabelled images, kept clear of those that a model is judged on."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.checks.problems import MALFORMED, Findings, Problem
from otx.data.checks.reading import Reader
from otx.data.digests import file_digest, with_digests
from otx.data.discovery import Roots, locate_all, resolve_folders, resolve_paths
from otx.data.documents import read_lines
from otx.data.files import files_under, subset_named
from otx.data.labelled import LabelledData
from otx.data.records import Contents, Part, Sample, kind_of
from otx.runtime.inputs import fold_name
from otx.runtime.items import Item

logger = logging.getLogger(__name__)

_MASK_FOLDERS = ("masks", "ground_truth", "gtfine", "segmentationclass", "segmentationobject")


def load_unlabeled(
    roots: Roots | None,
    file_lists: Roots | None,
    task: TaskType,
    labelled: LabelledData | None = None,
    labelled_roots: Roots = (),
) -> LabelledData:
    """The subset "unlabeled": the images under the roots, or those that the lists name, each once.

    Images that equal one of `labelled`, or a test image of the datasets at `labelled_roots`, are left out.
    """
    folders, lists, problems = resolve_folders(roots), resolve_paths(file_lists), list[Problem]()
    files = {file: root for root in folders for file in files_under(root)}
    for root in folders:
        if root not in files.values():
            raise InputError(f"{root}: holds no images. Give a folder of unlabelled images.")
    if lists:
        files = {file: root for listing in lists for file, root in _read_file_list(listing, files, folders)}
    subsets = labelled.subsets if labelled else {}
    seen = {item.digest for item in subsets.get("train", ())}
    scored = [*subsets.get("val", ()), *subsets.get("test", ())]
    held_out = {*(item.digest for item in scored), *_test_digests(labelled_roots, task)}
    reader, items = Reader(TaskType.CLASSIFICATION), []
    for root, own in groupby(files, files.__getitem__):
        part = Part(root, None, partial(_list_samples, list(own)))
        reader.read("unlabeled", part, Findings(root, problems, f"{root.name}/"))
    for entry in reader.entries.get("unlabeled", ()):
        file, findings = entry.image, entry.findings
        inner = file.relative_to(findings.root).parts[:-1] if file.is_relative_to(findings.root) else ()
        if entry.item.digest in held_out or {"val", "test"} & set(map(subset_named, inner)):
            message = "It is a validation or test image, which training must not see; left out."
            findings.warn(file, "held-out image among the unlabelled", message)
        elif any(name.lower() in _MASK_FOLDERS for name in inner):
            findings.warn(file, "mask among the unlabelled", "It is in a folder of masks; left out.")
        elif entry.item.digest not in seen:
            seen.add(entry.item.digest)
            items.append(entry.item)
    if not (items := without_held_out(items, scored)):
        where = ", ".join(map(str, lists or folders))
        raise InputError(f"{where}: every image is unreadable, or is a labelled or held-out one. Give other images.")
    return LabelledData(task, "images", LabelSchemaEntity(), {"unlabeled": items}, problems, reader.skipped)


def without_held_out(items: Sequence[Item], held_out: Sequence[Item]) -> list[Item]:
    """The same check by the pixels, and for a host's items."""
    digests = {item.pixel_digest for item in with_digests(held_out)} if items else set()
    kept = [item for item in with_digests(items) if item.pixel_digest not in digests]
    if len(kept) < len(items):
        logger.warning("%d unlabelled items are validation or test images too; left out.", len(items) - len(kept))
    return kept


def _list_samples(files: Sequence[Path], findings: Findings, task: TaskType | None) -> Contents:
    return Contents([Sample(file, file) for file in files])


def _read_file_list(listing: Path, files: Collection[Path], roots: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """A line is a path below a root, or the end of one. Without roots, it starts at the list's own folder."""
    by_name = defaultdict(list)
    for file in files:
        by_name[fold_name(file.name)].append(file)
    try:
        lines = read_lines(listing)
    except MALFORMED as error:
        remedy = "Give a file with an image's path on each line."
        raise InputError(f"{listing}: cannot be read as text. {remedy}") from error
    faults = []
    for number, line in lines:
        path = Path(line.strip('"').replace("\\", "/"))
        ending = list(map(fold_name, path.parts or [""]))
        matches = [top / path for top in roots or [listing.parent] if (top / path).is_file()][:1]
        matches = matches or [f for f in by_name[ending[-1]] if list(map(fold_name, f.parts[-len(ending) :])) == ending]
        if len(matches) == 1:
            yield matches[0], next((root for root in roots if matches[0].is_relative_to(root)), listing.parent)
        else:
            faults.append(f"line {number}: {line} {'names several files' if matches else 'does not exist'}")
    if faults or not lines:
        shown = "; ".join(faults[:20]) or "it names no file"
        raise InputError(f"{listing}: {shown}. Give each image's path, relative to --unlabeled-data-roots.")


def _test_digests(roots: Roots, task: TaskType) -> Iterator[bytes]:
    """Only the files' bytes are read. A test subset that is faulty is `otx check`'s to report."""
    for root in resolve_paths(roots):
        whole = root.parent if subset_named(root.name) else root
        with suppress(*MALFORMED):
            for dataset in locate_all(whole, kind_of(task), with_test=True):
                for part in dataset.subset("test"):
                    yield from (file_digest(s.image) for s in part.read(Findings(whole, []), task).samples)
