"""The torch half of a task family: all that the trainer knows about a model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from otx.runtime.items import Item
from otx.runtime.pipeline import Pipeline
from otx.training.ranks import Ranks

Settings = TypeVar("Settings", covariant=True)
Example = dict[str, Tensor]
Entry = dict[str, Any]  # an example with "features", a list of tensors, in place of its "image"
Batch = dict[str, Any]  # "image" is stacked, as floats from 0 to 255; every other key is a list over the examples


@dataclass(frozen=True)
class Blueprint(Generic[Settings]):
    """What a task's `build_learner` receives.

    Attributes:
        settings: An instance of the template's parameter class.
        pipeline: An instance of the template's pipeline class, with the labels and the input size.
        pretrained: Whether to load pretrained weights. False when stored weights follow, so nothing is downloaded.
        architecture: The `Learner.architecture` of the stored model; empty for a new one.
    """

    settings: Settings
    pipeline: Any
    pretrained: bool
    architecture: Mapping[str, Any]


@dataclass(frozen=True)
class Stream:
    """A dataset of training examples.

    Attributes:
        size: The number of examples.
        example: `example(index, random)` loads one, whose "image" is a uint8 tensor, channels first. It runs in loader
            threads, and must take every random choice from `random`, so that a run can be repeated. `random` is None
            when the example is wanted without augmentation.
        item: `item(index)` is the item that an example comes from, for sampling by class. It is not needed if the
            examples are the items, one to one.
    """

    size: int
    example: Callable[[int, np.random.Generator | None], Example]
    item: Callable[[int], Item] | None = None


@dataclass(frozen=True)
class Teacher:
    """A frozen model to distil from. It is no module, so that it stays out of the student's weights and optimizer."""

    learner: Any

    def features(self, image: Tensor) -> list[Tensor]:
        """Its backbone's outputs for a batch of the student's images, resized to its own input size."""
        size = tuple(self.learner.pipeline.input_size)
        if image.shape[2:] != size:
            image = nn.functional.interpolate(image, size, mode="bilinear")
        return self.learner.features({"image": image})


