"""`otx predict`."""

from typing import Any

import otx
from otx.cli import flags
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add(*flags.MODEL, "--input")
    parser.add_argument("--threshold", type=float, help="Keep what scores at least this; 0 keeps every candidate.")
    parser.add_argument("--prompts", metavar="FILE", help="JSON with boxes or points, for a visual prompting model.")
    parser.add_argument("--rank", action="store_true", help="List the images by how much labelling them would help.")
    parser.add_argument("--annotation-format", metavar="coco|yolo|cvat", help="Also write files for a labelling tool.")
    parser.add(*flags.RESULTS)


def run(arguments: dict[str, Any], terminal: Terminal) -> None:
    terminal.say(str(otx.predict(**arguments, progress=terminal.progress)))
