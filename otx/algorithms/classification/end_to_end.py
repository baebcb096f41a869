"""A classifier's post-processing as a graph."""

from collections.abc import Mapping

import numpy as np

from otx.algorithms.classification.pipeline import NO_PARENT, ClassificationPipeline
from otx.exporting.end_to_end.base import EndToEnd, Outputs
from otx.exporting.end_to_end.builder import Value
from otx.runtime.items import Arrays, Item, Prediction


class ClassificationEndToEnd(EndToEnd[ClassificationPipeline]):
    """`labels` and `scores` hold each group's winner, and each independent label above its threshold."""

    def after(self, outputs: Mapping[str, Value], sides: Value) -> Outputs:
        op, pipeline, logits = sides.op, self.pipeline, outputs["logits"]
        probabilities, chosen = [], []
        for part in pipeline.slices:
            group = op.Softmax(op.Slice(logits, [part.start], [part.stop]), axis=0)
            probabilities.append(group)
            chosen.append(op.Equal(group.ranked(1)[1], np.arange(part.stop - part.start)))
        if independent := list(pipeline.independent):
            own = op.Sigmoid(op.Slice(logits, [-len(independent)], [len(pipeline.labels)]))
            probabilities.append(own)
            chosen.append(own > pipeline.thresholds()[independent])

        by_label = np.argsort(pipeline.logit_labels)
        scores, labels = op.Concat(*probabilities, axis=0).take(by_label).ranked(len(pipeline.labels))
        kept = is_chosen = op.Concat(*chosen, axis=0).take(by_label)
        ancestors, stated = np.arange(len(pipeline.labels)), np.array(pipeline.parents)
        parents = np.where(stated == NO_PARENT, ancestors, stated)  # a root stands for its own parent
        while (parents[ancestors] != ancestors).any():
            ancestors = parents[ancestors]
            kept = kept & is_chosen.take(ancestors)
        rows = kept.take(labels).nonzero()
        return {
            "labels": (labels.take(rows), np.int64, ["count"]),
            "scores": (scores.take(rows), np.float32, ["count"]),
        }

    def expected(self, item: Item, found: Prediction) -> Arrays:
        assert found.annotations.scores is not None
        return {"labels": found.annotations.labels, "scores": found.annotations.scores}

    def mismatch(self, expected: Arrays, actual: Arrays) -> float:
        """By label, since nearly equal scores may change places."""
        scores = np.full((2, len(self.pipeline.labels)), -1.0)
        for own, answer in zip(scores, (expected, actual), strict=True):
            own[answer["labels"]] = answer["scores"]
        return float(np.abs(scores[0] - scores[1]).max())
