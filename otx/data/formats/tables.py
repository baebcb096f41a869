"""CSV tables beside their images, with a row for each image and its labels, or for each box."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data import files
from otx.data.checks.problems import MALFORMED, Findings, Malformed
from otx.data.documents import check_one_subset, is_set, key_of, label_name, mentions, row_fields, stated_size
from otx.data.files import files_in, files_under, find_child, find_subfolder, has_images, subset_in, subset_named
from otx.data.formats import datumaro, table_columns
from otx.data.formats.table_columns import MARKS, Columns, Row, assign_subsets, find_columns, read_rows, stated_subset
from otx.data.labels import is_good_name, judge, stated_verdict, unclear_verdict
from otx.data.records import ANOMALOUS, NORMAL, OBJECT_KINDS, UNNAMED_CLASS, Contents, Format, Kind, Part, Sample, Shape
from otx.data.shapes import box_from_origin
from otx.runtime.inputs import fold_name

logger = logging.getLogger(__name__)

_SNIFFED_ROWS = 500
_MOST_TABLES = 20  # more are likely one for each image
_ROBOFLOW = ("_annotations.csv", "_classes.csv")
_RESULTS = re.compile("submission|prediction|mistakes|to_label|suspect", re.IGNORECASE)
_LIST_ROW = r'\A[^\n]+\.(jpe?g|png|bmp|tiff?|webp)"?[ \t]+\d+[ \t]*(\r|\n|\Z)'
_OF_IMAGES = r"\w\.(jpe?g|png|bmp|tiff?|webp)\b|\A[^\n]*(image|label|class)"
_TEXT_TABLES = (".csv", ".tsv", ".txt", ".jsonl")
_MISSING = ("NaN", "nan", "N/A", "#N/A", "<NA>", "NULL", "null")  # as programs write an empty cell
_THOUSANDS = re.compile(r"[1-9]\d?[.,]\d{3}([.,]\d+)?")

RowReader = Callable[[Sample, Row], None]  # adds what a row says to its image


class _Table:
    """A file with its rows and the meaning of its columns. Parsed once, for all its subsets."""

    def __init__(self, folder: Path, file: Path) -> None:
        self.folder, self.file = folder, file
        self.header, self.rows = read_rows(file)
        self.columns = columns = find_columns(self.header, [row for _, row in self.rows], self._is_stem)
        # One that only divides the images of class folders counts too.
        self.is_labelled = columns and (columns.is_labelled or (columns.split and self.has_class_folders))

    def _is_stem(self, cell: str) -> bool:
        return fold_name(re.split(r"[\\/]", cell)[-1]) in self._stems

    @cached_property
    def _stems(self) -> set[str]:
        return {fold_name(image.stem) for image in files_under(self.folder)}

    @cached_property
    def images(self) -> list[Path | None]:
        """Each row's image, if it can be found."""
        at = self.columns.image if self.columns else 0
        find = cache(files.ImageFinder(self.folder, subset_in(self.file.stem), Findings(self.folder, [])).find)
        return [find(row[at], self.file) if at < len(row) else None for _, row in self.rows]

    @cached_property
    def subsets(self) -> list[str]:
        """Each row's subset, by a column or by its image's folder. Empty if neither divides the rows."""
        if self.columns and (split := self.columns.split):
            names = [stated_subset(self.header, row, split) for _, row in self.rows]
            return assign_subsets(names, f"the column '{self.header[split[0]]}'")
        in_subset_folders = (files.subset_of(image, self.folder) for image in files_under(self.folder))
        if subset_in(self.file.stem) or not any(in_subset_folders):
            return []
        paths = (image.parts[len(self.folder.parts) : -1] if image else () for image in self.images)
        named = ([name for name in path if subset_named(name) or files.OTHER_SUBSETS.fullmatch(name)] for path in paths)
        return assign_subsets([names[0] if names else "train" for names in named], "a folder of its images")

    @cached_property
    def repeats_folders(self) -> bool:
        """Whether it says no more than the class folders that its images lie in."""
        if self.columns is None or self.columns.box or (at := self.columns.label) is None or not self.has_class_folders:
            return False
        listed = zip(self.rows, self.images, strict=True)
        pairs = {(row[at], image.parent.name) for (_, row), image in listed if image and at < len(row)}
        labels, homes = {label for label, _ in pairs}, {home for _, home in pairs}
        are_classes = not any(subset_named(home) or home in files.IMAGE_FOLDERS for home in homes)
        is_one_to_one = 1 < len(pairs) == len(labels) == len(homes) and labels.isdisjoint(homes)
        return are_classes and (is_one_to_one or (bool(pairs) and all(label == home for label, home in pairs)))

    @cached_property
    def has_class_folders(self) -> bool:
        return len(_name_class_folders(files_under(self.folder))) > 1


