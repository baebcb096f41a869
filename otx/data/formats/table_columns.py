"""A table's rows, from CSV or from the JSON of Label Studio, Edge Impulse and others, and what its columns mean."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from otx.data.checks.problems import Malformed
from otx.data.documents import Record, key_of, parse_table, read_json, read_lines
from otx.data.files import OTHER_SUBSETS, subset_named
from otx.data.shapes import box_from_centre, box_from_origin
from otx.runtime.inputs import IMAGE_SUFFIXES

STUDIO_COLUMN = "annotation_id"
Row = list[str]
Rows = list[tuple[int, Row]]  # numbered
BoxForm = Callable[[float, float, float, float], Sequence[float]] | None

MARKS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no", ""), False)

# Headers in lower case, without spaces or signs, in order of preference.
_IMAGE = (
    *("filepath", "filepaths", "imagepath", "imgpath", "path", "filename", "filenames", "file", "fname", "imagename"),
    *("imagefile", "imgname", "image", "images", "img", "imageid", "imgid", "photo", "picture", "idcode", "frame"),
    *("id", "name"),
)
_LABEL = (
    *("labelname", "classname", "categoryname", "label", "labels", "class", "classes", "category", "categories"),
    *("truelabel", "trueclass", "groundtruth", "truth", "gt", "classid", "labelid", "categoryid", "classindex"),
)
_KIND_OF_LABEL = (
    *("tags", "tag", "breed", "species", "diagnosis", "dx", "target", "choice", "defect", "defecttype", "type"),
    *("level", "grade", "actual"),
)
_SPLIT = ("split", "subset", "datasplit", "splitname", "partition")
_MAYBE_SPLIT = ("set", "dataset", "usage", "phase", "stage", "mode", "fold")
_SPLIT_FLAG = re.compile("(?:is|in|for)?(train|val|test)(id|idation|ing)?(set)?")
_SUBSETS = {"dev": "val", "devel": "val", "development": "val", "publictest": "val", "privatetest": "test"}
_CORNERS = ("xmin ymin xmax ymax", "x1 y1 x2 y2", "left top right bottom", "xtl ytl xbr ybr", "minx miny maxx maxy")
_CENTRES = ("xcenter ycenter", "xcentre ycentre", "centerx centery", "cx cy", "xc yc")
_ORIGINS = ("x y", "left top", "xmin ymin")
_SIDES = ("bboxwidth bboxheight", "boxwidth boxheight", "w h", "width height")
_GEOMETRY = re.compile(
    r"(.*(rle|pixels|mask|polygon|points|box|roi|shape|segment|coord|angle|rotation).*)|[xy]\d?|[xy]m.."
)
_NO_LABEL = re.compile(
    r"|unnamed\d*|index|.*((?<!cubo)id|url|date|time|size|width|height|group|patient|fold|source|caption|text|note|comment"
    r"|author|licen[cs]e|hash|score|confidence|description|captured|(?:cre|upd)atedat|annotator|area|split)s?"
    r"|occluded|truncated|pose|track|keyframe|colou?r|supercategory|kindofdefect|(file)?name|path|isbbox|metadata"
)
_PREDICTED = re.compile("(y|model)?(pred|guess).*|.*(pred|predicted|prediction)s?")
_LIKE_LABEL = re.compile("class|label|categor|^cls$")
_IMAGE_NAME = re.compile(rf"\w({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?!\w)", re.IGNORECASE)
_LISTED = re.compile(r'"?(.+?\.\w{3,4})"?\s+(\S.*)')
_TITLE_LINES = 20


def _read_records(file: Path) -> Iterator[tuple[int, Record]]:
    """A numbered record for each image."""
    if file.suffix.lower() == ".jsonl":
        for number, line in read_lines(file):
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise Malformed(f"it is not valid JSON at line {number}, column {error.colno}") from error
    elif isinstance(document := read_json(file), list):
        yield from enumerate(map(_read_entry, document), 1)
    elif "boundingBoxes" in document:
        yield from enumerate(({"image": name, "objects": own} for name, own in document["boundingBoxes"].items()), 1)
    else:
        for number, entry in enumerate(document["files"], 1):
            label = {"label": (entry.get("label") or {}).get("label")}
            content = {"objects": entry["boundingBoxes"]} if "boundingBoxes" in entry else label
            yield number, {"image": entry["path"], "split": entry.get("category"), **content}


def _read_entry(entry: Record) -> Record:
    if STUDIO_COLUMN in entry:
        return entry
    objects = entry["annotation"] if "annotation" in entry else entry["annotations"]
    return {"image": entry.get("imagefilename") or entry["image"], "objects": objects}


def _flatten(records: Iterable[tuple[int, Record]]) -> tuple[Row, Rows]:
    rows, images = [], set()
    for number, record in records:
        if STUDIO_COLUMN in record and "image" in record:
            record["image"] = unquote(record["image"].rpartition("?d=")[2])
            if record["image"] in images:
                raise Malformed(f"{record['image']} is annotated twice, and only one of the two can be right")
            images.add(record["image"])
        nested = [name for name, value in record.items() if str(value).startswith(("{", "[{", "[]"))]
        nested = [name for name in nested if name == "objects" or STUDIO_COLUMN in record]
        parts = [part for name in nested for part in _split_cell(name, record.pop(name))]
        rows += [(number, record | part) for part in parts or [{}]]
    header = list(dict.fromkeys(name for _, row in rows for name in row))
    return header, [(number, [_as_cell(row.get(name)) for name in header]) for number, row in rows]


def _split_cell(name: str, value: Any) -> Iterator[Record]:
    value = json.loads(value) if isinstance(value, str) else value or []
    if name == "objects" and isinstance(value, dict):  # a list for each field
        value = [dict(zip(value, own, strict=True)) for own in zip(*value.values(), strict=True)]
    for entry in value if isinstance(value, list) else [value]:
        if name == "objects":
            names = ("cx", "cy", "w", "h") if "coordinates" in entry else ("x", "y", "w", "h")
            sides = entry.pop("coordinates", entry)
            box = entry.pop("bbox", None) or [sides.pop(key) for key in ("x", "y", "width", "height")]
            yield entry | dict(zip(names, box, strict=True))
        elif "choices" in entry:
            yield from ({name: choice} for choice in entry["choices"])
        elif "rectanglelabels" in entry and not entry.get("rotation"):
            width, height = entry["original_width"], entry["original_height"]
            sides = {"x": width, "y": height, "width": width, "height": height}
            box = {key[0]: entry[key] * side / 100 for key, side in sides.items()} | {"width": width, "height": height}
            yield from (box | {"class_name": label} for label in entry["rectanglelabels"])
        else:
            raise Malformed(f"'{name}' holds more than choices and upright boxes, so it needs the JSON export")


def _as_cell(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Columns:
    """Positions in a row."""

    image: int
    label: int | None = None
    marks: Sequence[int] = ()  # a column of 0 and 1 for each label
    box: Sequence[int] = ()  # four columns, or one that holds four numbers
    to_corners: BoxForm = None  # for a box that has a width and a height
    size: Sequence[int] = ()  # the image's height and width
    split: Sequence[int] = ()  # one column that names the subset, or flags such as is_valid
    ignored: int | None = None
    is_guessed: bool = False  # the header does not say that the column holds labels

    @property
    def used(self) -> set[int | None]:
        return {self.image, self.label, self.ignored, *self.marks, *self.box, *self.size, *self.split}

    @property
    def is_labelled(self) -> bool:
        return self.label is not None or bool(self.marks or self.box)


def carries_no_label(name: str) -> bool:
    """Whether a column or a field is known to hold only facts such as ids, dates and scores."""
    return _NO_LABEL.fullmatch(key_of(name)) is not None


def read_rows(file: Path) -> tuple[Row, Rows]:
    """The header, made up if there is none, and the numbered rows. Titles above the header are passed over."""
    if file.suffix.lower() not in (".csv", ".tsv", ".txt"):
        return _flatten(_read_records(file))
    lines = read_lines(file, is_table=file.suffix.lower() != ".txt")
    if not lines:
        raise Malformed("it is empty")
    if file.suffix.lower() == ".txt":  # Caffe's lists: a path, a space and a label
        matches = [(number, _LISTED.fullmatch(line.strip())) for number, line in lines]
        return ["image", "label"], [(number, list(match.groups()) if match else []) for number, match in matches]
    starts = [at for at, (_, line) in enumerate(lines[:_TITLE_LINES]) if _is_header_or_row(line)]
    start = next((at for at in starts if not lines[at][1].startswith("#")), 0)
    is_row = start > 0 and _IMAGE_NAME.search(lines[start][1])  # then the line above may be a header of unusual names
    if is_row and len(_split_cells(lines[start - 1][1])) == len(_split_cells(lines[start][1])):
        start -= 1
    header, rows = parse_table(lines[start:])
    if STUDIO_COLUMN in header:
        return _flatten((number, dict(zip(header, row, strict=False))) for number, row in rows)
    if not any(map(_IMAGE_NAME.search, header)):
        return header, rows
    names = {2: ["image", "label"], 6: ["image", "xmin", "ymin", "xmax", "ymax", "label"]}  # the second is RetinaNet's
    is_known = len(header) in names and all(re.fullmatch(r"[-\d.,]*", cell) for cell in header[1:-1])
    return names[len(header)] if is_known else ["image"], [(lines[start][0], header), *rows]


def _split_cells(line: str) -> list[str]:
    return [key for key in map(key_of, re.split(r"[,;\t|]", line)) if key]


def _is_header_or_row(line: str) -> bool:
    cells = _split_cells(line)
    return len(cells) > 1 and bool(set(cells) & set(_IMAGE) or _IMAGE_NAME.search(line))


def find_columns(header: Row, rows: Sequence[Row], is_image: Callable[[str], bool]) -> Columns | None:
    """None for a table that names no images, or whose annotations are of a kind that cannot be read."""
    keys = [key_of(name) for name in header]
    values = [[row[at] for row in rows if at < len(row) and row[at]] for at in range(len(keys))]

    def named(names: Sequence[str]) -> list[int]:
        return [at for name in names for at, key in enumerate(keys) if key == name]

    by_suffix = [at for at in (*named(_IMAGE), *range(len(keys))) if any(map(_IMAGE_NAME.search, values[at][:5]))]
    by_stem = (at for at in (*named(_IMAGE), 0) if 2 * sum(map(is_image, values[at][:500])) > len(values[at][:500]))
    image = by_suffix[0] if by_suffix else next(by_stem, None)
    if image is None:
        return None
    distinct = {at: set(own) for at, own in enumerate(values) if at != image}
    marked = [at for at, own in distinct.items() if keys[at] and own and all(each.lower() in MARKS for each in own)]
    split, (box, form) = _find_split(header, distinct), _find_box(keys)
    others = [at for at in distinct if at not in (*split, *box) and not _PREDICTED.fullmatch(keys[at])]
    unread = [at for at in others if _GEOMETRY.fullmatch(keys[at]) and distinct[at] and at not in marked]
    if unread and (not box or any(keys[at] in ("angle", "rotation") for at in unread)):
        return None
    stated, kinds = ([at for at in named(names) if at in others] for names in (_LABEL, _KIND_OF_LABEL))
    # Any word may be a class, even "tag" or "squid", where all the columns are marks.
    marks = [at for at in others if keys[at] and keys[at] not in ("id", "index", "fold", "kfold")]
    possible = [at for at in others if not _NO_LABEL.fullmatch(keys[at]) and at not in unread]
    marks = marks if set(marks) <= set(marked) else [at for at in possible if at in marked and not kinds]
    if len(marks) > 1 and not (box or stated):
        return Columns(image, marks=marks, split=split)
    label = _choose_label(header, rows, stated or kinds or named(["name"] * bool(box)))
    likely = [at for at in possible if _LIKE_LABEL.search(keys[at])]
    if box:
        likely = likely or [at for at in possible if any(re.search(r"[^\W\d_]{2}", each) for each in distinct[at])]
        size = [at for at in named(["imageheight", "imagewidth"]) or named(["height", "width"]) if at not in box]
        ignored = next(iter(named(["difficult", "iscrowd", "isgroupof"])), None)
        label = _choose_label(header, rows, likely) if label is None else label
        return Columns(image, label, (), box, form, size if len(size) == 2 else (), split, ignored)
    if label is None and not likely and len(possible) == 1 and 2 * len(distinct[possible[0]]) <= len(rows):
        return Columns(image, possible[0], split=split, is_guessed=True)
    return Columns(image, _choose_label(header, rows, likely) if label is None else label, split=split)


def _choose_label(header: Row, rows: Sequence[Row], candidates: Sequence[int]) -> int | None:
    """The first of the columns that could hold the labels, if the others only spell the same classes differently."""
    for first, other in ((candidates[0], at) for at in candidates[1:]):
        pairs = {(row[first], row[other]) for row in rows if max(first, other) < len(row)}
        if not len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values())):
            raise Malformed(f"both '{header[first]}' and '{header[other]}' could hold the labels, so remove one")
    return candidates[0] if candidates else None


def _find_split(header: Row, distinct: dict[int, set[str]]) -> list[int]:
    keys = {at: key_of(header[at]) for at, own in distinct.items() if own}
    found = [at for at, key in keys.items() if key in _SPLIT] or [
        at
        for at, key in keys.items()
        if len(distinct[at]) < 10 and key not in _LABEL
        if len(set(map(subset_named, distinct[at])) - {None}) > (key not in _MAYBE_SPLIT)
        or (any(map(subset_named, distinct[at])) and any(map(OTHER_SUBSETS.fullmatch, distinct[at])))
    ]
    if len(found) > 1:
        raise Malformed(f"both '{header[found[0]]}' and '{header[found[1]]}' name subsets, so remove one of them")
    # "valid" alone may rate an image, and "train" among columns of marks is the vehicle.
    others = {"valid"} if set(keys.values()) & set(_LABEL) else {"valid", "train"}
    return found or [at for at, key in keys.items() if _SPLIT_FLAG.fullmatch(key) and key not in others]


def stated_subset(header: Row, row: Row, columns: Sequence[int]) -> str:
    """What a row's columns of the split say. Under `is_train`, a row without any flag is a test row."""
    cells = {key_of(header[at]): row[at] if at < len(row) else "" for at in columns}
    flags = {match[1]: cell for key, cell in cells.items() if (match := _SPLIT_FLAG.fullmatch(key))}
    if unknown := [cell for cell in cells.values() if not flags or cell.lower() not in MARKS]:
        return unknown[0]
    unflagged = "test" if "train" in flags else "train"
    return min((name for name, cell in flags.items() if MARKS[cell.lower()]), default=unflagged)


