"""Label groups, their accuracy, mAP and F1, and the review of their mistakes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from otx.api.errors import InputError
from otx.runtime.error_analysis import FALSE_POSITIVE, MISSED, NOTHING, WRONG_LABEL, Findings, Mistake, Reviewer
from otx.runtime.evaluator import Calibration, Evaluator, Goal, WeightedScore, choose_by_label
from otx.runtime.items import Annotations, Array, Item, Prediction
from otx.runtime.pipeline import Pipeline, Settings
from otx.runtime.ranking_metrics import THRESHOLDS, Scored, mean_of_known, rates, weighted_average_precision

NO_PARENT = -1


def rank_labels(probabilities: Array) -> Prediction:
    """A prediction with every label, the most probable first."""
    ranked = np.argsort(-probabilities, kind="stable")
    return Prediction(Annotations(ranked, probabilities[ranked]), probabilities=probabilities)


@dataclass(frozen=True, kw_only=True)
class LabelGroups(Pipeline[Settings]):
    """The part of the pipeline that scoring needs: which labels are true of an image, and which the model gives.

    The logits hold each exclusive group's slice, then one logit for each independent label.
    """

    exclusive: Sequence[Sequence[int]]  # groups of which one label applies
    independent: Sequence[int]  # labels that are present or absent on their own
    parents: Sequence[int]

    @cached_property
    def logit_labels(self) -> Array:
        """The label of each logit."""
        return np.array([label for group in self.exclusive for label in group] + list(self.independent))

    @cached_property
    def slices(self) -> list[slice]:
        """The logits of each exclusive group."""
        ends = np.cumsum([len(group) for group in self.exclusive], dtype=int).tolist()
        return [slice(end - len(group), end) for end, group in zip(ends, self.exclusive, strict=True)]

    @property
    def is_multi_class(self) -> bool:
        return len(self.exclusive) == 1 and not self.independent

    def present(self, item: Item) -> Array:
        """Which labels are true of an item: its own, and their ancestors."""
        present = np.zeros(len(self.labels), bool)
        for label in item.truth.labels:
            while label != NO_PARENT and not present[label]:
                present[label] = True
                label = self.parents[label]
        return present

    def chosen(self, probabilities: Array) -> Array:
        chosen = probabilities > self.thresholds()
        for group in self.exclusive:
            chosen[list(group)] = False
            chosen[group[int(probabilities[list(group)].argmax())]] = True
        return self.without_orphans(chosen)

    def without_orphans(self, chosen: Array) -> Array:
        """The chosen labels whose ancestors are all chosen too."""
        parents, chosen = np.array(self.parents), chosen.copy()
        while (orphans := chosen & (parents != NO_PARENT) & ~chosen[parents]).any():
            chosen &= ~orphans
        return chosen

    def evaluator(self) -> "ClassificationEvaluator":
        return ClassificationEvaluator(self)


class ClassificationEvaluator(Evaluator[LabelGroups]):
    def condense(self, item: Item, found: Prediction) -> Prediction:
        return Prediction(probabilities=found.probabilities)

    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        present, probabilities, chosen = self.as_arrays(truth, found)
        right, asked = self._count_right_groups(present, chosen)
        seen = np.flatnonzero(present.any(0))
        if not len(seen):
            raise InputError("None of the images has a label, so there is nothing to score. Give labelled data.")
        hits = (present & chosen).sum(0)[seen]
        once = np.ones((1, len(present)))
        precisions = [weighted_average_precision(present[:, n], probabilities[:, n], once)[0] for n in seen]
        metrics = {
            "Accuracy": float(right.sum() / asked.sum()),
            "mAP": float(np.mean(precisions)),
            "F1": float(np.mean(2 * hits / (present.sum(0) + chosen.sum(0))[seen])),
        }
        for label, recall, precision in zip(seen.tolist(), hits / present.sum(0)[seen], precisions, strict=True):
            name, value = ("AP", precision) if label in self.pipeline.independent else ("Recall", recall)
            metrics[f"{name}/{self.pipeline.labels[label]}"] = float(value)
        # Without exclusive groups, accuracy is mostly true negatives, and says little about rare labels.
        return metrics if self.pipeline.exclusive else {"mAP": metrics["mAP"]} | metrics

    def weighted_score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> WeightedScore:
        present, probabilities, chosen = self.as_arrays(truth, found)
        right, asked = self._count_right_groups(present, chosen)

        def accuracy(counts: Array) -> Array:
            with np.errstate(invalid="ignore"):
                return (counts @ right) / (counts @ asked)

        def mean_precision(counts: Array) -> Array:
            columns = zip(present.T, probabilities.T, strict=True)
            return mean_of_known(np.column_stack([weighted_average_precision(*pair, counts) for pair in columns]))

        return accuracy if self.pipeline.exclusive else mean_precision

    def calibrate(self, truth: Sequence[Item], found: Sequence[Prediction], goal: Goal) -> Calibration:
        pipeline = self.pipeline
        if not pipeline.independent:
            raise InputError(
                "This classifier always gives its most probable class, so it has no threshold to choose. "
                "To drop unsure answers, use `otx predict --threshold`; the report of `otx eval` shows what each gives."
            )
        present, probabilities, chosen = self.as_arrays(truth, found)
        chosen[:, list(pipeline.independent)] = True
        possible = np.array([pipeline.without_orphans(row) for row in chosen])  # not where a parent lost its group
        labels = {}
        for label in pipeline.independent:
            rows, own = possible[:, label], present[:, label]
            scores = probabilities[rows, label]
            labels[pipeline.labels[label]] = Scored(scores, own[rows], ~own[rows], own.sum(), (~own).sum())
        common, choices = choose_by_label(labels, dict(zip(pipeline.labels, pipeline.thresholds(), strict=True)), goal)
        fields = {"class_thresholds": {choice.label: choice.after for choice in choices}}
        return Calibration(goal, {"postprocessing.confidence_threshold": common}, fields, choices)

    def monitored(self, metrics: Mapping[str, float]) -> float:
        """The mean of the labels' own scores. Accuracy would prefer a model that never answers a rare class."""
        return round(float(np.mean([value for name, value in metrics.items() if "/" in name])), 12)

    def tiebreak(self, truth: Sequence[Item], found: Sequence[Prediction]) -> float:
        """The Brier score, in which each label's images together weigh the same."""
        present, probabilities, _ = self.as_arrays(truth, found)
        errors = np.square(probabilities - present).mean(1)
        return -float(np.mean([errors[rows].mean() for rows in present.T if rows.any()]))

    def as_arrays(self, truth: Sequence[Item], found: Sequence[Prediction]) -> tuple[Array, Array, Array]:
        """Images x labels: whether each is true, its probability, and whether the model gives it."""
        present = np.array([self.pipeline.present(item) for item in truth])
        probabilities = np.array([prediction.probabilities for prediction in found])
        return present, probabilities, np.array([self.pipeline.chosen(row) for row in probabilities])

    def _count_right_groups(self, present: Array, chosen: Array) -> tuple[Array, Array]:
        """For each image, how many label groups it gets right, and how many apply to it."""
        alone = list(self.pipeline.independent)
        right, asked = (present == chosen)[:, alone].sum(1), np.full(len(present), len(alone))
        for group in self.pipeline.exclusive:
            right += (present & chosen)[:, group].any(1)
            asked += present[:, group].any(1)
        return right, asked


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
            if present[label]:
                mistakes.append(Mistake(MISSED, 1 - score, truth=names[label], score=score))
            else:
                mistakes.append(Mistake(FALSE_POSITIVE, score, predicted=names[label], score=score))
        return mistakes

    def drawable(self, found: Prediction) -> Prediction:
        assert found.probabilities is not None
        return rank_labels(found.probabilities)

    def _pair_labels(self, present: Array, chosen: Array) -> Iterator[tuple[int, int | None]]:
        """The true and the given label, in each exclusive group that the image has a label of."""
        for group in map(np.array, self.pipeline.exclusive):
            true, given = group[present[group]].tolist(), next(iter(group[chosen[group]].tolist()), None)
            if true:
                yield true[true.index(given) if given in true else 0], given