def _list_tables(folder: Path) -> list[Path]:
    homes = folder, find_subfolder(folder, "annotations", "labels", "metadata", "meta", "data")
    tables = [file for home in homes for file in files_in(home, {".csv", ".tsv"}) if not _RESULTS.search(file.name)]
    lists = [file for file in files_in(folder, {".txt"}) if subset_in(file.stem)]
    tables += [file for file in lists if subset_in(file.stem) == "test" or mentions(file, _LIST_ROW)]
    tables += [file for file in files_in(folder, {".json"})[:5] if mentions(file, '"annotator":')]  # Label Studio's
    tables += filter(None, [find_child(folder, "metadata.jsonl", "bounding_boxes.labels", "info.labels")])
    return [file for file in tables if file.name.lower() not in _ROBOFLOW]


def _list_roboflows(folder: Path) -> list[Path]:
    return list(filter(None, [find_child(folder, *_ROBOFLOW)]))


def _list_create_ml(folder: Path) -> list[Path]:
    found = files_in(folder, {".json"})[:5]
    return [file for file in found if file.name.lower().endswith("createml.json") or mentions(file, '"coordinates":')]


def _find(has_boxes: bool, list_files: Callable[[Path], list[Path]], folder: Path, kind: Kind | None) -> list[Part]:
    tables = [file for file in list_files(folder) if not (has_boxes and file.suffix.lower() == ".txt")]
    if not tables or len(tables) > _MOST_TABLES or not has_images(folder):
        return []
    opened = [file for file in tables if subset_in(file.stem) != "test"] or tables
    parts = [part for file in opened for part in _make_parts(folder, file, has_boxes)]
    # A table of a subset that is faulty is reported when it is read, and one of the test subset stays unopened.
    covered = {part.subset for part in parts} | {None}
    missing = [file for file in tables if parts and subset_in(file.stem) not in covered]
    missing = [file for file in missing if file not in {part.path for part in parts}]
    return parts + [Part(f, subset_in(f.stem), partial(_read_file, folder, f), parts[0].task) for f in missing]


def _make_parts(folder: Path, file: Path, has_boxes: bool) -> list[Part]:
    task = TaskType.DETECTION if has_boxes else TaskType.CLASSIFICATION
    faulty = [Part(file, subset_in(file.stem), partial(_read_file, folder, file), task)]  # reading it says why
    try:
        table = _Table(folder, file)
        if not (table.columns and table.is_labelled and bool(table.columns.box) == has_boxes):
            return faulty if file.name.lower() == _ROBOFLOW[not has_boxes] else []
        if (table.columns.is_guessed and table.has_class_folders) or table.repeats_folders:
            if not table.columns.split:
                return []
            table.columns = replace(table.columns, label=None)
        subsets = dict.fromkeys(table.subsets or [""])
        return [Part(file, each or subset_in(file.stem), partial(_read, table, each), task) for each in subsets]
    except MALFORMED:
        return faulty if file.name.lower() in _ROBOFLOW or mentions(file, _OF_IMAGES) else []


def _name_class_folders(images: Iterable[Path]) -> set[str]:
    """The names of the images' folders that could be classes."""
    names = {image.parts[-2] for image in images}
    return {name for name in names if not subset_in(name) and name.lower() not in map(str.lower, files.IMAGE_FOLDERS)}


def repeats_folders(folder: Path, file: Path) -> bool:
    with suppress(*MALFORMED):
        return _Table(folder, file).repeats_folders
    return False


def _read_file(folder: Path, file: Path, findings: Findings, task: TaskType | None) -> Contents:
    table = _Table(folder, file)
    check_one_subset(table.subsets)
    return _read(table, "", findings, task)


