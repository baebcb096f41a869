"""DOTA: a text file for each image, with four corners, a class name and a difficulty on each line."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data.documents import label_name, mentions, read_lines
from otx.data.files import IMAGE_FOLDERS, files_under, paired, subfolder, subset_pairs, unannotated
from otx.data.problems import Findings
from otx.data.records import OBJECT_KINDS, Contents, Format, Kind, Part, Sample, Shape

_ROW = r"(?m)^\s*(?:[-+\d.e]+\s+){8}\S"


def find(folder: Path, kind: Kind | None) -> list[Part]:
    images = subfolder(folder, *IMAGE_FOLDERS)
    labels = subfolder(folder, "labelTxt", "labelTxt-v1.0", "labelTxt-v1.5", "labelTxt-v2.0", "annfiles")
    if not images or not labels:
        return []
    return [
        Part(own_labels or own_images, subset, partial(_read, own_images, own_labels), TaskType.ROTATED_DETECTION)
        for subset, own_images, own_labels in subset_pairs(images, labels)
    ]


def _read(images: Path, labels: Path | None, findings: Findings, task: TaskType | None) -> Contents:
    def samples() -> Iterator[Sample]:
        files = list(files_under(labels, {".txt"}))
        for image, file in paired(images, files, labels, findings, partial(mentions, pattern=_ROW)):
            sample = Sample(image, file or image)
            if file is None:
                unannotated(image, findings)
            else:
                with findings.parsing(file):
                    sample.shapes += _shapes(file, findings)
            yield sample

    return Contents(samples())


def _shapes(file: Path, findings: Findings) -> Iterator[Shape]:
    for number, line in read_lines(file):
        if re.match(r"(imagesource|gsd|acquisition dates?)\s*:", line, re.IGNORECASE):
            continue
        with findings.parsing(file, f"Line {number}"):
            fields = line.split()
            if len(fields) < 9:
                raise ValueError(f"it has {len(fields)} values, not eight coordinates and a class name")
            name = fields[8:-1] if len(fields) > 9 and fields[-1] in ("0", "1", "2") else fields[8:]
            yield Shape(label_name(" ".join(name)), polygons=[[float(value) for value in fields[:8]]], rotated=True)


FORMAT = Format("dota", OBJECT_KINDS, find)
