"""Which labelled images may score a model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from otx.api.errors import InputError
from otx.runtime.items import Item
from otx.runtime.seen_images import SeenImages, image_id

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoredImages:
    items: list[Item]
    note: str  # what a reader of the scores must know about these images; empty if all are new to the model


def images_to_score(items: Sequence[Item], seen: SeenImages | None, include_training_images: bool) -> ScoredImages:
    """Without those that the model learned, and also without its validation images if its test part is here."""
    if seen is None:
        return _warn_and_keep(
            items, "The model does not list its training images, so any that are among these count too."
        )
    seen = seen.with_copies(items)
    learned = sum(image_id(item) in seen.learned for item in items)
    if include_training_images:
        return _warn_and_keep(
            items, f"The model learned {learned} of these images, so the scores are too good." if learned else ""
        )
    kept = [item for item in items if image_id(item) not in seen.learned]
    if items and not kept:
        raise InputError(
            f"The model learned all {learned} of these images, so they say nothing of its quality. "
            "Give other images, or score them on purpose with --include-training-images."
        )

    sentences = [f"Left out {learned} images that the model learned."] if learned else []
    validated = sum(image_id(item) in seen.validated for item in kept)
    if validated and any(image_id(item) in seen.set_aside for item in kept):
        kept = [item for item in kept if image_id(item) not in seen.validated]
        sentences.append(f"Left out {validated} validation images too, and scored the other {len(kept)}.")
    elif validated:
        share = f"All {validated}" if validated == len(kept) else f"{validated} of the {len(kept)}"
        sentences.append(
            f"{share} scored images are validation images, which chose the model, so the scores may be a little high. "
            "For a test part, train with --test-fraction."
        )
    return _warn_and_keep(kept, " ".join(sentences))


def _warn_and_keep(items: Sequence[Item], note: str) -> ScoredImages:
    if note:
        logger.warning("%s", note)
    return ScoredImages(list(items), note)
