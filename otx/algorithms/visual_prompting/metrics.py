"""Dice of the masks that prompts give, by object and by label."""

from collections.abc import Sequence

import numpy as np

from otx.algorithms.detection.instance_pipeline import InstancePipeline
from otx.algorithms.detection.metrics import matches, reviewable
from otx.api.errors import InputError
from otx.runtime.evaluator import Evaluator
from otx.runtime.geometry import masks
from otx.runtime.geometry.iou import mask_iou
from otx.runtime.items import Annotations, Item, Prediction
from otx.runtime.pipeline import Pipeline


class PromptingEvaluator(Evaluator[Pipeline]):
    def condense(self, item: Item, found: Prediction) -> Prediction:
        """Each true object's Dice, and for each label the pixels that are shared, true and predicted."""
        truth, drawn = true_objects(item), self.pipeline.apply_threshold(found).annotations
        wanted, given = truth.masks or [], drawn.masks or []
        shared = np.array([[masks.shared_area(one, other) for other in given] for one in wanted], float)
        areas = np.add.outer([masks.area(one) for one in wanted], [masks.area(one) for one in given])
        dice = 2 * shared.reshape(areas.shape) / areas.clip(1) * (truth.labels[:, None] == drawn.labels)
        if "prompts" in found.tallies:  # an object is judged by the answer to its own prompt
            dice *= np.arange(len(truth))[:, None] == found.tallies["prompts"]
        pixels = np.zeros((len(self.pipeline.labels), 3), np.int64)
        nothing = masks.empty(item.height, item.width)
        for label in {*truth.labels.tolist(), *drawn.labels.tolist()}:
            one, other = (masks.union([nothing, *(rows[rows.labels == label].masks or [])]) for rows in (truth, drawn))
            pixels[label] = masks.shared_area(one, other), masks.area(one), masks.area(other)
        ranked = found.annotations[~np.isin(found.annotations.labels, item.ignored_labels)]
        matched = matches(ranked, InstancePipeline.truth_of(item), mask_iou)
        return reviewable(ranked, matched, {"objects": dice.max(axis=1, initial=0), "pixels": pixels})

    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        objects = np.concatenate([prediction.tallies["objects"] for prediction in found])
        if not len(objects):
            raise InputError("None of the images has a mask, so there is nothing to score. Give labelled data.")
        shared, true, drawn = np.sum([prediction.tallies["pixels"] for prediction in found], axis=0).T
        occurring = true + drawn > 0
        scores = {
            "Dice": (2 * shared[occurring] / (true + drawn)[occurring]).mean(),
            "object_Dice": objects.mean(),
            "object_IoU": (objects / (2 - objects)).mean(),
        }
        return {name: float(value) for name, value in scores.items()}


def true_objects(item: Item) -> Annotations:
    return InstancePipeline.truth_of(item).without_crowds()
