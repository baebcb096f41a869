"""Reading annotation files as text, CSV, JSON or XML.

charset-normalizer misread short class lists, and `csv.Sniffer` missed a sixth of generated tables. So the standard
library decodes text, and CleverCSV finds separators.
"""

import csv
import json
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from otx.api.utils.settings_files import decode_text
from otx.data.checks.problems import Findings, Malformed
from otx.data.files import IMAGE_FOLDERS, Pair, files_in, files_under, find_subfolder, subset_in, subset_named
from otx.runtime.inputs import fold_name

logger = logging.getLogger(__name__)

Record = dict[str, Any]  # a JSON object

_PEEKED_BYTES = 1 << 15
_PEEKED_FILES = 20
_SNIFFED_LINES = 20
_COMMENT = re.compile(r"#(?!\d)")
_PUNCTUATION = re.compile('[,;|"]')
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)


def read_text(file: Path) -> str:
    """Text that is not Unicode is read in the encoding that its XML declares, or else as Windows-1252."""
    data = file.read_bytes()
    try:
        return decode_text(data)
    except UnicodeDecodeError:
        declared = re.match(rb"<\?xml[^>]*encoding=.(?!utf)([\w-]+)", data, re.IGNORECASE)
        if not declared:
            logger.warning("%s is not UTF-8 and is read as Windows-1252. Check its label names.", file)
        return data.decode(declared[1].decode() if declared else "cp1252")


def read_lines(file: Path, is_table: bool = False) -> list[tuple[int, str]]:
    """The numbered lines that hold something other than a comment. `#8 screw` is a name, and `#screws` a comment.

    In a table, an outer tab is an empty cell, and only `parse_table` can tell a comment from a row.
    """
    lines = (line.strip(" \x1a\ufeff\xa0" + "\t" * (not is_table)) for line in read_text(file).splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line and (is_table or not _COMMENT.match(line))]


