"""The names of a report's files. Several commands may share a folder, and none takes another's report."""

import os
from contextlib import suppress
from pathlib import Path

_HEAD_BYTES = 300


def report_paths(folder: Path, command: str) -> tuple[Path, Path]:
    """The page and the list of mistakes."""
    usual = folder / "report.html", folder / "mistakes.csv"
    if _is_of(usual[0], command) or not any(map(os.path.lexists, usual)):
        return usual
    return folder / f"report_{command}.html", folder / f"mistakes_{command}.csv"


def clear_report(folder: Path, command: str) -> None:
    page, mistakes = report_paths(folder, command)
    for path in (mistakes, page):
        path.unlink(missing_ok=True)


def _is_of(page: Path, command: str) -> bool:
    with suppress(OSError), page.open("rb") as file:
        return f'<meta name="generator" content="otx {command}">'.encode() in file.read(_HEAD_BYTES)
    return False
