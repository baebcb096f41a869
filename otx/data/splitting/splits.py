"""Dividing labelled images so that none is both learned and scored."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from otx.api.errors import InputError
from otx.data.checks.problems import NO_GOOD_IMAGES, REPEATED_IMAGE, Problem
from otx.data.labelled import LabelledData
from otx.data.labels import check_presumed_good, defect_labels
from otx.data.splitting.groups import LARGEST_SHARE, Group, group_images, rarest_labels
from otx.runtime.items import Item
from otx.runtime.seen_images import SeenImages, image_id, image_ids

logger = logging.getLogger(__name__)

VALIDATION_SHARE = 0.2
# An image's own draw decides, so that added images move no other. Only a class far from its share is corrected.
_VALIDATION_RANGE = (VALIDATION_SHARE / 3, VALIDATION_SHARE * 2)
_FEW = 12  # images of a class, of which no more than two can be spared


@dataclass(frozen=True)
class SplitOptions:
    seed: int = 0
    seen: SeenImages = SeenImages()  # noqa: RUF009 - of the starting model, whose images keep their roles
    group_by: str | None = None
    test_fraction: float = 0.0
    validates: bool = True  # False where another set chooses the model


def split_data(data: LabelledData, options: SplitOptions) -> LabelledData:
    """The data with "train", "val" and perhaps "test" subsets that share no image.

    Validation is the given one, else about a fifth of each class. It is empty if no image can be spared.
    """
    if data.has_errors:
        return data
    train, val, problems = data.subsets["train"], data.subsets.get("val", []), list(data.problems)
    defects = defect_labels(data.schema)
    options = replace(options, seen=options.seen.with_copies([*train, *val]))
    # A plain folder of images is enough to start, but not beside one that is named good, or for a trained model.
    presumed = frozenset[bytes]().union(*data.presumed_good.values())
    is_plain = all(_has_any(item, defects) or image_id(item) in presumed for item in train)
    check_presumed_good(data.presumed_good, options.seen.ids or image_ids(train if is_plain else ()))
    if val and image_ids(train) <= image_ids(val):
        logger.warning("The training images are all in the validation data too, so the images are split.")
        train, val = [*train, *_without(val, image_ids(train))], []
        problems = [problem for problem in problems if problem.kind != REPEATED_IMAGE]
    train, val = remove_overlap(train, val, options.seen)

    needs_validation = options.validates and all(_has_any(item, defects) for item in val)
    subsets = {"train": train, "val": [], "test": []}
    if needs_validation or options.test_fraction or options.seen.set_aside:
        subsets = split_items(train, defects, replace(options, validates=needs_validation))
    held_out, subsets["val"] = subsets["val"], [*val, *subsets["val"]]

    if held_out:
        logger.info("%d of %d images are held out for validation.", len(held_out), len(train))
    elif needs_validation and not val:
        problems.append(_explain_no_validation(train, defects, options))
    if subsets["test"]:
        logger.info("%d images are set aside for testing. `otx eval` on this data scores them.", len(subsets["test"]))
    elif options.test_fraction:
        raise InputError("There are too few new images to set a test part aside. Leave out --test-fraction.")
    else:
        del subsets["test"]
    skipped = {"val": 0} | data.skipped
    data = replace(data, subsets=data.subsets | subsets, problems=problems, skipped=skipped, is_split=bool(held_out))
    for name, count in data.counts("val").items() if held_out else ():
        if not count and data.counts("train")[name]:
            message = f"No example of '{name}' can be spared for validation, so it is not measured."
            problems.append(Problem("warning", "The training data", message, "class not measured"))
    return data


def split_items(items: Sequence[Item], defects: Collection[int], options: SplitOptions) -> dict[str, list[Item]]:
    """The subsets "train", "val" and "test", in order. Every class stays in training, except the `defects`."""
    return _Split(items, defects, options).subsets()


def remove_overlap(train: list[Item], val: list[Item], seen: SeenImages) -> tuple[list[Item], list[Item]]:
    """What the starting model learned leaves validation. Then what is in both leaves training."""
    seen = seen.with_copies(val)
    if learned := [item for item in val if image_id(item) in seen.learned]:
        logger.warning("The model has learned %d of the validation images, so they count as training.", len(learned))
        train, val = [*train, *_without(learned, image_ids(train))], _without(val, seen.learned)
    kept = _without(train, image_ids(val))
    if len(kept) == len(train):
        return train, val
    # A class must not lose its last training images.
    lost = _labels(train) - _labels(kept)
    val = _without(val, image_ids(item for item in train if _has_any(item, lost)))
    kept = _without(train, image_ids(val))
    logger.warning("%d training images are validation images too, and are not learned.", len(train) - len(kept))
    return kept, val


def _explain_no_validation(train: list[Item], defects: Collection[int], options: SplitOptions) -> Problem:
    if options.seen.learned and split_items(train, defects, replace(options, seen=SeenImages()))["val"]:
        raise InputError(
            "The model has learned these images, so none of them can validate it. "
            "Give its validation data with --val-data-roots, or add new images."
        )
    message = "There are too few different images to hold some out, so the model has no validation scores."
    return Problem("warning", "The training data", message, "too few images to split")


class _Split:
    """Gives each group of images to one subset."""

    def __init__(self, items: Sequence[Item], defects: Collection[int], options: SplitOptions) -> None:
        self.items, self.defects, self.options = items, defects, options
        self.groups = group_images(items, options.seed, options.group_by)
        self.labels = [_labels([items[position] for position in group.positions]) for group in self.groups]
        self.roles = [self._earlier_role(group) for group in self.groups]  # None while a group is free
        self.strata: dict[int, list[int]] = defaultdict(list)
        strata = rarest_labels(self.labels)
        for number in sorted(range(len(self.groups)), key=lambda number: self.groups[number].draw):
            self.strata[strata[number]].append(number)
        in_training = (labels for labels, role in zip(self.labels, self.roles, strict=True) if role in (None, "train"))
        self.groups_with = Counter(label for labels in in_training for label in labels)

    def subsets(self) -> dict[str, list[Item]]:
        for label, members in sorted(self.strata.items()):
            if self.options.validates and label not in self.defects:
                self._hold_out(members)
        for label, members in sorted(self.strata.items()):
            self._set_aside(members[::-1])
            if self.options.validates and label in self.defects:  # an anomaly model learns from good images alone
                for number in members:
                    self.roles[number] = self.roles[number] or "val"

        role_of = {at: role for group, role in zip(self.groups, self.roles, strict=True) for at in group.positions}
        subsets: dict[str, list[Item]] = {"train": [], "val": [], "test": []}
        for position, item in enumerate(self.items):
            subsets[role_of[position] or "train"].append(item)
        return subsets

    def _earlier_role(self, group: Group) -> str | None:
        seen, own = self.options.seen, image_ids(self.items[position] for position in group.positions)
        if own & seen.learned:
            return "train"
        if own & seen.validated:
            return "val" if self.options.validates else "train"
        return "test" if own & seen.set_aside else None

    def _hold_out(self, members: Sequence[int]) -> None:
        total, held = self._count(members), self._count(members, "val")
        least, most = (share * total for share in _VALIDATION_RANGE)
        most = min(most, 2) if total <= _FEW else most
        least = max(int(least), 2 if total >= 8 else 1)
        least = min(least, (total - self._count(members, "train")) / 2)  # some new images must be learned too
        for number in members:
            group = self.groups[number]
            after = held + len(group.positions)
            is_drawn = group.draw < VALIDATION_SHARE and after <= most
            is_needed = held < least and after <= LARGEST_SHARE * total
            if (is_drawn or is_needed) and self._take(number, "val"):
                held = after

    def _set_aside(self, members: Sequence[int]) -> None:
        total, held = self._count(members), self._count(members, "test")
        wanted = self.options.test_fraction * total
        for number in members:
            after = held + len(self.groups[number].positions)
            comes_closer = abs(after - wanted) < abs(held - wanted) or (wanted > 0 and not held)
            if comes_closer and after <= LARGEST_SHARE * total and self._take(number, "test"):
                held = after

    def _take(self, number: int, role: str) -> bool:
        """A free group leaves training, unless it is the last there with one of its labels."""
        if self.roles[number] or any(self.groups_with[label] < 2 for label in self.labels[number]):
            return False
        self.groups_with.subtract(self.labels[number])
        self.roles[number] = role
        return True

    def _count(self, members: Sequence[int], role: str | None = None) -> int:
        """The images of these groups, or of those of them that have a role."""
        return sum(len(self.groups[number].positions) for number in members if role in (None, self.roles[number]))


def _without(items: Sequence[Item], ids: Collection[bytes]) -> list[Item]:
    return [item for item in items if image_id(item) not in ids]


def _labels(items: Sequence[Item]) -> set[int]:
    return {label for item in items for label in item.truth.labels.tolist()}


def _has_any(item: Item, labels: Collection[int]) -> bool:
    return any(label in labels for label in item.truth.labels.tolist())


def split_feedback(data: LabelledData, seen: SeenImages, test_fraction: float = 0) -> LabelledData:
    """The data with every new training image in "train": feedback that was held out would have no effect.

    Where the training data is the model's own dataset again, the images that were held out of it keep their roles.
    `seen` lists them. No new image is set aside, whatever the `test_fraction`.
    """
    # Defects alone are feedback too, and so are validation images.
    data = replace(data, problems=[each for each in data.problems if each.kind not in (NO_GOOD_IMAGES, REPEATED_IMAGE)])
    if data.has_errors:
        data.raise_or_warn()
    given, val, defects = data.subsets["train"], data.subsets.get("val", []), set(defect_labels(data.schema))
    seen = seen.with_copies([*given, *val])
    check_presumed_good(data.presumed_good, seen.ids)
    roles: dict[bytes, str] = {}
    if not seen.learned.isdisjoint(image_ids(given)):
        roles = dict.fromkeys(seen.set_aside, "test")
        if all(_has_any(item, defects) for item in val):
            roles |= dict.fromkeys(seen.validated, "val")
    train, held_out, test = (
        [item for item in given if roles.get(image_id(item), "train") == role] for role in ("train", "val", "test")
    )
    if test_fraction and not test:
        raise InputError("Feedback is learned whole, so no test part can be set aside. Leave out --test-fraction.")

    unseen = _without(val, seen.learned | image_ids(given))
    if len(unseen) < len(val):
        logger.info("%d validation images are feedback, so they no longer validate.", len(val) - len(unseen))
    if not (unseen or held_out):
        logger.info("There are no validation images, so the model keeps its thresholds.")
    return replace(
        data,
        subsets=data.subsets | {"train": train, "val": unseen + held_out} | ({"test": test} if test else {}),
        skipped={"val": 0} | data.skipped,
        is_split=bool(held_out),
    )


@dataclass(frozen=True)
class ScoredImages:
    items: list[Item]
    note: str  # what a reader of the scores must know about these images; empty if all are new to the model


def select_for_scoring(items: Sequence[Item], seen: SeenImages | None, include_training_images: bool) -> ScoredImages:
    """Without those that the model learned, and also without its validation images if its test part is here."""
    if seen is None:
        note = "The model does not list its training images, so any that are among these count too."
        return _warn_and_keep(items, note)
    seen = seen.with_copies(items)
    learned = sum(image_id(item) in seen.learned for item in items)
    if include_training_images:
        note = f"The model learned {learned} of these images, so the scores are too good."
        return _warn_and_keep(items, note if learned else "")
    kept = _without(items, seen.learned)
    if items and not kept:
        raise InputError(
            f"The model learned all {learned} of these images, so they say nothing of its quality. "
            "Give other images, or score them on purpose with --include-training-images."
        )

    sentences = [f"Left out {learned} images that the model learned."] if learned else []
    validated = sum(image_id(item) in seen.validated for item in kept)
    if validated and any(image_id(item) in seen.set_aside for item in kept):
        kept = _without(kept, seen.validated)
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
