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
from otx.algorithms.anomaly.feedback import OnePassLearner, PatchScorer, on_grid, root, takes_any_length
from otx.algorithms.anomaly.fitting import FOLDS, assign_folds, fit_to_defects, fit_to_good
from otx.algorithms.anomaly.model import AnomalyGraph, TiledBackbone, directions, patches
from otx.algorithms.anomaly.parameters import PatchCoreParameters
from otx.algorithms.anomaly.planning import pick_evenly
from otx.algorithms.anomaly.thresholds import name_defect
from otx.runtime.items import Item
from otx.runtime.machine import chunks
from otx.runtime.pipeline import MAIN_GRAPH, Pipeline
from otx.training.learner import Blueprint, Stream
from otx.training.loaders import collate
from otx.training.ranks import Ranks
from otx.training.validation import BATCH

logger = logging.getLogger(__name__)

_LEAST_SPREAD = 0.2  # of the mean one: a channel that is silent on good images must not be amplified without limit
_MOST_IMAGES, _MOST_PATCHES, _FEWEST_IMAGES = 200, 100_000, 10  # that the cues are fitted to, of each kind
_FEWEST_DEFECTS = 3
_NEAR_ALARM = 0.9  # of the threshold
_PASSED_SHARES = (0.9, 0.97)  # of the cross-validated good images, at the lowest and the highest threshold


