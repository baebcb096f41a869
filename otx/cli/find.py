"""`otx find`. It has a plain argparse parser, since importing jsonargparse would double its time."""

import argparse
import json
import textwrap
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import otx
from otx.api.errors import InputError
from otx.cli.examples import with_examples
from otx.cli.terminal import Terminal
from otx.exporting.deployment.licences import notes_on

AnyParser = TypeVar("AnyParser", bound=argparse.ArgumentParser)

_NOTE_WIDTH = 100
_COLUMNS = {"Task": "task_type", "Id": "id", "Name": "name", "Category": "category"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `otx find --help`.")


def add_flags(parser: AnyParser) -> AnyParser:
    parser.add_argument("--task", help="Only the templates of this task, such as classification.")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--template", action="store_true", help="List templates, which is the default.")
    kind.add_argument("--backbone", nargs="*", metavar="TEXT", help="List the backbones whose names contain TEXT.")
    parser.add_argument("--json", action="store_true", help="Print JSON in place of a table.")
    parser.add_argument("--extra-code-directory", metavar="DIR", help="A folder with your templates and code.")
    parser.add_argument("--debug", action="store_true", help="Log more, and show tracebacks.")
    return parser


def find(words: Sequence[str], summary: str, terminal: Terminal) -> None:
    parser = _Parser(
        "otx find",
        description=with_examples("find", summary),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    flags = add_flags(parser).parse_args(words)
    if flags.extra_code_directory:
        otx.add_code_directory(flags.extra_code_directory)
    found = otx.find(task=flags.task, backbone=flags.backbone)
    if flags.json:
        print(json.dumps(found, indent=2))
        return
    if flags.backbone is not None:
        terminal.table(["Backbone", "Weights"], [list(row.values()) for row in found])
    else:
        header = [*_COLUMNS, "Default", "Input", "Params (M)", "GFLOPs", "INT8 (MB)", "Extra", "Weights"]
        terminal.table(header, list(map(_template_row, found)))
    for note in notes_on(" ".join(row["weights_licence"] for row in found)):
        print(f"\n{textwrap.fill(note, _NOTE_WIDTH)}")


def _template_row(template: dict[str, Any]) -> list[str]:
    units = {"parameters": 1e6, "gflops": 1, "int8_size_bytes": 1e6}
    return [
        *(template[key] for key in _COLUMNS.values()),
        "yes" if template["default"] else "",
        "x".join(map(str, template["input_size"] or "-")),
        *("-" if template[key] is None else f"{template[key] / unit:.1f}" for key, unit in units.items()),
        template["extra"] or "",
        template["weights_licence"],
    ]
