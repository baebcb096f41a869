"""`otx explain`."""

from typing import Any

import otx
from otx.cli import flags
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add(*flags.MODEL, "--input")
    parser.add_argument(
        "--explain-algorithm", metavar="NAME", help="ClassWiseSaliencyMap (default), ActivationMap or EigenCAM."
    )
    parser.add_argument("--process-saliency-maps", action="store_true", help="Write coloured maps and overlays as PNG.")
    parser.add_argument("--explain-all-classes", action="store_true", help="Not only the predicted ones.")
    parser.add_argument("--overlay-weight", type=float, help="The map's share of an overlay. Default: 0.5.")
    parser.add(*flags.RESULTS)


def run(arguments: dict[str, Any], terminal: Terminal) -> None:
    otx.explain(**arguments, progress=terminal.progress)
