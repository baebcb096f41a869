"""`otx optimize`."""

from typing import Any

import otx
from otx.cli import flags
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add(*flags.MODEL, *flags.TRAINING_DATA, "--data")
    parser.add_argument("--max-drop", type=float, help="How far the main metric may fall, absolute. Default: 0.01.")
    parser.add_argument("--resume", action="store_true", help="For a .pth: go on from the checkpoint in --output.")
    parser.add("--gpus", "--processes", *flags.RESULTS)


def run(arguments: dict[str, Any], terminal: Terminal) -> None:
    result = otx.optimize(**arguments, progress=terminal.progress)
    sides = result.metrics["before"], result.metrics["after"]
    rows = [[name, *(side["metrics"][name] for side in sides)] for name in sides[0]["metrics"]]
    rows.append(["Size (MB)", *(f"{side['size_bytes'] / 1e6:.1f}" for side in sides)])
    rows.append(["Latency (ms)", *(f"{side['latency_ms']:.1f}" for side in sides)])
    terminal.table(["On validation", "Before", "INT8"], rows)
    terminal.say(f"Quantized {result.metrics['recipe']}: {result.weights}")
