"""Instance segmentation: the detector, and a mask for each box."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from otx.algorithms.detection.decoding import at_cells
from otx.algorithms.detection.geometry import Upright, box_grid
from otx.algorithms.detection.model import Detector, DetectorGraph, Settings, Step
from otx.algorithms.detection.network import Dense, by_cell
from otx.algorithms.detection.parameters import DetectorParameters
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.hardware import full_precision
from otx.training.learner import Blueprint, TeacherHead

_MASKS_PER_IMAGE = 24  # that a step learns from; examples list their objects in random order
_USABLE_OVERLAP = 0.5
_REMEMBERED_MASKS = 8
MASK_SIDE = 28
_CROP_SIDE = MASK_SIDE // 2


class Crops(nn.Module):
    """Bilinear samples of a map within each box, told which object is meant by the features of the box's cell."""

    sides: Tensor

    def __init__(self, input_size: Sequence[int], size: Sequence[int]) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("sides", torch.tensor(input_size[::-1]), persistent=False)

    def forward(self, detail: Tensor, identities: list[Tensor], boxes: Tensor, cells: Tensor) -> Tensor:
        points = box_grid(boxes[..., :4], *self.size) * 2 / self.sides - 1
        must_repeat = detail.is_cuda and torch.are_deterministic_algorithms_enabled()
        crops = (sampled_by_products if must_repeat else sampled)(detail.float(), points)
        return (crops + at_cells(by_cell(identities), cells)[..., None, None]).flatten(0, 1)


def sampled(maps: Tensor, points: Tensor) -> Tensor:
    """Batch x N x C x rows x columns, at upright grids of points from -1 to 1."""
    crops = functional.grid_sample(maps, points.flatten(1, 2), align_corners=False)
    return crops.unflatten(2, (-1, points.shape[2])).transpose(1, 2)


def sampled_by_products(maps: Tensor, points: Tensor) -> Tensor:
    """The same with more arithmetic. On a GPU, the gradient of `grid_sample` is summed in no fixed order."""

    def weights(places: Tensor, size: int) -> Tensor:
        centres = torch.arange(size, device=maps.device) + 0.5
        return (1 - ((places[..., None] + 1) * size / 2 - centres).abs()).relu()

    rows, columns = weights(points[..., :, 0, 1], maps.shape[2]), weights(points[..., 0, :, 0], maps.shape[3])
    with full_precision(maps.device):
        return torch.einsum("bnciw,bnjw->bncij", torch.einsum("bnih,bchw->bnciw", rows, maps), columns)


