"""`otx quickstart`."""

from typing import Any

import otx
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal
from otx.runtime.machine import tune_process


def add_arguments(parser: Parser) -> None:
    parser.add_argument("data", nargs="?", metavar="DATA", help="A dataset's folder. Default: generated shapes.")
    parser.add_argument("--template", help="A template's id, name or path. Default: chosen from the data.")
    parser.add_argument("-o", "--output", metavar="DIR", help="Default: otx-quickstart.")
    parser.add_argument("--time-budget", metavar="TIME", help="The most time to train for. Default: 2m.")
    parser.add("--force", "params")


def run(arguments: dict[str, Any], terminal: Terminal) -> None:
    tune_process()
    result = otx.quickstart(**arguments, progress=terminal.progress)
    terminal.table(
        [f"On {result['subset']}", "torch", "INT8"],
        [[name, value, result["int8"][name]] for name, value in result["torch"].items()],
    )
    answers = f", and its answers are in {result['predictions']}" if result["predictions"] else ""
    terminal.say(f"The INT8 model is {result['weights']}{answers}")
