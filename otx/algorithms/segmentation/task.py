"""Training a semantic segmenter, on whole images or their tiles."""

import math
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from otx.algorithms.augment import Warp, augment_image, image_tensor, read_coarse_view
from otx.algorithms.common.backbones import resize_maps
from otx.algorithms.segmentation.network import Decoder, Encoder, SegmentationGraph
from otx.algorithms.segmentation.parameters import SegmentationParameters
from otx.algorithms.segmentation.pipeline import SegmentationPipeline, true_indices
from otx.algorithms.segmentation.pseudo_labels import pack_indices, unpack_indices
from otx.algorithms.task import OTXTask
from otx.runtime.items import IGNORED, Array, Item
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.learner import Batch, Blueprint, Example, Learner, Stream, TeacherHead, with_rows_by_label

_TEMPERATURE = 2.0
_LOSS_STRIDE = 3  # finer than the logits, and odd, so that a sample is at a pixel's centre
_IMPOSSIBLE = -1e4  # a logit that gets no probability and no gradient


class PixelExamples:
    def __init__(self, items: Sequence[Item], pipeline: SegmentationPipeline, settings: SegmentationParameters) -> None:
        self.pipeline, self.augmentation = pipeline, settings.augmentation
        self.tiles = [(item, tuple(window)) for item in items for window in pipeline.windows(item).tolist()]
        share = settings.tiling_parameters.tile_sampling_ratio if pipeline.tile_size else 1
        self.size = math.ceil(len(self.tiles) * share)
        self._packed: dict[tuple[Item, tuple[int, ...]], Array] = {}
        self._lock = threading.Lock()

    def item(self, index: int) -> Item:
        return self.tiles[index * len(self.tiles) // self.size][0]

    def __call__(self, index: int, random: np.random.Generator | None) -> Example:
        # An index stands for a run of tiles, so an epoch that draws only some of them still covers every image.
        first, last = (position * len(self.tiles) // self.size for position in (index, index + 1))
        item, window = self.tiles[int(random.integers(first, last)) if random else first]
        pipeline, settings, (x1, y1, x2, y2) = self.pipeline, self.augmentation, window
        plain = Warp.stretch((y2 - y1, x2 - x1), pipeline.input_size)
        warp = plain.jittered(settings, random) if random else plain
        if (x2 - x1, y2 - y1) != (item.width, item.height):
            pixels, moved = pipeline.pixels(item, item.source.read()[y1:y2, x1:x2]), warp
        else:
            pixels = read_coarse_view(pipeline, item, plain, settings, random) if random else pipeline.view(item)
            moved = warp.for_pixels(pixels, item)
        image = augment_image(pixels, moved, settings, random) if random else image_tensor(moved.image(pixels))
        unchecked = torch.zeros(len(pipeline.labels) + 1, dtype=torch.bool)
        unchecked[[label + 1 for label in item.ignored_labels]] = True
        indices = torch.from_numpy(warp.index_map(self._read_indices(item, window)))
        return {"image": image, "indices": indices, "unchecked": unchecked}

    def _read_indices(self, item: Item, window: tuple[int, ...]) -> Array:
        """A tiled image's mask is decoded once, and its tiles are kept packed."""
        shape = window[3] - window[1], window[2] - window[0]
        if shape == (item.height, item.width):
            return true_indices(item)
        with self._lock:
            if (item, window) not in self._packed:
                indices = true_indices(item)
                for x1, y1, x2, y2 in self.pipeline.windows(item).tolist():
                    self._packed[item, (x1, y1, x2, y2)] = pack_indices(indices[y1:y2, x1:x2])
        return unpack_indices(self._packed[item, window], shape)


class SegmentationLearner(Learner[SegmentationParameters]):
    backbone: Encoder
    earlier: TeacherHead | None = None

    def __init__(self, blueprint: Blueprint[SegmentationParameters]) -> None:
        super().__init__()
        self.settings, self.pipeline = blueprint.settings, blueprint.pipeline
        model = self.settings.model
        self.backbone = Encoder(model, self.pipeline.input_size, blueprint.pretrained)
        self.decoder = Decoder(self.backbone.channels, model.decoder_width, len(self.pipeline.labels) + 1)

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        examples = PixelExamples(items, self.pipeline, self.settings)
        return {"labeled": Stream(examples.size, examples, examples.item)}

    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        batch = batches["labeled"]
        if self.earlier:
            return self._replay_losses(batch, self.earlier)
        logits = self.decoder(self.features(batch)).float().contiguous()
        distilled = self._distillation_loss(logits, batch["image"]) if self.teacher and "image" in batch else {}
        logits = logits.masked_fill(torch.stack(batch["unchecked"])[..., None, None], _IMPOSSIBLE)
        return _losses_on_a_grid(logits, torch.stack(batch["indices"])) | distilled

    def obstacle_to_distilling(self, teacher: Learner) -> str:
        return "" if isinstance(teacher, SegmentationLearner) else super().obstacle_to_distilling(teacher)

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        return {MAIN_GRAPH: SegmentationGraph(self.backbone, self.decoder, self.pipeline.input_size, with_features)}

    def adopt(self, weights: Mapping[str, Tensor], labels: Sequence[str]) -> None:
        own = self.decoder.classifier.state_dict(prefix="decoder.classifier.")
        super().adopt(with_rows_by_label(weights, ["", *labels], own, ["", *self.pipeline.labels]), labels)

    def prepare_replay(self, labels: Sequence[int]) -> bool:
        self.earlier = TeacherHead(self.decoder, labels)
        return True

    def _distillation_loss(self, logits: Tensor, image: Tensor) -> dict[str, Tensor]:
        assert self.teacher is not None
        wanted = resize_maps(self.teacher.learner.decoder(self.teacher.features(image)).float(), logits.shape[2:])
        logs = (logits / _TEMPERATURE).log_softmax(1)
        divergence = nn.functional.kl_div(logs, (wanted / _TEMPERATURE).softmax(1), reduction="none")
        return {"distillation": _TEMPERATURE**2 * divergence.sum(1).mean()}

    def _replay_losses(self, batch: Batch, earlier: TeacherHead) -> dict[str, Tensor]:
        """The earlier decoder labels what the new masks call background, and the old classes keep their odds."""
        earlier.hold_statistics()
        maps, indices = self.features(batch), torch.stack(batch["indices"]).long()
        old = indices.new_tensor([0, *(label + 1 for label in earlier.labels)])
        logits, before = self.decoder(maps).float().contiguous(), earlier(maps).float()[:, old]
        guessed = old[resize_maps(before, self.pipeline.input_size).argmax(1)]
        drift = logits[:, old] - before
        losses = _losses_on_a_grid(logits, torch.where(indices == 0, guessed, indices))
        return losses | {"memory": (drift - drift.mean(1, keepdim=True)).square().mean()}


def _losses_on_a_grid(logits: Tensor, indices: Tensor) -> dict[str, Tensor]:
    """The losses on every third row and column. On all pixels they would cost more than the network does."""
    size = [side // _LOSS_STRIDE for side in indices.shape[1:]]
    sampled = nn.functional.interpolate(indices[:, None].float(), size, mode="nearest-exact")[:, 0]
    return pixel_losses(resize_maps(logits, size), sampled.long())


def pixel_losses(logits: Tensor, indices: Tensor) -> dict[str, Tensor]:
    """Cross-entropy, and a soft Dice over the batch, in which a small class weighs as much as a large one."""
    known = (indices != IGNORED).float()
    targets = indices.clamp(min=0)
    logs = logits.log_softmax(1)
    true_logs = logs.gather(1, targets[:, None])[:, 0]
    zeros = logits.new_zeros(logits.shape[1])
    shared = zeros.index_add(0, targets.flatten(), (true_logs.exp() * known).flatten())
    wanted = zeros.index_add(0, targets.flatten(), known.flatten())
    painted = (logs.exp() * known[:, None]).sum((0, 2, 3))
    present = wanted[1:] > 0
    misses = 1 - (2 * shared[1:] + 1) / (wanted[1:] + painted[1:] + 1)
    return {
        "cross_entropy": -(true_logs * known).sum() / known.sum().clamp(min=1),
        "dice": (misses * present).sum() / present.sum().clamp(min=1),
    }


class SegmentationTask(OTXTask):
    build_learner = SegmentationLearner
