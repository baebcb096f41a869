"""The seeded validation split for data that brings none."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path

import numpy as np

from otx.api.entities.task_type import TaskType
from otx.data.cache import CachedSource
from otx.runtime.clips import Clip
from otx.runtime.images import FileSource
from otx.runtime.items import Item, Source

VALIDATION_SHARE = 0.2
NO_LABEL = -1


def file_digest(path: Path | str) -> bytes:
    digest = hashlib.sha256()  # hashlib.file_digest spends longer on its buffer than on a small file
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while block := file.read(1 << 16):
            digest.update(block)
    return digest.digest()


def split_items(
    items: Sequence[Item],
    task: TaskType,
    seed: int = 0,
    contents: Sequence[Hashable] | None = None,
    defect_labels: Collection[int] = (1,),
) -> tuple[list[Item], list[Item]]:
    """Train and validation, about 80 to 20 within each class, both in the given order.

    Identical images (equal `contents`, computed if absent) and the clips of one video stay on one side, and every class
    stays in train, so a tiny set can get no validation. Anomaly models learn from good images alone, so those with
    `defect_labels` go to validation.
    """
    return split_groups(items, twin_groups(items, contents), task, seed, defect_labels)


def twin_groups(items: Sequence[Item], contents: Sequence[Hashable] | None = None) -> list[list[int]]:
    """The positions of identical images, and of the clips of one video."""
    twins: dict[Hashable, list[int]] = defaultdict(list)
    for position, content in enumerate(contents or [content_of(item.source) for item in items]):
        source = items[position].source
        twins[source.footage.digest or source.footage if isinstance(source, Clip) else content].append(position)
    return list(twins.values())


def rarest_labels(labels: Sequence[Collection[int]]) -> list[int]:
    """The stratum of each example: of its labels, the one that the fewest examples have."""
    counts = Counter(label for present in labels for label in present)
    return [min(present, key=lambda label: (counts[label], label), default=NO_LABEL) for present in labels]


def split_groups(
    items: Sequence[Item], groups: Sequence[Sequence[int]], task: TaskType, seed: int, defect_labels: Collection[int]
) -> tuple[list[Item], list[Item]]:
    """As `split_items`, for the items at these groups of positions."""
    labels = [{label for position in group for label in items[position].truth.labels.tolist()} for group in groups]
    in_train = Counter(label for present in labels for label in present)
    strata, rarest = defaultdict(list), rarest_labels(labels)
    for number in np.random.default_rng(seed % 2**64).permutation(len(groups)).tolist():
        strata[rarest[number]].append(number)
    held_out: set[int] = set()
    for label, members in sorted(strata.items()):
        if task.is_anomaly and label in defect_labels:
            held_out.update(position for number in members for position in groups[number])
            continue
        wanted = max(round(VALIDATION_SHARE * len(members)), len(members) > 1)
        for number in members:
            if wanted and all(in_train[present] > 1 for present in labels[number]):
                in_train.subtract(labels[number])
                held_out.update(groups[number])
                wanted -= 1
    kept = {position for group in groups for position in group} - held_out
    return [items[position] for position in sorted(kept)], [items[position] for position in sorted(held_out)]


def content_of(source: Source) -> Hashable:
    if isinstance(source, CachedSource):
        return content_of(source.source)
    if isinstance(source, Clip):
        return source
    if isinstance(source, FileSource):
        return file_digest(source.path)
    return hashlib.sha256(source.read().tobytes()).digest()