def read_table(file: Path, column: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header of a CSV file, which is the first line that names `column`, and the numbered rows below it."""
    lines = read_lines(file, is_table=True)
    starts = [position for position, (_, line) in enumerate(lines) if column in line.lower()]
    if not starts:
        raise KeyError(column)
    return parse_table(lines[min(starts, key=lambda start: lines[start][1].startswith("# ")) :])


def parse_table(lines: Sequence[tuple[int, str]]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The same for numbered lines, of which the first is the header."""
    delimiter = csv_delimiter([line for _, line in lines if not _COMMENT.match(line)] or [lines[0][1]])
    reader = csv.reader((f"{line}\n" for _, line in lines), delimiter=delimiter, skipinitialspace=True)
    header, rows, start = [cell.strip() for cell in next(reader)], [], reader.line_num
    for cells in reader:
        (number, line), spanned = lines[start], lines[start : reader.line_num]
        start, row = reader.line_num, [cell.strip().replace("\n", " ") for cell in cells]
        # A cell may span lines, but not lines that are rows themselves.
        if sum(each.count(delimiter) >= len(header) - 1 for _, each in spanned) > 1:
            raise Malformed(f"a quote on line {number} is not closed")
        if any(row) and row != header and not (_COMMENT.match(line) and len(row) != len(header)):
            rows.append((number, row))
    return header, rows


def csv_delimiter(lines: Sequence[str]) -> str:
    """The separator of a table's columns. A table of one column gives a comma."""
    from clevercsv import Detector  # takes 0.2 s, and most datasets have no table

    sample = "\n".join(lines[:_SNIFFED_LINES]).replace("\0", "")  # it refuses NULs, which some exports pad with
    dialect = Detector().detect(sample, delimiters=",;\t|")
    return (dialect and dialect.delimiter) or ","


def read_json(file: Path, object_hook: Callable[[Record], object] | None = None) -> Any:
    return json.loads(_read_nonempty_text(file), object_hook=object_hook)


def _read_nonempty_text(file: Path) -> str:
    text = read_text(file)
    if not text or text.isspace():
        raise Malformed("it is empty")
    return text


def read_xml(file: Path) -> Element:
    text = _read_nonempty_text(file)
    if "<!ENTITY" in text:  # entities are how XML reads other files and exhausts memory; no annotation tool uses them
        raise Malformed("it declares XML entities, which are not accepted")
    root = ElementTree.fromstring(text.strip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def text_of(element: Element, path: str) -> str:
    text = (element.findtext(path) or "").strip()
    if not text:
        raise KeyError(path)
    return text


def label_name(value: object) -> str:
    """The name in Unicode's composed form and with plain spaces, so that names that look the same are the same."""
    name = "" if value is None else str(value).replace("\0", "").strip()
    if not name.isascii():
        visible = re.sub("[\u00ad\u200b\u2060\ufeff]", "", name)
        name = unicodedata.normalize("NFC", re.sub(r"[^\S ]", " ", visible)).strip()
    if not name:
        raise Malformed("a label has no name")
    return name


def key_of(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def row_fields(line: str) -> list[str]:
    """The fields of a row of numbers, whether spaces, commas, semicolons or bars separate them."""
    if not _PUNCTUATION.search(line):
        return line.split()
    pieces = [piece.strip(",") for piece in re.split(r'[\s;|"]+', line)]
    fields: list[str] = []
    for piece in pieces:
        is_number = len(pieces) > 1 and _DECIMAL_COMMA.fullmatch(piece)
        fields += [piece.replace(",", ".")] if is_number else filter(None, piece.split(","))
    return fields


def is_set(flag: object) -> bool:
    """Whether a flag such as `difficult` or `iscrowd` is on, however it is written."""
    return bool(flag) and str(flag).strip().lower() not in ("", "0", "0.0", "false", "no", "unspecified")


def other_fields(entry: Mapping[str, object] | Element, known: Set[str]) -> list[str]:
    """The names of the further fields of a JSON object or an XML element that say something."""
    if isinstance(entry, Element):
        return [child.tag for child in entry if child.tag not in known and (len(child) or is_set(child.text))]
    return [name for name, value in entry.items() if name not in known and is_set(value)]


def check_one_subset(stated: Iterable[object]) -> None:
    """A format with a file for each subset must not learn from entries that call themselves test data."""
    if len(values := sorted(set(map(str, filter(None, stated))))) > 1:
        raise Malformed(f"it mixes the subsets '{values[0]}' and '{values[1]}', which need a file each")


def stated_size(height: str | float | None, width: str | float | None) -> tuple[int, int] | None:
    size = round(float(height or 0)), round(float(width or 0))
    return size if min(size) > 0 else None


def mentions(file: Path, pattern: str) -> bool:
    """Whether the start or the end of a file matches, which tells formats apart without parsing them."""
    return re.search(pattern, peek(file), re.IGNORECASE) is not None


def peek(file: Path) -> str:
    """The start and the end of a file."""
    try:
        with file.open("rb") as stream:
            data = stream.read(_PEEKED_BYTES)
            stream.seek(max(len(data), file.stat().st_size - _PEEKED_BYTES))
            data += stream.read()
    except OSError:
        return ""
    return decode_text(data, errors="ignore")


def first_mentions(files: Iterable[Path], pattern: str) -> bool:
    """Whether any of the first files that are not empty matches, leaving out those of a test subset if possible."""
    filled = (file for file in files if file.is_file() and file.stat().st_size)
    first = list(islice(filled, _PEEKED_FILES))
    if first and subset_named(first[0].parent.name) == "test":
        first = list(islice((f for f in chain(first, filled) if f.parent != first[0].parent), _PEEKED_FILES)) or first
    return any(mentions(file, pattern) for file in first)


def find_sidecars(folder: Path, homes: Sequence[str], suffixes: Set[str], pattern: str) -> tuple[Path, Path] | None:
    """The folders of images and of their annotation files, which lie in one of `homes` or beside the images."""
    if images := find_subfolder(folder, *IMAGE_FOLDERS):
        labels = find_subfolder(folder, *homes) or images
        return (images, labels) if first_mentions(files_under(labels, suffixes), pattern) else None
    return (folder, folder) if first_mentions(files_in(folder, suffixes), pattern) and files_in(folder) else None


def pair_sidecars(
    images: Path, annotations: Sequence[Path], top: Path | None, pattern: str | None, findings: Findings
) -> Iterator[Pair]:
    """Each image with the file under `top` that has its relative path and stem.

    A file that is left over and matches the `pattern`, if there is one, is reported as missing its image.
    """
    exact = {_stem(file, top): file for file in annotations if top}
    loose = {fold_name(stem): file for stem, file in exact.items()}
    used: set[Path] = set()
    for image in files_under(images):
        stem = _stem(image, images)
        file = exact.get(stem + image.suffix) or exact.get(stem) or loose.get(fold_name(stem))
        if file in used:
            findings.warn(image, "shared annotation file", f"It shares {file.name} with an image of the same stem.")
        if file:
            used.add(file)
        yield image, file
    for file in annotations:
        if file not in used and pattern is not None and mentions(file, pattern):
            where = findings.name(images)
            findings.error(file, "missing image", f"Its image is not in {where}. Add the image or remove this file.")


def _stem(file: Path, top: Path) -> str:
    return str(file)[len(str(top)) + 1 : -len(file.suffix)]


def find_matching_files(files: Sequence[Path], pattern: str) -> list[Path]:
    """The files that match, and the files beside them that are named after a subset.

    Those are included without being opened, so that a damaged one is reported later and a test file stays unread.
    """
    others = [file for file in files if subset_in(file.stem) != "test"]
    found = {file for file in others or files if mentions(file, pattern)}
    homes = {file.parent for file in found}
    return [file for file in files if file in found or (file.parent in homes and subset_in(file.stem))]
