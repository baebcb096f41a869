"""From streams to batches. Loaders are threads, so they share one image cache and need no shared memory."""

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otx.api.errors import InputError
from otx.data.splitting.groups import NO_LABEL, rarest_labels
from otx.runtime.items import Array, Item
from otx.runtime.machine import map_ahead
from otx.training.learner import Batch, Example, Learner, Stream
from otx.training.parameters import BALANCED, STRATIFIED, UNIFORM
from otx.training.ranks import Ranks
from otx.training.seeding import generator

StepExamples = dict[str, list[Example]]  # one step's examples, by stream
_ORDER, _AUGMENT = 0, 1


class Sampler:
    """Orders the examples of a learner's first stream."""

    def __init__(self, stream: Stream, items: Sequence[Item], sampling: str) -> None:
        self.sampling, self.strata = sampling, np.zeros(stream.size, np.int64)
        if sampling != UNIFORM:
            if stream.item is None and stream.size != len(items):
                raise InputError(f"This model cannot tell its examples' classes. Set sampling to {UNIFORM}.")
            self.strata = assign_strata([stream.item(index) for index in range(stream.size)] if stream.item else items)

    def order(self, length: int, random: np.random.Generator, among: Sequence[int] | None = None) -> Array:
        """Indices of examples, or positions in `among`."""
        return draw_order(self.strata if among is None else self.strata[list(among)], length, self.sampling, random)


class TrainData:
    """A learner's streams over some items. The first is the main one, which sets the length and order of an epoch."""

    def __init__(self, learner: Learner, items: Sequence[Item], sampling: str) -> None:
        self.streams = learner.streams(items)
        self.main_name, self.main = next(iter(self.streams.items()))
        self.sampler = Sampler(self.main, items, sampling)


def rank_batch_size(wanted: int, examples: int, ranks: Ranks) -> int:
    """A rank's part of a batch: no more than the data holds, but never one example, on which BatchNorm fails."""
    return max(min(2, wanted), math.ceil(min(wanted, examples) / ranks.size))


def load_epoch(
    streams: Mapping[str, Stream],
    batch: int,
    steps: range,
    ranks: Ranks,
    keys: Sequence[int],
    threads: int,
    sampler: Sampler | None = None,
) -> Generator[StepExamples, None, None]:
    """This rank's examples for some steps of an epoch. All batches are full: the last one wraps around."""
    width = batch * ranks.size
    orders = [
        shuffle_indices(stream.size, steps.stop * width, generator(*keys, _ORDER, number))
        for number, stream in enumerate(streams.values())
    ]
    if sampler:
        orders[0] = sampler.order(steps.stop * width, generator(*keys, _ORDER, 0))

    def draw(step: int) -> StepExamples:
        places = range(step * width + ranks.rank, (step + 1) * width, ranks.size)
        return {
            name: [stream.example(int(orders[number][at]), generator(*keys, _AUGMENT, number, at)) for at in places]
            for number, (name, stream) in enumerate(streams.items())
        }

    return map_ahead(draw, steps, threads)


def collate(examples: Sequence[Mapping[str, Any]], device: torch.device) -> Batch:
    batch: Batch = {}
    for key in examples[0]:
        column = [example[key] for example in examples]
        if key == "image":
            batch[key] = _stack(column, device)
        elif key == "features":
            batch[key] = [_stack(level, device) for level in zip(*column, strict=True)]
        else:
            batch[key] = [value.to(device, non_blocking=True) for value in column]
    return batch


def _stack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    stacked = torch.stack(list(tensors))
    if device.type == "cuda" and stacked.is_cpu:  # from pinned memory, the copy does not wait for running kernels
        stacked = stacked.pin_memory()
    stacked = stacked.to(device, non_blocking=True)
    return stacked.to(torch.float32, memory_format=torch.channels_last if stacked.ndim == 4 else torch.preserve_format)


def shuffle_indices(size: int, length: int, random: np.random.Generator) -> Array:
    """`length` indices that go through all of `size`, in a new order each time round."""
    return np.concatenate([random.permutation(size) for _ in range(math.ceil(length / size))])[:length]


def draw_order(strata: Array, length: int, sampling: str, random: np.random.Generator) -> Array:
    """`length` indices into `strata`. Unless uniform, any stretch of them has each stratum's share of them."""
    if sampling == UNIFORM:
        return shuffle_indices(len(strata), length, random)
    names, counts = np.unique(strata, return_counts=True)
    shares, labelled = counts.astype(float), names != NO_LABEL
    if sampling == BALANCED and labelled.any():  # images without objects are not a class, and keep their share
        shares[labelled] = shares[labelled].mean()
    indices, places = [], []
    for name, share in zip(names, shares / shares.sum(), strict=True):
        members, quota = np.flatnonzero(strata == name), math.ceil(share * length)
        indices.append(members[shuffle_indices(len(members), quota, random)])
        places.append((np.arange(quota) + random.random()) / share)
    return np.concatenate(indices)[np.argsort(np.concatenate(places), kind="stable")[:length]]


def assign_strata(items: Sequence[Item]) -> Array:
    """The stratum of each item, which is its rarest label."""
    return np.array(rarest_labels([set(item.truth.labels.tolist()) for item in items]), np.int64)


def sample_stratified(items: Sequence[Item], fraction: float, seed: int) -> Sequence[Item]:
    """That fraction of the items, in their order, with at least one of each stratum."""
    if fraction >= 1 or not items:
        return items
    strata = assign_strata(items)
    order = draw_order(strata, len(items), STRATIFIED, generator(seed))
    firsts = order[np.unique(strata[order], return_index=True)[1]]
    return [items[index] for index in np.union1d(order[: math.ceil(fraction * len(items))], firsts)]
