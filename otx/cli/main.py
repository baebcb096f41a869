"""The `otx` program. It alone turns exceptions into exit statuses."""

import sys
import time
from collections.abc import Sequence

import otx
from otx.api.errors import InputError, OTXError, choices_hint
from otx.api.utils.secrets import redacted
from otx.cli.terminal import Terminal, surviving_closed_pipes

STARTED = time.time()

# Written out here, so that the top-level help imports no command.
COMMANDS = {
    "quickstart": "Run the whole job, from images to an INT8 model, on your folder or on a sample.",
    "find": "List the templates or the backbones.",
    "check": "Report every fault of a dataset, and its class counts.",
    "select": "Pick the images to label first, from folders and videos.",
    "convert": "Write a dataset in another format, with its images and subsets.",
    "build": "Make a workspace, in which the other commands need no flags.",
    "train": "Train a model.",
    "eval": "Score a model on labelled images.",
    "compare": "Score two models on the same images, and say whether one is better.",
    "calibrate": "Choose a model's thresholds on new images, without training.",
    "predict": "Run a model on an image, a folder, a video or a stream.",
    "export": "Export a model to OpenVINO or ONNX, and check it against torch.",
    "optimize": "Quantize a model to INT8, within an allowed loss of accuracy.",
    "drift": "Compare new images with the training data.",
    "explain": "Write saliency maps.",
    "demo": "Draw a model's predictions on an image, a folder, a video or a stream.",
    "deploy": "Pack an exported model with its runtime and a demo, as a zip archive.",
    "serve": "Answer images over HTTP.",
    "benchmark": "Measure a model's size, memory, latency and throughput on this machine.",
    "runs": "List and compare training runs.",
    "jobs": "List submitted jobs; show, follow or cancel one, or fetch its results.",
}
BAD_INPUT, FAILED, INTERRUPTED, TERMINATED = 2, 1, 130, 143


def main(argv: Sequence[str] | None = None) -> int:
    with surviving_closed_pipes():
        return _main(list(sys.argv[1:] if argv is None else argv), STARTED if argv is None else time.time())


def _main(words: list[str], started: float) -> int:
    debug = "--debug" in words
    try:
        return _run([word for word in words if word != "--debug"], debug, started)
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            import traceback

            print(redacted(traceback.format_exc()), end="", file=sys.stderr)
        message, status = _describe_failure(error)
        print(f"otx: {redacted(message)}", file=sys.stderr)
        return status


def _run(words: list[str], debug: bool, started: float) -> int:
    if not words or words[0] in ("-h", "--help"):
        lines = "".join(f"  {name:<12}{summary}\n" for name, summary in COMMANDS.items())
        usage = "usage: otx COMMAND [TEMPLATE] [flags] [params --group.name VALUE ...]"
        print(f"{usage}\n\n{otx.__doc__}\n\n{lines}\n`otx COMMAND --help` lists a command's flags.")
        print("`otx --print_completion bash` prints a script for tab completion; also for zsh and tcsh.")
        return 0 if words else BAD_INPUT
    if words[0] == "--version":
        print(f"otx {otx.__version__}")
        return 0
    if words[0] in ("--print_completion", "--print-completion"):
        from otx.cli.parsing import make_completion_script

        print(make_completion_script(" ".join(words[1:]), COMMANDS))
        return 0
    if words[0] not in COMMANDS:
        hint = choices_hint(words[0], [*COMMANDS, "--help", "--version"])
        raise InputError(f"There is no command '{words[0]}'. {hint}")
    with Terminal(debug, started, ["otx", *words]) as terminal:
        _run_command(words[0], words[1:], terminal)
    return 0


def _run_command(name: str, words: list[str], terminal: Terminal) -> None:
    from otx.cli import commands
    from otx.cli.parsing import Parser
    from otx.training.signals import handling_signals

    arguments = Parser(name, COMMANDS[name]).arguments(words)
    if folder := arguments.get("extra_code_directory"):
        otx.add_code_directory(folder)
        if name != "train":  # which saves it with the run
            del arguments["extra_code_directory"]
    if arguments.pop("params_help", False):
        commands.list_parameters(terminal, name, arguments)
        return
    with handling_signals():
        getattr(commands, name)(terminal, **arguments)


def _describe_failure(error: BaseException) -> tuple[str, int]:
    from otx.training.signals import MEMORY_ADVICE, Terminated, is_out_of_memory

    if isinstance(error, KeyboardInterrupt):
        cause, status = (
            ("stopped by SIGTERM.", TERMINATED) if isinstance(error, Terminated) else ("interrupted.", INTERRUPTED)
        )
        return " ".join([cause, *getattr(error, "__notes__", ())]), status
    if isinstance(error, OTXError):
        usual = BAD_INPUT if isinstance(error, InputError) else FAILED
        return f"error: {error}", getattr(error, "exit_status", None) or usual  # a job's own
    if is_out_of_memory(error):
        return f"error: Out of memory. {error}\n{MEMORY_ADVICE}", FAILED
    if isinstance(error, OSError) and error.strerror:
        return f"error: {error.filename or 'The system'}: {error.strerror}.", FAILED
    return f"error: {type(error).__name__}: {error}\nRun it again with --debug for the traceback.", FAILED