def _read(table: _Table, subset: str, findings: Findings, task: TaskType | None) -> Contents:
    """With a `subset`, the table has the rows of others too."""
    folder, file, header, columns = table.folder, table.file, table.header, table.columns
    if not (columns and table.is_labelled):
        if subset_in(file.stem) == "test" or (not table.rows and subset_in(file.stem) == "val"):
            return Contents([])
        needed = "a column of image names, and one of labels or four for a box"
        raise Malformed(f"it needs {needed}, but has {', '.join(header)}")
    rows = [row for row, own in zip(table.rows, table.subsets, strict=True) if own == subset] if subset else table.rows
    # Without a column for it, the images' own folders gave the subset.
    own = None if columns.split or subset_named(folder.name) else subset_in(file.stem)
    homes_of_subset = files.ImageFinder(folder, subset if columns.split else None, findings).own
    finder = files.ImageFinder(folder, own, findings, *homes_of_subset)
    if columns.label is not None:
        logger.info("The labels are those of the column '%s' of %s.", header[columns.label], file.name)
    elif columns.box:
        logger.info("%s has no column of labels, so its boxes are of one class, '%s'.", file.name, UNNAMED_CLASS)
    for at in sorted(set(range(len(header))) - columns.used):
        findings.skip(file, *[header[at]] * sum(at < len(row) and bool(row[at]) for _, row in rows))
    find = cache(finder.find)
    samples: dict[Path, Sample] = {}
    add = _make_box_reader(table.rows, columns) if columns.box else _make_label_reader(table, columns, task)
    for number, row in rows:
        with findings.parsing(file, f"{'Line' if file.suffix.lower() in _TEXT_TABLES else 'Entry'} {number}"):
            if len(row) > len(header) and any(row[len(header) :]):
                raise Malformed(f"it has {len(row)} cells, but the header has {len(header)}")
            row = row + [""] * (len(header) - len(row))
            if not row[columns.image]:
                raise Malformed("it names no image")
            if image := find(row[columns.image], file):
                add(samples.setdefault(image, Sample(image, file)), row)
    homes = _name_class_folders(samples)
    if columns.is_labelled and not columns.box and len(homes) > 1 and not table.repeats_folders:
        message = f"The labels are taken from it, and not from folders such as {' and '.join(sorted(homes)[:2])}."
        findings.warn(file, "table over class folders", message)
    labels = [label_name(header[column]) for column in columns.marks]
    return Contents([*samples.values(), *_list_background_images(table, finder)], labels)


def _list_background_images(table: _Table, finder: files.ImageFinder) -> Iterator[Sample]:
    """A table of boxes has no row for an image without objects. A labelling tool's export has."""
    file, columns = table.file, table.columns
    is_alone = bool(subset_in(file.stem)) or len(files_in(file.parent, {file.suffix.lower()})) == 1
    is_export = file.suffix.lower() not in (".csv", ".tsv") or table_columns.STUDIO_COLUMN in table.header
    if columns and columns.box and not columns.split and is_alone and not is_export:
        homes = finder.own if finder.subset else sorted({Path(image).parent for image in finder.found})
        for image in (image for home in homes for image in files_in(home) if str(image) not in finder.found):
            yield Sample(image, file if file.name.lower() in _ROBOFLOW else image)


def _make_label_reader(table: _Table, columns: Columns, task: TaskType | None) -> RowReader:
    def add_marked(sample: Sample, row: Row) -> None:
        if wrong := [row[column] for column in columns.marks if row[column].lower() not in MARKS]:
            raise Malformed(f"'{wrong[0]}' is neither 0 nor 1")
        sample.tags += [label_name(table.header[column]) for column in columns.marks if MARKS[row[column].lower()]]

    def add_folder(sample: Sample, _: Row) -> None:
        sample.tags.append(label_name(sample.image.parent.name))

    if (column := columns.label) is None:
        return add_marked if columns.marks else add_folder
    cells = {row[column] for _, row in table.rows if column < len(row)}
    separator, verdicts = _choose_separator(key_of(table.header[column]), cells), {}
    of_one = stated_verdict(table.header[column]) or (None if columns.is_guessed else ANOMALOUS)  # is_good, label
    if task and task.is_anomaly and of_one and all(cell.lower() in MARKS for cell in cells):
        verdicts = {cell: NORMAL if MARKS[cell.lower()] == (of_one == NORMAL) else ANOMALOUS for cell in cells if cell}

    def add(sample: Sample, row: Row) -> None:
        cell = "" if row[column] in _MISSING else verdicts.get(row[column], row[column])
        if re.match(r"\[?\s*\{.*:", cell):
            raise Malformed(f"its column '{table.header[column]}' holds JSON, and not the names of classes")
        names = re.split(separator, cell)
        if re.fullmatch(r"\[.*\]", cell):
            names = ["".join(found) for found in re.findall(r"""'([^']*)'|"([^"]*)"|([^][,\s][^][,]*)""", cell)]
        sample.tags += [label_name(re.sub(r"^(\d+)\.0$", r"\1", name)) for name in names if name.strip()]

    return add


