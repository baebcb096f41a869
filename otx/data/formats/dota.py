"""DOTA: a text file for each image, with four corners, a class name and a difficulty on each line."""

import re
from functools import partial
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data.checks.problems import Findings, Malformed
from otx.data.documents import label_name, mentions, read_lines, row_fields
from otx.data.files import IMAGE_FOLDERS, files_under, find_subfolder, pair_parts, pair_with_annotations, read_samples
from otx.data.records import OBJECT_KINDS, Contents, Format, Kind, Part, Sample, Shape

_ROW = r"(?m)^\s*(?:[-+\d.e]+[\s,;|]+){8}\S"


def find(folder: Path, kind: Kind | None) -> list[Part]:
    images = find_subfolder(folder, *IMAGE_FOLDERS)
    labels = find_subfolder(folder, "labelTxt", "labelTxt-v1.0", "labelTxt-v1.5", "labelTxt-v2.0", "annfiles")
    return pair_parts(images, labels, _read, TaskType.ROTATED_DETECTION) if images and labels else []


def _read(images: Path, labels: Path | None, findings: Findings, task: TaskType | None) -> Contents:
    texts = list(files_under(labels, {".txt"}))
    pairs = pair_with_annotations(images, texts, labels, findings, partial(mentions, pattern=_ROW))
    return Contents(read_samples(pairs, _describe, findings))


def _describe(sample: Sample, findings: Findings) -> None:
    for number, line in read_lines(sample.origin):
        if re.match(r"(imagesource|gsd|acquisition dates?)\s*:", line, re.IGNORECASE):
            continue
        with findings.parsing(sample.origin, f"Line {number}"):
            fields = row_fields(line)
            if len(fields) < 9:
                raise Malformed(f"it has {len(fields)} values, not eight coordinates and a class name")
            difficulty = fields.pop() if len(fields) > 9 and fields[-1] in ("0", "1", "2") else "0"
            name = label_name(" ".join(fields[8:]))
            corners = [float(value) for value in fields[:8]]
            sample.shapes.append(Shape(name, polygons=[corners], crowd=difficulty != "0", rotated=True))


FORMAT = Format("dota", OBJECT_KINDS, find)
