"""Keeping passwords, keys and tokens out of what is logged or saved, and local folder names out of what is shared."""

import os
import re
from pathlib import PureWindowsPath

HIDDEN = "***"
_SHORTEST = 8  # a shorter value is more often a switch than a secret
_NAME = re.compile(
    r"secret|token\b|passw(or)?d|passphrase|credential|(api|access|account|private)[-_]?key|[-_]key$"
    r"|access[-_]?signature|connection[-_]?string|[-_]pwd$|(?-i:(_PASS|_PAT|_SAS|SSHPASS)$)",
    re.IGNORECASE,
)
_NAME_OF_A_POINTER = re.compile(r"[-_](file|path|dir|name|id|stdin|helper)$|^no[-_]", re.IGNORECASE)
_SIGNING_PARAMETER = re.compile(r"key|code|auth|jwt|pass|sig|.*signature", re.IGNORECASE)

# These values only point to a secret. A password may start with $ too, so a variable needs capitals or braces.
_VARIABLE = r"\$[A-Z_][A-Z0-9_]*|\$\{\w+(?::?\?[^}]*|:-)?\}|\$\(.*|`.*"
_PATH = re.compile(rf"(~|\.{{0,2}}|{_VARIABLE})/\S*|[A-Za-z]:\\.*")
_BASE64 = re.compile(r"(?=.*[A-Z])(?=.*[a-z])(?=.*[\d+=])[A-Za-z0-9+/=]{40,}")  # which may start with a slash
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "none", HIDDEN)

_URL_LOGIN = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s]*@(?!sha256:)"
    r"|(?<=://)[\w.-]*:(?!\d*/)[^\s@]*@(?!sha256:)"  # a password with a slash
    r"|(?:(?<=http://)|(?<=https://))[^/\s]*@"
    r"|(?<![^\s='\"])[\w.-]+:[^/\s]+@(?=[\w.-]+:\d+\b)"  # before host:port, as in a proxy's address
)
_URL_QUERY = re.compile(r"(\w://[^\s?]*)\?([^\s'\"]*=[^\s'\"]*)")
_QUOTED = r"'[^'\n]*'|\"[^\"\n]*\"|\{[^}\n]*\}"
_WORD = rf"(?P<value>{_QUOTED}|[^\s;&'\"]+)"
_NAMED_VALUES = [
    re.compile(pattern)
    for pattern in (
        rf"(?<![^\s;&?,(='\"])(?:--?)?(?P<name>[A-Za-z_][\w.-]{{0,80}})=(?={_WORD})",  # NAME=value
        rf"(?<!\S)--(?P<name>[A-Za-z][\w-]*) +(?!-)(?={_WORD})",  # --name value
        r";\s*(?P<name>(?i:password|pwd))\s*=\s*(?=(?P<value>\{[^}\n]*\}|[^;'\"\n]+(?=;)|[^\s;'\"]+))",  # with spaces
        rf"\"(?P<name>[\w-]+)\": *(?=(?P<value>{_QUOTED}))",  # JSON
    )
]
_UNNAMED_VALUES = [
    re.compile(pattern)
    for pattern in (
        rf"(?i:authorization)[\"']?: *[\"']?(?i:bearer|basic|token) +{_WORD}",
        rf"\bcurl\b[^\n;|&]*? (?:-u|--user) +[\"']?[^\s:]*:{_WORD}",
        rf"\b(?:login\b[^\n;|&]*?|sshpass) -p +{_WORD}",
        r"\bwandb login +(?:--\S+ +)*(?P<value>[\w-]{40,})",
    )
]
_ROOT = r"(?:file://)?/|~/|(?:\.\.[\\/])+|[A-Za-z]:[\\/]|\\\\"
_PATH_START = re.compile(rf"(?<![^\s'\"`(\[=,])(?:{_ROOT})(?=[^\s\\/])")
_FOLDER = re.compile(r"([^\\/\n]+)[\\/]+(?=[^\s'\"])")  # one that is not the path's last part


def is_secret_name(name: str) -> bool:
    return _NAME.search(name) is not None


def is_secret_variable(name: str, value: str) -> bool:
    """The path of a file with credentials is no secret."""
    return is_secret_name(name) and not _is_path(value)


