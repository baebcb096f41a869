"""The head warm-up: an epoch that trains all other layers on cached features of the frozen backbone.

It is one epoch, so validation images pass through the frozen backbone once, and need no cache.
"""

import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from otx.runtime.machine import chunks, map_ahead
from otx.training.features import FeatureCache, FeatureStore, StoredFeatures
from otx.training.hardware import half_precision_type, loader_threads, split_on_out_of_memory
from otx.training.job import Job
from otx.training.learner import Entry, Example, Learner
from otx.training.loaders import TrainData, collate, rank_batch_size
from otx.training.optimizer import EMA, OptimizerWrapper, warmup_cosine
from otx.training.ranks import Cancelled, Ranks
from otx.training.seeding import generator
from otx.training.state import RunState, TimeBudget

logger = logging.getLogger(__name__)

_BACKBONE_BATCH = 8
_FEWEST_READS = 1.25  # of each entry on average, for a cache on disk to save work
_FEWEST_FOR_INT8, _LEAST_SECONDS_FOR_INT8 = 250, 120  # views, and a time budget: quantizing takes about 20 s
_HALF_MAX = torch.finfo(torch.float16).max
# Of the epoch's time, the most to spend on features. One view of every image matters more than anything else.
_FIRST_VIEW_SHARE, _FURTHER_VIEWS_SHARE = 0.95, 0.6
_CHOOSING_SHARE = 0.6  # of the epoch's time, after which no choice is worth more features


@dataclass
class HeadEpoch:
    """The plan for one epoch of head warm-up."""

    views: range  # of each example: 0 is the plain one, and the others are augmented
    deadline: float = 0.95  # the fraction of the time budget by which the epoch ends
    initialises_head: bool = False  # whether `Learner.before_head_warmup` is called


@dataclass(frozen=True)
class _Round:
    """Features, and then steps. All rounds share one optimizer and schedule."""

    steps: range
    start: float  # this and the end are shares of the epoch
    end: float
    deadline: float


def assign_views(examples: int, views: range, most: int, ranks: Ranks, seed: int) -> list[tuple[int, int]]:
    """This rank's (view, index) pairs. They are shuffled within a view, so that any prefix is a fair sample."""
    order = generator(seed).permutation(examples)[:most].tolist()
    pairs = [(view, index) for view in views for index in order][:most]
    return pairs[ranks.rank :: ranks.size] or [pairs[ranks.rank % len(pairs)]]


