"""From entries to the items of a schema, with the checks that need the whole set."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import nearest_hint
from otx.data.checks.problems import NO_GOOD_IMAGES, REPEATED_IMAGE, Findings
from otx.data.checks.reading import Entry, Reader
from otx.data.digests import with_digests
from otx.data.labelled import LabelledData
from otx.data.labels import Hierarchy, build_schema, label_names, relabel
from otx.data.records import ANOMALOUS, NORMAL, SHAPE_KINDS, WHOLE_IMAGE_KINDS, Kind
from otx.runtime.items import Annotations
from otx.runtime.kinds import POSES
from otx.runtime.seen_images import image_ids

logger = logging.getLogger(__name__)


def infer_schema(reader: Reader, findings: Findings) -> LabelSchemaEntity:
    """The labels that the first subset declares or uses."""
    if reader.kind is Kind.ANOMALY:
        return build_schema(reader.task, [NORMAL, ANOMALOUS], {}, {})
    known, first = list(reader.numbers), next(iter(reader.entries.values()), [])
    used = {known[label] for entry in first for label in entry.item.truth.labels.tolist()}
    names = [*reader.declared, *sorted(used - set(reader.declared))]
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            findings.warn(findings.root, "similar classes", f"'{other}' and '{name}' are taken as two classes.")
    if reader.kind is not Kind.LABELS:
        return build_schema(reader.task, names, {}, {})
    groups, parents = dict(reader.groups), {name: top for name, top in reader.parents.items() if top in names}
    fitted = [entry for subset in ("train", "val") for entry in reader.entries.get(subset, ())]
    if parents and not groups:  # siblings exclude one another
        for name in names:
            group = f"kinds of {parents[name]}" if name in parents else "labels"
            groups[group] = [*groups.get(group, ()), name]
    elif not groups and any(len(entry.item.truth) > 1 for entry in fitted):
        logger.info("Some images have several labels, so the task is multi-label classification.")
        groups = {name: [name] for name in names}
    try:
        return build_schema(reader.task, names, groups, parents)
    except ValueError as error:  # a label is its own ancestor
        findings.error(findings.root, "circular labels", f"{error} Correct its parent.")
        return build_schema(reader.task, names, groups, {})


def match_entries(reader: Reader, schema: LabelSchemaEntity) -> dict[str, Counter[str]]:
    """Make the entries' labels index the schema, by name. Counts what is left out, for each subset and class."""
    left_out: dict[str, Counter[str]] = {subset: Counter() for subset in reader.entries}
    old, new = list(reader.numbers), label_names(schema)
    if reader.kind is Kind.ANOMALY:  # a host names these two as it likes
        new = [ANOMALOUS if label.is_anomalous else NORMAL for label in schema.get_labels(include_empty=False)]
    unknown = {number: nearest_hint(old[number], new) for number in range(len(old)) if old[number] not in new}
    hierarchy = Hierarchy(schema) if reader.kind is Kind.LABELS else None
    for subset, entries in reader.entries.items():
        kept = []
        for entry, item in zip(entries, relabel([entry.item for entry in entries], old, new), strict=True):
            lost = Counter(label for label in entry.item.truth.labels.tolist() if label in unknown) if unknown else {}
            for label, count in lost.items():
                left_out[subset][old[label]] += count
                message = f"'{old[label]}' is not a class of the model or its training data; {count} left out."
                entry.findings.warn(entry.image, "unknown class", f"{message} {unknown[label]}".strip())
            entry.item = item
            if entry.ignored and new:
                entry.item = replace(item, truth=_add_ignored(item.truth, entry.ignored, len(new)))
            if lost and not len(item.truth) and reader.kind in WHOLE_IMAGE_KINDS:
                continue
            if hierarchy is None or _complete_labels(entry, hierarchy, new):
                kept.append(entry)
        reader.entries[subset] = kept
    return left_out


def _add_ignored(truth: Annotations, regions: Annotations, classes: int) -> Annotations:
    """A region that counts for no class is a crowd of each."""
    copies = regions[np.repeat(np.arange(len(regions)), classes)]
    copies = replace(copies, labels=np.tile(np.arange(classes), len(regions)), crowd=np.ones(len(copies), bool))
    return Annotations.concatenate([replace(truth, crowd=truth.is_crowd), copies])


def _complete_labels(entry: Entry, hierarchy: Hierarchy, names: Sequence[str]) -> bool:
    """Complete an image's whole-image labels, and say whether it can be used."""
    given = entry.item.truth.labels.tolist()
    labels, ignored = hierarchy.complete(given)
    if ignored:
        clashing = ", ".join(f"'{names[label]}'" for label in sorted(labels & ignored))
        entry.findings.warn(entry.image, "conflicting labels", f"{clashing} exclude one another; they are left out.")
    elif not labels and hierarchy.needs_label:
        entry.findings.warn(entry.image, "image without a label", "It has no label; left out.")
    kept = sorted(labels - ignored)
    if kept != given:
        truth = Annotations(np.array(kept, np.int64))
        entry.item = replace(entry.item, truth=truth, ignored_labels=tuple(sorted(ignored)))
    return bool(kept) or not hierarchy.needs_label


