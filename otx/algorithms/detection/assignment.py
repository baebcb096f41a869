"""Which cells learn which object: task-aligned assignment among the cells near each object's centre."""

from dataclasses import dataclass

import torch
from torch import Tensor

from otx.algorithms.detection.geometry import Geometry
from otx.algorithms.detection.network import Grid

_REACH = 2  # cells from the centre, on each level; the cost then grows with the objects, but not with the image
_CELLS_PER_OBJECT = 10
_SCORE_POWER, _OVERLAP_POWER = 0.5, 4.0


@dataclass(frozen=True)
class Objects:
    """The true objects of a whole batch."""

    images: Tensor  # each object's position in the batch
    labels: Tensor
    boxes: Tensor
    shapes: Tensor


@dataclass(frozen=True)
class Assignment:
    """Objects x their best cells. A cell that does not learn the object has a quality of 0."""

    cells: Tensor
    quality: Tensor  # the score to learn: the object's best overlap, less for its worse-aligned cells


@torch.no_grad()
def assign(logits: Tensor, shapes: Tensor, objects: Objects, grid: Grid, geometry: Geometry) -> Assignment:
    cells, exist = grid.around((objects.boxes[:, :2] + objects.boxes[:, 2:]) / 2, _REACH)
    images, wanted = objects.images[:, None], objects.shapes[:, None]
    local = geometry.local(grid.centres[cells], wanted)
    eligible = exist & (local.abs() < 1).all(dim=2)
    # The finest cell at its centre, for an object that is smaller than that.
    eligible[:, (2 * _REACH + 1) ** 2 // 2].fill_(True)

    overlap = geometry.iou(shapes[images, cells], wanted).clamp(min=1e-3)
    scores = logits[images, cells, objects.labels[:, None]].sigmoid().clamp(min=1e-6)
    # Favouring the centre gives each object one peak of score, which is what decoding looks for.
    centrality = torch.exp(-local.square().sum(dim=2).clamp(max=2))
    alignment = scores**_SCORE_POWER * overlap**_OVERLAP_POWER * centrality * eligible
    # A fixed number for each object, so that no shape depends on a value that a GPU would have to send back.
    alignment, best = alignment.topk(_CELLS_PER_OBJECT, dim=1)
    cells, overlap, chosen = (values.gather(1, best) for values in (cells, overlap, eligible))

    # A cell that several objects chose learns the one that it fits best.
    places, claims = images * len(grid.centres) + cells, overlap * chosen
    best_claims = claims.new_zeros(shapes.shape[:2].numel()).scatter_reduce(
        0, places.flatten(), claims.flatten(), "amax"
    )
    chosen &= claims >= best_claims[places]
    alignment, overlap = alignment * chosen, overlap * chosen
    share = alignment / alignment.amax(dim=1, keepdim=True).clamp(min=1e-30)
    return Assignment(cells, share * overlap.amax(dim=1, keepdim=True))
