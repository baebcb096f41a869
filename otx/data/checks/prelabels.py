"""Keeping pre-labels out of training until someone has corrected them, or has said that they are right."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from otx.api.entities.task_type import TaskType
from otx.data.checks.problems import Findings
from otx.data.documents import read_lines
from otx.data.formats import FORMATS
from otx.data.records import Sample
from otx.runtime.inputs import fold_name

UNCHECKED_FILE = "unchecked_prelabels.txt"
_HEADING = (
    "# format_version 1. These images are left out until their labels change. If one is right, delete its line.\n"
)


def list_unchecked(folder: Path, format_name: str, task: TaskType) -> bytes:
    """The content of UNCHECKED_FILE, for pre-labels that were just written."""
    parts = next(each for each in FORMATS if each.name == format_name).find(folder, None)
    findings = Findings(folder, [])
    samples = (sample for part in parts for sample in part.read(findings, task).samples)
    lines = (f"{_fingerprint(sample, findings)} {findings.relative(sample.image)}\n" for sample in samples)
    return "".join([_HEADING, *lines]).encode(errors="backslashreplace")


def drop_unchecked(samples: Iterable[Sample], findings: Findings) -> Iterator[Sample]:
    """Among pre-labels, an image may also be deleted."""
    if not (listing := findings.root / UNCHECKED_FILE).is_file():
        yield from samples
        return
    unchecked, first = {line.split()[0] for _, line in read_lines(listing)}, len(findings.problems)
    findings.use(listing)
    for sample in samples:
        if _fingerprint(sample, findings) not in unchecked:
            yield sample
            continue
        findings.use(sample.origin)
        message = f"Nobody has corrected it; left out. If it is right, delete its line in {UNCHECKED_FILE}."
        findings.warn(sample.image, "unchecked pre-label", message)
    for at, problem in enumerate(findings.problems[first:], first):
        if problem.kind in ("missing image", "ambiguous image"):  # the second, if other folders have its name
            message = f"{problem.message.partition('. ')[0]}; left out."
            findings.problems[at] = replace(problem, severity="warning", message=message)


def _fingerprint(sample: Sample, findings: Findings) -> str:
    """It stays the same when a tool saves the labels in another order, or with other digits."""
    scale = 1000 if sample.fractional else 1
    shapes = (
        f"{shape.label} {shape.mask['counts'] if shape.mask else np.rint(shape.points() * scale).astype(int).tolist()}"
        for shape in sample.shapes
    )
    content = fold_name(findings.relative(sample.image)), sorted([*sample.tags, *shapes])
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]
