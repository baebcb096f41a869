"""The rule for every format: each file and field of a dataset is used, known to carry no label, or reported."""

import os
import re
from collections.abc import Iterator, Set
from pathlib import Path

from otx.data.archives import is_archive, is_unpacked
from otx.data.checks.problems import Findings
from otx.data.checks.unexplained import DOCUMENT_SUFFIXES, pick_annotation_files, why_unread
from otx.data.discovery import Dataset
from otx.data.files import subset_in
from otx.data.formats.table_columns import carries_no_label
from otx.runtime.inputs import IMAGE_SUFFIXES, VIDEO_SUFFIXES, walk_files

_WITHOUT_LABELS = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|authors|makefile|md5sums?|sha\d+sums?)\b.*|.*\.(md|rst|pdf"
    r"|docx?|html?|url|bib|py|ipynb|sh|bat|log|cfg|ini|toml|cache|db|md5|sha\d+|dvc|names|data|pbtxt|pth?|onnx|bin)",
    re.IGNORECASE,
)


def report_unread_files(dataset: Dataset, unread_subsets: Set[str | None], findings: Findings) -> None:
    """Warn of each file under the given root that no reader consumed, or of its folder if none in that was.

    The files of `unread_subsets` stay unopened.
    """
    top = dataset.given or dataset.root
    files = list(walk_files(top))
    left = [file for file in files if str(file) not in findings.accounted]
    if not left:
        return
    in_use = {Path(folder) for folder in {path.rpartition(os.sep)[0] for path in findings.accounted}}
    if not dataset.given:  # other annotation files may well cover the other folders
        left = [file for file in left if file.parent in in_use and _is_media(file)]
    subsets = {file: _subset_in_path(file.relative_to(top)) for file in left}
    # Where a list or a column gives the subsets, an image that is left may be an unread subset's.
    is_mixed = not (unread_subsets & dataset.subsets) <= {subsets[file] for file in left if _is_media(file)} - {None}
    left = [file for file in left if subsets[file] is None or subsets[file] not in unread_subsets]
    left = [file for file in left if not (is_mixed and subsets[file] is None and file.parent in in_use)]
    without_labels = re.compile("|".join(filter(None, ["^outputs/", dataset.format.companions])), re.IGNORECASE)
    left = [file for file in left if not without_labels.search(file.relative_to(top).as_posix())]
    in_use = in_use.union(*(folder.parents for folder in in_use))
    reported = set()
    for file, kind, message in _explain_unread_files(left, files, dataset):
        folder = next((each for each in reversed(file.parents) if top in each.parents and each not in in_use), None)
        if folder is None:
            findings.warn(file, kind, message)
        elif folder not in reported:
            reported.add(folder)
            findings.warn(folder, "folder not read", f"None of its files is used, such as {file.name}. {message}")


def _explain_unread_files(left: list[Path], files: list[Path], dataset: Dataset) -> Iterator[tuple[Path, str, str]]:
    """Each file that may carry a label or deserve one, with the kind of problem and its message."""
    name, annotating = dataset.format.name, set(pick_annotation_files(left, files, dataset.root))
    for file in left:
        if _is_media(file):
            yield file, "image not in the annotations", f"Nothing in this {name} dataset labels it; left out."
        elif is_archive(file):
            if not is_unpacked(file):
                yield file, "archive not read", "Unpack it if it is a part of this dataset."
        elif file in annotating:
            yield file, "annotation file not read", f"It seems to describe images, but is not used with {name} data."
        elif cause := why_unread(file):
            yield file, "unsupported file type", cause
        elif may_be_data(file) and file.suffix.lower() not in DOCUMENT_SUFFIXES:
            yield file, "unsupported file type", "Its name is not that of an image or an annotation file; left out."


def may_be_data(file: Path) -> bool:
    return not _WITHOUT_LABELS.fullmatch(file.name)


def _is_media(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES or file.suffix.lower() in VIDEO_SUFFIXES


def _subset_in_path(path: Path) -> str | None:
    return next(filter(None, map(subset_in, path.parts[:-1] if _is_media(path) else path.parts)), None)


def report_unused_fields(findings: Findings) -> None:
    """Warn of those that may carry a label. Only `otx convert` speaks of the others."""
    for name, count in findings.unused.items():
        if not carries_no_label(name):
            message = f"'{name}' is not used for this task ({count:,} in all); left out."
            findings.warn(findings.first_unused[name], "unused annotation", message)
