"""From a command's words to the keyword arguments of its function."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from otx.api.errors import InputError, nearest_hint
from otx.cli.flags import FLAGS

PARAMS = "params"


class Parser(argparse.ArgumentParser):
    """A flag that is not given stays out of the arguments, so defaults live in the library alone."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self.takes_params = False
        self.add_argument("--debug", action="store_true", help="Log more, and show the traceback of an error.")
        self.add_argument("--extra-code-directory", metavar="DIR", help="A folder with your own templates and code.")

    def add(self, *names: str) -> None:
        """Add flags from the shared table. "params" allows parameters after that word."""
        for name in names:
            if name == PARAMS:
                self.takes_params = True
                self.epilog = "Parameters follow the word params: params --learning_parameters.num_iters 5"
            else:
                options = dict(FLAGS[name])
                self.add_argument(*options.pop("also", ()), name, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def arguments(self, words: Sequence[str]) -> dict[str, Any]:
        head, tail = self._split(list(words))
        for word in head:
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag != "--" and flag not in self._option_string_actions:
                is_parameter = "." in flag and self.takes_params
                hint = (
                    f"Put it after the word {PARAMS}."
                    if is_parameter
                    else nearest_hint(flag, self._option_string_actions)
                )
                raise InputError(f"`{self.prog}` has no flag {flag}. {hint}")
        arguments = vars(self.parse_args(head + [word for word in tail if word in ("-h", "--help")]))
        return arguments | {PARAMS: self._parameters(tail)} if tail else arguments

    def _split(self, words: list[str]) -> tuple[list[str], list[str]]:
        for position, word in enumerate(words if self.takes_params else ()):
            before = self._option_string_actions.get(words[position - 1]) if position else None
            if word == PARAMS and (before is None or before.nargs == 0):  # and not a folder called params
                return words[:position], words[position + 1 :]
        return words, []

    def _parameters(self, words: list[str]) -> dict[str, str]:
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
