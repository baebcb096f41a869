"""The rule for every format: each file and field of a dataset is used, known to carry no label, or reported."""

import os
import re
from collections.abc import Collection, Iterator, Sequence, Set
from itertools import groupby
from pathlib import Path

from otx.api.errors import InputError
from otx.data.archives import PART_NUMBER, is_archive, is_unpacked
from otx.data.checks.mask_pairs import are_plain, is_named_as_mask, pick_masks
from otx.data.checks.problems import Findings
from otx.data.documents import peek
from otx.data.files import OTHER_SUBSETS, files_under, subset_in, subset_named, subset_of
from otx.data.formats.table_columns import carries_no_label
from otx.data.formats.tables import repeats_folders
from otx.data.records import Dataset
from otx.runtime.inputs import IMAGE_SUFFIXES, VIDEO_SUFFIXES, fold_name, walk_files

_WITHOUT_LABELS = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|authors|makefile|md5sums?|sha\d+sums?)\b.*|.*\.(md|rst|pdf"
    r"|docx?|html?|url|bib|py|ipynb|sh|bat|log|cfg|ini|toml|cache|db|md5|sha\d+|dvc|names|data|pbtxt|pth?|onnx|bin)",
    re.IGNORECASE,
)
_TEXT_SUFFIXES = {".json", ".jsonl", ".ndjson", ".manifest", ".geojson", ".labels"}
_TEXT_SUFFIXES |= {".xml", ".txt", ".csv", ".tsv", ".yaml", ".yml"}
_BINARY_SUFFIXES = {".mat", ".xlsx", ".xls", ".ods", ".parquet", ".npy", ".npz", ".pkl", ".h5", ".tfrecord"}
_DOCUMENT_SUFFIXES = _TEXT_SUFFIXES | _BINARY_SUFFIXES
_PART = re.compile(f"{PART_NUMBER.pattern}|^({OTHER_SUBSETS.pattern})$", re.IGNORECASE)
_STRAY_IMAGES = 3  # or a tenth of all: what may lie outside the class folders, as previews do
_NAMED = re.compile(r"annot|label|coco|train|truth|(?<![a-z])(gt|b?box(es)?|masks?)(?![a-z])", re.IGNORECASE)
_ANNOTATING = re.compile(
    r"annot|label|class|categor|tags|box|xmin|polygon|points|region|segment|pixels|mask|split", re.IGNORECASE
)
_NUMBERS = re.compile(r"(?:[-\d.]+[ ,;\t]+){3}[-\d.]+")
_OURS = re.compile(r'"format_version"|^format_version:', re.MULTILINE)

# What gives a file's kind away, and what the user can do about it.
_HINTS = (
    (r'"predictions"\s*:', "They are pre-labels that nobody has submitted: add Label Studio's JSON export."),
    (r'"regions"\s*:|region_shape_attributes', "It looks like VIA's own format: export COCO from VIA."),
    (r"encodedpixels|\brle", "Masks as runs in a table are not read: the nearest layout is images/ beside masks/."),
)
# Why a file is not read, by the end of its name.
_UNREAD_TYPES = (
    (r"dcm|dicom|ima", "DICOM is not read. Convert it to 16-bit PNG, which keeps its depth."),
    (r"nii(\.gz)?|nrrd|mh[ad]|czi|nd2|svs|ndpi|fits", "Volumes and slides are not read. Save slices as 16-bit PNG."),
    (r"dng|cr[23]|nef|arw|raf|orf|rw2|raw|jxl|exr|hdr|svg|psd|tga", "This image type is not read. Convert it to PNG."),
    (r"parquet|tfrecords?|h5|hdf5|np[yz]|mat|pkl", "Packed arrays are not read. Save each image as a file."),
    (r"7z|rar|zst|gz|z\d\d|(zip|7z|tar|gz)\.(\d+|a[a-z]|part\w*)", "This kind of archive is not read. Unpack it."),
    (r"part|partial|crdownload|download", "It is an unfinished download. Download it again."),
)
_NEAREST = {
    ".json": "coco (one file with images, annotations and categories) or label_me (a file for each image)",
    ".xml": "voc (a file for each image) or cvat (one file)",
    ".txt": "yolo (a file for each image, with a class and four fractions on each line)",
}
_TABLE = "a CSV table with the columns image and label, or image, label, xmin, ymin, xmax and ymax"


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
    name, annotating = dataset.format.name, set(_pick_annotation_files(left, files, dataset.root))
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
        elif may_be_data(file) and file.suffix.lower() not in _DOCUMENT_SUFFIXES:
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


class UnexplainedFiles(InputError):
    """A tree that is read as class folders only if classification is asked for."""

    def __str__(self) -> str:
        return f"{super().__str__()} If the folders are the classes, add --task CLASSIFICATION."


