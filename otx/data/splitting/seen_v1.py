"""Finding the images of a model of format version 1, which holds only the seed of its split."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from otx.api.errors import InputError
from otx.data.labelled import LabelledData
from otx.data.labels import label_names, relabelled
from otx.data.splitting.splits_v1 import split_data_v1
from otx.runtime.items import Item
from otx.runtime.media.images import file_of
from otx.runtime.model import Model
from otx.runtime.seen_images import SeenImages

logger = logging.getLogger(__name__)

_SAME_SCORE = 1e-3

Division = tuple[Sequence[Item], Sequence[Item]]  # training and validation


def seen_in_training_data(model: Model, data: LabelledData) -> SeenImages:
    """What the model has seen. For an old one, the data is taken to be what it was trained on, perhaps with more."""
    metadata = model.spec.metadata
    if metadata.seen_images is not None:
        return metadata.seen_images.with_copies([item for items in data.subsets.values() for item in items])
    if "val" in data.subsets:
        return SeenImages().extended(
            *model.pipeline.evaluator().split(data.subsets["train"], data.subsets["val"], metadata.seed)
        )
    divisions = list(_repeat_splits(model, data))
    if not divisions:
        return SeenImages()
    if len(divisions) > 1:
        divisions.sort(key=lambda division: not _has_stored_scores(model, division[1]))
    logger.info("The model does not list its images, so they are found by repeating the split that it was made with.")
    return SeenImages().extended(*divisions[0])


def seen_in_test_data(model: Model, data: LabelledData, subset: str) -> SeenImages | None:
    """As above, where the data may as well be new. None if that cannot be told.

    It is the training data if the old split of it gives the validation scores that the model has stored.
    """
    metadata = model.spec.metadata
    if metadata.seen_images is not None:
        return metadata.seen_images.with_copies(data.subsets[subset])
    if all(score == 1 for score in metadata.validation.values()):  # any easy images would give these
        return None
    divisions = _repeat_splits(model, replace(data, subsets={"train": data.subsets[subset]}))
    return next((SeenImages().extended(*each) for each in divisions if _has_stored_scores(model, each[1])), None)


def _repeat_splits(model: Model, data: LabelledData) -> Iterator[Division]:
    """The old split of all images, and of those whose files are older than the model."""
    spec = model.spec
    items = relabelled(data.subsets["train"], label_names(data.schema), spec.pipeline.labels)
    # The images of a class that was added since have lost their label.
    known = [new for old, new in zip(data.subsets["train"], items, strict=True) if len(new.truth) or not len(old.truth)]
    made = max((label.creation_date.timestamp() for label in spec.schema.get_labels(True)), default=0)
    older = [item for item in known if (file := file_of(item.source)) and Path(file.path).stat().st_mtime <= made]
    for own in [known, older] if len(older) < len(known) else [known]:
        unsplit = replace(data, schema=spec.schema, subsets={"train": own})
        subsets, seed = split_data_v1(unsplit, spec.metadata.seed).subsets, spec.metadata.seed
        with suppress(InputError):
            if own:
                yield spec.pipeline.evaluator().split(subsets["train"], subsets["val"], seed)


def _has_stored_scores(model: Model, val: Sequence[Item]) -> bool:
    stored = model.spec.metadata.validation
    try:
        scores = model.score(val)
    except InputError:
        return False
    return scores.keys() == stored.keys() and all(abs(scores[name] - stored[name]) <= _SAME_SCORE for name in stored)