def identify_by_pixels(reader: Reader) -> None:
    """In data that will be split, files with the same pixels also get one digest, which makes them copies."""
    entries, first = reader.all_entries, dict[bytes, bytes]()
    for entry, item in zip(entries, with_digests(entry.item for entry in entries), strict=True):
        shared = first.setdefault(item.pixel_digest, item.digest)
        entry.item = replace(item, digest=shared) if "train" in reader.entries else item


def find_presumed_good(reader: Reader) -> dict[str, frozenset[bytes]]:
    by_folder = defaultdict(list)
    for entry in (entry for entry in reader.all_entries if entry.is_presumed_good):
        by_folder[str(entry.image.parent)].append(entry.item)
    return {folder: image_ids(items) for folder, items in by_folder.items()}


def check_repeats(reader: Reader) -> None:
    first: dict[bytes, tuple[str, Entry]] = {}
    for subset, entries in reader.entries.items():
        for entry in entries:
            home, twin = first.setdefault(entry.item.digest, (subset, entry))
            if twin is entry:
                continue
            other = twin.findings.name(twin.image)
            if home != subset:
                message = f"This {subset} image is also in {home} as {other}. An image is not both learned and scored."
                entry.findings.warn(entry.image, REPEATED_IMAGE, message)
            elif reader.kind in WHOLE_IMAGE_KINDS and list(twin.item.truth.labels) != list(entry.item.truth.labels):
                entry.findings.warn(entry.image, "same image with other labels", f"It is the same image as {other}.")


def check_coverage(
    data: LabelledData, reader: Reader, subset: str, findings: Findings, new_model: bool, own_names: Sequence[str]
) -> None:
    """Whether a subset has what it takes to learn or to measure each class."""
    counts, root, training = data.counts(subset), findings.root, subset == "train"
    if data.has_errors:
        return  # whatever is missing now may only follow from that error
    if not (items := data.subsets[subset]):
        causes = ", ".join(dict.fromkeys(problem.kind for problem in data.problems)) or "none found"
        message = f"The {subset} data has no usable image ({causes}). Check the data root and the task."
        record = findings.warn if subset == "test" and new_model else findings.error  # training needs no test set
        record(root, "no images", message)
    elif reader.kind is Kind.ANOMALY:
        normal = [label.name for label in data.schema.get_labels(include_empty=False) if not label.is_anomalous]
        if training and not any(counts[name] for name in normal):
            findings.error(root, NO_GOOD_IMAGES, "Training needs good images. Put them in a folder named good.")
    elif training and reader.kind in SHAPE_KINDS and not any(counts.values()):
        only_boxes = reader.tally["objects"] and not reader.tally["outlined"] and reader.kind is not Kind.BOXES
        remedy = "It has only boxes: use --task DETECTION." if only_boxes else "Label some, or choose another task."
        findings.error(root, "no objects", f"The training data has no object for {data.task}. {remedy}")
    elif reader.kind is Kind.KEYPOINTS and training and not any(POSES.is_scored(it.truth).any() for it in items):
        findings.error(root, "no keypoints", "No training object has a keypoint. Label some, or use --task DETECTION.")
    elif training and new_model and reader.kind is Kind.LABELS and len(counts) < 2:
        message = f"Classification needs two classes or more, but the training data has {list(counts)}."
        findings.error(root, "too few classes", f"{message} Add a class, or try {root.parent} as the data root.")
    else:
        kind, effect = ("class not learned", "learned") if training else ("class not measured", "measured")
        for name in [name for name, count in counts.items() if not count and (name in own_names or not training)]:
            findings.warn(root, kind, f"The {subset} data has no example of '{name}', so it is not {effect}.")


def mark_unchecked(reader: Reader, schema: LabelSchemaEntity) -> None:
    """An image was not checked for the labels that its dataset neither declares nor uses."""
    names, entries = label_names(schema), reader.all_entries
    checked = {root: {n for n, name in enumerate(names) if name in own} for root, own in reader.declared_by.items()}
    for entry in entries:
        checked[entry.findings.root].update(entry.item.truth.labels.tolist())
    for entry in entries:
        unchecked = set(range(len(names))) - checked[entry.findings.root]
        entry.item = replace(entry.item, ignored_labels=tuple(sorted({*entry.item.ignored_labels, *unchecked})))