def check_images(root: Path, home: Path, subsets: Collection[Path], is_asked_for: bool) -> None:
    """Refuse class folders at `home`, inside `subsets`, if the root holds many other images or a folder of masks."""
    found = sorted(files_under(root), key=os.path.dirname)
    by_folder = {folder: list(own) for folder, own in groupby(found, os.path.dirname)}
    kept = {Path(folder): own for folder, own in by_folder.items() if subset_of(own[0], root) != "test"}
    images = [image for own in kept.values() for image in own]
    outside = [folder for folder in kept if folder in subsets or not folder.is_relative_to(home)]
    strays = [image for folder in outside for image in kept[folder]]
    if len(strays) > max(_STRAY_IMAGES, len(images) / 10) and not is_asked_for:
        raise UnexplainedFiles(
            f"{root} is not a set of class folders: {len(strays)} of its {len(images)} images, such as "
            f"{strays[0].relative_to(root)}, are in none. Move them into a folder for each class or out of the way, "
            "or add a CSV table with the columns image and label."
        )
    tops = {top / each.relative_to(top).parts[0] for top in subsets for each in kept if top in each.parent.parents}
    if not is_asked_for and len(tops) > 1 and (parts := sorted(top.name for top in tops if _PART.search(top.name))):
        raise UnexplainedFiles(
            f"{root}: {parts[0]} holds folders of images, and is named like a part or a subset and not like a class. "
            "Merge the parts, or name the subsets train, val and test."
        )
    named = [folder for folder, own in kept.items() if is_named_as_mask(folder.name) and are_plain(own)]
    if named and not all(map(are_plain, kept.values())) and not pick_masks(images, root):
        raise InputError(
            f"{named[0]} holds masks, but they are not named after the images. "
            "Give each its image's name, in the layout of images/ beside masks/."
        )


def why_unread(file: Path) -> str | None:
    """The cause and the remedy, for a file of a type that is known and is not read."""
    is_dicom = not file.suffix[1:].isalpha() and "DICM" in peek(file)[:132]  # scanners name them by numbers alone
    name = ".dcm" if is_dicom else file.name.lower()
    return next((cause for ending, cause in _UNREAD_TYPES if re.search(rf"\.({ending})$", name)), None)


def annotation_files(root: Path) -> list[Path]:
    """The files under the root that seem to describe its images."""
    files = [file for file in walk_files(root) if file.parts[len(root.parts)] != "outputs"]  # where commands write
    return _pick_annotation_files(files, files, root)


def _pick_annotation_files(candidates: Sequence[Path], files: Sequence[Path], root: Path) -> list[Path]:
    """The candidates that seem to describe the images among `files`."""
    if not (documents := [file for file in candidates if file.suffix.lower() in _DOCUMENT_SUFFIXES]):
        return []
    split = (fold_name(file.name).rpartition(".") for file in files)
    images = {name for stem, _, end in split if f".{end}" in IMAGE_SUFFIXES for name in (stem, f"{stem}.{end}")}
    return [file for file in documents if _annotates(file, images, root)]


def _annotates(file: Path, images: Collection[str], root: Path) -> bool:
    """Whether a document seems to describe the images that have these names and stems."""
    if "submission" in file.name.lower():
        return False
    if fold_name(file.stem) in images:
        return True
    is_named = bool(_NAMED.search(file.stem) or subset_named(file.stem))
    if file.suffix.lower() in _BINARY_SUFFIXES or not file.stat().st_size:
        return is_named
    text = peek(file)
    if _OURS.search(text):
        return False
    cells = {fold_name(re.split(r"[\\/]", cell)[-1]) for cell in re.split(r"""[\n\r\t,;|"'<>]+| (?=[-\d])""", text)}
    is_table = file.suffix.lower() in (".csv", ".tsv")
    # A number in a note is no image's name, though 3.jpg is there.
    mentioned = [cell for cell in map(str.strip, cells) if cell in images and (is_table or not cell.isdigit())]
    if not mentioned:
        return is_named and bool(_NUMBERS.search(text))
    is_telling = is_named or _ANNOTATING.search(text) or _NUMBERS.search(text)
    return bool(is_telling) and not (file.suffix.lower() in (".csv", ".tsv", ".txt") and repeats_folders(root, file))


def describe(files: Sequence[Path], root: Path) -> str:
    """Sentences on annotation files that no reader took, with the nearest layout."""
    first, name = files[0], files[0].relative_to(root).as_posix()
    more = f" and {len(files) - 1} more files" * (len(files) > 1)
    if not first.stat().st_size:
        return f"The annotation file {name} is empty. Export it again."
    text = peek(first)
    hint = next((hint for pattern, hint in _HINTS if re.search(pattern, text, re.IGNORECASE)), "")
    nearest = hint or f"The nearest layout is {_NEAREST.get(first.suffix.lower(), _TABLE)}."
    return f"The annotations in {name}{more} are not in a layout that is read. {nearest}"
