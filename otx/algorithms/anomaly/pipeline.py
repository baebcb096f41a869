"""Anomaly classification, detection and segmentation: one map, and two thresholds on it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

import cv2
import numpy as np

from otx.algorithms.anomaly.error_analysis import AnomalyReviewer
from otx.algorithms.anomaly.metrics import AnomalyEvaluator
from otx.algorithms.anomaly.region import region_mask
from otx.algorithms.anomaly.thresholds import CEILING_FACTOR, LEAST_SPREAD, AnomalyThresholds
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError
from otx.api.parameters import Dataclass
from otx.api.utils.values import JsonObject
from otx.runtime.export_spec import ExportSpec
from otx.runtime.geometry.input_sizes import AUTOMATIC, choose_input_size
from otx.runtime.items import Annotations, Array, Item, Prediction
from otx.runtime.media.images import resize_image
from otx.runtime.pipeline import LARGEST_UNREDUCED, MAIN_GRAPH, Graphs, Pipeline

if TYPE_CHECKING:  # a package carries no parameters
    from otx.algorithms.anomaly.parameters import AnomalyParameters

T = TypeVar("T")

_USUAL_SHRINKING = 4
_DEFECT_SIDE = 8  # input pixels, which a small defect should keep
_MEASURED_IMAGES, _FEWEST_MASKS = 24, 3


@dataclass(frozen=True, kw_only=True)
class AnomalyPipeline(AnomalyThresholds):
    """The graph gives `anomaly_map`, batch x 1 x H x W: distances from the normal. The largest is the image's.

    Reported scores are distances over twice the image threshold, so that 0.5 divides normal from anomalous.
    """

    tiles: Sequence[int] = (1, 1)  # the rows and columns into which the graph cuts its input
    exposure: float = 0.0  # the mean level to which the graph brings an image; 0 to leave it as it is
    learned_region: str = ""  # the `region` of training

    headroom: ClassVar[float] = 1.0  # defects lie outside the range of the good images
    novelty_margin: ClassVar[float] = 1.4  # and are not to count as unfamiliar

    @property
    def black(self) -> float:
        """The input's level for no light. A measured window puts no good pixel below a third of its range."""
        low, high = self.intensity or (0, 255)
        return min(-255 * low / (high - low), 255 / 3)

    @classmethod
    def plan(cls, settings: "AnomalyParameters", schema: LabelSchemaEntity, items: Sequence[Item]) -> dict[str, object]:
        flags = [label.is_anomalous for label in schema.get_labels(include_empty=False)]
        if sorted(flags) != [False, True]:
            raise InputError("An anomaly task needs two labels, of which one has is_anomalous=True.")
        return {
            "input_size": choose_input_size(settings, items),
            "antialias": True,
            "anomalous": flags.index(True),
            "least_spread": LEAST_SPREAD,
        }

    @classmethod
    def from_dataset(
        cls,
        settings: "AnomalyParameters",
        schema: LabelSchemaEntity,
        items: Sequence[Item],
        earlier: Pipeline | None = None,
    ) -> Self:
        """A model that takes feedback keeps its thresholds, unless validation then chooses others."""
        planned = super().from_dataset(settings, schema, items, earlier)
        if not (settings.takes_feedback and isinstance(earlier, AnomalyPipeline)):
            return planned
        from_data = {"labels", "anomalous", "input_size", "intensity", "pixel_type"}
        kept = {each.name: getattr(earlier, each.name) for each in fields(earlier) if each.name not in from_data}
        extended = replace(replace(planned, **kept), has_feedback=True).configured(settings)
        if any(map(extended.is_defect, items)):
            ceiling = min(CEILING_FACTOR * extended.image_threshold, extended.threshold_ceiling or np.inf)
            extended = replace(extended, threshold_ceiling=ceiling)
        return extended

    def sized_for(self, settings: "AnomalyParameters", train: Sequence[Item], val: Sequence[Item]) -> Self:
        if not (settings.most_tiles and self.training_image_size):
            return self
        most = settings.most_tiles if settings.learning_parameters.input_size in AUTOMATIC else 1
        defects = list(filter(self.is_defect, [*train, *val]))
        rows, columns = choose_tiles(self.training_image_size, defects, settings.model.input_scale, most)
        tiles = [replace(item, height=item.height * columns, width=item.width * rows) for item in train]  # in shape
        height, width = choose_input_size(settings, tiles, settings.tile_side)
        sized = replace(self, input_size=(rows * height, columns * width), tiles=(rows, columns))
        good = pick_evenly([item for item in train if not self.is_defect(item)], _MEASURED_IMAGES)
        exposure = np.median([self._measure_level(sized.view(item)) for item in good] or [0])
        return replace(sized, exposure=float(exposure), learned_region=self.region)

    def _measure_level(self, pixels: Array) -> float:
        inside = region_mask(self.region, *pixels.shape[:2]).astype(np.uint8) if self.region else None
        return sum(cv2.mean(pixels, inside)) / 3

    def configured(self, settings: "AnomalyParameters") -> Self:
        chosen = settings.postprocessing
        return replace(
            self,
            false_alarm_rate=chosen.false_alarm_rate,
            prefers_defects=chosen.result_based_confidence_threshold,
            region=chosen.region_mask,
        )

    def predict(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        outputs = graphs[MAIN_GRAPH](self.stacked([resize_image(self.view(item), self.input_size) for item in items]))
        limit, pixel_limit, found = self.image_threshold, self.pixel_threshold, []
        explained = outputs.get("saliency_map", outputs["anomaly_map"])
        for item, (distances,), saliency in zip(items, outputs["anomaly_map"], explained, strict=True):
            score = float(distances.max()) / (2 * limit)
            sure = min(score, 1.0)
            labels, scores = np.array([self.anomalous, 1 - self.anomalous]), np.array([sure, 1 - sure])
            size = item.height, item.width
            index_map = np.zeros(size, np.uint8)
            if score > 0.5:  # resizing can flatten a peak below the threshold that it has just passed
                whole = resize_image(distances, size)
                index_map = (whole >= min(pixel_limit, whole.max())) * np.uint8(self.anomalous + 1)
            scaled = (distances - np.float32(pixel_limit)) / np.float32(2 * limit) + np.float32(0.5)
            found.append(
                Prediction(
                    Annotations(labels, scores)[slice(None, None, 1 if score > 0.5 else -1)],
                    index_map=index_map,
                    anomaly_score=score,
                    anomaly_map=resize_image(scaled, size),
                    saliency=saliency[:1],
                )
            )
        return found

    def apply_threshold(self, found: Prediction, threshold: float | None = None) -> Prediction:
        if threshold is None:
            return replace(found, annotations=found.annotations[:1])
        return super().apply_threshold(found, threshold)

    def record(self, item: Item, found: Prediction) -> dict[str, object]:
        return super().record(item, replace(found, index_map=None))

    def reviewer(self) -> AnomalyReviewer:
        return AnomalyReviewer(self)

    def evaluator(self) -> "AnomalyEvaluator":
        return AnomalyEvaluator(self)

    def export_spec(self) -> "AnomalyExport":
        return AnomalyExport(self)


class AnomalyExport(ExportSpec[AnomalyPipeline]):
    end_to_end = "otx.algorithms.anomaly.end_to_end.AnomalyEndToEnd"

    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, object]:
        return {"model_type": "AnomalyDetection", "labels": self.pipeline.verdicts, **self._describe()}

    def check_exported(self, configured: AnomalyPipeline) -> None:
        if configured.region != self.pipeline.region:
            raise InputError(
                "An export keeps the region that it was made with. "
                "Export its weights.pth again with this postprocessing.region_mask."
            )

    def extra_files(self, settings: Dataclass) -> dict[str, bytes]:
        return {"metadata": json.dumps(self._describe()).encode()}

    def _describe(self) -> dict[str, object]:
        return {
            "task": self.pipeline.model_api_task,
            "image_threshold": self.pipeline.image_threshold,
            "pixel_threshold": self.pipeline.pixel_threshold,
            "normalization_scale": 2 * self.pipeline.image_threshold,
        }


