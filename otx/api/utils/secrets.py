"""Keeping passwords, keys and tokens out of what is logged or saved."""

import os
import re

HIDDEN = "***"
_SHORTEST = 8  # a shorter value is more often a switch than a secret
_NAME = re.compile(
    r"secret|token\b|passw(or)?d|credential|(api|access|account|private)[-_]?key|[-_]key$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s:@]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_URL_QUERY = re.compile(r"(\w://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")


def is_secret_name(name: str) -> bool:
    return _NAME.search(name) is not None


def redacted(text: str) -> str:
    """Without the logins and queries of URLs, and without the values of environment variables that hold secrets."""
    for name, value in list(os.environ.items()):
        if len(value) >= _SHORTEST and value in text and is_secret_name(name) and not os.path.isabs(value):  # noqa: PTH117
            text = text.replace(value, HIDDEN)
    return _URL_QUERY.sub(r"\1", _URL_LOGIN.sub("", text))
