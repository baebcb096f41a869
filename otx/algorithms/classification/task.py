"""Training a classifier."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.augment import load_whole_image
from otx.algorithms.classification import network
from otx.algorithms.classification.parameters import ClassificationParameters
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.algorithms.task import OTXTask
from otx.runtime.items import Item
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.learner import Batch, Blueprint, Entry, Example, Learner, Stream, with_rows_by_label
from otx.training.ranks import Ranks

logger = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=ClassificationParameters)

MEMORY_KEY = "memory.packed"
_PER_LABEL = ("head.linear.weight", "head.linear.bias", MEMORY_KEY)  # the weights with a row for each label
_FADED = 0.25
_TEMPERATURE, _DISTILLATION_WEIGHT = 2.0, 2.0
_CHANNEL_GAIN = 3  # larger features weaken head_l2, which guards against the same change of scene as a common scale
_PROBE_TRAIN_IMAGES, _PROBE_VAL_IMAGES = 1000, 200  # at the most, for choosing how features are scaled


class Classifier(Learner[Settings]):
    """A linear head on a backbone's feature vector. A subclass creates both, for images or for clips."""

    backbone: nn.Module
    head: network.Head

    def __init__(self, blueprint: Blueprint[Settings]) -> None:
        super().__init__()
        self.settings = blueprint.settings
        self.pipeline: ClassificationPipeline = blueprint.pipeline

    def logits(self, features: list[Tensor]) -> Tensor:
        return self.head(features[0])["logits"]

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        pipeline, augmentation = self.pipeline, self.settings.augmentation

        def example(index: int, random: np.random.Generator | None) -> Example:
            item = items[index]
            image = load_whole_image(pipeline, item, augmentation, random)
            known = torch.ones(len(pipeline.labels))
            known[list(item.ignored_labels)] = 0
            return {"image": image, "present": torch.from_numpy(pipeline.present(item)), "known": known}

        return {"labeled": Stream(len(items), example)}

    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        batch = batches["labeled"]
        logits = self.logits(self.features(batch)).float()
        return self.loss(logits, torch.stack(batch["present"]), torch.stack(batch["known"]))

    def loss(self, logits: Tensor, present: Tensor, known: Tensor) -> dict[str, Tensor]:
        """Each argument is examples x labels. `known` is 0 where it is not known whether a label applies."""
        present = present.float()
        smoothing = self.settings.learning_parameters.label_smoothing
        losses = []
        for group in map(list, self.pipeline.exclusive):
            # An image teaches a group only if one of its labels applies: a vehicle says nothing about cat or dog.
            wanted = present[:, group]
            each = functional.cross_entropy(logits[:, group], wanted, reduction="none", label_smoothing=smoothing)
            losses.append((each * wanted.amax(1)).mean())
        if labels := list(self.pipeline.independent):
            each = functional.binary_cross_entropy_with_logits(logits[:, labels], present[:, labels], reduction="none")
            losses.append((each * known[:, labels]).mean())
        return {"loss": torch.stack(losses).sum()}

    def before_head_warmup(self, features: Sequence[list[Tensor]], ranks: Ranks) -> None:
        self.head.standardise(ranks.all_reduce_sum(self._sum_moments(features)), channel_gain=1, keep_logits=False)

    def adopt(self, weights: Mapping[str, Tensor], labels: Sequence[str]) -> None:
        per_label = {name: value for name, value in self.state_dict().items() if name.endswith(_PER_LABEL)}
        super().adopt(with_rows_by_label(weights, labels, per_label, self.pipeline.labels), labels)

    def _sum_moments(self, features: Sequence[list[Tensor]]) -> Tensor:
        """The count, the sum and the sum of squares of each channel."""
        sums = torch.zeros(3, len(self.head.centre), dtype=torch.float64)
        for vector, *_ in features:
            sums += vector.double() ** torch.arange(3)[:, None]
        return sums