class CropHead(nn.Module):
    """Crops the features of each object, and refines them with convolutions of these `reaches`."""

    def __init__(self, detector: Detector[Settings], width: int, size: Sequence[int], reaches: Sequence[int]) -> None:
        super().__init__()
        head_width, backbone_channels = detector.settings.model.head_width, detector.channels[0]
        self.context = nn.Conv2d(head_width, width, 1)
        self.edges = nn.Sequential(nn.Conv2d(backbone_channels, width, 1, bias=False), nn.BatchNorm2d(width))
        self.identity = nn.Conv2d(head_width, width, 1)
        self.blend: nn.Module = nn.Identity()  # of the whole map, before it is cropped
        self.decode = Crops(detector.pipeline.input_size, size)
        self.position = nn.Parameter(torch.zeros(width, *size))
        self.layers = nn.ModuleList(nn.Conv2d(width, width, 3, padding=reach, dilation=reach) for reach in reaches)

    def crop(self, fine_map: Tensor, dense: Dense, boxes: Tensor, cells: Tensor) -> Tensor:
        """A crop for each of batch x N boxes. `fine_map` is the backbone's map of the highest resolution."""
        edges, context = self.edges(fine_map), self.context(dense.detail)
        size = max(edges.shape[2:], context.shape[2:])
        detail = sum(
            part if part.shape[2:] == size else functional.interpolate(part, size, mode="bilinear")
            for part in (edges, context)
        )
        return self.decode(self.blend(detail), list(map(self.identity, dense.features)), boxes, cells) + self.position

    def refine(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = hidden + layer(hidden).relu()
        return hidden


class MaskHead(CropHead):
    def __init__(self, detector: Detector[Settings]) -> None:
        width = max(16, detector.settings.model.head_width // 4)
        super().__init__(detector, width, (_CROP_SIDE, _CROP_SIDE), (1, 2, 1))
        self.pixels = nn.Conv2d(width, 4, 1)

    def forward(self, fine_map: Tensor, dense: Dense, boxes: Tensor, cells: Tensor) -> Tensor:
        """Logits, batch x N x MASK_SIDE x MASK_SIDE."""
        hidden = self.refine(self.crop(fine_map, dense, boxes, cells))
        return functional.pixel_shuffle(self.pixels(hidden), 2).reshape(-1, boxes.shape[1], MASK_SIDE, MASK_SIDE)

    def outputs(self, fine_map: Tensor, dense: Dense, found: dict[str, Tensor], cells: Tensor) -> dict[str, Tensor]:
        return {"masks": self(fine_map, dense, found["boxes"], cells).sigmoid()}


def choose_crops(step: Step) -> tuple[Tensor, Tensor]:
    """Each true object's box and best cell. The box is the predicted one once that fits, as it will be in use."""
    cells = step.assignment.cells.gather(1, step.assignment.quality.argmax(dim=1, keepdim=True))[:, 0]
    predicted = step.shapes[step.objects.images, cells].detach()
    fits = Upright().iou(predicted, step.objects.boxes) > _USABLE_OVERLAP
    return torch.where(fits[:, None], predicted, step.objects.boxes), cells


def pad_by_image(values: Tensor, counts: list[int], most: int = _MASKS_PER_IMAGE) -> Tensor:
    """Batch x N. Each image gets one blank row more, so that the head takes part in a batch without objects."""
    blank = values.new_zeros(1, *values.shape[1:])
    return pad_sequence([torch.cat([own, blank])[:most] for own in values.split(counts)], batch_first=True)


def find_surest(detector: Detector[Settings], dense: Dense, labels: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, boxes and cells of each image's best few candidates for these labels."""
    seen, cells = by_cell(dense.logits)[..., labels].amax(dim=2).sigmoid().topk(_REMEMBERED_MASKS, dim=1)
    codes, grid = at_cells(by_cell(dense.codes), cells), detector.grid
    return seen, detector.geometry.shapes(codes, grid.centres[cells], grid.strides[cells]), cells


class Segmenter(Detector[DetectorParameters]):
    needs_finest_map = True

    def __init__(self, blueprint: Blueprint[DetectorParameters]) -> None:
        super().__init__(blueprint)
        self.mask_head = MaskHead(self)

    def losses(self, step: Step) -> dict[str, Tensor]:
        if self.earlier:
            self.earlier_masks.hold_statistics()
        return super().losses(step) | {"mask": self._mask_loss(step)}

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        return {MAIN_GRAPH: DetectorGraph(self, with_features, self.mask_head)}

    def prepare_replay(self, labels: Sequence[int]) -> bool:
        self.earlier_masks = TeacherHead(self.mask_head, labels)
        return super().prepare_replay(labels)

    def memory_loss(self, step: Step, before: Dense, labels: list[int]) -> Tensor:
        """The masks stay too, in the boxes that the earlier head was surest of."""
        seen, boxes, cells = find_surest(self, before, labels)
        wanted = self.earlier_masks(step.maps[0], before, boxes, cells).float().sigmoid()
        logits = self.mask_head(step.maps[0], step.dense, boxes, cells).float()
        entropy = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(dim=(2, 3))
        return super().memory_loss(step, before, labels) + 2 * (entropy * seen).sum() / seen.sum().clamp(min=1)

    def _mask_loss(self, step: Step) -> Tensor:
        objects, counts = step.objects, [len(labels) for labels in step.batch["labels"]]
        boxes, cells = choose_crops(step)
        points = self.geometry.local(box_grid(boxes, MASK_SIDE), objects.boxes[:, None, None])
        stored = torch.cat(step.batch["masks"])[:, None] / 255
        wanted = functional.grid_sample(stored, points, align_corners=False)[:, 0]

        by_image = partial(pad_by_image, counts=counts)
        logits = self.mask_head(step.maps[0], step.dense, by_image(boxes), by_image(cells)).float()
        real = by_image(torch.ones_like(cells, dtype=torch.bool)).flatten()
        logits, wanted = logits.flatten(0, 1).flatten(1), by_image(wanted).flatten(0, 1).flatten(1)
        entropy = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(dim=1)
        drawn = logits.sigmoid()
        dice = 1 - (2 * (drawn * wanted).sum(dim=1) + 1) / (drawn.sum(dim=1) + wanted.sum(dim=1) + 1)
        return ((entropy + dice) * real).sum() / real.sum().clamp(min=1)
