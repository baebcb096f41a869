"""Semantic segmentation: one class for each pixel."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from otx.algorithms.segmentation.blending import Mosaic
from otx.algorithms.segmentation.metrics import PixelReviewer, SegmentationEvaluator, true_indices
from otx.algorithms.segmentation.pseudo_labels import PixelLabeller
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError
from otx.runtime.export_spec import ExportSpec
from otx.runtime.geometry.input_sizes import choose_input_size
from otx.runtime.items import IGNORED, Array, Arrays, Item, Prediction
from otx.runtime.machine import chunks
from otx.runtime.media.images import resize_image
from otx.runtime.pipeline import MAIN_GRAPH, Graphs, Pipeline

if TYPE_CHECKING:  # a package carries no parameters
    from otx.algorithms.segmentation.parameters import SegmentationParameters

BACKGROUND = "background"
_VIEWS_AT_ONCE = 4
_PIXELS_AT_ONCE = 1 << 22
_MEASURED_IMAGES = 16
_LARGEST_TILE = 4096


@dataclass(frozen=True, kw_only=True)
class SegmentationPipeline(Pipeline["SegmentationParameters"]):
    """The graph gives `probabilities` at the input's size: background first, then each label."""

    trained_side: int = 0  # of a training image or tile, in its own pixels
    tile_size: int = 0  # 0 without tiling
    tile_overlap: float = 0.0

    @classmethod
    def plan(
        cls, settings: "SegmentationParameters", schema: LabelSchemaEntity, items: Sequence[Item]
    ) -> dict[str, object]:
        if not any((true_indices(item) > 0).any() for item in items):
            raise InputError("The training masks hold only background. Give masks or shapes that mark a class.")
        tiling, scale = settings.tiling_parameters, settings.model.input_scale
        size = int(statistics.median(max(item.width, item.height) for item in items))
        if tiling.enable_tiling:
            size = tiling.tile_size
            if tiling.enable_adaptive_params:
                size = int(min(max(_measure_finest_region(items) / tiling.object_tile_ratio, scale), _LARGEST_TILE))
            items = [replace(item, width=min(item.width, size), height=min(item.height, size)) for item in items]
        own_side = statistics.median(math.sqrt(item.width * item.height) for item in items)
        input_size = choose_input_size(settings, items, min(scale, own_side))
        return {"input_size": input_size, "trained_side": size, "antialias": True}

    def configured(self, settings: "SegmentationParameters") -> Self:
        """Tiling may be turned on later: a model that learned from patches can map a whole scene."""
        tiling = settings.tiling_parameters
        size = self.trained_side if tiling.enable_adaptive_params else tiling.tile_size
        return replace(
            self,
            threshold=settings.postprocessing.soft_threshold,
            tile_size=size if tiling.enable_tiling else 0,
            tile_overlap=tiling.tile_overlap,
        )

    def oversize(self, item: Item) -> float:
        return 1.0 if self.tile_size or not self.trained_side else max(item.height, item.width) / self.trained_side

    def predict(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        for item in items:
            if not item.width:
                item.source.read()  # raises the reason why its size is unknown
        mosaics = [Mosaic(self.windows(item), self.input_size, len(self.labels) + 1) for item in items]
        answers = self._run_tiles(items, mosaics, graphs)
        return [mosaic.blend(answers) for mosaic in mosaics]

    def apply_threshold(self, found: Prediction, threshold: float | None = None) -> Prediction:
        """A pixel whose class is less probable than the threshold becomes background."""
        limit = self.threshold if threshold is None else threshold
        if not limit:
            return found
        assert found.index_map is not None and found.confidence_map is not None
        return replace(found, index_map=found.index_map * (found.confidence_map >= limit))

    def pseudo_labeller(self) -> PixelLabeller:
        return PixelLabeller(self.reported_labels())

    def reviewer(self) -> PixelReviewer:
        return PixelReviewer(self)

    def reported_labels(self) -> list[str]:
        return [BACKGROUND, *self.labels]

    def evaluator(self) -> "SegmentationEvaluator":
        return SegmentationEvaluator(self)

    def export_spec(self) -> "SegmentationExport":
        return SegmentationExport(self)

    def _run_tiles(self, items: Sequence[Item], mosaics: Sequence[Mosaic], graphs: Graphs) -> Iterator[Arrays]:
        def views() -> Iterator[Array]:
            for item, mosaic in zip(items, mosaics, strict=True):
                pixels = self.view(item)
                yield from (resize_image(pixels[y1:y2, x1:x2], self.input_size) for x1, y1, x2, y2 in mosaic.windows)

        for batch in chunks(views(), _VIEWS_AT_ONCE):
            outputs = graphs[MAIN_GRAPH](self.stacked(batch))
            yield from ({name: value[row] for name, value in outputs.items()} for row in range(len(batch)))


class SegmentationExport(ExportSpec[SegmentationPipeline]):
    end_to_end = "otx.algorithms.segmentation.end_to_end.SegmentationEndToEnd"

    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, object]:
        info = {
            "model_type": "Segmentation",
            "task_type": "segmentation",
            "labels": list(self.pipeline.labels),
            "label_ids": [str(label.id_) for label in schema.get_labels(include_empty=False)],
            "return_soft_prediction": True,
            "soft_threshold": self.pipeline.threshold,
            "blur_strength": 1 if self.pipeline.threshold else -1,  # Model API thresholds only after a blur; 1 is none
        }
        tiling = {
            # Model API names channel i by label i - 1, but its tiler wants as many names as there are channels.
            "labels": [*self.pipeline.labels, "otx_empty_lbl"],
            "tile_size": self.pipeline.tile_size,
            "tiles_overlap": self.pipeline.tile_overlap,
            "tile_with_full_img": False,
        }
        return info | tiling if self.pipeline.tile_size else info


def _measure_finest_region(items: Sequence[Item]) -> float:
    """The mean length of a run of pixels, along rows and columns, in the class where that is shortest."""
    areas, runs = Counter[int](), Counter[int]()
    for item in items[:: math.ceil(len(items) / _MEASURED_IMAGES)]:
        indices = true_indices(item)
        for lines in (indices, indices.T):
            lines = lines[:: math.ceil(lines.size / _PIXELS_AT_ONCE)]
            starts = np.diff(lines, prepend=IGNORED) != 0
            for total, values in ((areas, lines), (runs, lines[starts])):
                total.update(dict(enumerate(np.bincount(values[values > 0]).tolist())))
    return min((areas[index] / count for index, count in runs.items() if count), default=0.0)