class ClassificationLearner(Classifier[Settings]):
    """The image classifier. It stores features of each class, and replays them when classes are added."""

    backbone: network.PooledBackbone

    def __init__(self, blueprint: Blueprint[Settings]) -> None:
        super().__init__(blueprint)
        self.backbone = network.PooledBackbone(self.settings.model, self.pipeline.input_size, blueprint.pretrained)
        self.head = network.Head(self.backbone.width, len(self.pipeline.labels))
        self.memory = network.FeatureMemory(len(self.pipeline.labels), self.backbone.width)
        self._exclusive = [label for group in self.pipeline.exclusive for label in group]
        self.replayed_labels: list[int] | None = None  # the classes that are replayed from the memory
        self._replay_ratio = 0.0  # stored vectors for each new image, so that old and new classes weigh alike
        self.channel_gain: float | None = None  # set if each channel is scaled on its own

    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        batch = batches["labeled"]
        features, present, known = self.features(batch), torch.stack(batch["present"]), torch.stack(batch["known"])
        logits = self.logits(features).float()
        self.memory.add(features[0], present)
        distilled = self._distillation_loss(logits, batch["image"]) if self.teacher and "image" in batch else {}
        if self.replayed_labels:
            replayed = self._replay(len(logits))
            logits, present, known = map(torch.cat, zip((logits, present, known), replayed, strict=True))
        penalty = self.settings.learning_parameters.head_l2 * self.head.linear.weight[self._exclusive].square().sum()
        return {"loss": self.loss(logits, present, known)["loss"] + penalty} | distilled

    def obstacle_to_distilling(self, teacher: Learner) -> str:
        return "" if isinstance(teacher, ClassificationLearner) else super().obstacle_to_distilling(teacher)

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        graph = network.ClassifierGraph(self.backbone, self.head, self.pipeline.logit_labels, with_features)
        return {MAIN_GRAPH: graph}

    def choose_on_validation(self, train: Iterable[Entry], val: Iterable[Entry], ranks: Ranks) -> None:
        if self.replayed_labels:  # the old classes have no say in either set
            return
        samples = _gather_features(train, _PROBE_TRAIN_IMAGES, ranks) + _gather_features(val, _PROBE_VAL_IMAGES, ranks)
        (wins,) = ranks.all_reduce_max(network.channel_scaling_wins(*samples))
        self.channel_gain = _CHANNEL_GAIN if wins else None
        if wins:
            logger.info("Each feature channel is standardised, since that does better on validation.")

    def before_head_warmup(self, features: Sequence[list[Tensor]], ranks: Ranks) -> None:
        moments = self._sum_moments(features)
        if self.replayed_labels:  # by the old statistics alone, new classes would look extreme, and so win too often
            stored = self.memory.vectors[self.replayed_labels].flatten(0, 1).double().cpu()
            share = self._replay_ratio * len(features) / len(stored)
            moments += share * torch.stack([stored.pow(power).sum(0) for power in range(3)])
        self.head.standardise(ranks.all_reduce_sum(moments), self.channel_gain, self.replayed_labels is not None)
        if self.replayed_labels and self.memory.is_complete(self.replayed_labels):
            # The replay holds all that the old head learned from, so its weights would only distort the new fit.
            for weight in self.head.linear.parameters():
                weight.detach()[self._exclusive] *= _FADED

    def adopt(self, weights: Mapping[str, Tensor], labels: Sequence[str]) -> None:
        super().adopt({**weights, MEMORY_KEY: self.memory.resize(weights[MEMORY_KEY])}, labels)

    def prepare_replay(self, labels: Sequence[int]) -> bool:
        """A label that excludes no other needs no replay: it is unknown in every image, so its weights stay."""
        exclusive = [label for label in labels if label not in self.pipeline.independent]
        self.replayed_labels = [label for label in exclusive if self.memory.packed[label].any()]
        old = len(self.replayed_labels)
        self._replay_ratio = min(old / max(1, len(self.pipeline.labels) - old), 8)
        if lacking := [self.pipeline.labels[label] for label in exclusive if label not in self.replayed_labels]:
            logger.warning(
                "The starting model kept no features of %s, so it may forget them. Add some of their images.",
                ", ".join(lacking),
            )
        return True

    def _distillation_loss(self, logits: Tensor, image: Tensor) -> dict[str, Tensor]:
        assert self.teacher is not None
        wanted = self.teacher.learner.logits(self.teacher.features(image)).float() / _TEMPERATURE
        logits = logits / _TEMPERATURE
        losses = [
            functional.kl_div(logits[:, group].log_softmax(1), wanted[:, group].softmax(1), reduction="batchmean")
            for group in map(list, self.pipeline.exclusive)
        ]
        if labels := list(self.pipeline.independent):
            losses.append(functional.binary_cross_entropy_with_logits(logits[:, labels], wanted[:, labels].sigmoid()))
        return {"distillation": _DISTILLATION_WEIGHT * _TEMPERATURE**2 * torch.stack(losses).sum()}

    def _replay(self, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, truth and what is known, for stored vectors of the old classes."""
        count, device = len(self.pipeline.labels), self.head.centre.device
        old = torch.tensor(self.replayed_labels, device=device)
        vectors, labels = self.memory.draw(old, math.ceil(batch_size * self._replay_ratio))
        present = functional.one_hot(labels, count).bool()
        return self.head(vectors)["logits"].float(), present, torch.zeros(present.shape, device=device)


def _gather_features(entries: Iterable[Entry], most: int, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """The feature vectors and the truth of every rank's first entries."""
    own = [(entry["features"][0], entry["present"]) for entry in islice(entries, math.ceil(most / ranks.size))]
    pairs = [pair for shard in ranks.gather(own) for pair in shard]
    if not pairs:
        return torch.empty(0), torch.empty(0)
    vectors, present = zip(*pairs, strict=True)
    return torch.stack(vectors).float(), torch.stack(present).float()


class ClassificationTask(OTXTask):
    build_learner = ClassificationLearner