def assign_subsets(names: Sequence[str], source: str) -> list[str]:
    """The subset for each name. `dev` validates, and `holdout` or `eval` is whichever of test and val is lacking."""
    subsets = {name: subset_named(name) or _SUBSETS.get(name.lower(), "") for name in dict.fromkeys(names)}
    for name in [name for name, subset in subsets.items() if not subset]:
        lacking = [subset for subset in ("test", "val") if subset not in subsets.values()]
        if not (lacking and OTHER_SUBSETS.fullmatch(name)):
            raise Malformed(f"{source} names the subset '{name}', which is none of train, val and test")
        subsets[name] = lacking[0]
    return [subsets[name] for name in names]


def _find_box(keys: Sequence[str]) -> tuple[list[int], BoxForm]:
    bare = [re.sub("^(b?box(?!width$|height$)|roi)(?=.)", "", key) for key in keys]  # bbox_x is x
    forms: list[tuple[str, BoxForm]] = [(names, None) for names in _CORNERS]
    forms += [(f"{centre} {sides}", box_from_centre) for centre in _CENTRES for sides in _SIDES]
    forms += [(f"{origin} {sides}", box_from_origin) for origin in _ORIGINS for sides in _SIDES]
    for names, form in forms:
        if all(name in bare for name in names.split()):
            return [bare.index(name) for name in names.split()], form
    return [keys.index(name) for name in ("bbox", "box") if name in keys][:1], box_from_origin
