"""Fine-tuning SAM's mask decoder, or keeping references for zero-shot prompting."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.augment import Warp, image_tensor, jitter_colours
from otx.algorithms.task import OTXTask
from otx.algorithms.torch_model import TorchModel, build_learner
from otx.algorithms.visual_prompting import network
from otx.algorithms.visual_prompting.parameters import PromptingParameters
from otx.algorithms.visual_prompting.pipeline import DECODER, ENCODER, FINDER, MASK_STRIDE, ZERO_SHOT, true_objects
from otx.api.entities.annotation import Annotation
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.label import LabelEntity
from otx.api.entities.shapes.keypoints import Keypoints
from otx.api.parameters import values_of
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.data.labels import label_names
from otx.runtime.geometry import masks
from otx.runtime.geometry.iou import box_areas, boxes_of, clip_boxes
from otx.runtime.geometry.rectangles import bounds, box_corners
from otx.runtime.items import Array, Item, Prompt
from otx.runtime.model_metadata import ModelMetadata, pipeline_class, pipeline_fields
from otx.runtime.prompts import parse_prompts
from otx.training.learner import Batch, Blueprint, Example, Learner, Stream, with_rows_by_label
from otx.training.ranks import Ranks

_MOST_OBJECTS = 32  # of an example, whose masks are cached
_BOX_JITTER = 0.05  # of a side: people draw boxes loosely
_NO_POINT = -10  # the role that transformers reads as padding
_OTHER_READINGS = 0.1  # the weight of the worse readings, so that none of them drifts away


class PromptingLearner(Learner[PromptingParameters]):
    backbone: network.Encoder

    def __init__(self, blueprint: Blueprint[PromptingParameters]) -> None:
        super().__init__()
        self.settings, self.pipeline = blueprint.settings, blueprint.pipeline
        model = self.settings.model
        source = model.pretrained_weights or model.backbone
        self.architecture = dict(blueprint.architecture) or network.read_sam_config(source)
        checkpoint = source if blueprint.pretrained and model.pretrained else None
        sam = network.build_sam(self.architecture, self.pipeline.input_size[0], checkpoint)
        self.backbone, self.decoder = network.Encoder(sam), network.Decoder(sam)
        width, labels = sam.config.mask_decoder_config.hidden_size, len(self.pipeline.labels)
        channels = width + width // 8 + width // 4
        self.references = network.References(labels, channels) if self.pipeline.zero_shot else None
        if self.pipeline.zero_shot or not model.trainable_decoder:
            self.requires_grad_(False)

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        marked = [item for item in items if len(true_objects(item))]
        stream = Stream(len(marked), lambda at, random: self._make_example(marked[at], random), marked.__getitem__)
        return {"labeled": stream}

    def forward(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        batch = batches["labeled"]
        if self.references is not None:
            for row, image in enumerate(batch["image"]):
                marked, filled = batch["masks"][row] / 255, batch["filled"][row] / 255
                self.references.add(self.backbone(image[None]), marked, batch["labels"][row], filled)
        if not self.training:
            return {}
        count = self.settings.learning_parameters.prompts_per_image
        drawn = [_draw_prompts(*own, count) for own in zip(batch["masks"], batch["boxes"], strict=True)]
        wanted, points, roles = (torch.stack(column) for column in zip(*drawn, strict=True))
        logits, quality = self.decoder(self.features(batch), points, roles)
        return _compute_losses(logits.float().flatten(3), quality.float(), wanted.flatten(2)[:, :, None])

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        graphs = {ENCODER: network.EncoderGraph(self.backbone), DECODER: network.DecoderGraph(self.decoder)}
        return graphs if self.references is None else graphs | {FINDER: network.FinderGraph(self.references)}

    def after_epoch(self, ranks: Ranks) -> None:
        if self.references is not None:
            self.references.fit(ranks)

    def adopt(self, weights: Mapping[str, Tensor], labels: Sequence[str]) -> None:
        own = {name: value for name, value in self.state_dict().items() if name.startswith("references.")}
        super().adopt(with_rows_by_label(weights, labels, own, self.pipeline.labels), labels)

    def _make_example(self, item: Item, random: np.random.Generator | None) -> Example:
        """Masks are at the decoder's resolution, and hold how much of each cell they cover."""
        view, truth, size = self.pipeline.place(item), true_objects(item), self.pipeline.input_size
        plain = warp = Warp(np.column_stack([np.diag(view.zoom), np.zeros(2)]), size)
        if random is not None:
            warp = warp.jittered(self.settings.augmentation, random)
        whole = bounds(warp.points(box_corners(boxes_of(truth))))
        in_view = box_areas(clip_boxes(whole, np.array([0, 0, *size]))) > 0.5 * box_areas(whole)
        if not in_view.any():
            return self._make_example(item, None)
        rows = (random or np.random.default_rng(0)).permutation(np.flatnonzero(in_view))[:_MOST_OBJECTS]
        pixels = self.pipeline.pixels(item)
        if random is not None:
            pixels = jitter_colours(pixels, self.settings.augmentation, random)
        covered = [warp.coverage(masks.decode(mask)) for mask in truth[rows].masks or []]
        boxes = np.array([cv2.boundingRect(mask) for mask in covered], np.float32).reshape(-1, 2, 2).cumsum(axis=1)
        return {
            "image": image_tensor(view.input(pixels) if warp is plain else warp.image(pixels, fill=view.padding)),
            "masks": torch.from_numpy(np.stack([_shrink(mask) for mask in covered])),
            "boxes": torch.from_numpy(boxes),
            "labels": torch.from_numpy(truth.labels[rows]),
            "filled": torch.from_numpy(_shrink(warp.coverage(np.ones(pixels.shape[:2], bool)))),
        }


