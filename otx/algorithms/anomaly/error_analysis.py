"""Reviewing verdicts on good and defective images."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from otx.algorithms.anomaly.thresholds import AnomalyThresholds, count_pixels
from otx.runtime.error_analysis import FALSE_POSITIVE, MISSED, Findings, Mistake, Reviewer
from otx.runtime.items import Item, Prediction
from otx.runtime.ranking_metrics import THRESHOLDS, Scored, rates


class AnomalyReviewer(Reviewer[AnomalyThresholds]):
    def findings(self, truth: Sequence[Item], found: Sequence[Prediction]) -> Findings:
        pipeline, names = self.pipeline, self.pipeline.verdicts
        defective, scores = np.array(list(map(pipeline.is_defect, truth))), np.array(list(map(self._score, found)))
        counts = np.bincount(2 * defective + (scores > 0.5), minlength=4).reshape(2, 2)
        right, wanted = counts.diagonal(), counts.sum(1)
        levels, bad, good = count_pixels(found)
        curves = {
            "Images": Scored(scores, defective, ~defective, wanted[1]),
            "Pixels": Scored(levels, bad, good, bad.sum()),
        }
        defects, alarms = curves["Images"].at(THRESHOLDS), Scored(scores, ~defective, defective, wanted[0])
        trade_off = {"Good passed": 1 - alarms.at(THRESHOLDS)["Recall"]} if wanted[0] else {}
        trade_off |= {"Defects caught": defects["Recall"]} if wanted[1] else {}
        by_label = {"Images": wanted} | rates(right, counts.sum(0) - right, wanted)
        if wanted.all():
            trade_off["F1"] = defects["F1"]
        else:  # with one kind of image, precision is perfect whatever the model does
            del by_label["Precision"], by_label["F1"], curves["Images"]
        return Findings(
            labels=names,
            by_label=by_label,
            confusion=Counter({(names[true], names[given]): int(n) for (true, given), n in np.ndenumerate(counts)}),
            curves={name: curve for name, curve in curves.items() if curve.wanted},
            trade_off=trade_off,
            threshold=0.5,
            rule="An image whose anomaly_score is above the threshold is anomalous. "
            f"A score of 0.5 is a distance of {pipeline.image_threshold:.4g}.",
            unmeasured=self._unmeasured(wanted[0], wanted[1], bad.sum()),
            advice=_advice(false_alarms=int(counts[0, 1]), misses=int(counts[1, 0]), defects=int(wanted[1])),
        )

    def mistakes(self, item: Item, found: Prediction) -> list[Mistake]:
        names, score, defective = self.pipeline.verdicts, self._score(found), self.pipeline.is_defect(item)
        if (score > 0.5) == defective:
            return []
        kind = MISSED if defective else FALSE_POSITIVE
        return [Mistake(kind, abs(score - 0.5), names[defective], names[not defective], score)]

    def _unmeasured(self, good: int, defects: int, defective_pixels: float) -> list[str]:
        gaps = []
        if not defects:
            gaps.append("No defective image was scored, so nothing here says whether the model catches defects.")
        elif not defective_pixels and self.pipeline.model_api_task != "classification":
            gaps.append("No defect has a mask, so nothing here says whether the model marks the right place.")
        if not good:
            gaps.append("No good image was scored, so nothing here says how often the model raises a false alarm.")
        return gaps

    def _score(self, found: Prediction) -> float:
        return float(found.tallies["distance"]) / (2 * self.pipeline.image_threshold)


def _advice(false_alarms: int, misses: int, defects: int) -> list[str]:
    steps = [] if defects else ["Score the model on defective images too, with otx eval, before you rely on it."]
    if false_alarms:
        steps.append(
            f"Feed the false alarms back ({false_alarms:,}). Check that they are good, and give them to "
            "otx train --load-weights as good images."
        )
    if misses:
        steps.append(
            f"Feed the missed defects back ({misses:,}), as defective images for otx train --load-weights. "
            "To catch more of any kind at the cost of false alarms, use otx calibrate --recall."
        )
    return steps
