"""CSV tables beside their images, with a row for each image and its labels, or for each box."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data.documents import is_set, label_name, mentions, row_fields, stated_size
from otx.data.files import (
    IMAGE_FOLDERS,
    ImageFinder,
    files_in,
    files_under,
    folded,
    has_images,
    subfolder,
    subset_in,
    subset_named,
    subset_of,
)
from otx.data.formats.mvtec import is_good_name
from otx.data.formats.table_columns import MARKS, Columns, Row, find_columns, key_of, read_rows
from otx.data.problems import MALFORMED, Findings, Malformed
from otx.data.records import ANOMALOUS, NORMAL, OBJECT_KINDS, UNNAMED_CLASS, Contents, Format, Kind, Part, Sample, Shape

logger = logging.getLogger(__name__)

_SNIFFED_ROWS = 500
_MOST_TABLES = 20  # more are likely one for each image
_ROBOFLOW = ("_annotations.csv", "_classes.csv")
_RESULTS = re.compile("submission|prediction|mistakes|to_label|suspect", re.IGNORECASE)
_LIST_ROW = r'\A[^\n]+\.(jpe?g|png|bmp|tiff?|webp)"?[ \t]+\d+[ \t]*(\r|\n|\Z)'
_THOUSANDS = re.compile(r"[1-9]\d?[.,]\d{3}([.,]\d+)?")

Rows = list[tuple[int, Row]]


def _find(has_boxes: bool, of_roboflow: bool, folder: Path, kind: Kind | None) -> list[Part]:
    homes = folder, subfolder(folder, "annotations", "labels", "metadata", "meta")
    files = [file for home in homes for file in files_in(home, {".csv", ".tsv"}) if not _RESULTS.search(file.name)]
    files += [f for f in files_in(folder, {".txt"}) if not has_boxes and subset_in(f.stem) and _is_list(f)]
    files = [file for file in files if (file.name.lower() in _ROBOFLOW) == of_roboflow]
    if not files or len(files) > _MOST_TABLES or not has_images(folder):
        return []
    tested = [file for file in files if subset_in(file.stem) == "test"]
    opened = [file for file in files if file not in tested] or files
    parts = [part for file in opened for part in _parts(folder, file, has_boxes)]
    # A table of a subset that is faulty is reported when it is read, and one of the test subset stays unopened.
    others = [file for file in files if subset_named(file.stem) and file not in {part.path for part in parts}]
    others += [file for file in tested if file not in (*others, *opened)]
    missing = [file for file in others if parts and subset_in(file.stem) not in {part.subset for part in parts}]
    return parts + [Part(f, subset_in(f.stem), partial(_read, folder, f, None), parts[0].task) for f in missing]


def _is_list(file: Path) -> bool:
    return subset_in(file.stem) == "test" or mentions(file, _LIST_ROW)


def _columns(folder: Path, header: Row, rows: Rows) -> Columns | None:
    stems = cache(lambda: {folded(image.stem) for image in files_under(folder)})
    first = [row for _, row in rows[:_SNIFFED_ROWS]]
    return find_columns(header, first, lambda cell: folded(re.split(r"[\\/]", cell)[-1]) in stems())


def _parts(folder: Path, file: Path, has_boxes: bool) -> list[Part]:
    task = TaskType.DETECTION if has_boxes else TaskType.CLASSIFICATION
    subsets: Sequence[str | None] = ()
    with suppress(*MALFORMED):
        columns = _columns(folder, *read_rows(file, _SNIFFED_ROWS))
        if columns and columns.is_labelled and bool(columns.box) == has_boxes:
            is_aside = columns.is_guessed and len(_class_folders(files_under(folder))) > 1
            if is_aside or (columns.split is None and repeats_folders(folder, file)):
                return []
            if columns.split is not None or not subset_in(file.stem):
                subsets = _subsets(folder, file, columns)
            if not any(subsets):
                return [Part(file, subset_in(file.stem), partial(_read, folder, file, None), task)]
    if not subsets and file.name.lower() == _ROBOFLOW[not has_boxes]:
        return [Part(file, None, partial(_read, folder, file, None), task)]  # to say what is wrong with it
    return [Part(file, subset, partial(_read, folder, file, subset), task) for subset in subsets]


def _class_folders(images: Iterable[Path]) -> set[str]:
    """The names of the images' folders that could be classes."""
    names = {image.parent.name for image in images}
    return {name for name in names if not subset_in(name) and name.lower() not in map(str.lower, IMAGE_FOLDERS)}


def _subsets(folder: Path, file: Path, columns: Columns) -> list[str | None]:
    """The subsets that a table's rows are in, by a column or by the folders of their images."""
    if columns.split is None and not any(subset_of(image, folder) for image in files_under(folder)):
        return []
    finder = cache(ImageFinder(folder, None, Findings(folder, [])).find)
    return list(dict.fromkeys(_subset(row, columns, finder, folder, file) for _, row in read_rows(file)[1]))


