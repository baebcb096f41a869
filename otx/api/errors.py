"""The exceptions that otx raises on purpose, and the checks and hints that many of their messages share."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec

from otx.api import __version__

# Only some inputs need these. Their wheels hold GPL code, so a deployment package goes without them.
REQUIREMENTS = {"av": "av>=17.1,<20", "pillow_heif": "pillow-heif>=1.8.1"}


class OTXError(Exception):
    """A failure whose message is written for the user."""


class InputError(OTXError, ValueError):
    """Bad usage or bad input. The message names the file, the cause and the fix."""


class MissingLibrary(InputError):
    """Unlike an unreadable file, which is skipped, this stops the work."""


def require(module: str, subject: str) -> None:
    if find_spec(module) is None:
        raise MissingLibrary(
            f'{subject} needs a library that is not installed. Run: pip install "{REQUIREMENTS[module]}"'
        )


_MOST_CHOICES = 50  # of more, a list would hide the message


def nearest_hint(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name closest to a mistyped one. Empty if none is close."""
    by_folded = {candidate.casefold().lstrip("-"): candidate for candidate in valid}
    typed = name.casefold().lstrip("-")
    longer = sorted((each for each in by_folded if len(typed) > 2 and each.startswith(typed)), key=len)
    nearest = longer or difflib.get_close_matches(typed, by_folded, n=1, cutoff=0.65)
    return f"Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""


def choices_hint(name: str, valid: Iterable[str]) -> str:
    """For a name from a closed list: the nearest one, and the list."""
    choices = list(valid)
    listed = f"Choose from: {', '.join(choices)}." if 0 < len(choices) <= _MOST_CHOICES else ""
    return f"{nearest_hint(name, choices)} {listed}".strip()


def check_version(stated: object, known: int, source: object) -> None:
    """Refuse a stored file whose format this release does not know."""
    if not isinstance(stated, int) or stated < 1:
        raise InputError(f"{source}: has no valid format version, so it is damaged or was not written by otx.")
    if stated > known:
        raise InputError(
            f"{source}: has format version {stated}, but otx {__version__} reads up to {known}. Upgrade otx."
        )
