"""AUROC and F1 of images and of pixels, and the choice of both thresholds."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from otx.algorithms.anomaly.calibration import calibrate
from otx.algorithms.anomaly.thresholds import (
    ENOUGH_DEFECTS,
    LEVELS,
    TINY,
    AnomalyThresholds,
    best_f1_threshold,
    count_pixels,
    false_alarm_threshold,
    name_defect,
    summary,
    threshold_from_defects,
)
from otx.api.errors import InputError
from otx.runtime.evaluator import Calibration, Evaluator, Goal, WeightedScore
from otx.runtime.items import Array, Item, Prediction
from otx.runtime.media.images import resize_image
from otx.runtime.ranking_metrics import auroc, f1_by_cut, weighted_auroc

logger = logging.getLogger(__name__)
_HELD_OUT_SHARE = 0.2


class AnomalyEvaluator(Evaluator[AnomalyThresholds]):
    def split(self, train: Sequence[Item], val: Sequence[Item], seed: int) -> tuple[Sequence[Item], Sequence[Item]]:
        """Only good images are learned, and a threshold needs good images that were not.

        Feedback is learned whole, since the model has its thresholds already.
        """
        if self.pipeline.has_feedback:
            return train, val
        good = [item for item in train if not self.pipeline.is_defect(item)]
        learned = {id(item) for item in train}
        val = [item for item in val if id(item) not in learned] + [
            item for item in train if self.pipeline.is_defect(item)
        ]
        if len(good) < len(train):
            logger.info("%d defective training images help to choose the threshold.", len(train) - len(good))
        if all(map(self.pipeline.is_defect, val)):
            held = np.random.default_rng(seed).permutation(len(good))[: max(1, round(_HELD_OUT_SHARE * len(good)))]
            val += [good[position] for position in held.tolist()]
            good = [good[position] for position in np.setdiff1d(np.arange(len(good)), held).tolist()]
            logger.info("Validation has no good image, so %d are held out from training.", len(held))
        if len(good) < 2:
            raise InputError("An anomaly model needs at least three good images: two to learn and one to validate.")
        return good, val

    def condense(self, item: Item, found: Prediction) -> Prediction:
        """The image's distance and, where its truth is known, how many good and defective pixels have each level."""
        assert found.saliency is not None
        share = self.pipeline.cross_validated.get(name_defect(item), 1.0)
        tallies = {"distance": share * found.saliency.max()}
        if item.index_map or not self.pipeline.is_defect(item):
            whole = resize_image(found.saliency[0], (item.height, item.width)).clip(0, LEVELS[-1])
            marked = item.index_map() > 0 if item.index_map else False
            np.multiply(whole, share, out=whole, where=marked)
            counts = np.bincount((2 * whole.astype(np.float16).view(np.uint16).astype(np.int32) + marked).ravel())
            tallies["pixels"] = np.stack([counts.nonzero()[0], counts[counts > 0]]).astype(np.int32)
        return Prediction(tallies=tallies)

    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        """Without both kinds of image there is no AUROC, and the share of right verdicts is the main metric."""
        distances, defects, good = self._by_image(truth, found)
        flagged = distances > self.pipeline.image_threshold
        scores = {}
        if defects.any() and good.any():
            scores["image_AUROC"] = auroc(defects, good)
            scores["image_F1"] = _f1(flagged, defects, good)
        if (pixels := count_pixels(found))[1].any() and pixels[2].any():
            scores["pixel_AUROC"] = auroc(*pixels[1:])
            scores["pixel_F1"] = _f1(pixels[0] >= self.pipeline.pixel_threshold, *pixels[1:])
        verdicts = {}
        if good.any():
            verdicts["good_passed"] = float(good[~flagged].sum() / good.sum())
        if defects.any():
            verdicts["defects_caught"] = float(defects[flagged].sum() / defects.sum())
        return scores | verdicts if "image_AUROC" in scores else verdicts | scores

    def fit_thresholds(self, truth: Sequence[Item], found: Sequence[Prediction]) -> AnomalyThresholds:
        distances, defects, good = self._by_image(truth, found)
        if not good.any():
            return self.pipeline
        pixels, good_scores = count_pixels(found), summary(np.repeat(distances, good))
        by_rate = false_alarm_threshold(good_scores, self.pipeline.false_alarm_rate, self.pipeline.least_spread)
        chosen = best = threshold_from_defects(distances, defects, good, by_rate)
        if best is not None and (limits := self.pipeline.threshold_range):
            # Lower, good images from elsewhere would raise alarms. Higher, only the known kinds would be caught.
            chosen = min(max(best, limits[0]), max(limits[1], by_rate))
        tuned = replace(
            self.pipeline,
            good_scores=good_scores,
            defect_threshold=chosen,
            mask_threshold=best_f1_threshold(*pixels) if pixels[1].any() else None,
        )
        if tuned.has_feedback and tuned.prefers_defects and (lower := self._capped(tuned, distances, defects, good)):
            tuned = replace(tuned, defect_threshold=lower)
            basis = "the model before its feedback, since a higher one could miss defects that were caught"
        elif self.pipeline.prefers_defects and chosen not in (best, by_rate):
            basis = "the good training images, under cross-validation"
        elif self.pipeline.prefers_defects and tuned.defect_threshold not in (None, by_rate):
            rule = "the best F1 on" if defects.sum() >= ENOUGH_DEFECTS else "the gap between"
            basis = f"{rule} {good.sum()} good and {defects.sum()} defective validation images"
        else:
            basis = f"a false-alarm rate of {self.pipeline.false_alarm_rate:g} on {good.sum()} held-out good images"
            basis += ", extrapolated since they are few" * bool((good.sum() + 1) * self.pipeline.false_alarm_rate < 1)
        logger.info(
            "The anomaly threshold, a score of 0.5, is a distance of %.4g, from %s.", tuned.image_threshold, basis
        )
        return tuned

    def weighted_score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> WeightedScore:
        distances = np.array([float(one.tallies["distance"]) for one in found])
        defective = np.array([self.pipeline.is_defect(item) for item in truth])
        if defective.any() and not defective.all():
            return lambda counts: weighted_auroc(defective, distances, counts)
        return lambda counts: counts @ ((distances > self.pipeline.image_threshold) == defective) / counts.sum(1)

    def calibrate(self, truth: Sequence[Item], found: Sequence[Prediction], goal: Goal) -> Calibration:
        return calibrate(self.pipeline, truth, found, goal)

    def tiebreak(self, truth: Sequence[Item], found: Sequence[Prediction]) -> float:
        """How far defects stand out, or without any, how close good images come."""
        distances, defects, good = self._by_image(truth, found)
        usual = np.average(distances, weights=good) if good.any() else 1.0
        return float(np.average(distances, weights=defects) / max(usual, TINY) if defects.any() else -usual)

    def _capped(self, tuned: AnomalyThresholds, distances: Array, defects: Array, good: Array) -> float | None:
        """A lower threshold than that of `tuned`, if a model with feedback needs one.

        Known defects raise the scores of their like, which widens the gap on validation, but new kinds score as
        before. So the threshold rises only to make fewer mistakes, and never over the ceiling.
        """
        old, new = self.pipeline.image_threshold, tuned.image_threshold
        between = (distances > old) & (distances <= new)
        highest = (tuned.threshold_ceiling or new) if good[between].sum() > defects[between].sum() else old
        return highest if new > highest else None

    def _by_image(self, truth: Sequence[Item], found: Sequence[Prediction]) -> tuple[Array, Array, Array]:
        """The distinct distances in rising order, and how many defective and good images have each."""
        distances, places = np.unique([float(one.tallies["distance"]) for one in found], return_inverse=True)
        defective = np.array([self.pipeline.is_defect(item) for item in truth])
        defects, good = (np.bincount(places[chosen], minlength=len(distances)) for chosen in (defective, ~defective))
        return distances, defects, good


def _f1(flagged: Array, positives: Array, negatives: Array) -> float:
    return float(f1_by_cut(positives, negatives)[flagged.argmax()]) if flagged.any() else 0.0
