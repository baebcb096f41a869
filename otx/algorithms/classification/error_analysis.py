"""Reviewing whole-image labels."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from otx.algorithms.classification.metrics import LabelGroups, rank_labels
from otx.runtime.error_analysis import (
    FALSE_POSITIVE,
    MISSED,
    NOTHING,
    THRESHOLDS,
    WRONG_LABEL,
    Findings,
    Mistake,
    Reviewer,
)
from otx.runtime.items import Array, Item, Prediction
from otx.runtime.ranking_metrics import Scored, rates


class ClassReviewer(Reviewer[LabelGroups]):
    def findings(self, truth: Sequence[Item], found: Sequence[Prediction]) -> Findings:
        pipeline, names = self.pipeline, self.pipeline.labels
        present, probabilities, chosen = pipeline.evaluator().as_arrays(truth, found)
        wanted, absent, likely = present.sum(0), ~present, probabilities >= THRESHOLDS[0]
        verdicts = (verdict for row in zip(present, chosen, strict=True) for verdict in self._pair_labels(*row))
        return Findings(
            labels=names,
            by_label={"Images": wanted} | rates((present & chosen).sum(0), (absent & chosen).sum(0), wanted),
            confusion=Counter((names[true], NOTHING if given is None else names[given]) for true, given in verdicts),
            curves={
                names[label]: Scored(probabilities[:, label], present[:, label], absent[:, label], wanted[label])
                for label in np.flatnonzero(wanted).tolist()
            },
            trade_off=Scored(probabilities[likely], present[likely], absent[likely], wanted.sum()).at(THRESHOLDS),
            threshold=pipeline.threshold if pipeline.independent and not pipeline.class_thresholds else None,
            rule="Every label that is at least this probable is given, as with --threshold."
            + " Without that flag, the top label of a group is given however unsure." * bool(pipeline.exclusive),
        )

    def mistakes(self, item: Item, found: Prediction) -> list[Mistake]:
        assert found.probabilities is not None
        names, scores = self.pipeline.labels, found.probabilities
        present, chosen = self.pipeline.present(item), self.pipeline.chosen(scores)
        mistakes, alone = [], [label for label in self.pipeline.independent if present[label] != chosen[label]]
        for true, given in self._pair_labels(present, chosen):
            if given is None:  # its parent lost
                alone.append(true)
            elif given != true:
                lead = float(1 + scores[given] - scores[true]) / 2
                mistakes.append(Mistake(WRONG_LABEL, lead, names[true], names[given], float(scores[given])))
        for label, score in zip(alone, scores[alone].tolist(), strict=True):
            mistakes.append(
                Mistake(MISSED, 1 - score, truth=names[label], score=score)
                if present[label]
                else Mistake(FALSE_POSITIVE, score, predicted=names[label], score=score)
            )
        return mistakes

    def drawable(self, found: Prediction) -> Prediction:
        assert found.probabilities is not None
        return rank_labels(found.probabilities)

    def _pair_labels(self, present: Array, chosen: Array) -> Iterator[tuple[int, int | None]]:
        """The true and the given label, in each exclusive group that the image has a label of."""
        for part in self.pipeline.slices:
            group = self.pipeline.logit_labels[part]
            true, given = group[present[group]].tolist(), next(iter(group[chosen[group]].tolist()), None)
            if true:
                yield true[true.index(given) if given in true else 0], given
