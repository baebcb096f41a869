"""Which tasks a dataset can teach."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import otx
from otx.api.errors import InputError

# What follows from the annotations that otx has found: an outline gives a box, and so on.
_ALSO = {
    "INSTANCE_SEGMENTATION": ["DETECTION", "ROTATED_DETECTION", "SEGMENTATION"],
    "ROTATED_DETECTION": ["DETECTION"],
    "ANOMALY_CLASSIFICATION": ["ANOMALY_DETECTION", "ANOMALY_SEGMENTATION"],
}


def describe_dataset(root: Path) -> dict[str, Any]:
    """The result of `otx.check`, with the suitable `tasks`, the likeliest first."""
    report = check_dataset(root)
    tasks = [report["task"]]
    if report["task"] == "CLASSIFICATION":
        with suppress(InputError):  # unless one of the classes is that of the good images
            if not _has_errors(check_dataset(root, "ANOMALY_CLASSIFICATION")):
                tasks.append("ANOMALY_CLASSIFICATION")
    return report | {"tasks": [*tasks, *_ALSO.get(tasks[-1], ())], "has_errors": _has_errors(report)}


def check_dataset(root: Path, task: str | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        return otx.check(root, task=task, output=scratch)


def _has_errors(report: dict[str, Any]) -> bool:
    return any(problem["severity"] == "error" for problem in report["problems"])