class HeadWarmup:
    def __init__(
        self, job: Job, learner: Learner, data: TrainData, state: RunState, budget: TimeBudget, ranks: Ranks
    ) -> None:
        assert learner.backbone is not None
        self.job, self.settings, self.learner, self.backbone = job, job.settings, learner, learner.backbone
        self.data, self.state, self.budget, self.ranks = data, state, budget, ranks
        self.cache: FeatureCache | None = None
        if job.shared_features and state.epoch == 0:  # in a later epoch, each job may have items of its own
            self.cache = FeatureCache(job.shared_features, job)

    def run(self, epoch: HeadEpoch, memory_bytes: int, save_first_model: Callable[[], None]) -> None:
        """With `head_preview`, in two rounds. The first has that share of the views and steps, and gives a model."""
        settings = self.settings
        most = settings.head_steps * settings.head_batch_size  # the head would never see more
        planned = assign_views(self.data.main.size, epoch.views, most, self.ranks, self.job.seed)
        self.job.checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
        spills = most / self.ranks.size / len(planned) >= _FEWEST_READS
        self._computes_many = len(planned) >= _FEWEST_FOR_INT8
        first_steps = int(settings.head_preview * settings.head_steps) if epoch.initialises_head else 0
        rounds = [steps for steps in (range(first_steps), range(first_steps, settings.head_steps)) if steps]
        store = FeatureStore(memory_bytes, self.job.checkpoint_path.parent, spills)
        with closing(store), _freezing(self.backbone):
            optimizer = OptimizerWrapper(self.learner, settings, self.ranks)
            for steps in rounds:
                share = steps.stop / settings.head_steps
                self._round = _Round(steps, steps.start / settings.head_steps, share, share * epoch.deadline)
                pairs = planned[: math.ceil(share * len(planned))]
                self._fill(store, pairs)
                if not store.is_full:  # the time budget may have cut it short
                    pairs = pairs[: len(store)]
                if epoch.initialises_head and steps.start == 0:
                    self._initialise_head(store, pairs)
                # The learning rate is still high at the first model, so that is an average of the last steps.
                ema = EMA(self.learner) if share < 1 else None
                self._train_head(store, pairs, optimizer, ema)
                if ema:
                    self.ranks.broadcast(ema.values)
                    with ema.applied():
                        save_first_model()

    def _initialise_head(self, store: FeatureStore, pairs: list[tuple[int, int]]) -> None:
        def entry(position: int) -> Entry:
            return next(self._entries(store, pairs, [[position]], 0))[0]

        train = map(entry, range(len(pairs)))
        self.learner.choose_on_validation(train, self._validation_entries(), self.ranks)
        self.learner.before_head_warmup(StoredFeatures(len(pairs), entry), self.ranks)

    def _validation_entries(self) -> Iterator[Entry]:
        """This rank's share of them in a random order, while the time budget leaves enough to fit the head."""
        if not self.job.val:
            return
        stream, ranks = self.learner.streams(self.job.val)[self.data.main_name], self.ranks
        own = generator(self.job.seed).permutation(stream.size)[ranks.rank :: ranks.size].tolist()
        batches = list(chunks(own, _BACKBONE_BATCH))
        self.backbone.eval()
        for done, batch in enumerate(batches):
            if ranks.cancel_requested() or self.budget.used() >= _CHOOSING_SHARE * self._round.deadline:
                return
            self._report("Computing validation features", done, len(batches), 0.6)
            yield from split_on_out_of_memory(self._encode, [stream.example(index, None) for index in batch])

    def _fill(self, store: FeatureStore, pairs: list[tuple[int, int]]) -> None:
        """Add the features of the pairs to the store, in order, for as long as its room and the time budget allow."""
        budget, ranks, deadline, before = self.budget, self.ranks, self._round.deadline, len(store)
        began, used_before, computed = budget.seconds, budget.used(), 0
        batches = [] if store.is_full else list(chunks(pairs[before:], _BACKBONE_BATCH))
        self.backbone.eval()
        with closing(map_ahead(self._load, batches, loader_threads(self.settings, ranks.device))) as loading:
            for batch, entries in zip(batches, loading, strict=True):
                newly_computed = self._complete(batch, entries)
                for entry in entries:
                    store.add(entry)
                if not newly_computed and not store.is_full:
                    continue
                computed += newly_computed
                done, total = len(store) - before, len(pairs) - before
                self._report("Computing features", done, total, 0.6 * done / total)
                if self.state.epoch == 0:  # an estimate, until the first validation has been timed
                    seconds_each = (budget.seconds - began) / max(1, computed)
                    self.state.validation_seconds = seconds_each * len(self.job.val) / ranks.size
                next_view, _ = pairs[min(len(store), len(pairs) - 1)]
                share = _FIRST_VIEW_SHARE if next_view == pairs[0][0] else _FURTHER_VIEWS_SHARE
                is_late = budget.limit and budget.used() >= used_before + share * (deadline - used_before)
                if is_late or store.is_full or ranks.cancel_requested():
                    break
        ranks.stop_if_cancelled()
        is_cut_short = not store.is_full and len(store) < len(pairs) and pairs[len(store)][0] == pairs[0][0]
        if is_cut_short and self._round.end == 1:
            logger.warning("The time budget lets the head see only %d%% of the images.", 100 * len(store) / len(pairs))

    def _entries(
        self, store: FeatureStore, pairs: list[tuple[int, int]], batches: list[list[int]], threads: int
    ) -> Generator[list[Entry], None, None]:
        """For each batch of positions in `pairs`, their entries. Those that the store lacks are computed again."""
        absent = [[pairs[at] for at in batch if at >= len(store)] for batch in batches]
        with closing(map_ahead(self._load, absent, threads)) as loading:
            for batch, own_pairs, loaded in zip(batches, absent, loading, strict=True):
                if loaded:
                    self.backbone.eval()
                    self._complete(own_pairs, loaded)
                yield [store[at] if at < len(store) else loaded.pop(0) for at in batch]

    def _load(self, pairs: list[tuple[int, int]]) -> list[Entry | Example]:
        """For each pair, its entry from the cache, or else its example. This runs in the loader threads."""
        loaded = []
        for view, index in pairs:
            cached = self.cache.get(view, index) if self.cache else None
            random = generator(self.job.seed, view, index) if view else None
            loaded.append(cached or self.data.main.example(index, random))
        return loaded

    def _complete(self, pairs: list[tuple[int, int]], loaded: list[Entry | Example]) -> int:
        """Replace the examples in `loaded` with their entries, and cache those. Returns how many there were."""
        missing = [position for position, each in enumerate(loaded) if "image" in each]
        if missing:
            entries = split_on_out_of_memory(self._encode, [loaded[position] for position in missing])
            for position, entry in zip(missing, entries, strict=True):
                loaded[position] = entry
                if self.cache:
                    self.cache.put(*pairs[position], entry)
        return len(missing)

    @cached_property
    def _encoder(self) -> Callable[[Tensor], list[Tensor]]:
        """Built at its first use, since a shared cache may hold every view already."""
        build, main, limit = self.job.build_int8_encoder, self.data.main, self.budget.limit
        if (
            not build
            or not self._computes_many
            or self.ranks.device.type != "cpu"
            or 0 < limit < _LEAST_SECONDS_FOR_INT8
        ):
            return self.backbone
        self._report("Quantizing the backbone", 0, 1, 0)
        random = generator(self.job.seed)
        examples = [main.example(index, random) for index in random.integers(main.size, size=_BACKBONE_BATCH).tolist()]
        return build(self.backbone, torch.stack([example["image"] for example in examples]).float())

    def _encode(self, examples: Sequence[Example]) -> list[Entry]:
        device = self.ranks.device
        # Never in float16, where an overflow would go unnoticed.
        in_bfloat16 = self.settings.mixed_precision and half_precision_type(device) == torch.bfloat16
        images, encoder = collate([{"image": example["image"]} for example in examples], device)["image"], self._encoder
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
            levels = [level.float().clamp(-_HALF_MAX, _HALF_MAX).half().cpu() for level in encoder(images)]
        entries = []
        for row, example in enumerate(examples):
            targets: Entry = {key: value for key, value in example.items() if key != "image"}
            entries.append(targets | {"features": [level[row].clone() for level in levels]})
        return entries

    def _train_head(
        self, store: FeatureStore, pairs: list[tuple[int, int]], optimizer: OptimizerWrapper, ema: EMA | None
    ) -> None:
        settings, ranks, seed = self.settings, self.ranks, self.job.seed
        first, steps = self._round.steps.start, len(self._round.steps)
        batch = rank_batch_size(settings.head_batch_size, self.data.main.size * settings.head_views, ranks)
        examples = [index for _, index in pairs]
        order = self.data.sampler.order(steps * batch, generator(seed, first, ranks.rank), examples)
        (used_before,) = ranks.all_reduce_max(self.budget.used())
        time_done = 0.0
        threads = loader_threads(settings, ranks.device) if store.is_full else 0
        for step, entries in enumerate(self._entries(store, pairs, order.reshape(steps, batch).tolist(), threads)):
            done = (first + max(step, time_done * steps)) / settings.head_steps
            rate = settings.head_learning_rate * warmup_cosine(first + step, settings.head_steps // 20, done)
            self.state.add_losses(optimizer.step({self.data.main_name: entries}, rate, (seed, 0, first + step)))
            if ema:
                ema.update(step, horizon=steps)
            self._report("Fitting the head", step + 1, steps, 0.6 + 0.25 * (step + 1) / steps)
            cancelled, used = ranks.all_reduce_max(ranks.cancel_requested(), self.budget.used())
            if cancelled:
                raise Cancelled
            time_done = (used - used_before) / max(self._round.deadline - used_before, 0.05)
            if time_done >= 1:
                break

    def _report(self, activity: str, done: int, total: int, of_round: float) -> None:
        start, end = self._round.start, self._round.end
        self.budget.report_progress(activity, done, total, start + of_round * (end - start))


@contextmanager
def _freezing(module: nn.Module) -> Iterator[None]:
    trainable = [weight for weight in module.parameters() if weight.requires_grad]
    module.requires_grad_(False)
    yield
    for weight in trainable:
        weight.requires_grad_(True)
