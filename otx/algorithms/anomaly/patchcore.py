"""PatchCore: a patch is as anomalous as it is far from the nearest one in a memory of good patches."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.anomaly.coreset import POOL_PATCHES, coreset
from otx.algorithms.anomaly.cues import CUES, Cues, View
from otx.algorithms.anomaly.feedback import OnePassLearner, PatchScorer, gather_rows, on_grid, register_growing, root
from otx.algorithms.anomaly.fitting import FOLDS, VALIDATION, CueFitter, assign_folds
from otx.algorithms.anomaly.model import AnomalyGraph, FrozenBackbone, directions, patches
from otx.algorithms.anomaly.parameters import PatchCoreParameters
from otx.algorithms.anomaly.pipeline import pick_evenly
from otx.algorithms.parameters import FAST
from otx.runtime.items import Item
from otx.runtime.machine import chunks
from otx.runtime.pipeline import MAIN_GRAPH, Pipeline
from otx.training.learner import Blueprint, Stream
from otx.training.loaders import collate
from otx.training.ranks import Ranks

logger = logging.getLogger(__name__)

_LEAST_SPREAD = 0.2  # of the mean one: a channel that is silent on good images must not be amplified without limit
_MOST_IMAGES, _MOST_PATCHES, _FEWEST_IMAGES = 200, 60_000, 20  # that the cues learn; half as many of each kind validate
_FAST_IMAGES, _FEWEST_DEFECTS = 64, 3
_NEAR_ALARM = 0.9  # of the threshold
_PASSED_SHARES = (0.9, 0.97)  # of the cross-validated good images, at the lowest and the highest threshold


class PatchCore(OnePassLearner[PatchCoreParameters]):
    """Memory does not grow with the data: a full pool is replaced by its coreset, and the cues learn from a sample."""

    extractor: FrozenBackbone
    scorer: "NearestPatch"

    def __init__(self, blueprint: Blueprint[PatchCoreParameters]) -> None:
        super().__init__(blueprint)
        model, pipeline = self.settings.model, self.pipeline
        blocks = [-int(block) for block in model.feature_blocks.split(",")]
        self.extractor = backbone = FrozenBackbone(blueprint, blocks=blocks)
        self.scorer = NearestPatch(model.memory_size, backbone.channels, model.pool_neighbours)
        self.cues = Cues(backbone.channels[0], backbone.strides[0], pipeline.black, pipeline.learned_region)
        self.most_accepted = model.memory_size
        patch_count = math.prod(pipeline.input_size) // backbone.strides[0] ** 2
        self._sample_size = min(max(_MOST_PATCHES // patch_count, _FEWEST_IMAGES), _MOST_IMAGES)
        self._pool: list[Tensor] = []  # the last column is the fold of a patch's image
        self._moments = torch.zeros(3, sum(backbone.channels), dtype=torch.float64)
        self._alarms: list[View] = []

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        is_fast = self.settings.learning_parameters.effort == FAST and not self.pipeline.has_feedback
        if is_fast and len(items) > _FAST_IMAGES:
            logger.info("The fast effort learns %d of the %d good images.", _FAST_IMAGES, len(items))
            items = pick_evenly(items, _FAST_IMAGES)
        self._folds = assign_folds(len(items))
        self._sample = dict(pick_evenly(list(enumerate(items)), self._sample_size))
        return super().streams(items)

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        """A model of an earlier release has no cues."""
        return {MAIN_GRAPH: CuedGraph(self)} if len(self.cues.scales) else super().graphs(with_features)

    def collect(self, maps: list[Tensor], images: Tensor, positions: list[int]) -> None:
        if self.pipeline.has_feedback:  # the memory only grows, and its channels keep their scale
            if len(self.cues.scales):
                view = self.scorer.view(maps, self.cues.to_colours(images))
                scores = self.cues(view, self.smooth_map()).amax(dim=(1, 2, 3))
                self._alarms.append(view.select(scores > _NEAR_ALARM * self.pipeline.image_threshold))
            return
        self.extractor.remember(images, maps, [row for row, at in enumerate(positions) if at in self._sample])
        vectors = self.scorer.to_rows(maps)
        folds = self._folds[positions].repeat_interleave(len(vectors) // len(positions))
        self._pool.append(torch.cat([vectors, folds[:, None].to(vectors)], dim=1))
        self._moments += torch.stack([vectors.pow(power).sum(0) for power in range(3)]).cpu()
        if sum(map(len, self._pool)) > len(self.scorer.memory) + POOL_PATCHES:
            self.scorer.balance(self._moments)
            self._pool = [self._thin(self._pool)]

    def fit(self, ranks: Ranks) -> None:
        memory, (pool, self._pool) = self.scorer.memory, (self._pool, [])
        if self.pipeline.has_feedback:
            if len(self.cues.scales) and len((alarms := self._gather_views(self._alarms, ranks)).points):
                self.cues.accept(alarms)
            return
        self.scorer.balance(ranks.all_reduce_sum(self._moments))

        def gives_up(done: int) -> bool:
            ranks.report("Choosing patches", done, len(memory))
            return ranks.cancel_requested()

        own = self._thin([functional.pad(memory[:0], (0, 1)), *pool], gives_up)
        ranks.stop_if_cancelled()
        chosen = self._thin([gather_rows(ranks, own)])
        chosen = chosen[torch.arange(len(memory)) % len(chosen)]  # few patches repeat, which changes no distance
        memory.copy_(self.scorer.comparable(chosen[:, :-1]))
        self._memory_folds = chosen[:, -1]

    @torch.no_grad()
    def learn_from_validation(self, items: Sequence[Item], pipeline: Pipeline, ranks: Ranks) -> Pipeline:
        if self.pipeline.has_feedback:
            return pipeline
        defects, val = (
            pick_evenly([item for item in items if self.pipeline.is_defect(item) == kind], self._sample_size // 2)
            for kind in (True, False)
        )
        cues, ratios = self.cues, {}
        folds = functional.pad(self._folds[list(self._sample)], (0, len(val)), value=VALIDATION)
        good = self._view_items([*self._sample.values(), *val], folds, ranks)
        fitter = CueFitter(cues, self.smooth_map(), good, folds)
        if len(defects) >= _FEWEST_DEFECTS:
            view = self._view_items(defects, torch.full([len(defects)], VALIDATION), ranks)
            masks = torch.stack([self._defect_mask(item) for item in defects]).float()
            masks -= masks.amin(dim=(1, 2), keepdim=True)  # one that allows any place says nothing
            masks = functional.interpolate(masks[None], view.distances.shape[2:], mode="area")[0].flatten(1)
            lowered = fitter.learn_defects(view, masks.to(ranks.device), _assign_by_kind(defects))
            ratios = dict(zip(map(self.pipeline.name_defect, defects), lowered.tolist(), strict=True))
            use = "are learned" if len(cues.defects) else "weigh the cues, but learning them shows no gain"
            logger.info("%d validation defects %s. Their scores are cross-validated.", len(defects), use)
        logger.debug("The cues have the offsets %s.", dict(zip(CUES, cues.offsets.tolist(), strict=False)))
        scores = cues.join(fitter.scores[fitter.is_learned], cues.offsets)
        limits = scores.quantile(scores.new_tensor(_PASSED_SHARES)).tolist()
        return replace(self.pipeline, cross_validated=ratios, threshold_range=limits)

    def _view_items(self, items: Sequence[Item], folds: Tensor, ranks: Ranks) -> View:
        """Each is compared with the patches that the memory has of other folds."""
        stream, views = super().streams(items)["images"], []
        own = torch.arange(len(items)).tensor_split(ranks.size)[ranks.rank].tolist()
        for batch in chunks(own, self.settings.learning_parameters.batch_size):
            images = collate([stream.example(at, None) for at in batch], ranks.device)["image"]
            self.extractor.remember(images, maps := self.extractor(images), range(len(batch)))
            is_own = self._memory_folds == folds[batch, None].to(ranks.device)
            views.append(self.scorer.view(maps, self.cues.to_colours(images), is_own & ~is_own.all(1, keepdim=True)))
            ranks.report("Cross-validating", batch[-1] + 1 - own[0], len(own))
            if ranks.cancel_requested():
                break
        ranks.stop_if_cancelled()
        return self._gather_views(views, ranks)

    def _gather_views(self, views: list[View], ranks: Ranks) -> View:
        """Those of all ranks as one. A rank may have none."""
        none = [self.scorer.memory.new_zeros(0)] * len(View._fields)
        return View(*(gather_rows(ranks, torch.cat(parts)) for parts in zip(none, *views, strict=True)))

    def _thin(self, parts: list[Tensor], gives_up: Callable[[int], object] = lambda done: False) -> Tensor:
        comparable = torch.cat([self.scorer.comparable(part[:, :-1]) for part in parts])
        return torch.cat(parts)[coreset(comparable, len(self.scorer.memory), gives_up)]


def _assign_by_kind(defects: Sequence[Item]) -> Tensor:
    """Each fold gets a stretch of each folder of defects."""
    kinds, folds = [item.name.rpartition("/")[0] for item in defects], torch.zeros(len(defects), dtype=torch.long)
    for number, kind in enumerate(dict.fromkeys(kinds)):
        folds[[at for at, own in enumerate(kinds) if own == kind]] = (assign_folds(kinds.count(kind)) + number) % FOLDS
    return folds


class CuedGraph(AnomalyGraph):
    scorer: "NearestPatch"

    def __init__(self, learner: PatchCore) -> None:
        super().__init__(learner.extractor, learner.scorer, learner.smooth_map())
        self.cues, self.float_layers = learner.cues, (*self.float_layers, "cues")
        # What the whole image is like was learned for one region.
        self.judges_whole = learner.pipeline.region == learner.pipeline.learned_region

    def draw_map(self, image: Tensor, maps: list[Tensor]) -> Tensor:
        return self.cues(self.scorer.view(maps, self.cues.to_colours(image)), self.decode, self.judges_whole)


class NearestPatch(PatchScorer):
    memory: Tensor
    scale: Tensor

    # The product with the memory lies between the first two, so INT8 holds the memory in 8 bits.
    float_parts = ("to_points", "to_distances", "known_defects")

    def __init__(self, size: int, channels: list[int], pooled: bool) -> None:
        super().__init__(sum(channels))
        self.channels, self.pooled = channels, pooled
        self.to_points, self.to_distances = _Layer(self._to_points), _Layer(self._to_distances)
        register_growing(self, memory=torch.zeros(size, sum(channels)))
        self.register_buffer("scale", torch.ones(sum(channels)))

    def balance(self, moments: Tensor) -> None:
        """Give the channels a like spread on good images, or a few loud ones would decide every distance."""
        count, total, squares = moments
        spreads = (squares / count - (total / count).square()).clamp(min=0).sqrt().split(self.channels)
        self.scale.copy_(torch.cat([1 / (level + _LEAST_SPREAD * level.mean() + 1e-6) for level in spreads]))

    def to_rows(self, maps: Sequence[Tensor]) -> Tensor:
        return torch.cat([level.movedim(1, 3) for level in patches(maps, self.pooled)], dim=3).flatten(0, 2)

    def comparable(self, rows: Tensor) -> Tensor:
        return directions((rows * self.scale).split(self.channels, dim=1))

    def measure(self, maps: list[Tensor], hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`hidden` says for each image which of the memory's patches it is not compared with."""
        points = self.to_points(*maps)
        likeness = functional.linear(points, self.memory)
        return points, self.to_distances(likeness if hidden is None else likeness.masked_fill_(hidden[:, None], -1))

    def view(self, maps: list[Tensor], colours: Tensor, hidden: Tensor | None = None) -> View:
        points, distances = self.measure(maps, hidden)
        grid = on_grid(self.known_defects(points, distances), maps)
        return View(points.reshape(-1, *map(int, grid.shape[2:]), sum(self.channels)), grid, colours)

    def accept(self, points: Tensor) -> None:
        self.memory = torch.cat([self.memory, points])

    def _to_points(self, *maps: Tensor) -> Tensor:
        return self.comparable(self.to_rows(maps)).reshape(-1, math.prod(map(int, maps[0].shape[2:])), len(self.scale))

    def _to_distances(self, likeness: Tensor) -> Tensor:
        """The vectors have a length of 1, so their product gives their distance."""
        return root(2 - 2 * likeness.amax(dim=2))


class _Layer(nn.Module):
    """A function as a module, since only those can be left in floating point."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function
