"""Finding the broken files among a host's items before a long run meets them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing

from otx.api.errors import InputError
from otx.api.utils.image_files import UnreadableImage, verify_image
from otx.runtime.images import file_of
from otx.runtime.items import Item
from otx.runtime.machine import usable_cpus
from otx.runtime.threads import map_ahead

logger = logging.getLogger(__name__)


def readable_only(items: Sequence[Item], cancelled: Callable[[], bool]) -> list[Item]:
    """The items whose files decode, with one warning for the others. If cancelled, those found so far."""
    kept: list[Item] = []
    faults = []
    with closing(map_ahead(_fault, items, usable_cpus())) as verdicts:
        for item, fault in zip(items, verdicts, strict=True):
            if cancelled():
                return kept
            if fault:
                faults.append(fault)
            else:
                kept.append(item)
    if faults and not kept:
        raise InputError(f"None of the {len(faults)} images can be read. {faults[0]}")
    if faults:
        logger.warning("Skipped %d unreadable images. %s", len(faults), " ".join(faults[:3]))
    return kept


def _fault(item: Item) -> str:
    try:
        if file := file_of(item.source):
            verify_image(file.path)
    except UnreadableImage as error:
        return str(error)
    return ""
