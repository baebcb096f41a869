"""Class-agnostic NMS, which leaves one label on an object.

It follows NMS within each label, and changes only what is reported. mAP ranks all candidates, as COCO's does.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from otx.runtime.geometry.iou import box_iou, nms
from otx.runtime.items import Annotations, Array, Prediction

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


def reported(pipeline: Any, condensed: Prediction) -> Prediction:
    """A condensed prediction without the rows that the pipeline suppresses across labels."""
    if SURVIVES not in condensed.tallies or not pipeline.class_agnostic_nms:
        return condensed
    rows = condensed.tallies[SURVIVES]
    tallies = {name: values[rows] for name, values in condensed.tallies.items()}
    return replace(condensed, annotations=condensed.annotations[rows], tallies=tallies)
