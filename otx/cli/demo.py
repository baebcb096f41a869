"""`otx demo`."""

from typing import Any

import otx
from otx.cli import flags
from otx.cli.parsing import Parser
from otx.cli.terminal import Terminal


def add_arguments(parser: Parser) -> None:
    parser.add(*flags.MODEL)
    add = parser.add_argument
    add("-i", "--input", required=True, metavar="PATH", help="An image, a folder, a video or a camera's number.")
    add("--threshold", type=float, help="Draw what scores at least this.")
    add("--prompts", metavar="FILE", help="JSON with boxes or points, for a visual prompting model.")
    add("--fit-to-size", type=int, nargs=2, metavar=("W", "H"), help="Scale the pictures to fit within this size.")
    add("--loop", action="store_true", help="Repeat the input until the window is closed.")
    add("--delay", type=int, metavar="MS", help="The pause after a frame: 3. With 0, a key; below 0, no window.")
    add("--display-perf", action="store_true", help="Draw the frame rate on the pictures.")
    add("--max-frames", type=int, metavar="N", help="Stop after this many frames.")
    parser.add(*flags.RESULTS)


def run(arguments: dict[str, Any], terminal: Terminal) -> None:
    terminal.say(f"{otx.demo(**arguments, progress=terminal.progress).frames_per_second:.1f} FPS")
