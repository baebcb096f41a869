"""Heatmaps on each object's features, in which every cell also votes for the point's exact place.

The votes are the offsets of Papandreou et al. (2017), and give sub-pixel points from a coarse crop.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from otx.algorithms.detection.geometry import LEAST_FLOAT16, box_grid
from otx.algorithms.detection.model import Detector, Settings
from otx.algorithms.detection.network import Dense
from otx.algorithms.detection.segmenter import CropHead

VALUES_PER_POINT = 4  # in each cell: the heatmap's logit, the vote's x and y in cells, and the score's logit
_REACHES = (1, 2, 4, 1)  # of the convolutions, so that each cell sees most of its object
_SHARPNESS = 3.0  # a weighted mean that keeps to one peak, but never jumps, so that all runtimes agree
_TOLERANCE = 0.01  # the squared distance within which votes agree, in areas of the box
_LEAST_SCORE = 1e-3  # since 0 says that a class lacks the point


class PointHead(CropHead):
    def __init__(
        self, detector: Detector[Settings], has_point: Tensor, crop_size: Sequence[int], margin: float
    ) -> None:
        width = max(16, 3 * detector.settings.model.head_width // 4)
        super().__init__(detector, width, crop_size, _REACHES)
        self.blend = nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        self.votes = nn.Conv2d(width, VALUES_PER_POINT * has_point.shape[1], 1)
        self.points, self.margin = Points(crop_size, has_point), margin

    def widen(self, boxes: Tensor) -> Tensor:
        """What is cropped for each box. A thin one gets as much room at its sides as at its ends."""
        margin = self.margin * (boxes[..., 2:4] - boxes[..., :2]).amax(dim=-1, keepdim=True)
        return torch.cat([boxes[..., :2] - margin, boxes[..., 2:4] + margin], dim=-1)

    def forward(self, fine_map: Tensor, dense: Dense, boxes: Tensor, cells: Tensor, rows: Tensor | None) -> Tensor:
        """Objects x K x VALUES_PER_POINT x cells, for batch x N boxes, or for these `rows` of them all."""
        crops = self.crop(fine_map, dense, self.widen(boxes), cells)
        values = self.votes(self.refine(crops if rows is None else crops[rows]))
        return values.float().flatten(2).unflatten(1, (-1, VALUES_PER_POINT))

    def outputs(self, fine_map: Tensor, dense: Dense, found: dict[str, Tensor], cells: Tensor) -> dict[str, Tensor]:
        values = self(fine_map, dense, found["boxes"], cells, None)
        return self.points(values, self.widen(found["boxes"]), found["boxes"], found["labels"])


class Points(nn.Module):
    """From the head's values to points, by which each object is ranked too. It stays out of INT8."""

    def __init__(self, crop_size: Sequence[int], has_point: Tensor) -> None:
        super().__init__()
        self.sides = list(crop_size[::-1])
        centres = box_grid(torch.tensor([0.0, 0.0, *self.sides]), *crop_size).flatten(0, 1).T
        self.centres = nn.Buffer(centres.contiguous(), persistent=False)  # 2 x cells: x and y, in cells
        self.has_point = nn.Buffer(has_point, persistent=False)  # labels x K

    def forward(self, values: Tensor, crops: Tensor, boxes: Tensor, labels: Tensor) -> dict[str, Tensor]:
        found = self._locate(values, crops.flatten(0, 1), boxes.flatten(0, 1))
        places, visible, agreement = (each.reshape(-1, boxes.shape[1], *each.shape[1:]) for each in found)
        own = self.has_point[labels]
        weights = own * visible + LEAST_FLOAT16
        quality = (weights * (1 - own * (1 - agreement))).sum(dim=2, keepdim=True) / weights.sum(dim=2, keepdim=True)
        # Scores sink towards the last, not to 0, so that the lowest score still tells where the list was cut.
        scores, last = boxes[..., 4:], boxes[:, -1:, 4:]
        points = torch.cat([places, (visible * agreement).clamp(min=_LEAST_SCORE)[..., None]], dim=3)
        ranked = torch.cat([boxes[..., :4], last + (scores - last) * quality], dim=2)
        return {"boxes": ranked, "keypoints": points * own[..., None]}

    def _locate(self, values: Tensor, crops: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each object and point: x and y, how likely it is to be visible, and how well the votes agree."""
        logits, votes = values[:, :, 0], values[:, :, 1:3] + self.centres
        weights = (_SHARPNESS * logits).softmax(dim=2)
        places = (weights[:, :, None] * votes).sum(dim=3)
        cell = ((crops[:, 2:] - crops[:, :2]) / crops.new_tensor(self.sides))[:, None]
        scale = (boxes[:, 2:4] - boxes[:, :2]).clamp(min=1).sqrt()
        apart = (votes - places[..., None]) * (cell / scale[:, None, :1] / scale[:, None, 1:])[..., None]
        agreement = (logits.softmax(dim=2) * (apart.square().sum(dim=2) / -_TOLERANCE).exp()).sum(dim=2)
        return crops[:, None, :2] + places * cell, (weights * values[:, :, 3]).sum(dim=2).sigmoid(), agreement
