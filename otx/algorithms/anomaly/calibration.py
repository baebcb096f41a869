"""An anomaly model's thresholds for a goal."""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from otx.algorithms.anomaly.thresholds import AnomalyThresholds, best_f1_threshold, count_pixels, summary
from otx.api.errors import InputError
from otx.runtime.evaluator import Calibration, Choice, Goal, choose_threshold
from otx.runtime.items import Item, Prediction
from otx.runtime.ranking_metrics import FALSE_ALARM_RATE, Scored


def calibrate(
    pipeline: AnomalyThresholds, truth: Sequence[Item], found: Sequence[Prediction], goal: Goal
) -> Calibration:
    """Without a stated goal, the rules are those of training: a rate that the model has stays its goal."""
    defective = np.array([pipeline.is_defect(item) for item in truth])
    distances = np.array([float(one.tallies["distance"]) for one in found])
    images = Scored(distances, defective, ~defective, defective.sum(), (~defective).sum())
    if defective.all():
        raise InputError("An anomaly threshold needs good images. Add some, in a folder named good.")
    if goal.value is None and not (pipeline.prefers_defects and defective.any()):
        goal = Goal(FALSE_ALARM_RATE, pipeline.false_alarm_rate)

    if goal.value is None:
        tuned = pipeline.evaluator().fit_thresholds(truth, found)
    elif goal.rate == FALSE_ALARM_RATE:
        by_rate = replace(pipeline, false_alarm_rate=goal.value, prefers_defects=False)
        tuned = by_rate.evaluator().fit_thresholds(truth, found)
    elif defective.any():
        pixels = count_pixels(found)
        tuned = replace(
            pipeline,
            prefers_defects=True,
            good_scores=summary(distances[~defective]),
            defect_threshold=choose_threshold(images, goal, "The defects"),
            mask_threshold=best_f1_threshold(*pixels) if pixels[1].any() else None,
        )
    else:
        raise InputError(f"Only defective images can show {goal}. Add some, or use --false-alarm-rate.")
    tuned = replace(tuned, mask_threshold=tuned.mask_threshold or pipeline.mask_threshold)  # these may have no masks

    params = {
        "postprocessing.false_alarm_rate": tuned.false_alarm_rate,
        "postprocessing.result_based_confidence_threshold": tuned.prefers_defects,
    }
    name = pipeline.labels[pipeline.anomalous]
    choice = Choice.of(name, images, "its own", pipeline.image_threshold, tuned.image_threshold)
    return Calibration(goal, params, {each.name: getattr(tuned, each.name) for each in fields(tuned)}, [choice])
