"""Which images of anomaly data are good. Folders, tables and data in memory are all judged here."""

import re
from collections.abc import Sequence, Set

from otx.api.errors import InputError
from otx.data.records import ANOMALOUS, NORMAL

_GOOD = "good|normal|nominal|ok|okay|pass|passed|flawless|healthy|intact|accept|accepted|gut|io|良品|正常|合格"
_BAD = "bad|ng|nok|ko|nio|defects|defective|anomalies|anomalous|abnormal|fail|failed|faulty|rejects?|rejected"
_BAD += "|broken|damaged|不良|不良品|异常|不合格"
_FAULT = f"{_BAD}|defect|anomaly|faults?"
_NOT = "no|non|not|without"
_END = "(images?|imgs|parts|samples|front|train|test)?"
_GOOD_NAME = re.compile(f"(is|mt|train|test)?({_GOOD}|free|({_FAULT})free|({_NOT})({_FAULT})){_END}")
_BAD_NAME = re.compile(f"(is|has|train|test)?({_FAULT}|({_NOT})({_GOOD})){_END}")
_HINTS_AT_GOOD = re.compile(rf"\b({_GOOD}|({_NOT}) ({_FAULT})|({_FAULT}) free|false (alarm|positive|reject)s?)\b")


def stated_verdict(name: str) -> str | None:
    """NORMAL or ANOMALOUS, if the name of a folder, a label or a column says so."""
    words = _split_words(name)
    if _GOOD_NAME.fullmatch(words.replace(" ", "")):
        return NORMAL
    names_defect = re.search(rf"\b({_BAD})\b", words) and not _HINTS_AT_GOOD.search(words)
    return ANOMALOUS if names_defect or _BAD_NAME.fullmatch(words.replace(" ", "")) else None


def is_good_name(name: str) -> bool:
    return stated_verdict(name) == NORMAL


def judge(names: Sequence[str], has_good: bool) -> str | None:
    """The verdict on an image by its labels or its folders; None if that is unclear.

    Where the dataset `has_good` images under a name that says so, any other name is a kind of defect.
    """
    if verdicts := set(filter(None, map(stated_verdict, names))):
        return verdicts.pop() if len(verdicts) == 1 else None
    return ANOMALOUS if has_good and names and not _HINTS_AT_GOOD.search(_split_words(names[0])) else None


def unclear_verdict(what: str) -> str:
    return (
        f"it is not clear whether these images are good or defective. Name the {what} good or defective, "
        "whichever they are."
    )


def check_presumed_good(folders: dict[str, frozenset[bytes]], known: Set[bytes]) -> None:
    """Images without a verdict are good only where their folder holds some that are `known` as the model's own."""
    for folder, images in folders.items():
        if images.isdisjoint(known):
            raise InputError(f"{folder}: {unclear_verdict('folder')}")


def _split_words(name: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
