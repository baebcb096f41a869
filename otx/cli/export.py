"""`otx export`."""

from typing import Any

import otx
from otx.cli import flags
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal
from otx.exporting.options import DEFAULT_OPSET


def add_arguments(parser: Parser) -> None:
    parser.add(*flags.MODEL)
    parser.add_argument("--export-type", metavar="openvino|onnx", help="Default: openvino.")
    parser.add_argument("--half-precision", action="store_true", help="Store the weights as FP16.")
    parser.add_argument("--dump-features", action="store_true", help="Add the outputs saliency_map and feature_vector.")
    parser.add_argument("--opset", type=int, help=f"The ONNX opset. Default: {DEFAULT_OPSET}.")
    parser.add(*flags.RESULTS)


def run(arguments: dict[str, Any], terminal: Terminal) -> None:
    terminal.say(str(otx.export(**arguments).weights))
