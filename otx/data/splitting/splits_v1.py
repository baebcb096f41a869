"""The split of format version 1, whose models and runs hold only its seed."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

import numpy as np

from otx.data.labelled import LabelledData
from otx.data.labels import defect_labels
from otx.data.splitting.group_rules import group_names
from otx.data.splitting.groups import find_connected, rarest_labels
from otx.runtime.items import Item
from otx.runtime.media.clips import Clip

_VALIDATION_SHARE = 0.2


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
        source = item.source
        sharing[source.video_source.digest or source.video_source if isinstance(source, Clip) else item.digest].append(
            position
        )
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
