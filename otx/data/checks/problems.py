"""Faults in a dataset, collected so that one pass reports them all."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from xml.etree.ElementTree import ParseError

from otx.api.errors import InputError

_WRONG_STRUCTURE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
MALFORMED = (*_WRONG_STRUCTURE, SyntaxError, csv.Error, OSError)  # what parsing a faulty file raises
NO_GOOD_IMAGES = "no good images"
MALFORMED_ANNOTATION = "malformed annotation"
UNREADABLE_IMAGE, UNREADABLE_VIDEO = "unreadable image", "unreadable video"
REPEATED_IMAGE = "image repeated across splits"
_NOT_A_NUMBER = re.compile(r"(?:could not convert string to float|invalid literal for int.*?): (?:np\.str_\()?([^)]*)")


class Malformed(ValueError):
    """A fault in an annotation file, as a clause that follows "cannot be read:"."""


def cause_of(error: BaseException) -> str:
    """Why parsing failed, in terms of the file. Python's own messages speak of the code."""
    if isinstance(error, Malformed | InputError):
        return str(error).rstrip(".")
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON at line {error.lineno}, column {error.colno}"
    if isinstance(error, ParseError):
        return f"it is not valid XML at line {error.position[0]}, column {error.position[1] + 1}"
    if isinstance(error, UnicodeError):
        return "it is not text in UTF-8, UTF-16 or Windows-1252"
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if number := _NOT_A_NUMBER.match(str(error)):
        return f"{number[1]} is not a {'whole ' * str(error).startswith('invalid')}number"
    return "a value is missing, or is not of the kind that the format has there"


@dataclass(frozen=True, slots=True)
class Problem:
    severity: Literal["warning", "error"]
    file: str
    message: str
    kind: str  # groups problems that have one cause


@dataclass(frozen=True)
class Findings:
    """What reading one data root has found, consumed and passed over. `accounting` reports all the rest."""

    root: Path
    problems: list[Problem]
    prefix: str = ""  # tells the files of several roots apart
    accounted: set[str] = field(default_factory=set)  # the files that were used or reported
    unused: Counter[str] = field(default_factory=Counter)  # how often each field or column was not used
    first_unused: dict[str, Path] = field(default_factory=dict)

    def relative(self, file: Path) -> str:
        text, root = str(file), f"{self.root}{os.sep}"
        return (text[len(root) :] if text.startswith(root) else os.path.relpath(file, self.root)).replace(os.sep, "/")

    def name(self, file: Path) -> str:
        return str(file) if file == self.root else self.prefix + self.relative(file)

    def warn(self, file: Path, kind: str, message: str) -> None:
        self.use(file)
        self.problems.append(Problem("warning", self.name(file), message, kind))

    def error(self, file: Path, kind: str, message: str) -> None:
        self.use(file)
        self.problems.append(Problem("error", self.name(file), message, kind))

    def lack_image(self, file: Path, name: str) -> None:
        """Record that an annotation file names an image that is not there."""
        self.error(file, "missing image", f"The image '{name}' is missing. Add it or remove its entry.")

    def use(self, *files: Path | None) -> None:
        """Record files as consumed. Those that a `Sample` names need no call."""
        self.accounted.update(map(str, filter(None, files)))

    def skip(self, file: Path, *fields: str) -> None:
        """Record fields, columns or kinds of annotation that the file has and the task does not use."""
        for name in fields:
            self.unused[name] += 1
            self.first_unused.setdefault(name, file)

    @contextmanager
    def parsing(self, file: Path, entry: str = "The file") -> Iterator[None]:
        """Record a parsing failure inside the block as an error, and go on after it."""
        try:
            yield
        except MALFORMED as error:
            cause = cause_of(error)
            self.error(file, MALFORMED_ANNOTATION, f"{entry} cannot be read: {cause}. Correct or export it again.")