def _choose_separator(column: str, cells: set[str]) -> str:
    """A pattern. Spaces and commas also occur in names, so they separate only where the parts stand alone too."""
    is_plural = column in ("labels", "tags", "classes", "categories", "target")
    for sign in ", ":
        stand_alone = [all(part.strip() in cells for part in cell.split(sign)) for cell in cells if sign in cell]
        separates = any(stand_alone) if is_plural or sign == "," else len(stand_alone) > 1 and all(stand_alone)
        if separates or (stand_alone and column == "tags"):
            return f"[|;{sign}]"
    return "[|;]"


def _make_box_reader(rows: table_columns.Rows, columns: Columns) -> RowReader:
    def numbers(row: Row) -> list[float]:
        cells = [row[column].replace(",", ".") for column in columns.box]
        if len(cells) == 1:
            cells = row_fields(row[columns.box[0]].strip("[]()"))
        if any(cells) and (len(cells) != 4 or not all(cells)):
            raise Malformed("its box does not have four numbers")
        return [float(cell) for cell in cells if cell]

    _refuse_grouped_digits([cell for _, row in rows for at, cell in enumerate(row) if at in columns.box])
    boxes: list[list[float]] = []
    for _, row in rows[:: 1 + len(rows) // _SNIFFED_ROWS]:
        with suppress(*MALFORMED):
            boxes += filter(None, [numbers(row)])
    is_fractional = bool(boxes) and max(map(max, boxes)) <= 1.01
    if boxes and columns.to_corners is box_from_origin:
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
            sample.shapes.append(Shape(name, columns.to_corners(*box) if columns.to_corners else box, crowd=crowd))

    return add


def _refuse_grouped_digits(cells: Sequence[str]) -> None:
    """A spreadsheet's 1,205 may be a thousand where it stands among whole numbers, or beside the other decimal sign."""
    others = [cell for cell in cells if cell and not cell.isdigit()]
    grouped = [cell for cell in others if _THOUSANDS.fullmatch(cell)]
    is_among_whole = grouped == others and any(map(str.isdigit, cells))
    has_both_signs = all(any(sign in cell for cell in others) for sign in ".,")
    if grouped and (is_among_whole or has_both_signs):
        raise Malformed(f"'{grouped[0]}' could be a fraction or over a thousand, so leave out thousands separators")


def _find_verdicts(folder: Path, kind: Kind | None) -> list[Part]:
    """Labelled images as an anomaly set, where that is asked for."""
    if kind is not Kind.ANOMALY:
        return []
    parts = _find(False, _list_roboflows, folder, kind) or _find(False, _list_tables, folder, kind)
    parts = parts or datumaro.find(folder, kind)
    first = min(parts, key=lambda part: part.subset not in (None, "train"), default=None)
    return [replace(part, read=partial(_read_verdicts, part, first or part)) for part in parts]


def _read_verdicts(part: Part, training: Part, findings: Findings, task: TaskType | None) -> Contents:
    samples = list(part.read(findings, task).samples)
    learned = samples if training is part else training.read(Findings(findings.root, []), task).samples
    has_good = any(map(is_good_name, {tag for sample in (*samples, *learned) for tag in sample.tags}))
    for sample in samples:
        if not sample.tags:
            findings.warn(sample.image, "image without a label", "It has no label; left out.")
        elif len(verdicts := {judge([tag], has_good) for tag in sample.tags}) > 1 or None in verdicts:
            raise Malformed(f"of '{' and '.join(sample.tags)}', {unclear_verdict('label').rstrip('.')}")
        else:
            findings.skip(part.path, *("kind of defect" for tag in sample.tags if not stated_verdict(tag)))
            sample.tags = list(filter(None, verdicts))
    return Contents([sample for sample in samples if sample.tags])


VERDICTS = Format("label_table", frozenset({Kind.ANOMALY}), _find_verdicts)
FORMATS = (
    Format("roboflow_create_ml", OBJECT_KINDS, partial(_find, True, _list_create_ml)),
    Format("roboflow_tensorflow", OBJECT_KINDS, partial(_find, True, _list_roboflows)),
    Format("roboflow_multiclass", frozenset({Kind.LABELS}), partial(_find, False, _list_roboflows)),
    Format("box_table", OBJECT_KINDS, partial(_find, True, _list_tables), companions=r"\.labels$"),
    Format("label_table", frozenset({Kind.LABELS}), partial(_find, False, _list_tables), companions=r"\.labels$"),
)
