"""A small network that draws an object's mask within its box."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.detection.decoding import at_cells
from otx.algorithms.detection.geometry import box_grid
from otx.algorithms.detection.network import Dense, by_cell
from otx.training.hardware import full_precision

MASK_SIDE = 28
_CROP_SIDE = MASK_SIDE // 2


class Crops(nn.Module):
    """Bilinear samples of a map within each box, told which object is meant by the features of the box's cell."""

    sides: Tensor

    def __init__(self, input_size: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("sides", torch.tensor(input_size[::-1]), persistent=False)

    def forward(self, detail: Tensor, identities: list[Tensor], boxes: Tensor, cells: Tensor) -> Tensor:
        points = box_grid(boxes[..., :4], _CROP_SIDE) * 2 / self.sides - 1
        must_repeat = detail.is_cuda and torch.are_deterministic_algorithms_enabled()
        crops = (sampled_by_products if must_repeat else sampled)(detail.float(), points)
        return (crops + at_cells(by_cell(identities), cells)[..., None, None]).flatten(0, 1)


def sampled(maps: Tensor, points: Tensor) -> Tensor:
    """Batch x N x C x side x side, at upright grids of points from -1 to 1."""
    crops = functional.grid_sample(maps, points.flatten(1, 2), align_corners=False)
    return crops.unflatten(2, (-1, _CROP_SIDE)).transpose(1, 2)


def sampled_by_products(maps: Tensor, points: Tensor) -> Tensor:
    """The same with more arithmetic. On a GPU, the gradient of `grid_sample` is summed in no fixed order."""

    def weights(places: Tensor, size: int) -> Tensor:
        centres = torch.arange(size, device=maps.device) + 0.5
        return (1 - ((places[..., None] + 1) * size / 2 - centres).abs()).relu()

    rows, columns = weights(points[..., :, 0, 1], maps.shape[2]), weights(points[..., 0, :, 0], maps.shape[3])
    with full_precision(maps.device):
        return torch.einsum("bnciw,bnjw->bncij", torch.einsum("bnih,bchw->bnciw", rows, maps), columns)


class MaskHead(nn.Module):
    def __init__(self, input_size: Sequence[int], backbone_channels: int, head_width: int) -> None:
        super().__init__()
        width = max(16, head_width // 4)
        self.context = nn.Conv2d(head_width, width, 1)
        self.edges = nn.Sequential(nn.Conv2d(backbone_channels, width, 1, bias=False), nn.BatchNorm2d(width))
        self.identity = nn.Conv2d(head_width, width, 1)
        self.decode = Crops(input_size)
        self.position = nn.Parameter(torch.zeros(width, _CROP_SIDE, _CROP_SIDE))
        self.layers = nn.ModuleList(nn.Conv2d(width, width, 3, padding=reach, dilation=reach) for reach in (1, 2, 1))
        self.pixels = nn.Conv2d(width, 4, 1)

    def forward(self, fine_map: Tensor, dense: Dense, boxes: Tensor, cells: Tensor) -> Tensor:
        """Logits, batch x N x MASK_SIDE x MASK_SIDE. `fine_map` is the backbone's map of the highest resolution."""
        edges, context = self.edges(fine_map), self.context(dense.detail)
        size = max(edges.shape[2:], context.shape[2:])
        detail = sum(
            part if part.shape[2:] == size else functional.interpolate(part, size, mode="bilinear")
            for part in (edges, context)
        )
        hidden = self.decode(detail, list(map(self.identity, dense.features)), boxes, cells) + self.position
        for layer in self.layers:
            hidden = hidden + layer(hidden).relu()
        return functional.pixel_shuffle(self.pixels(hidden), 2).reshape(-1, boxes.shape[1], MASK_SIDE, MASK_SIDE)
