"""The exceptions that otx raises on purpose."""

import difflib
from collections.abc import Iterable


class OTXError(Exception):
    """A failure whose message is written for the user."""


class InputError(OTXError, ValueError):
    """Bad usage or bad input. The message names the file, the cause and the fix."""


def nearest_hint(name: str, valid: Iterable[str]) -> str:
    """A sentence naming the valid name closest to a mistyped one."""
    by_folded = {candidate.casefold(): candidate for candidate in valid}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0)
    return f"Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""
