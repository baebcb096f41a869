"""From a command's words to the keyword arguments of its function.

The flags of `train` come from `TrainConfig`, and those of other commands from their function's signature and docstring.
"""

import argparse
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import otx
from otx.api.errors import InputError, nearest_hint
from otx.cli import COMMANDS, EXAMPLES

PARAMS = "params"
HELP_FLAGS = ("-h", "--help")
_NOT_FLAGS = (PARAMS, "progress", "job_output")
_ARGUMENT_KEYS = ("help", "metavar", "action", "nargs", "const")
_SHORT_FLAGS = {"output": ["-o"], "input": ["-i"]}
_DOCUMENTED_ARGUMENT = re.compile(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)  # a line under Args
_DATA_FLAG = re.compile(r"--\w+-(data-roots|ann-files|file-list)")  # of which the last would drop the others' images

# Any other type stays text, so that a folder may be called 007.
_TYPES: dict[object, dict[str, Any]] = {
    annotation: {"action": "store_true"} if kind is bool else {"type": kind}
    for kind in (bool, int, float)
    for annotation in (kind, kind | None)
}
# What a signature cannot say, by command and argument.
_DETAILS: dict[str, dict[str, Any]] = {
    "demo fit_to_size": {"type": int, "nargs": 2, "metavar": ("W", "H")},
    "find backbone": {"nargs": "*", "metavar": "TEXT"},
    "select inputs": {"nargs": "+", "metavar": "INPUT"},
    "runs tag": {"action": "append"},
    "runs compare": {"nargs": "+", "metavar": "RUN"},
    "runs folders": {"nargs": "*", "metavar": "DIR"},
}
_OTHER_NAMES = {("build", "workspace"): ["-o", "--output"], ("jobs", "wait"): ["--follow"]}