def redacted(text: str) -> str:
    """Without the logins and queries of URLs, and without the secrets that `holds_secret` knows."""
    return _URL_QUERY.sub(r"\1", _without_values(_without_logins(_without_environment(text))))


def holds_secret(text: str) -> bool:
    """Whether a text has a login or a signature in a URL, or a secret in a connection string or a shell line."""
    parameters = (pair.partition("=") for _, query in _URL_QUERY.findall(text) for pair in query.split("&"))
    is_signed = any(_SIGNING_PARAMETER.fullmatch(name) and _is_literal(value) for name, _, value in parameters)
    return is_signed or _without_values(_without_logins(text)) != text


def secret_variables_in(text: str) -> list[str]:
    """The names of the environment variables that hold secrets, and whose values are in the text."""
    return [
        name
        for name, value in list(os.environ.items())
        if len(value) >= _SHORTEST and value in text and is_secret_variable(name, value)
    ]


def without_folders(value: str) -> str:
    """Cut a POSIX or Windows path that starts outside the working folder down to its last part."""
    if not re.match(_ROOT, value):
        return value
    return PureWindowsPath(value).name or "."  # a Windows path splits at both kinds of slash


def without_local_paths(text: str) -> str:
    """A text in which each absolute path is cut down to its last part."""
    pieces, position = [], 0
    while start := _PATH_START.search(text, position):
        is_path = start[0] != "/" or _is_file_path(text[start.start() :])
        pieces.append(text[position : start.start() if is_path else start.end()])
        position = _end_of_folders(text, start) if is_path else start.end()
    return "".join([*pieces, text[position:]])


def _without_environment(text: str) -> str:
    for name in secret_variables_in(text):
        text = text.replace(os.environ.get(name, HIDDEN), HIDDEN)
    return text


def _without_logins(text: str) -> str:
    def kept(login: re.Match[str]) -> str:
        user, _, password = login[0].removesuffix("@").partition(":")
        return login[0] if re.fullmatch(_VARIABLE, password or user) else ""

    return _URL_LOGIN.sub(kept, text)


def _without_values(text: str) -> str:
    named = (match for pattern in _NAMED_VALUES for match in pattern.finditer(text) if _names_a_value(match["name"]))
    unnamed = (match for pattern in _UNNAMED_VALUES for match in pattern.finditer(text))
    spans = sorted(match.span("value") for match in (*named, *unnamed) if _is_literal(match["value"]))
    pieces, position = [], 0
    for start, end in spans:
        if start >= position:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def _names_a_value(name: str) -> bool:
    """True for the name of a secret, such as --password, but not of its location, such as --password-file."""
    return (is_secret_name(name) or name.lower() in ("pwd", "sig")) and not _NAME_OF_A_POINTER.search(name)


def _is_literal(value: str) -> bool:
    bare = value.strip("'\"")
    is_variable = not value.startswith("'") and re.fullmatch(_VARIABLE, bare)
    return not (is_variable or bare.lower() in _SWITCHES or _is_path(bare))


def _is_path(value: str) -> bool:
    return bool(_PATH.fullmatch(value) or os.path.isabs(value)) and not _BASE64.fullmatch(value)  # noqa: PTH117


def _is_file_path(text: str) -> bool:
    """A label may start with a slash too, as /m/01g317 of Open Images does."""
    word = text.split(maxsplit=1)[0]
    return os.path.lexists("/" + word.split("/")[1].rstrip(".,:;)'\"")) or bool(re.search(r"/.*/.*\.[A-Za-z]", word))


def _end_of_folders(text: str, start: re.Match[str]) -> int:
    """A space ends a path, unless the path is in quotes or such a folder exists."""
    before, end = text[: start.start()][-1:], start.end()
    closing_quote = text.find(before, end) if before in ("'", '"') else -1
    while folder := _FOLDER.match(text, end):
        is_quoted = folder.end() < closing_quote
        is_one_word = not re.search(r"[\s'\"]", folder[1])
        if not (is_one_word or is_quoted or os.path.isdir(text[start.start() : folder.end()])):  # noqa: PTH112
            break
        end = folder.end()
    return end