def _subset(row: Row, columns: Columns, find: Callable[[str, Path], Path | None], folder: Path, file: Path) -> str:
    """A row that cannot be placed counts as training, where its fault is reported."""
    with suppress(IndexError):
        if columns.split is not None:
            return subset_named(row[columns.split]) or "train"
        if image := find(row[columns.image], file):
            return subset_of(image, folder) or "train"
    return "train"


def repeats_folders(folder: Path, file: Path) -> bool:
    """Whether a table says no more than the class folders that its images lie in."""
    with suppress(*MALFORMED):
        columns = _columns(folder, *read_rows(file, _SNIFFED_ROWS))
        if columns is None or columns.box or columns.label is None:
            return False
        finder, pairs = ImageFinder(folder, subset_in(file.stem), Findings(folder, [])), set()
        for _, row in read_rows(file)[1]:
            if image := finder.find(row[columns.image], file):
                pairs.add((row[columns.label], image.parent.name))
        labels, homes = {label for label, _ in pairs}, {home for _, home in pairs}
        are_classes = not any(subset_named(home) or home in IMAGE_FOLDERS for home in homes)
        is_one_to_one = 1 < len(pairs) == len(labels) == len(homes)
        return are_classes and (is_one_to_one or (bool(pairs) and all(label == home for label, home in pairs)))
    return False


def _read(folder: Path, file: Path, subset: str | None, findings: Findings, task: TaskType | None) -> Contents:
    """With a `subset`, the table has the rows of others too."""
    header, rows = read_rows(file)
    columns = _columns(folder, header, rows)
    if not (columns and columns.is_labelled):
        if subset_in(file.stem) == "test" or (not rows and subset_in(file.stem) == "val"):
            return Contents([])
        raise Malformed(
            f"it needs a column of image names, and one of labels or four for a box, but has {', '.join(header)}"
        )
    if subset:
        place = cache(ImageFinder(folder, None, Findings(folder, [])).find)
        rows = [(number, row) for number, row in rows if _subset(row, columns, place, folder, file) == subset]
    # Without a column for it, the images' own folders gave the subset.
    own = subset_in(file.stem) if columns.split is None and not subset_named(folder.name) else None
    finder = ImageFinder(folder, own, findings)
    if columns.split is not None and any(subset_of(image, folder) == subset for image in files_under(folder)):
        finder.folders[:0] = ImageFinder(folder, subset, findings).own
    if columns.label is not None:
        logger.info("The labels are those of the column '%s' of %s.", header[columns.label], file.name)
    elif columns.box:
        logger.info("%s has no column of labels, so its boxes are of one class, '%s'.", file.name, UNNAMED_CLASS)
    find = cache(finder.find)
    samples: dict[Path, Sample] = {}
    add = _box_adder(columns, rows) if columns.box else _label_adder(header, columns, rows)
    for number, row in rows:
        with findings.parsing(file, f"Line {number}"):
            if len(row) > len(header) and any(row[len(header) :]):
                raise Malformed(f"it has {len(row)} cells, but the header has {len(header)}")
            row = row + [""] * (len(header) - len(row))
            if image := find(row[columns.image], file):
                add(samples.setdefault(image, Sample(image, file)), row)
    homes = _class_folders(samples)
    if not columns.box and len(homes) > 1 and not repeats_folders(folder, file):
        message = f"The labels are taken from it, and not from folders such as {' and '.join(sorted(homes)[:2])}."
        findings.warn(file, "table over class folders", message)
    unlisted = [] if columns.split is not None else finder.unlisted()
    labels = [label_name(header[column]) for column in columns.marks]
    return Contents([*samples.values(), *_unlisted(unlisted, file, bool(columns.box), findings)], labels)


def _unlisted(images: Sequence[Path], file: Path, has_boxes: bool, findings: Findings) -> Iterator[Sample]:
    """A table of boxes has no row for an image without objects."""
    is_alone = bool(subset_in(file.stem)) or len(files_in(file.parent, {file.suffix.lower()})) == 1
    for image in images:
        if not (has_boxes and is_alone):
            findings.warn(image, "image not in the annotations", f"{file.name} does not list it; left out.")
            continue
        if file.name.lower() not in _ROBOFLOW:
            findings.warn(image, "image without annotations", f"{file.name} has no box for it; taken as background.")
        yield Sample(image, file)


def _label_adder(header: Row, columns: Columns, rows: Rows) -> Callable[[Sample, Row], None]:
    def add_marked(sample: Sample, row: Row) -> None:
        if wrong := [row[column] for column in columns.marks if row[column].lower() not in MARKS]:
            raise Malformed(f"'{wrong[0]}' is neither 0 nor 1")
        sample.tags += [label_name(header[column]) for column in columns.marks if MARKS[row[column].lower()]]

    if (column := columns.label) is None:
        return add_marked
    cells = {row[column] for _, row in rows if column < len(row)}
    separator = _label_separator(key_of(header[column]), cells)

    def add(sample: Sample, row: Row) -> None:
        cell = row[column]
        names = re.findall(r"""[^\[\],'"]+""", cell) if re.fullmatch(r"\[.*\]", cell) else re.split(separator, cell)
        sample.tags += [label_name(re.sub(r"^(\d+)\.0$", r"\1", name)) for name in names if name.strip()]

    return add


