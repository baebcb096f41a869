"""Multi-class, multi-label and hierarchical classification, as one scheme of label groups."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np

from otx.algorithms.classification.metrics import NO_PARENT, ClassReviewer, LabelGroups, rank_labels
from otx.algorithms.classification.pseudo_labels import ClassLabeller
from otx.api.entities.label import LabelEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError
from otx.runtime.export_spec import ExportSpec, single_words
from otx.runtime.geometry.input_sizes import choose_input_size
from otx.runtime.items import Array, Item, Prediction
from otx.runtime.media.images import resize_image
from otx.runtime.pipeline import MAIN_GRAPH, Graphs
from otx.runtime.pseudo_labels import PseudoLabeller

if TYPE_CHECKING:  # a package carries no parameters
    from otx.algorithms.classification.parameters import ClassificationParameters

Settings = TypeVar("Settings", bound="ClassificationParameters")


@dataclass(frozen=True, kw_only=True)
class ClassificationPipeline(LabelGroups[Settings]):
    keeps_trained_head = True

    @classmethod
    def plan(cls, settings: Settings, schema: LabelSchemaEntity, items: Sequence[Item]) -> dict[str, object]:
        labels = schema.get_labels(include_empty=False)
        if len(labels) < 2 and all(len(item.truth) for item in items):
            raise InputError(
                f"Classification needs at least two classes, but all images are {[label.name for label in labels]}. "
                "Add a folder of images for another class."
            )
        position: dict[LabelEntity | None, int] = {label: index for index, label in enumerate(labels)}
        groups = [[position[label] for label in group.labels if label in position] for group in schema.get_groups()]
        groups = [group for group in groups if group]
        if len(groups) > 1 and any(len(group) > 1 for group in groups):  # OTX 1.6 orders a hierarchy by name
            groups = [sorted(group, key=lambda index: labels[index].name) for group in groups]
            groups.sort(key=lambda group: labels[group[0]].name)
        else:
            groups = sorted(map(sorted, groups))
        return {
            "input_size": choose_input_size(settings, items),
            "antialias": True,
            "exclusive": [group for group in groups if len(group) > 1],
            "independent": [group[0] for group in groups if len(group) == 1],
            "parents": [position.get(schema.get_parent(label), NO_PARENT) for label in labels],
        }

    def configured(self, settings: Settings) -> Self:
        threshold = settings.postprocessing.confidence_threshold
        # Another threshold than the one that `otx calibrate` stored was stated, so it applies to all labels.
        return self if threshold == self.threshold else replace(self, threshold=threshold, class_thresholds={})

    def predict(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        outputs = graphs[MAIN_GRAPH](self.stacked([resize_image(self.view(item), self.input_size) for item in items]))
        by_label = np.argsort(self.logit_labels)
        found = []
        for row, probabilities in enumerate(self._activate(outputs["logits"])[:, by_label]):
            vector = outputs["feature_vector"][row] if "feature_vector" in outputs else None
            saliency = outputs["saliency_map"][row][by_label] if "saliency_map" in outputs else None
            found.append(replace(rank_labels(probabilities), feature_vector=vector, saliency=saliency))
        return found

    def apply_threshold(self, found: Prediction, threshold: float | None = None) -> Prediction:
        """Each group's winner and each label above its threshold, if their ancestors are among them."""
        if threshold is not None:
            return super().apply_threshold(found, threshold)
        assert found.probabilities is not None
        return replace(found, annotations=found.annotations[self.chosen(found.probabilities)[found.annotations.labels]])

    def pseudo_labeller(self) -> PseudoLabeller:
        return ClassLabeller(self)

    def reviewer(self) -> ClassReviewer:
        return ClassReviewer(self)

    def export_spec(self) -> "ClassificationExport":
        return ClassificationExport(self)

    def _activate(self, logits: Array) -> Array:
        probabilities = (1 + np.tanh(logits / 2)) / 2  # the sigmoid, without overflow
        for part in self.slices:
            powers = np.exp(logits[:, part] - logits[:, part].max(1, keepdims=True))
            probabilities[:, part] = powers / powers.sum(1, keepdims=True)
        return probabilities


class ClassificationExport(ExportSpec[ClassificationPipeline]):
    end_to_end = "otx.algorithms.classification.end_to_end.ClassificationEndToEnd"
    task_type, model_type = "classification", "Classification"

    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, object]:
        labels = schema.get_labels(include_empty=False)
        hierarchical = bool(self.pipeline.exclusive) and not self.pipeline.is_multi_class
        info = {
            "model_type": self.model_type,
            "task_type": self.task_type,
            "confidence_threshold": self.pipeline.threshold,
            "multilabel": not self.pipeline.exclusive,
            "hierarchical": hierarchical,
            "output_raw_scores": True,
            "labels": [self.pipeline.labels[label] for label in self.pipeline.logit_labels],
            "label_ids": [str(labels[label].id_) for label in self.pipeline.logit_labels],
        }
        return info | {"hierarchical_config": json.dumps(self._describe_hierarchy())} if hierarchical else info

    def _describe_hierarchy(self) -> dict[str, object]:
        pipeline, words = self.pipeline, single_words(self.pipeline.labels)
        groups = [[words[label] for label in group] for group in [*pipeline.exclusive, *zip(pipeline.independent)]]
        places = {word: [head, place] for head, group in enumerate(groups) for place, word in enumerate(group)}
        ranges = {str(head): [part.start, part.stop] for head, part in enumerate(pipeline.slices)}
        heads = {
            "num_multiclass_heads": len(pipeline.exclusive),
            "num_multilabel_classes": len(pipeline.independent),
            "head_idx_to_logits_range": ranges,
            "num_single_label_classes": pipeline.slices[-1].stop,
            "class_to_group_idx": places,
            "all_groups": groups,
            "label_to_idx": {words[label]: logit for logit, label in enumerate(pipeline.logit_labels)},
            "empty_multiclass_head_indices": [],
        }
        edges = [[words[child], words[parent]] for child, parent in enumerate(pipeline.parents) if parent != NO_PARENT]
        return {"cls_heads_info": heads, "label_tree_edges": edges}
