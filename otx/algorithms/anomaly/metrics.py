"""AUROC and F1 of images and of pixels, and the choice of both thresholds."""

import logging
from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from otx.algorithms.anomaly.thresholds import LEVELS, TINY, AnomalyThresholds, count_pixels, summary
from otx.api.errors import InputError
from otx.runtime.evaluator import Calibration, Choice, Evaluator, Goal, WeightedScore, choose_threshold
from otx.runtime.items import Array, Item, Prediction
from otx.runtime.media.images import resize_image
from otx.runtime.ranking_metrics import FALSE_ALARM_RATE, Scored, auroc, f1_by_cut, weighted_auroc

logger = logging.getLogger(__name__)
_HELD_OUT_SHARE, _ENOUGH_DEFECTS = 0.2, 10


class AnomalyEvaluator(Evaluator[AnomalyThresholds]):
    def split(self, train: Sequence[Item], val: Sequence[Item], seed: int) -> tuple[Sequence[Item], Sequence[Item]]:
        """Only good images are learned, and a threshold needs good images that were not.

        Feedback is learned whole, since the model has its thresholds already.
        """
        if self.pipeline.has_feedback:
            return train, val
        good = [item for item in train if not self.pipeline.is_defect(item)]
        learned = {id(item) for item in train}
        val = [*(item for item in val if id(item) not in learned), *filter(self.pipeline.is_defect, train)]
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
        share = self.pipeline.cross_validated.get(self.pipeline.name_defect(item), 1.0)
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
        tuned = self._measure(truth, found)
        by_rate = replace(tuned, prefers_defects=False).image_threshold
        chosen = best = _fit_to_defects(distances, defects, good, by_rate)
        if best is not None and (limits := self.pipeline.threshold_range):
            # Lower, good images from elsewhere would raise alarms. Higher, only the known kinds would be caught.
            chosen = min(max(best, limits[0]), max(limits[1], by_rate))
        tuned = replace(tuned, defect_threshold=chosen)
        if tuned.has_feedback and tuned.prefers_defects and (lower := self._capped(tuned, distances, defects, good)):
            tuned = replace(tuned, defect_threshold=lower)
            basis = "the model before its feedback, since a higher one could miss defects that were caught"
        elif self.pipeline.prefers_defects and chosen not in (best, by_rate):
            basis = "the good training images, under cross-validation"
        elif self.pipeline.prefers_defects and tuned.defect_threshold not in (None, by_rate):
            rule = "the best F1 on" if defects.sum() >= _ENOUGH_DEFECTS else "the gap between"
            basis = f"{rule} {good.sum()} good and {defects.sum()} defective validation images"
        else:
            basis = f"a false-alarm rate of {self.pipeline.false_alarm_rate:g} on {good.sum()} held-out good images"
            basis += ", extrapolated since they are few" * bool((good.sum() + 1) * self.pipeline.false_alarm_rate < 1)
        message = "The anomaly threshold, a score of 0.5, is a distance of %.4g, from %s."
        logger.info(message, tuned.image_threshold, basis)
        return tuned

    def weighted_score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> WeightedScore:
        distances, defective = self.pipeline.read_answers(truth, found)
        if defective.any() and not defective.all():
            return lambda counts: weighted_auroc(defective, distances, counts)
        return lambda counts: counts @ ((distances > self.pipeline.image_threshold) == defective) / counts.sum(1)

    def calibrate(self, truth: Sequence[Item], found: Sequence[Prediction], goal: Goal) -> Calibration:
        """Without a stated goal, the rules are those of training: a rate that the model has stays its goal."""
        pipeline, (distances, defective) = self.pipeline, self.pipeline.read_answers(truth, found)
        images = Scored(distances, defective, ~defective, defective.sum(), (~defective).sum())
        if defective.all():
            raise InputError("An anomaly threshold needs good images. Add some, in a folder named good.")
        if goal.value is None and not (pipeline.prefers_defects and defective.any()):
            goal = Goal(FALSE_ALARM_RATE, pipeline.false_alarm_rate)

        if goal.value is None:
            tuned = self.fit_thresholds(truth, found)
        elif goal.rate == FALSE_ALARM_RATE:
            by_rate = replace(pipeline, false_alarm_rate=goal.value, prefers_defects=False)
            tuned = by_rate.evaluator().fit_thresholds(truth, found)
        elif defective.any():
            threshold = choose_threshold(images, goal, "The defects")
            tuned = replace(self._measure(truth, found), prefers_defects=True, defect_threshold=threshold)
        else:
            raise InputError(f"Only defective images can show {goal}. Add some, or use --false-alarm-rate.")
        tuned = replace(tuned, mask_threshold=tuned.mask_threshold or pipeline.mask_threshold)  # these may lack masks

        params = {
            "postprocessing.false_alarm_rate": tuned.false_alarm_rate,
            "postprocessing.result_based_confidence_threshold": tuned.prefers_defects,
        }
        name = pipeline.labels[pipeline.anomalous]
        choice = Choice.of(name, images, "its own", pipeline.image_threshold, tuned.image_threshold)
        return Calibration(goal, params, {each.name: getattr(tuned, each.name) for each in fields(tuned)}, [choice])

    def tiebreak(self, truth: Sequence[Item], found: Sequence[Prediction]) -> float:
        """How far defects stand out, or without any, how close good images come."""
        distances, defective = self.pipeline.read_answers(truth, found)
        usual = 1.0 if defective.all() else distances[~defective].mean()
        return float(distances[defective].mean() / max(usual, TINY) if defective.any() else -usual)

    def _measure(self, truth: Sequence[Item], found: Sequence[Prediction]) -> AnomalyThresholds:
        """The pipeline with the scores of the good images, and the pixel threshold that has the best F1."""
        (distances, defective), (levels, bad, good) = self.pipeline.read_answers(truth, found), count_pixels(found)
        best = _cut_below(levels, int(f1_by_cut(bad, good).argmax())) if bad.any() else None
        return replace(self.pipeline, good_scores=summary(distances[~defective]), mask_threshold=best)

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
        each, defective = self.pipeline.read_answers(truth, found)
        distances, places = np.unique(each, return_inverse=True)
        defects, good = (np.bincount(places[chosen], minlength=len(distances)) for chosen in (defective, ~defective))
        return distances, defects, good


def _fit_to_defects(scores: Array, defects: Array, good: Array, by_rate: float) -> float | None:
    """The image threshold that validation's defects support; None if they support none.

    `by_rate` is the threshold that the good images give alone. A few defects can only lower that, and not below any
    good image. With enough of them it is the best F1, among the cuts at which at least half of the alarms are true.
    """
    caught, false_alarms = (np.cumsum(counts[::-1])[::-1] for counts in (defects, good))
    is_few = defects.sum() < _ENOUGH_DEFECTS
    allowed = (caught > 0) & (false_alarms <= (0 if is_few else caught))
    if not allowed.any():
        return None
    threshold = _cut_below(scores, int(np.argmax(f1_by_cut(defects, good) * allowed)))
    return min(threshold, by_rate) if is_few else threshold


def _cut_below(scores: Array, cut: int) -> float:
    """Halfway between the lowest score that a cut takes and the highest that it leaves."""
    return float(scores[cut - 1 : cut + 1].mean()) if cut else float(scores[0]) * 0.999


def _f1(flagged: Array, positives: Array, negatives: Array) -> float:
    return float(f1_by_cut(positives, negatives)[flagged.argmax()]) if flagged.any() else 0.0
