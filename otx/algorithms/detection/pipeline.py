"""Upright boxes. Rotated boxes and instance masks extend this pipeline."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

import numpy as np

from otx.algorithms.detection.error_analysis import ObjectReviewer
from otx.algorithms.detection.metrics import ObjectThresholds, parse_class_thresholds
from otx.algorithms.detection.planning import COCO_OBJECT_LIMIT, plan_for_objects
from otx.algorithms.detection.pseudo_labels import ObjectLabeller
from otx.algorithms.detection.stitching import stitch_tiles
from otx.api.configuration.helper import config_to_bytes
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError, choices_hint
from otx.api.parameters import Dataclass, to_configurable
from otx.runtime.export_spec import ExportSpec
from otx.runtime.geometry.iou import box_areas, box_iou, boxes_of, clip_boxes, nms
from otx.runtime.geometry.tiling import PAD_VALUE, SaliencyCanvas, View
from otx.runtime.items import Annotations, Array, Arrays, Item, Prediction
from otx.runtime.machine import chunks
from otx.runtime.novelty import EMBEDDING
from otx.runtime.pipeline import MAIN_GRAPH, Graphs
from otx.runtime.pseudo_labels import PseudoLabeller

if TYPE_CHECKING:  # a package carries no parameters
    from otx.algorithms.detection.parameters import ObjectParameters

Settings = TypeVar("Settings", bound="ObjectParameters")

logger = logging.getLogger(__name__)

MASK_RCNN = "MaskRCNN"
_LEAST_SCORE = 1e-3


@dataclass(frozen=True, kw_only=True)
class DetectionPipeline(ObjectThresholds[Settings]):
    """The graph gives its N best candidates, in any order, before non-maximum suppression.

    `boxes` is batch x N x 5 (x1, y1, x2, y2 in input pixels, then the score) and `labels` is batch x N.
    """

    object_sides: Sequence[float] = (32.0, 256.0)  # of small and of large training objects, in input pixels
    planned_limit: int = COCO_OBJECT_LIMIT  # objects in an image, or in a tile
    stated_limit: int = 0
    planned_tile_size: int = 400
    planned_tile_overlap: float = 0.2
    tile_size: int = 0  # 0 without tiling
    tile_overlap: float = 0.0
    views_at_once: int = 4

    @classmethod
    def plan(cls, settings: Settings, schema: LabelSchemaEntity, items: Sequence[Item]) -> dict[str, object]:
        planned = plan_for_objects(settings, [replace(item, truth=cls.truth_of(item)) for item in items])
        return planned | {"threshold": settings.postprocessing.confidence_threshold, "antialias": True}

    @property
    def object_limit(self) -> int:
        return self.stated_limit or self.planned_limit

    def configured(self, settings: Settings) -> Self:
        chosen, tiling = settings.postprocessing, settings.tiling_parameters
        size = self.planned_tile_size if tiling.enable_adaptive_params else tiling.tile_size
        adapts_overlap = tiling.enable_adaptive_params and tiling.adaptive_overlap
        by_class = parse_class_thresholds(chosen.class_thresholds)
        for name in by_class.keys() - self.labels:
            hint = choices_hint(name, self.labels)
            raise InputError(f"postprocessing.class_thresholds: the model has no label '{name}'. {hint}")
        return replace(
            self,
            threshold=self.threshold if chosen.result_based_confidence_threshold else chosen.confidence_threshold,
            fixed_threshold=not chosen.result_based_confidence_threshold,
            class_thresholds=by_class,
            nms_threshold=chosen.nms_iou_threshold,
            stated_agnostic_nms=chosen.class_agnostic_nms,
            stated_limit=chosen.max_num_detections,
            tile_size=size if tiling.enable_tiling else 0,
            tile_overlap=self.planned_tile_overlap if adapts_overlap else tiling.tile_overlap,
            views_at_once=settings.learning_parameters.inference_batch_size,
        )

    def oversize(self, item: Item) -> float:
        return 1.0 if self.tile_size else min(item.height, item.width) / self.planned_tile_size

    def predict(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        tiles: list[list[Annotations]] = [[] for _ in items]
        vectors: list[list[Array]] = [[] for _ in items]
        canvases = [SaliencyCanvas(item.height, item.width) for item in items]
        for batch in chunks(self._inputs(items), self.views_at_once):
            outputs = graphs[MAIN_GRAPH](self.stacked([image for *_, image in batch]))
            for row, (position, view, _) in enumerate(batch):
                own = {name: value[row] for name, value in outputs.items()}
                tiles[position].append(self._objects(own, view, items[position]))
                if "feature_vector" in own:
                    vectors[position].append(own["feature_vector"])
                if "saliency_map" in own:
                    canvases[position].add(view, own["saliency_map"])
        means = [np.mean(own, axis=0) if own else None for own in vectors]
        return [
            Prediction(stitch_tiles(found, self.windows(item)), feature_vector=vector, saliency=canvas.maps)
            for item, found, vector, canvas in zip(items, tiles, means, canvases, strict=True)
        ]

    def candidates(self, outputs: Arrays, view: View) -> Annotations:
        """One view's outputs in pixels of the image, as far as non-maximum suppression needs them."""
        boxes = clip_boxes(view.to_image(outputs["boxes"][:, :4]), view.window.astype(np.float32))
        return Annotations(outputs["labels"].astype(np.int64), outputs["boxes"][:, 4], boxes)

    def completed(self, kept: Annotations, rows: Array, outputs: Arrays, view: View, item: Item) -> Annotations:
        """Add what is too costly to compute for every candidate. `rows` are the places of `kept` in `outputs`."""
        return kept

    def pseudo_labeller(self) -> PseudoLabeller:
        return ObjectLabeller(self)

    def reviewer(self) -> ObjectReviewer:
        return ObjectReviewer(self)

    def export_spec(self) -> "DetectionExport":
        return DetectionExport(self)

    def _inputs(self, items: Sequence[Item]) -> Iterator[tuple[int, View, Array]]:
        for position, item in enumerate(items):
            pixels = self.view(item)
            for window in self.windows(item):
                view = View(window, self.input_size)
                yield position, view, view.input(pixels)

    def _objects(self, outputs: Arrays, view: View, item: Item) -> Annotations:
        found, scores = self.candidates(outputs, view), outputs["boxes"][:, 4]
        rows = np.argsort(-scores, kind="stable")
        rows = rows[(scores[rows] >= _LEAST_SCORE) & (box_areas(boxes_of(found))[rows] > 0)]
        # Masks are made for survivors only, so their boxes stand in for them here.
        overlap = box_iou if found.corners is None else self.ious[""]
        rows = rows[nms(found[rows], overlap, self.nms_threshold)]
        sure = scores >= self.thresholds()[found.labels]
        if (sure.all() or sure[rows].sum() >= self.object_limit) and "limit" not in self.warned_of:
            self.warned_of.add("limit")
            logger.warning(
                "%s: reached the limit of %d objects, so some may be missing, in other images too. "
                "Raise postprocessing.max_num_detections, and export again if this is an exported model.",
                *(item.name, min(self.object_limit, len(rows))),
            )
        rows = rows[: self.object_limit]
        return self.completed(found[rows], rows, outputs, view, item)

    @cached_property
    def warned_of(self) -> set[str]:
        """What is in here gives no further warning."""
        return set()


