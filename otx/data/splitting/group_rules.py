"""The groups that a user states with `--group-by`: a regular expression, or a table."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from otx.api.errors import InputError
from otx.data.documents import read_table
from otx.runtime.items import Item

_TABLE_SUFFIXES = (".csv", ".tsv")


def is_group_table(group_by: str) -> bool:
    r"""Whether it names a file. A regular expression may end in the same letters, as `\.csv` does."""
    return group_by.lower().endswith(_TABLE_SUFFIXES) and not group_by[:-4].endswith("\\")


def group_names(items: Sequence[Item], group_by: str) -> list[str]:
    """Each item's group: from a table, or what a regular expression or its first group finds in the item's path."""
    if is_group_table(group_by):
        table = _read_groups(Path(group_by))
        names = [next(filter(None, map(table.get, _endings(item.name))), None) for item in items]
    else:
        try:
            matches = [re.search(group_by, item.name) for item in items]
        except re.error as error:
            raise InputError(
                f"group_by '{group_by}' is neither a .csv file nor a regular expression: {error}."
            ) from error
        names = [match and match[min(1, match.re.groups)] for match in matches]
    if lost := [item.name for item, name in zip(items, names, strict=True) if not name]:
        raise InputError(f"group_by '{group_by}' gives no group for {len(lost)} images, such as {', '.join(lost[:3])}.")
    return [name or "" for name in names]


def _endings(path: str) -> Iterable[str]:
    """The path, then the path without its first folder, and so on down to the file name."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").casefold().split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _read_groups(file: Path) -> dict[str, str]:
    """The group for each ending of each image's path. An ending that two groups share is left out."""
    try:
        header, rows = read_table(file, "group")
        image, group = ([name.casefold() for name in header].index(name) for name in ("image", "group"))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read {file}: {error}. Save it again as CSV in UTF-8.") from error
    except (KeyError, ValueError) as error:
        raise InputError(f"{file}: needs a header with the columns image and group.") from error
    stated: dict[str, str] = {}
    implied = defaultdict(set)
    for number, row in rows:
        if len(row) <= max(image, group) or not (row[image] and row[group]):
            raise InputError(f"{file}: line {number} needs both an image and a group.")
        whole, *shorter = _endings(row[image])
        name = unicodedata.normalize("NFKC", row[group]).casefold()
        if stated.setdefault(whole, name) != name:
            raise InputError(f"{file}: line {number} puts {row[image]} in a second group. Keep one of the two.")
        for ending in shorter:
            implied[ending].add(name)
    return {ending: min(names) for ending, names in implied.items() if len(names) == 1} | stated
