"""`otx find`."""

import json
from typing import Any

import otx
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add("--task")
    parser.add_argument("--template", action="store_true", help="List templates, which is the default.")
    parser.add_argument("--backbone", nargs="*", metavar="TEXT", help="List the backbones whose names contain TEXT.")
    parser.add_argument("--json", action="store_true", help="Print JSON in place of a table.")


def run(arguments: dict[str, Any], terminal: Terminal) -> None:
    found = otx.find(task=arguments.get("task"), backbone=arguments.get("backbone"))
    if arguments.get("json"):
        print(json.dumps(found, indent=2))
    elif "backbone" in arguments:
        terminal.table(["Backbone", "Weights"], [list(row.values()) for row in found])
    else:
        rows = [
            [row["task_type"], row["id"], row["name"], row["category"], row["weights_licence"], "yes" * row["default"]]
            for row in found
        ]
        terminal.table(["Task", "Id", "Name", "Category", "Weights", "Default"], rows)
