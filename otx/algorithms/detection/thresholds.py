"""Which candidates are reported: thresholds for single labels, and class-agnostic NMS.

That NMS leaves one label on an object, after NMS within each label. mAP ranks all candidates, as COCO's does.
"""

import re

import numpy as np

from otx.runtime.geometry.iou import box_iou, nms
from otx.runtime.items import Annotations, Array

AUTO, ALWAYS, NEVER = "Auto", "Always", "Never"
SURVIVES = "survives"  # the key of `survives_across_labels` in a condensed prediction's tallies


def survives_across_labels(found: Annotations, threshold: float) -> Array:
    """For each row, whether no better surviving box of any label overlaps it by more than `threshold`."""
    survives = np.zeros(len(found), bool)
    if found.scores is not None:
        order = np.argsort(-found.scores, kind="stable")
        as_one_label = Annotations(np.zeros(len(found), np.int64), found.scores, found.boxes)[order]
        survives[order[nms(as_one_label, box_iou, threshold)]] = True
    return survives


def parse_class_thresholds(text: str) -> dict[str, float]:
    """From text such as `cat=0.4, dog=0.65`, which fits a flag and a form field. A name may hold spaces and commas."""
    thresholds, rest = {}, text.strip()
    while rest:
        entry = re.match(r"(.+?)\s*=\s*(\d*\.?\d+)\s*(?:,\s*|$)", rest)
        if entry is None or float(entry[2]) > 1:
            raise ValueError(f"'{rest}' is not LABEL=THRESHOLD with a threshold from 0 to 1, such as cat=0.4,dog=0.65")
        thresholds[entry[1]] = float(entry[2])
        rest = rest[entry.end() :]
    return thresholds


def checked_class_thresholds(text: str) -> str:
    parse_class_thresholds(text)
    return text