class Parser(argparse.ArgumentParser):
    """A flag that is not given stays out of the arguments, so that defaults live in the library alone."""

    def __init__(self, command: str) -> None:
        heading = "Examples:" if len(EXAMPLES[command]) > 1 else "Example:"
        super().__init__(
            prog=f"otx {command}",
            description="\n  ".join([f"{COMMANDS[command]}\n\n{heading}", *EXAMPLES[command]]),
            add_help=False,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,  # so that each example can be copied
        )
        self._required: list[str] = []  # checked here, since `params --help` needs none
        function = getattr(otx, command) if command != "train" else None  # whose module imports torch
        self.takes_params = function is None or PARAMS in inspect.signature(function).parameters
        if self.takes_params:
            self.epilog = "The template's parameters follow the word params. `params --help` lists them."
        last: argparse._ActionsContainer = self  # the group of the flags that are listed last
        if function is None:
            self.usage = f"otx train [TEMPLATE] [flags] [{PARAMS} --group.name VALUE ...]"
            last = self._add_train_options()
        else:
            self._add_arguments_of(command, function)
            self.add_argument("--extra-code-directory", metavar="DIR", help="A folder with your templates and code.")
        if command == "find":
            self.add_argument("--template", action="store_true", help="List templates, which is the default.")
        if command in ("find", "runs", "jobs"):
            self.add_argument("--json", dest="as_json", action="store_true", help="Print JSON in place of a table.")
        last.add_argument("--debug", action="store_true", help="Log more, and show tracebacks.")
        last.add_argument(*HELP_FLAGS, action="help", help="Show this help.")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def arguments(self, words: Sequence[str]) -> dict[str, Any]:
        """Those that were given. `params --help` gives a true "params_help"."""
        flags, parameters = self._split_at_params(list(words))
        self._check_flags(flags)
        given = vars(self.parse_args(flags))
        if any(word in HELP_FLAGS for word in parameters):
            return given | {"params_help": True}
        if missing := [f"--{name}" for name in self._required if name not in given]:
            self.error(f"The flag {missing[0]} is required")
        return given | {PARAMS: self._parameters(parameters)} if parameters else given

    def _add_arguments_of(self, command: str, function: Callable[..., object]) -> None:
        descriptions = dict(_DOCUMENTED_ARGUMENT.findall(f"{otx.__doc__}\n{inspect.getdoc(function)}"))
        for name, argument in inspect.signature(function).parameters.items():
            if name in _NOT_FLAGS:
                continue
            is_required = argument.default is argument.empty
            flag: dict[str, Any] = {"help": descriptions[name].replace("%", "%%")}
            if argument.default and not is_required:
                flag["help"] += f" Default: {argument.default}."
            flag |= _TYPES.get(argument.annotation, {})

            if argument.kind is argument.KEYWORD_ONLY:
                names = [f"--{name.replace('_', '-')}", *_SHORT_FLAGS.get(name, ())]
                names += _OTHER_NAMES.get((command, name), [])
                if is_required:
                    self._required.append(name)
                    flag["help"] += " Required."
            else:
                names = [name]
                flag |= {"metavar": name.upper()} | ({} if is_required else {"nargs": "?"})
            self.add_argument(*names, **flag | _DETAILS.get(f"{command} {name}", {}))

    def _add_train_options(self) -> argparse._ArgumentGroup:
        """Gives the last group."""
        from otx.experiments.run.config import OPTIONS, flag_of

        for name, facts in OPTIONS.items():
            if "heading" in facts:
                group = self.add_argument_group(facts["heading"])
            flag = {key: value for key in _ARGUMENT_KEYS if (value := facts.get(key)) is not None}
            if name == "template":
                group.add_argument("template", nargs="?", **flag)
            elif flag["help"]:
                group.add_argument(flag_of(name), *_SHORT_FLAGS.get(name, ()), **flag)
        group = self.add_argument_group("Settings files and help")
        group.add_argument("--config", action="extend", nargs="+", metavar="FILE", help="Settings; later files win.")
        printing = "Print the settings that the run would have, as a file for --config, and stop."
        group.add_argument("--print_config", "--print-config", action="store_true", help=printing)
        return group

    def _split_at_params(self, words: list[str]) -> tuple[list[str], list[str]]:
        for position, word in enumerate(words if self.takes_params else ()):
            before = self._option_string_actions.get(words[position - 1]) if position else None
            if word == PARAMS and (before is None or before.nargs == 0):  # and not a folder called params
                return words[:position], words[position + 1 :]
        return words, []

    def _check_flags(self, words: Sequence[str]) -> None:
        flags = [word.partition("=")[0] for word in words]
        for flag in flags:
            if _DATA_FLAG.fullmatch(flag) and flags.count(flag) > 1:
                raise InputError(f"{flag} is given twice. Give it once, with commas between the paths.")
            if flag.startswith("--") and flag != "--" and flag not in self._option_string_actions:
                hint = f"{nearest_hint(flag, self._option_string_actions)} `{self.prog} --help` lists them.".strip()
                if "." in flag and self.takes_params:
                    hint = f"Put it after the word {PARAMS}."
                raise InputError(f"`{self.prog}` has no flag {flag}. {hint}")

    def _parameters(self, words: list[str]) -> dict[str, str]:
        """As text, because their types depend on the template."""
        values: dict[str, str] = {}
        remaining = iter(words)
        for word in remaining:
            flag, equals, value = word.partition("=")
            if flag in self._option_string_actions:
                raise InputError(f"{flag} is a flag, not a parameter. Put it before the word {PARAMS}.")
            if not flag.startswith("--"):
                raise InputError(f"After {PARAMS}, expected --group.name VALUE, not '{word}'.")
            if not equals and (value := next(remaining, "--")).startswith("--"):
                raise InputError(f"After {PARAMS}, {flag} needs a value.")
            if flag[2:] in values:
                raise InputError(f"After {PARAMS}, {flag} is given twice.")
            values[flag[2:]] = value
        return values


def make_completion_script(shell: str) -> str:
    import shtab

    if shell not in ("bash", "zsh", "tcsh"):
        raise InputError(f"--print_completion takes bash, zsh or tcsh, not '{shell}'.")
    program = argparse.ArgumentParser(prog="otx")
    subcommands = program.add_subparsers()
    for command, summary in COMMANDS.items():
        subcommands.add_parser(command, help=summary, parents=[Parser(command)], add_help=False)
    return shtab.complete(program, shell)
