"""Dividing the images that extend a trained model which takes feedback."""

import logging
from dataclasses import replace

from otx.api.errors import InputError
from otx.data.checks.problems import NO_GOOD_IMAGES, REPEATED_IMAGE
from otx.data.checks.verdicts import check_presumed_good
from otx.data.labelled import LabelledData
from otx.data.labels import defect_labels
from otx.runtime.seen_images import SeenImages, image_id, image_ids

logger = logging.getLogger(__name__)


def split_feedback(data: LabelledData, seen: SeenImages, test_fraction: float = 0) -> LabelledData:
    """The data with every new training image in "train": feedback that was held out would have no effect.

    Where the training data is the model's own dataset again, the images that were held out of it keep their roles.

    Args:
        data: The training data, perhaps with validation data.
        seen: The images of the model.
        test_fraction: As the user gave it. No new image is set aside.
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
        if all(defects.intersection(item.truth.labels.tolist()) for item in val):
            roles |= dict.fromkeys(seen.validated, "val")
    train, held_out, test = (
        [item for item in given if roles.get(image_id(item), "train") == role] for role in ("train", "val", "test")
    )
    if test_fraction and not test:
        raise InputError("Feedback is learned whole, so no test part can be set aside. Leave out --test-fraction.")

    taken = seen.learned | image_ids(given)
    unseen = [item for item in val if image_id(item) not in taken]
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
