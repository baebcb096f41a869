"""From the head's maps to a fixed number of candidates. Graphs hold these under the name `decode`, out of INT8."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.detection.geometry import LEAST_FLOAT16, Geometry, Rotated, box_grid
from otx.algorithms.detection.network import Grid, by_cell

# Decisions fade over a short range instead of jumping, so that rounding cannot make two runtimes disagree.
_PEAK_FADE = 0.05  # logits
_RANK_FADE = 1e-3  # scores
_OVERLAP_FADE = 0.02

_VOTERS, _VOTING_OVERLAP = 1024, 0.6

_DRAWING_SIDE = 28
_RIVALS_AT_ONCE = 256  # bounds the memory that thousands of candidates take


class Peaks(nn.Module):
    """The best cells among those that outscore their neighbours.

    Each object then has about one candidate a level, not ten, which keeps masks and suppression cheap.
    """

    def __init__(self, grid: Grid, geometry: Geometry, count: int) -> None:
        super().__init__()
        self.grid, self.geometry, self.count = grid, geometry, count

    def forward(self, logits: list[Tensor], codes: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Shapes, scores, labels and cells."""
        peaks = [
            level.sigmoid() * (1 - (functional.max_pool2d(level, 3, 1, 1) - level) / _PEAK_FADE).clamp(min=0)
            for level in logits
        ]
        classes = logits[0].shape[1]
        scores, places = by_cell(peaks).flatten(1).topk(self.count, dim=1)
        cells = places // classes
        shapes = self.geometry.shapes(
            at_cells(by_cell(codes), cells), self.grid.centres[cells], self.grid.strides[cells]
        )
        return shapes, scores, places - cells * classes, cells


class UprightOutputs(nn.Module):
    def __init__(self, peaks: Peaks) -> None:
        super().__init__()
        self.peaks = peaks

    def forward(self, logits: list[Tensor], codes: list[Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        boxes, scores, labels, cells = self.peaks(logits, codes)
        boxes = self._voted(boxes, scores, labels, by_cell(logits), by_cell(codes))
        return {"boxes": torch.cat([boxes, scores[..., None]], dim=2), "labels": labels}, cells

    def _voted(self, boxes: Tensor, scores: Tensor, labels: Tensor, logits: Tensor, codes: Tensor) -> Tensor:
        """Each box averaged with those that other cells predict for the same object, since their errors differ."""
        grid, geometry, classes = self.peaks.grid, self.peaks.geometry, int(logits.shape[2])
        strengths, places = logits.flatten(1).sigmoid().topk(min(_VOTERS, len(grid.centres) * classes), dim=1)
        cells = places // classes
        votes = geometry.shapes(at_cells(codes, cells), grid.centres[cells], grid.strides[cells])
        agreement = (geometry.iou(boxes[:, :, None], votes[:, None]) - _VOTING_OVERLAP).clamp(min=0)
        same_label = labels[:, :, None] == (places - cells * classes)[:, None]
        weights = agreement * same_label * (10 * (strengths - strengths[:, -1:])).square()[:, None]
        own = scores[..., None].square().clamp(min=LEAST_FLOAT16)  # keeps a box that is too weak to be a voter
        total = weights.sum(dim=2, keepdim=True) + own
        return (weights / total) @ votes + own / total * boxes  # divided first, or the sum would overflow float16


class RotatedOutputs(nn.Module):
    """Adds what Model API cannot do for rectangles: it drops duplicates, and draws each one as a mask."""

    def __init__(self, peaks: Peaks, nms_threshold: float) -> None:
        super().__init__()
        self.peaks, self.nms_threshold, self.geometry = peaks, nms_threshold, Rotated()

    def forward(self, logits: list[Tensor], codes: list[Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        rectangles, scores, labels, cells = self.peaks(logits, codes)
        blocks = [slice(start, start + _RIVALS_AT_ONCE) for start in range(0, self.peaks.count, _RIVALS_AT_ONCE)]
        duplicate = torch.cat([self._duplicate(rectangles, scores, labels, rows) for rows in blocks], dim=1)
        # A duplicate sinks to the last score, not to 0, so that the lowest score still tells where the list was cut.
        scores = scores - (scores - scores[:, -1:]) * duplicate

        boxes = self.geometry.bounds(rectangles)
        local = self.geometry.local(box_grid(boxes, _DRAWING_SIDE), rectangles[:, :, None, None])
        return {
            "boxes": torch.cat([boxes, scores[..., None]], dim=2),
            "labels": labels,
            "masks": (1.5 - local.abs().amax(dim=-1)).clamp(0, 1),  # 0.5 on the edge
            "rectangles": rectangles[:, :, None, None],
        }, cells

    def _duplicate(self, rectangles: Tensor, scores: Tensor, labels: Tensor, rows: slice) -> Tensor:
        """1 for each of the rows that a better candidate of its label overlaps, else 0."""
        ahead = slice(rows.stop)
        overlap = self.geometry.iou(rectangles[:, rows, None], rectangles[:, None, ahead])
        rival = ((overlap - self.nms_threshold) / _OVERLAP_FADE).clamp(0, 1)
        beaten = ((scores[:, None, ahead] - scores[:, rows, None]) / _RANK_FADE).clamp(0, 1)
        return (rival * beaten * (labels[:, rows, None] == labels[:, None, ahead])).amax(dim=2)


def at_cells(values: Tensor, cells: Tensor) -> Tensor:
    """Batch x N x channels, from batch x cells x channels and batch x N."""
    return values.gather(1, cells[..., None].expand(-1, -1, values.shape[2]))