class PatchCore(OnePassLearner[PatchCoreParameters]):
    """Memory does not grow with the data: a full pool is replaced by its coreset, and the cues learn from a sample."""

    scorer: "NearestPatch"

    def __init__(self, blueprint: Blueprint[PatchCoreParameters]) -> None:
        super().__init__(blueprint)
        model = self.settings.model
        self.extractor = backbone = TiledBackbone(blueprint, [-int(block) for block in model.feature_blocks.split(",")])
        self.scorer = NearestPatch(model.memory_size, backbone.channels, model.pool_neighbours)
        self.cues = Cues(backbone.channels, backbone.strides[0], self.pipeline.black, self.pipeline.learned_region)
        self.most_accepted = model.memory_size
        patch_count = math.prod(self.pipeline.input_size) // backbone.strides[0] ** 2
        self._sample_size = min(max(_MOST_PATCHES // patch_count, _FEWEST_IMAGES), _MOST_IMAGES)
        self._pool: list[Tensor] = []  # the last column is the fold of a patch's image
        self._moments = torch.zeros(3, sum(backbone.channels), dtype=torch.float64)
        self._sample: dict[int, tuple[list[Tensor], Tensor]] = {}  # feature maps and colours, by position
        self._good: list[View] = []  # of the sample, or in feedback the false alarms

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        self._folds, self._sampled = assign_folds(len(items)), set(pick_evenly(range(len(items)), self._sample_size))
        return super().streams(items)

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        """A model of an earlier release has no cues."""
        return {MAIN_GRAPH: CuedGraph(self)} if len(self.cues.scales) else super().graphs(with_features)

    def collect(self, maps: list[Tensor], images: Tensor, positions: list[int]) -> None:
        if self.pipeline.has_feedback:  # the memory only grows, and its channels keep their scale
            if len(self.cues.scales):
                view = self.scorer.view(maps, self.cues.to_colours(images))
                scores = self.cues(view, self.smooth_map(), True).amax(dim=(1, 2, 3))
                self._good.append(
                    View(*(part[scores > _NEAR_ALARM * self.pipeline.image_threshold].cpu() for part in view))
                )
            return
        vectors = torch.cat(patches(maps, self.settings.model.pool_neighbours), dim=1).movedim(1, -1).flatten(0, 2)
        folds = self._folds[positions].repeat_interleave(len(vectors) // len(positions))
        self._pool.append(torch.cat([vectors, folds[:, None].to(vectors)], dim=1))
        self._moments += torch.stack([vectors.pow(power).sum(0) for power in range(3)]).cpu()
        for row, position in enumerate(positions):
            if position in self._sampled:
                colours = self.cues.to_colours(images[[row]]).cpu()
                self._sample[position] = [level[[row]].bfloat16().cpu() for level in maps], colours
        if sum(map(len, self._pool)) > len(self.scorer.memory) + POOL_PATCHES:
            self.scorer.balance(self._moments)
            self._pool = [self._thin(self._pool)]

    def fit(self, ranks: Ranks) -> None:
        memory, (pool, self._pool) = self.scorer.memory, (self._pool, [])
        if self.pipeline.has_feedback:
            for view in (view for part in ranks.gather(self._good) for view in part if len(view.points)):
                self.cues.accept(View(*(part.to(memory) for part in view)))
            return
        self.scorer.balance(ranks.all_reduce_sum(self._moments))

        def gives_up(done: int) -> bool:
            ranks.report("Choosing patches", done, len(memory))
            return ranks.cancel_requested()

        own = self._thin([functional.pad(memory[:0], (0, 1)), *pool], gives_up)
        del pool
        ranks.stop_if_cancelled()
        chosen = self._thin([part.to(memory) for part in ranks.gather(own.cpu())])
        chosen = chosen[torch.arange(len(memory)) % len(chosen)]  # few patches repeat, which changes no distance
        memory.copy_(self.scorer.comparable(chosen[:, :-1]))
        self._fit_cues(chosen[:, -1], ranks)

    @torch.no_grad()
    def learn_from_validation(self, items: Sequence[Item], pipeline: Pipeline, ranks: Ranks) -> Pipeline:
        if self.pipeline.has_feedback:
            return pipeline
        defects, good = (
            pick_evenly([item for item in items if self.pipeline.is_defect(item) == kind], self._sample_size)
            for kind in (True, False)
        )
        scores, ratios = self._good_scores, {}
        if len(defects) >= _FEWEST_DEFECTS and good:
            views = self._view_items(list(filter({*defects, *good}.__contains__, items)), ranks)
            val, (*_, rows, columns) = [views[item] for item in (*defects, *good)], self._good[0].distances.shape
            marked = (self._defect_mask(item).float().to(scores) for item in defects)
            masks = [
                functional.adaptive_avg_pool2d(mask[None], (rows, columns)).flatten() * (not mask.all())
                for mask in marked
            ]
            scores, lowered = fit_to_defects(
                self.cues, self._good, scores, val, masks, _assign_folds_by_kind(defects), self.smooth_map()
            )
            if len(self.cues.defects):
                ratios = dict(zip(map(name_defect, defects), lowered.tolist(), strict=True))
                logger.info("The model learns %d validation defects. Their scores are cross-validated.", len(defects))
            else:
                logger.info("The validation defects are not learned, since cross-validation shows no gain.")
        logger.debug("The cues weigh %s.", dict(zip(CUES, self.cues.scales[:, 2].tolist(), strict=False)))
        self._good, limits = [], self.cues.join(scores).quantile(scores.new_tensor(_PASSED_SHARES)).tolist()
        return replace(self.pipeline, cross_validated=ratios, threshold_range=limits)

    def _fit_cues(self, memory_folds: Tensor, ranks: Ranks) -> None:
        scorer, sample = self.scorer, {at: each for part in ranks.gather(self._sample) for at, each in part.items()}
        self._sample, folds = {}, self._folds[sorted(sample)]
        for fold in folds.unique().tolist():
            is_other = memory_folds != fold
            others = scorer.memory[is_other] if is_other.any() else scorer.memory
            for position in (at for at in sorted(sample) if self._folds[at] == fold):
                levels, colours = sample.pop(position)
                points = scorer.to_points([level.to(others) for level in levels], scorer.scale)
                distances = on_grid(scorer.to_distances(functional.linear(points, others)), levels)
                self._good.append(View(points.half(), distances, colours.to(others)))
                ranks.report("Cross-validating", len(self._good), len(folds))
            ranks.stop_if_cancelled()
        self._good_scores = fit_to_good(self.cues, self._good, folds, self.smooth_map())

    def _view_items(self, items: Sequence[Item], ranks: Ranks) -> dict[Item, View]:
        """In the batches of validation, which then finds their features in the trainer's cache."""
        stream, own = super().streams(items)["images"], range(ranks.rank, len(items), ranks.size)
        found: dict[int, tuple[Tensor, ...]] = {}
        for batch in chunks(own, BATCH):
            images = collate([stream.example(at, None) for at in batch], ranks.device)["image"]
            view = self.scorer.view(self.extractor(images), self.cues.to_colours(images))
            points, distances, colours = (part.cpu() for part in view)
            found |= {at: (points[[row]].half(), distances[[row]], colours[[row]]) for row, at in enumerate(batch)}
            ranks.report("Learning defects", len(found), len(own))
            if ranks.cancel_requested():
                break
        ranks.stop_if_cancelled()
        shares = (each for share in ranks.gather(found) for each in share.items())
        return {items[at]: View(*(part.to(ranks.device) for part in view)) for at, view in shares}

    def _thin(self, parts: list[Tensor], gives_up: Callable[[int], object] = lambda done: False) -> Tensor:
        rows = torch.cat(parts)
        return rows[coreset(self.scorer.comparable(rows[:, :-1]), len(self.scorer.memory), gives_up)]


def _assign_folds_by_kind(defects: Sequence[Item]) -> Tensor:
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
        self.channels = channels
        self.to_points, self.to_distances = _ToPoints(channels, pooled), _ToDistances()
        self.register_buffer("memory", torch.zeros(size, sum(channels)))
        self.register_buffer("scale", torch.ones(sum(channels)))
        takes_any_length(self, "memory")

    def balance(self, moments: Tensor) -> None:
        """Give the channels a like spread on good images, or a few loud ones would decide every distance."""
        count, total, squares = moments
        spreads = (squares / count - (total / count).square()).clamp(min=0).sqrt().split(self.channels)
        self.scale.copy_(torch.cat([1 / (level + _LEAST_SPREAD * level.mean() + 1e-6) for level in spreads]))

    def comparable(self, rows: Tensor) -> Tensor:
        return directions((rows * self.scale).split(self.channels, dim=1))

    def measure(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        points = self.to_points(maps, self.scale)
        return points, self.to_distances(functional.linear(points, self.memory))

    def view(self, maps: list[Tensor], colours: Tensor) -> View:
        points, distances = self.measure(maps)
        return View(points, on_grid(self.known_defects(points, distances), maps), colours)

    def accept(self, points: Tensor) -> None:
        self.memory = torch.cat([self.memory, points])


class _ToPoints(nn.Module):
    def __init__(self, channels: list[int], pooled: bool) -> None:
        super().__init__()
        self.channels, self.pooled = channels, pooled

    def forward(self, maps: list[Tensor], scale: Tensor) -> Tensor:
        scaled = torch.cat(patches(maps, self.pooled), dim=1) * scale.view(-1, 1, 1)
        return directions(scaled.split(self.channels, dim=1)).flatten(2).transpose(1, 2)


class _ToDistances(nn.Module):
    def forward(self, likeness: Tensor) -> Tensor:
        """The vectors have a length of 1, so their product gives their distance."""
        return root(2 - 2 * likeness.amax(dim=2))
