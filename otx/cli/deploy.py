"""`otx deploy`."""

from typing import Any

import otx
from otx.cli import flags
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add(*flags.MODEL, *flags.RESULTS)


def run(arguments: dict[str, Any], terminal: Terminal) -> None:
    terminal.say(str(otx.deploy(**arguments).weights))
