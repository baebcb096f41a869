"""Semantic segmentation: one class for each pixel."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.metrics import Performance
from otx.api.entities.resultset import ResultSetEntity
from otx.api.errors import InputError
from otx.api.usecases.evaluation.metrics_helper import MetricsHelper
from otx.runtime.blending import Mosaic
from otx.runtime.images import resized
from otx.runtime.input_sizes import choose_input_size
from otx.runtime.items import IGNORED, Array, Arrays, Item, Prediction
from otx.runtime.labelling.labeller import Labeller
from otx.runtime.labelling.pixels import PixelLabeller
from otx.runtime.pipeline import MAIN_GRAPH, Graphs, Pipeline
from otx.runtime.reviewing.pixels import PixelReviewer, confidence_levels
from otx.runtime.threads import chunks
from otx.runtime.tiling import tile_windows

BACKGROUND = "background"
_VIEWS_AT_ONCE = 4
_PIXELS_AT_ONCE = 1 << 22
_MEASURED_IMAGES = 16
_LARGEST_TILE = 4096


@dataclass(frozen=True, kw_only=True)
class SegmentationPipeline(Pipeline):
    """The graph gives `probabilities` at the input's size: background first, then each label."""

    trained_side: int = 0  # of a training image or tile, in its own pixels
    tile_size: int = 0  # 0 without tiling
    tile_overlap: float = 0.0

    @classmethod
    def plan(cls, settings: Any, schema: LabelSchemaEntity, items: Sequence[Item]) -> dict[str, Any]:
        if not any((true_indices(item) > 0).any() for item in items):
            raise InputError("The training masks hold only background. Give masks or shapes that mark a class.")
        tiling, scale = settings.tiling_parameters, settings.model.input_scale
        size = int(statistics.median(max(item.width, item.height) for item in items))
        if tiling.enable_tiling:
            size = tiling.tile_size
            if tiling.enable_adaptive_params:
                size = int(min(max(_finest_region_side(items) / tiling.object_tile_ratio, scale), _LARGEST_TILE))
            items = [replace(item, width=min(item.width, size), height=min(item.height, size)) for item in items]
        own_side = statistics.median(math.sqrt(item.width * item.height) for item in items)
        return {"input_size": choose_input_size(settings, items, min(scale, own_side)), "trained_side": size}

    def configured(self, settings: Any) -> Self:
        """Tiling may be turned on later: a model that learned from patches can map a whole scene."""
        tiling = settings.tiling_parameters
        size = self.trained_side if tiling.enable_adaptive_params else tiling.tile_size
        return replace(
            self,
            threshold=settings.postprocessing.soft_threshold,
            tile_size=size if tiling.enable_tiling else 0,
            tile_overlap=tiling.tile_overlap,
        )

    def windows(self, item: Item) -> Array:
        """The parts of an image that the network sees one at a time."""
        return tile_windows(item.height, item.width, self.tile_size or max(item.height, item.width), self.tile_overlap)

    def predict(self, items: Sequence[Item], graphs: Graphs) -> list[Prediction]:
        for item in items:
            if not item.width:
                item.source.read()  # raises the reason why its size is unknown
        mosaics = [Mosaic(self.windows(item), self.input_size, len(self.labels) + 1) for item in items]
        answers = self._answers(items, mosaics, graphs)
        return [mosaic.blended(answers) for mosaic in mosaics]

    def decided(self, found: Prediction, threshold: float | None = None) -> Prediction:
        """A pixel whose class is less probable than the threshold becomes background."""
        limit = self.threshold if threshold is None else threshold
        if not limit:
            return found
        assert found.index_map is not None and found.confidence_map is not None
        return replace(found, index_map=found.index_map * (found.confidence_map >= limit))

    def labeller(self) -> Labeller:
        return PixelLabeller(self.reported_labels())

    def reviewer(self) -> PixelReviewer:
        return PixelReviewer(self)

    def reported_labels(self) -> list[str]:
        return [BACKGROUND, *self.labels]

    def condensed(self, item: Item, found: Prediction) -> Prediction:
        """The cells of the image's confusion matrix that are not empty: true class, predicted class, pixels."""
        classes, predicted = len(self.labels) + 1, self.decided(found).index_map
        assert predicted is not None
        indices = true_indices(item)
        truth, predicted = indices.ravel(), predicted.ravel()
        counts = np.zeros((classes + 1) * classes, np.int64)
        for start in range(0, len(truth), _PIXELS_AT_ONCE):
            part = slice(start, start + _PIXELS_AT_ONCE)
            counts += np.bincount(
                (truth[part].astype(int) - IGNORED) * classes + predicted[part], minlength=len(counts)
            )
        confusion = counts.reshape(-1, classes)[1:]
        # What looks like background may be a label that nobody looked for.
        confusion[0, [label + 1 for label in item.ignored_labels]] = 0
        cells = np.column_stack([*confusion.nonzero(), confusion[confusion > 0]])
        return Prediction(tallies={"confusion": cells, "levels": confidence_levels(item, indices, found)})

    def score(self, truth: Sequence[Item], found: Sequence[Prediction]) -> dict[str, float]:
        """Means are over the labels that occur. Background is not one, but a label painted on it is a mistake."""
        confusion = np.zeros((len(self.labels) + 1,) * 2, np.int64)
        for prediction in found:
            true, predicted, pixels = prediction.tallies["confusion"].T
            confusion[true, predicted] += pixels
        if not confusion[1:].any():
            raise InputError("None of the masks marks a class, so there is nothing to score. Give labelled data.")
        shared, total = confusion.diagonal(), confusion.sum(0) + confusion.sum(1)
        iou = shared / (total - shared).clip(1)
        occurring = np.flatnonzero(total[1:]) + 1
        scores = {
            "mIoU": iou[occurring].mean(),
            "Dice": (2 * shared[occurring] / total[occurring]).mean(),
            "Pixel accuracy": shared.sum() / confusion.sum(),
            "mIoU with background": iou[total > 0].mean(),
        }
        scores |= {f"IoU/{self.labels[index - 1]}": iou[index] for index in occurring.tolist()}
        return {name: float(value) for name, value in scores.items()}

    @staticmethod
    def performance(results: ResultSetEntity) -> Performance:
        return MetricsHelper.compute_dice_averaged_over_pixels(results).get_performance()

    def model_info(self, graph: str, schema: LabelSchemaEntity) -> dict[str, Any]:
        info = {
            "model_type": "Segmentation",
            "task_type": "segmentation",
            "labels": list(self.labels),
            "label_ids": [str(label.id_) for label in schema.get_labels(include_empty=False)],
            "return_soft_prediction": True,
            "soft_threshold": self.threshold,
            "blur_strength": 1 if self.threshold else -1,  # Model API thresholds only after a blur, and 1 blurs nothing
        }
        tiling = {
            # Model API names channel i by label i - 1, but its tiler wants as many names as there are channels.
            "labels": [*self.labels, "otx_empty_lbl"],
            "tile_size": self.tile_size,
            "tiles_overlap": self.tile_overlap,
            "tile_with_full_img": False,
        }
        return info | tiling if self.tile_size else info

    def _answers(self, items: Sequence[Item], mosaics: Sequence[Mosaic], graphs: Graphs) -> Iterator[Arrays]:
        def views() -> Iterator[Array]:
            for item, mosaic in zip(items, mosaics, strict=True):
                pixels = self.pixels(item)
                yield from (resized(pixels[y1:y2, x1:x2], self.input_size) for x1, y1, x2, y2 in mosaic.windows)

        for batch in chunks(views(), _VIEWS_AT_ONCE):
            outputs = graphs[MAIN_GRAPH](self.stacked(batch))
            yield from ({name: value[row] for name, value in outputs.items()} for row in range(len(batch)))


def true_indices(item: Item) -> Array:
    """The item's index map, in which the labels that it was never checked for are ignored."""
    if item.index_map is None:
        raise InputError(f"{item.name}: has no mask. Semantic segmentation needs masks or polygons.")
    indices = item.index_map()
    if item.ignored_labels:
        return np.where(np.isin(indices, np.add(item.ignored_labels, 1)), IGNORED, indices)
    return indices


def _finest_region_side(items: Sequence[Item]) -> float:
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