@dataclass(frozen=True, kw_only=True)
class AnomalyDetectionPipeline(AnomalyPipeline):
    model_api_task: ClassVar[str] = "detection"

    def record(self, item: Item, found: Prediction) -> dict[str, object]:
        """After the verdict comes a box for each defective region, scored as an image with only that region is."""
        assert found.index_map is not None and found.anomaly_map is not None and found.anomaly_score is not None
        record: JsonObject = super().record(item, found)
        _, numbers, stats, _ = cv2.connectedComponentsWithStats(found.index_map)
        offset = found.anomaly_score - float(found.anomaly_map.max())
        for number, (x, y, width, height, _) in enumerate(stats[1:].tolist(), 1):
            box = np.s_[y : y + height, x : x + width]
            score = round(min(float(found.anomaly_map[box][numbers[box] == number].max()) + offset, 1.0), 6)
            record["annotations"].append(
                {"label": self.labels[self.anomalous], "score": score, "bbox": [x, y, width, height]}
            )
        record["annotations"].sort(key=lambda entry: -entry["score"])
        return record


@dataclass(frozen=True, kw_only=True)
class AnomalySegmentationPipeline(AnomalyPipeline):
    model_api_task: ClassVar[str] = "segmentation"

    def record(self, item: Item, found: Prediction) -> dict[str, object]:
        assert found.index_map is not None
        mask = np.where(found.index_map, self.anomalous, 1 - self.anomalous).astype(np.uint8)
        return super().record(item, found) | {"mask": mask}


def pick_evenly(values: Sequence[T], most: int) -> list[T]:
    return [values[at * len(values) // most] for at in range(most)] if len(values) > most else list(values)


def choose_tiles(size: Sequence[int], defects: Sequence[Item], side: int, most: int) -> tuple[int, int]:
    """Rows and columns of tiles with about this side, in which the smaller of the masked defects can be seen."""
    height, width = size
    if height * width <= LARGEST_UNREDUCED:
        return 1, 1
    masks = [item.index_map for item in defects if item.index_map]
    shares = [share for read in pick_evenly(masks, _MEASURED_IMAGES) if (share := np.mean(read() > 0))]
    shrinking = _USUAL_SHRINKING
    if len(shares) >= _FEWEST_MASKS:
        shrinking = max(1, round(math.sqrt(np.quantile(shares, 0.2) * height * width) / _DEFECT_SIDE))
    count = min(max(1, height * width / (shrinking * side) ** 2), most)
    rows = min(max(1, round(math.sqrt(count * height / width))), int(count))
    return rows, min(round(count / rows), most // rows)