class Learner(nn.Module, ABC, Generic[Settings]):
    """A model with its examples and losses. DistributedDataParallel wraps it, so every loss goes through `forward`.

    A subclass defines `streams`, `forward` and `graphs`; the other methods are optional. If no parameter requires a
    gradient, training is one pass of `forward` over the examples, without augmentation or an optimizer.

    Attributes:
        backbone: Maps images from 0 to 255 to a list of batch-first tensors. If it is set, the first epoch is a head
            warm-up, which trains all other layers on its cached features.
        settings: The blueprint's, if the subclass keeps them. As `Learner[MyParameters]`, mypy checks their names.
        pipeline: The model's pipeline. It is replaced when a loaded model is given other parameters.
        architecture: JSON that the model file keeps, and `build_learner` gets back to rebuild the layers offline.
        teacher: Set during distillation. `forward` then adds a loss on its outputs, for batches with an "image".
    """

    backbone: nn.Module | None
    settings: Settings
    pipeline: Any
    teacher: Teacher | None = None

    def __init__(self) -> None:
        super().__init__()
        self.backbone = None
        self.architecture: dict[str, Any] = {}

    @abstractmethod
    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        """The examples made from the training `items`, in named streams. The first sets the length of an epoch."""

    @abstractmethod
    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        """Named losses, which the trainer sums. Every trainable weight must take part, even in a batch without objects.

        Args:
            batches: One batch for each stream, by its name. The head warm-up gives only the first stream's, with
                "features" in place of "image"; `features` reads either.
        """

    @abstractmethod
    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        """The modules that are validated and exported. Each maps named tensors to a dict of them, in fixed shapes.

        Args:
            with_features: Whether to add the outputs `feature_vector` and `saliency_map`, where the family has them.
        """

    def features(self, batch: Batch) -> list[Tensor]:
        """The backbone's outputs for `batch`. During the head warm-up they come from the cache."""
        assert self.backbone is not None
        return batch["features"] if "features" in batch else self.backbone(batch["image"])

    def backbone_parameters(self) -> Iterable[Tensor]:
        """The parameter group whose learning rate is multiplied by `backbone_rate_factor`."""
        return () if self.backbone is None else self.backbone.parameters()

    def adopt(self, weights: Mapping[str, Tensor], labels: Sequence[str]) -> None:
        """Load the weights of a starting model that fit. Override this to keep the rows of shared labels.

        Args:
            weights: The starting model's state dict.
            labels: Its labels, which may differ from this model's.
        """
        own = self.state_dict()
        fitting = {name: value for name, value in weights.items() if name in own and own[name].shape == value.shape}
        self.load_state_dict(fitting, strict=False)

    def prepare_replay(self, labels: Sequence[int]) -> bool:
        """Prepare to keep old classes through the head warm-up, by replay or distillation. False if it cannot.

        Args:
            labels: The indices of the classes that the starting model knows and the training items lack.
        """
        return False

    def obstacle_to_distilling(self, teacher: "Learner") -> str:
        """Why this model cannot learn from a teacher with the same labels, and what to do. Empty if it can.

        Args:
            teacher: A trained model of the same task.
        """
        return "this template cannot learn from a teacher. Leave it out."

    def choose_on_validation(self, train: Iterable[Entry], val: Iterable[Entry], ranks: Ranks) -> None:
        """Called on every rank just before `before_head_warmup`, for a choice that frozen features can settle.

        Args:
            train: This rank's training examples in a random order, with "features" in place of "image".
            val: The same for validation. Each is computed when it is read, and they end early if time is short.
            ranks: For combining them with those of the other ranks.
        """

    def before_head_warmup(self, features: Sequence[list[Tensor]], ranks: Ranks) -> None:
        """Called on every rank before the first head warm-up, if the head is new or old classes are replayed.

        Args:
            features: The backbone's outputs for each of this rank's examples.
            ranks: For combining statistics with the other ranks.
        """

    def after_epoch(self, ranks: Ranks) -> None:
        """Called on every rank after each epoch, before validation.

        Args:
            ranks: For collective calls. Long work should also call `ranks.report` as it goes.
        """

    def learn_from_validation(self, items: Sequence[Item], pipeline: Pipeline, ranks: Ranks) -> Pipeline:
        """Called on every rank after the one pass of a learner without gradients. Returns the pipeline to validate.

        Args:
            items: All the validation items. The pipeline's evaluator must allow for any that are learned.
            pipeline: The job's.
            ranks: For collective calls.
        """
        return pipeline


def with_rows_by_label(
    weights: Mapping[str, Tensor], labels: Sequence[str], own: Mapping[str, Tensor], own_labels: Sequence[str]
) -> dict[str, Tensor]:
    """A starting model's weights, adapted to other labels. The labels that both models have keep their rows.

    Args:
        weights: The starting model's state dict.
        labels: Its labels.
        own: The new model's tensors that have one row for each label, by name. They supply the rows of new labels.
        own_labels: The new model's labels.
    """
    rows = {label: row for row, label in enumerate(labels)}
    kept = {row: rows[label] for row, label in enumerate(own_labels) if label in rows}
    merged = dict(weights)
    for name, value in own.items():
        merged[name] = value.clone()
        if name in weights and weights[name].shape[1:] == value.shape[1:]:
            merged[name][list(kept)] = weights[name][list(kept.values())].to(value)
    return merged


class TeacherHead:
    """Keeps classes that have no examples, by asking a copy of the head as it was.

    It is not a module, so that it stays out of the weights and the optimizer.
    """

    def __init__(self, head: nn.Module, labels: Sequence[int]) -> None:
        self.labels = list(labels)
        self._head, self._copy = head, copy.deepcopy(head).eval().requires_grad_(False)

    def __call__(self, *inputs: object) -> Any:
        with torch.no_grad():
            return self._copy(*inputs)

    def hold_statistics(self) -> None:
        """Call before each step. Those of the new images alone would shift every old class's features."""
        self._head.eval()
