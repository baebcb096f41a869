"""The `otx` program. It alone turns exceptions into exit statuses."""

import sys
import time
import traceback
from collections.abc import Sequence

import otx
from otx.api.errors import InputError, OTXError, choices_hint
from otx.api.utils.secrets import redacted
from otx.cli import COMMANDS
from otx.cli.terminal import Terminal, surviving_closed_pipes

STARTED = time.time()
BAD_INPUT, FAILED, INTERRUPTED, TERMINATED = 2, 1, 130, 143


def main(argv: Sequence[str] | None = None) -> int:
    words, started = (sys.argv[1:], STARTED) if argv is None else (argv, time.time())
    debug = "--debug" in words
    with surviving_closed_pipes():
        try:
            _run([word for word in words if word != "--debug"] or ["--help"], debug, started)
        except (Exception, KeyboardInterrupt) as error:
            if debug:
                print(redacted(traceback.format_exc()), end="", file=sys.stderr)
            message, status = _describe_failure(error)
            print(f"otx: {redacted(message)}", file=sys.stderr)
            return status
    return 0 if set(words) - {"--debug"} else BAD_INPUT


def _run(words: list[str], debug: bool, started: float) -> None:
    if words[0] in ("-h", "--help"):
        lines = "".join(f"  {name:<12}{summary}\n" for name, summary in COMMANDS.items())
        usage = "usage: otx COMMAND [TEMPLATE] [flags] [params --group.name VALUE ...]"
        print(f"{usage}\n\n{otx.__doc__.splitlines()[0]}\n\n{lines}\n`otx COMMAND --help` lists a command's flags.")
        print("`otx --print_completion bash` prints a script for tab completion; also for zsh and tcsh.")
    elif words[0] == "--version":
        print(f"otx {otx.__version__}")
    elif words[0] in ("--print_completion", "--print-completion"):
        from otx.cli.parsing import make_completion_script

        print(make_completion_script(" ".join(words[1:])))
    elif words[0] in COMMANDS:
        from otx.cli.commands import run_command

        with Terminal(debug).attached() as terminal:
            run_command(words, terminal, started)
    else:
        hint = choices_hint(words[0], [*COMMANDS, "--help", "--version"])
        raise InputError(f"There is no command '{words[0]}'. {hint}")


def _describe_failure(error: BaseException) -> tuple[str, int]:
    from otx.training.signals import MEMORY_ADVICE, Terminated, is_out_of_memory

    if isinstance(error, KeyboardInterrupt):
        notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        if isinstance(error, Terminated):
            return f"stopped by SIGTERM.{notes}", TERMINATED
        return f"interrupted.{notes}", INTERRUPTED
    if isinstance(error, OTXError):
        usual = BAD_INPUT if isinstance(error, InputError) else FAILED
        return f"error: {error}", getattr(error, "exit_status", None) or usual  # a job's own
    if is_out_of_memory(error):
        return f"error: Out of memory. {error}\n{MEMORY_ADVICE}", FAILED
    if isinstance(error, OSError) and error.strerror:
        return f"error: {error.filename or 'The system'}: {error.strerror}.", FAILED
    return f"error: {type(error).__name__}: {error}\nRun it again with --debug for the traceback.", FAILED
