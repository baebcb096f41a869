"""The migration of models and runs of format version 1, which hold only the seed of their split."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from otx.api.errors import InputError
from otx.data.labelled import LabelledData
from otx.data.labels import defect_labels, label_names, relabel
from otx.data.splitting.groups import find_connected, group_names, rarest_labels
from otx.runtime.items import Item
from otx.runtime.media.images import file_of
from otx.runtime.media.video import Clip
from otx.runtime.model import Model
from otx.runtime.seen_images import SeenImages

logger = logging.getLogger(__name__)

_SAME_SCORE = 1e-3

Division = tuple[Sequence[Item], Sequence[Item]]  # training and validation
_VALIDATION_SHARE = 0.2


def seen_in_training_data(model: Model, data: LabelledData) -> SeenImages:
    """What the model has seen. For an old one, the data is taken to be what it was trained on, perhaps with more."""
    metadata = model.spec.metadata
    if metadata.seen_images is not None:
        return metadata.seen_images.with_copies([item for items in data.subsets.values() for item in items])
    if "val" in data.subsets:
        division = model.pipeline.evaluator().split(data.subsets["train"], data.subsets["val"], metadata.seed)
        return SeenImages().extended(*division)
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
    items = relabel(data.subsets["train"], label_names(data.schema), spec.pipeline.labels)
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


def split_data_v1(data: LabelledData, seed: int) -> LabelledData:
    if "val" in data.subsets:
        return data
    items = data.subsets["train"]
    train, val = split_groups_v1(items, groups_v1(items), seed, defect_labels(data.schema))
    subsets = data.subsets | {"train": train, "val": val or list(train)}
    return replace(data, subsets=subsets, skipped=data.skipped | {"val": 0}, is_split=bool(val))


def groups_v1(items: Sequence[Item], group_by: str | None = None) -> list[list[int]]:
    """The positions of identical images, of the clips of one video, and of each stated group."""
    sharing: dict[Hashable, list[int]] = defaultdict(list)
    for position, item in enumerate(items):
        video = item.source.video_source if isinstance(item.source, Clip) else None
        sharing[item.digest if video is None else video.digest or video].append(position)
    for position, name in enumerate(group_names(items, group_by) if group_by else ()):
        sharing[name].append(position)
    return [members for _, members in find_connected(len(items), [((0, ""), linked) for linked in sharing.values()])]


def split_groups_v1(
    items: Sequence[Item], groups: Sequence[Sequence[int]], seed: int, defects: Collection[int]
) -> tuple[list[Item], list[Item]]:
    """Train and validation, dealt at random within each class."""
    labels = [{label for position in group for label in items[position].truth.labels.tolist()} for group in groups]
    in_train = Counter(label for present in labels for label in present)
    strata, rarest = defaultdict(list), rarest_labels(labels)
    for number in np.random.default_rng(seed % 2**64).permutation(len(groups)).tolist():
        strata[rarest[number]].append(number)

    held_out: set[int] = set()
    for label, members in sorted(strata.items()):
        if label in defects:
            held_out.update(position for number in members for position in groups[number])
            continue
        wanted = max(round(_VALIDATION_SHARE * len(members)), len(members) > 1)
        for number in members:
            if wanted and all(in_train[present] > 1 for present in labels[number]):
                in_train.subtract(labels[number])
                held_out.update(groups[number])
                wanted -= 1
    kept = {position for group in groups for position in group} - held_out
    return [items[position] for position in sorted(kept)], [items[position] for position in sorted(held_out)]
