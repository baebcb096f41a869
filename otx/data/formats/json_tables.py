"""The files of Label Studio, Edge Impulse, Hugging Face and Create ML, as tables with a row for each label or box."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from otx.data.checks.problems import Malformed
from otx.data.documents import Record, mentions, read_json, read_lines
from otx.data.files import files_in, find_child

STUDIO_COLUMN = "annotation_id"


def find_exports(folder: Path) -> list[Path]:
    studio = [file for file in files_in(folder, {".json"})[:5] if mentions(file, '"annotator":')]
    return [*studio, *filter(None, [find_child(folder, "metadata.jsonl", "bounding_boxes.labels", "info.labels")])]


def find_create_ml(folder: Path) -> list[Path]:
    files = files_in(folder, {".json"})[:5]
    return [file for file in files if file.name.lower().endswith("createml.json") or mentions(file, '"coordinates":')]


def read_records(file: Path) -> Iterator[tuple[int, Record]]:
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


def flatten(records: Iterable[tuple[int, Record]]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """A header and numbered rows."""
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
