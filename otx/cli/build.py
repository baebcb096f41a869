"""`otx build`."""

from typing import Any

import otx
from otx.cli import flags
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add("template", "--task", "--train-type", *flags.TRAINING_DATA, "--test-data-roots", "--test-ann-files")
    parser.add(*flags.UNLABELED_DATA)
    parser.add_argument("--workspace", "-o", "--output", metavar="DIR", help="Default: ./otx-workspace-<TASK>.")
    parser.add_argument("--model", metavar="NAME", help="The template, by its name.")
    parser.add_argument("--backbone", metavar="NAME", help="A backbone that `otx find --backbone` lists.")
    parser.add("--seed", "--deterministic", "--force", "params")


def run(arguments: dict[str, Any], terminal: Terminal) -> None:
    terminal.say(f"The workspace is {otx.build(**arguments)}. Run `otx train` in it.")