class DetectionExport(ExportSpec[DetectionPipeline]):
    end_to_end = "otx.algorithms.detection.end_to_end.DetectionEndToEnd"
    task_type: ClassVar[str] = "detection"
    model_type: ClassVar[str | None] = "ssd"  # Model API's wrapper, if it has one

    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, object]:
        low, high = self.pipeline.intensity or (0, 255)
        labels, ids = self.pipeline.labels, [str(label.id_) for label in schema.get_labels(include_empty=False)]
        if self.model_type == MASK_RCNN:  # it counts labels from 1
            labels, ids = ["otx_empty_lbl", *labels], ["None", *ids]
        info = ({"model_type": self.model_type} if self.model_type else {}) | {
            "task_type": self.task_type,
            "labels": list(labels),
            "label_ids": ids,
            "resize_type": "fit_to_window",
            "pad_value": int(np.clip(round(low + PAD_VALUE / 255 * (high - low)), 0, 65535)),  # before the window
            "confidence_threshold": float(self.pipeline.thresholds().min()),  # Model API has one for all labels
            "nms_execute": True,
            "agnostic_nms": self.pipeline.class_agnostic_nms,
            "iou_threshold": self.pipeline.nms_threshold,
            "nms_max_predictions": self.pipeline.object_limit,
        }
        tiling = {
            "tile_size": self.pipeline.tile_size,
            "tiles_overlap": self.pipeline.tile_overlap,
            "tile_with_full_img": False,
            "max_pred_number": 100 * self.pipeline.object_limit,  # for the whole image, whose size is not known here
        }
        return info | tiling if self.pipeline.tile_size else info

    def extra_files(self, settings: Dataclass) -> dict[str, bytes]:
        return {
            "config.json": config_to_bytes(to_configurable(settings, "Parameters")),
            "confidence_threshold": np.float32(self.pipeline.threshold).tobytes(),
        }

    def check_exported(self, configured: DetectionPipeline) -> None:
        if configured.object_limit > self.pipeline.object_limit:
            raise InputError(
                f"This export finds at most {self.pipeline.object_limit} objects. "
                "Export its weights.pth again with the higher postprocessing.max_num_detections."
            )

    def mismatch(self, graph: str, expected: Arrays, actual: Arrays) -> float:
        """Candidates with nearly equal scores may change places, or fall off the end, so they are paired by shape."""
        dense = {name: expected[name] for name in ("feature_vector", "saliency_map", EMBEDDING) if name in expected}
        gaps = [super().mismatch(graph, dense, actual)] if dense else []
        for row in range(len(expected["boxes"])):
            runs = [{name: value[row] for name, value in run.items()} for run in (expected, actual)]
            gaps += [self._worst_unmatched(*runs), self._worst_unmatched(*runs[::-1])]
        return float(np.max(gaps))

    def signatures(self, outputs: Arrays) -> Array:
        """For each candidate, numbers of about 0 to 1 that two runs of a graph must agree on."""
        return outputs["boxes"][:, :4] / max(self.pipeline.input_size)

    def score_weights(self, outputs: Arrays) -> Array:
        """For each candidate, how much a difference in its score counts."""
        return np.ones(len(outputs["labels"]))

    def _worst_unmatched(self, own: Arrays, other: Arrays) -> float:
        scores, other_scores = own["boxes"][:, 4], other["boxes"][:, 4]
        shapes, other_shapes = self.signatures(own), self.signatures(other)
        gaps = []
        for label, score, weight, shape in zip(own["labels"], scores, self.score_weights(own), shapes, strict=True):
            # An unsure candidate's shape matters less, and one as weak as the other run's last may have been cut off.
            apart = weight * (score - other_scores).clip(0) + score * np.abs(other_shapes - shape).max(axis=1)
            gaps.append(apart[other["labels"] == label].min(initial=np.maximum(score - other_scores.min(), 0)))
        return float(np.max(gaps))