def _label_separator(column: str, cells: set[str]) -> str:
    """A pattern. Spaces and commas also occur in names, so they separate only where the parts stand alone too."""
    signs = "|;"
    for sign in ", ":
        listed = [[part.strip() for part in cell.split(sign)] for cell in cells if sign in cell]
        are_known = [all(part in cells for part in parts) for parts in listed]
        is_plural = column in ("labels", "tags", "classes", "categories", "target")
        if listed and (
            column == "tags" or (any(are_known) if is_plural or sign == "," else len(listed) > 1 and all(are_known))
        ):
            return f"[{signs}{sign}]"
    return f"[{signs}]"


def _box_adder(columns: Columns, rows: Rows) -> Callable[[Sample, Row], None]:
    def numbers(row: Row) -> list[float]:
        cells = [row[column].replace(",", ".") for column in columns.box]
        if len(cells) == 1:
            cells = row_fields(row[columns.box[0]].strip("[]()"))
        if any(cells) and (len(cells) != 4 or not all(cells)):
            raise Malformed("its box does not have four numbers")
        return [float(cell) for cell in cells if cell]

    _refuse_grouped_digits([cell for _, row in rows for at, cell in enumerate(row) if at in columns.box])
    boxes: list[list[float]] = []
    for _, row in rows[:_SNIFFED_ROWS]:
        with suppress(*MALFORMED):
            boxes += filter(None, [numbers(row)])
    is_fractional = bool(boxes) and max(map(max, boxes)) <= 1.01
    if boxes and columns.box_form == "origin":
        could_be_corners = len(columns.box) == 1 and all(x < width and y < height for x, y, width, height in boxes)
        if is_fractional or could_be_corners:
            raise Malformed(
                "its boxes could be meant in several ways, so give them the columns xmin, ymin, xmax and ymax, "
                "or x_center, y_center, width and height"
            )

    def add(sample: Sample, row: Row) -> None:
        sample.fractional = is_fractional
        if columns.size and not sample.size:
            sample.size = stated_size(*(row[column] for column in columns.size))
        if box := numbers(row):
            name = UNNAMED_CLASS if columns.label is None else label_name(row[columns.label])
            crowd = columns.ignored is not None and is_set(row[columns.ignored])
            sample.shapes.append(Shape(name, _corners(box, columns.box_form), crowd=crowd))

    return add


def _refuse_grouped_digits(cells: Sequence[str]) -> None:
    """A spreadsheet's 1,205 may be a thousand where it stands among whole numbers, or beside the other decimal sign."""
    others = [cell for cell in cells if cell and not cell.isdigit()]
    grouped = [cell for cell in others if _THOUSANDS.fullmatch(cell)]
    is_among_whole = grouped == others and any(map(str.isdigit, cells))
    has_both_signs = all(any(sign in cell for cell in others) for sign in ".,")
    if grouped and (is_among_whole or has_both_signs):
        raise Malformed(f"'{grouped[0]}' could be a fraction or over a thousand, so leave out thousands separators")


def _corners(box: Sequence[float], form: str) -> Sequence[float]:
    if form == "corners":
        return box
    x, y, width, height = box
    if form == "centre":
        x, y = x - width / 2, y - height / 2
    return x, y, x + width, y + height


def _find_verdicts(folder: Path, kind: Kind | None) -> list[Part]:
    """A table of labels as an anomaly set, where that is asked for."""
    parts = [*_find(False, True, folder, kind), *_find(False, False, folder, kind)] if kind is Kind.ANOMALY else []
    return [replace(part, read=partial(_read_verdicts, part)) for part in parts]


def _read_verdicts(part: Part, findings: Findings, task: TaskType | None) -> Contents:
    samples = list(part.read(findings, task).samples)
    names = {tag for sample in samples for tag in sample.tags}
    good = {name for name in names if is_good_name(name) or (name == "0" and names <= {"0", "1"})}
    if samples and not good and part.subset in (None, "train"):
        raise Malformed(f"none of its labels, such as '{min(names, default='')}', is good, normal, ok or 0")
    for sample in samples:
        sample.tags = [NORMAL if set(sample.tags) <= good else ANOMALOUS] * bool(sample.tags)
        if not sample.tags:
            findings.warn(sample.image, "image without a label", "It has no label; left out.")
    return Contents([sample for sample in samples if sample.tags])


VERDICTS = Format("label_table", frozenset({Kind.ANOMALY}), _find_verdicts)
FORMATS = (
    Format("roboflow_tensorflow", OBJECT_KINDS, partial(_find, True, True)),
    Format("roboflow_multiclass", frozenset({Kind.LABELS}), partial(_find, False, True)),
    Format("box_table", OBJECT_KINDS, partial(_find, True, False)),
    Format("label_table", frozenset({Kind.LABELS}), partial(_find, False, False)),
)