def _shrink(coverage: Array) -> Array:
    return cv2.resize(coverage, None, fx=1 / MASK_STRIDE, fy=1 / MASK_STRIDE, interpolation=cv2.INTER_AREA)


def _draw_prompts(covered: Tensor, boxes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Masks of random objects with their prompts: as often a loose box as a point somewhere on the object."""
    rows = torch.randperm(max(len(covered), count), device=covered.device)[:count] % len(covered)
    wanted, corners = covered[rows] / 255, boxes[rows]
    corners = corners + torch.randn_like(corners) * _BOX_JITTER * corners.diff(dim=1)
    cells = torch.multinomial(wanted.flatten(1) ** 4 + 1e-20, 1)
    side = wanted.shape[2]
    points = (torch.stack([cells % side, cells // side], dim=2) + 0.5) * MASK_STRIDE
    as_box = torch.rand(count, 1, device=covered.device) < 0.5
    roles = corners.new_tensor([[Prompt.TOP_LEFT, Prompt.BOTTOM_RIGHT], [Prompt.ON_OBJECT, _NO_POINT]])
    return wanted, torch.where(as_box[..., None], corners, points), torch.where(as_box, roles[0], roles[1])


def _compute_losses(logits: Tensor, quality: Tensor, wanted: Tensor) -> dict[str, Tensor]:
    """Over batch x prompts x readings x cells. The best reading learns most, and all learn how good they are."""
    drawn = logits.sigmoid()
    dice = 1 - (2 * (drawn * wanted).sum(3) + 1) / (drawn.square().sum(3) + wanted.square().sum(3) + 1)
    entropy = functional.binary_cross_entropy_with_logits(logits, wanted.expand_as(logits), reduction="none")
    misfit = dice + entropy.sum(3) / (wanted.sum(3) + drawn.detach().sum(3) + 1)  # small objects weigh the same
    inside, true = logits > 0, wanted > 0.5
    overlap = (inside & true).sum(3) / (inside | true).sum(3).clamp(min=1)
    return {
        "mask": misfit.amin(2).mean() + _OTHER_READINGS * dice.mean(),
        "quality": functional.l1_loss(quality, overlap),
    }


class PromptingTask(OTXTask):
    build_learner = PromptingLearner

    def _load(self) -> TorchModel:
        """Without a model, SAM as it was published, at its own input size."""
        settings, template, schema = self.settings, self.template, self.task_environment.label_schema
        if self._has_model() or settings.algo_backend.train_type == ZERO_SHOT:
            return super()._load()
        pipeline = pipeline_class(template)(labels=label_names(schema), input_size=[settings.model.input_scale] * 2)
        metadata = ModelMetadata(
            template_id=template.model_template_id,
            parameters=values_of(settings),
            label_schema=LabelSchemaMapper.forward(schema),
            pipeline=pipeline_fields(pipeline.configured(settings)),
        )
        learner = build_learner(metadata.open(template.name, template), pretrained=True)
        spec = replace(metadata, architecture=learner.architecture).open(template.name, template)
        return TorchModel(spec, learner, self.devices.of_rank())

    def _prompting_items(self, dataset: DatasetEntity, labels: list[LabelEntity]) -> Sequence[Item | None]:
        items = list(super()._prompting_items(dataset, labels))
        for at, (entity, item) in enumerate(zip(dataset, items, strict=True)):
            if item and any(isinstance(each.shape, Keypoints) for each in entity.get_annotations()):
                entries = [_read_prompt(each, item) for each in entity.get_annotations()]
                items[at] = replace(item, prompts=parse_prompts(entries, item, [], "In the dataset"))
        return items


def _read_prompt(annotation: Annotation, item: Item) -> dict[str, object]:
    """Keypoints are clicks: on the background if they score under 0.5. Around clicks, the full box says nothing."""
    shape, width, height = annotation.shape, item.width, item.height
    clicks, (x1, y1, x2, y2) = shape.points if isinstance(shape, Keypoints) else [], shape.bounds
    box = [x1 * width, y1 * height, (x2 - x1) * width, (y2 - y1) * height]
    return {
        "label": annotation.get_labels()[0].name,
        "bbox": None if clicks and shape.bounds == (0, 0, 1, 1) else box,
        "points": [(each.x * width, each.y * height) for each in clicks if each.score >= 0.5],
        "background_points": [(each.x * width, each.y * height) for each in clicks if each.score < 0.5],
    }
