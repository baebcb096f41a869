"""`otx check`."""

from collections import Counter
from typing import Any

import otx
from otx.api.errors import InputError
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add_argument("data", metavar="DATA", help="A dataset's folder; several with commas between them.")
    parser.add("--task", "--output", "--force")


def run(arguments: dict[str, Any], terminal: Terminal) -> None:
    report = otx.check(**arguments)
    subsets, problems = report["subsets"], report["problems"]
    terminal.say(f"Task {report['task']}, format {report['format']}")
    rows = [[label, *(subset["labels"].get(label, 0) for subset in subsets.values())] for label in report["labels"]]
    terminal.table(["Label", *subsets], [*rows, ["(images)", *(subset["images"] for subset in subsets.values())]])
    counts, shown = Counter((problem["severity"], problem["kind"]) for problem in problems), Counter[Any]()
    for problem in sorted(problems, key=lambda problem: (problem["severity"] == "error", problem["kind"])):
        key = problem["severity"], problem["kind"]
        shown[key] += 1
        if shown[key] == 1:
            terminal.say(f"{key[0]}: {key[1]} ({counts[key]})")
        if shown[key] <= 5:
            terminal.say(f"  {problem['file']}: {problem['message']}")
    errors = sum(problem["severity"] == "error" for problem in problems)
    if errors:
        raise InputError(f"The data has {errors} errors, so training would refuse it. check.json lists them all.")
    terminal.say(f"No errors, {len(problems)} warnings.")
