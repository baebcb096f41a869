"""The detector with a head for keypoints, its examples and its task."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.augment import Warp
from otx.algorithms.detection.dataset import object_stream
from otx.algorithms.detection.model import Detector, DetectorGraph, Step
from otx.algorithms.detection.network import Dense
from otx.algorithms.detection.segmenter import choose_crops, find_surest, pad_by_image
from otx.algorithms.keypoints.network import VALUES_PER_POINT, PointHead
from otx.algorithms.keypoints.parameters import KeypointParameters
from otx.algorithms.keypoints.pipeline import KeypointPipeline
from otx.algorithms.task import OTXTask
from otx.runtime.geometry.iou import box_areas, boxes_of, clip_boxes
from otx.runtime.geometry.rectangles import bounds, box_corners
from otx.runtime.items import Annotations, Array, Arrays, Item
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.learner import Blueprint, Stream, TeacherHead, with_rows_by_label

_OBJECTS_PER_IMAGE = 8  # that a step learns points from; examples list their objects in random order
_SPREAD = 0.8  # of a true heatmap, in cells
_HEATMAP_WEIGHT, _VOTE_WEIGHT, _SCORE_WEIGHT = 1.0, 1.0, 0.5


class KeypointDetector(Detector[KeypointParameters]):
    needs_finest_map = True

    def __init__(self, blueprint: Blueprint[KeypointParameters]) -> None:
        super().__init__(blueprint)
        names, stored = list(self.pipeline.keypoint_names), blueprint.architecture
        crop = stored.get("crop") or [list(self.pipeline.crop_size), self.pipeline.crop_margin]
        self.architecture |= {"crop": crop, "keypoints": names}
        self.earlier_names = stored.get("keypoints", names)
        has_point = [[point in own for point in range(len(names))] for own in self.pipeline.class_points]
        self.point_head = PointHead(self, torch.tensor(has_point).float(), *crop)

    def streams(self, items: Sequence[Item]) -> dict[str, Stream]:
        return {"labeled": keypoint_stream(items, self.pipeline, self.settings)}

    def losses(self, step: Step) -> dict[str, Tensor]:
        if self.earlier:
            self.earlier_points.hold_statistics()
        return super().losses(step) | self._point_losses(step)

    def graphs(self, with_features: bool) -> dict[str, nn.Module]:
        graph = DetectorGraph(self, with_features, self.point_head)
        graph.float_layers += ("votes", "points")
        return {MAIN_GRAPH: graph}

    def adopt(self, weights: Mapping[str, Tensor], labels: Sequence[str]) -> None:
        """Points of the same name keep their weights."""
        old, new = (
            [f"{name} {value}" for name in names for value in range(VALUES_PER_POINT)]
            for names in (self.earlier_names, self.pipeline.keypoint_names)
        )
        own = self.point_head.votes.state_dict(prefix="point_head.votes.")
        super().adopt(with_rows_by_label(weights, old, own, new), labels)

    def prepare_replay(self, labels: Sequence[int]) -> bool:
        self.earlier_points = TeacherHead(self.point_head, labels)
        return super().prepare_replay(labels)

    def memory_loss(self, step: Step, before: Dense, labels: list[int]) -> Tensor:
        """The old classes' points stay too, in the boxes that the earlier head was surest of."""
        seen, boxes, cells = find_surest(self, before, labels)
        wanted = self.earlier_points(step.maps[0], before, boxes, cells, None)
        gaps = (self.point_head(step.maps[0], step.dense, boxes, cells, None) - wanted).abs().mean(dim=(2, 3))
        weights = seen.flatten()[:, None] * self.point_head.points.has_point[labels].amax(dim=0)
        return super().memory_loss(step, before, labels) + 2 * (gaps * weights).sum() / weights.sum().clamp(min=1)

    def _point_losses(self, step: Step) -> dict[str, Tensor]:
        decoder, counts = self.point_head.points, [len(labels) for labels in step.batch["labels"]]
        boxes, cells, true, labels = (
            pad_by_image(values, counts, _OBJECTS_PER_IMAGE)
            for values in (*choose_crops(step), torch.cat(step.batch["keypoints"]), step.objects.labels)
        )
        # Only real objects go through the head, or a blank one in a batch without any.
        slots = boxes.shape[1]
        real = [image * slots + row for image, count in enumerate(counts) for row in range(min(count, slots))]
        rows = torch.tensor(real or [0], device=boxes.device)
        values = self.point_head(step.maps[0], step.dense, boxes, cells, rows)
        crops, true, labels = (each.flatten(0, 1)[rows] for each in (self.point_head.widen(boxes), true, labels))

        shares = (true[..., :2] - crops[:, None, :2]) / (crops[:, None, 2:] - crops[:, None, :2]).clamp(min=1e-3)
        known = (true[..., 2] > 0) & ((shares >= 0) & (shares <= 1)).all(dim=2)
        offsets = (shares.clamp(0, 1) * shares.new_tensor(decoder.sides))[..., None] - decoder.centres
        wanted = (offsets.square().sum(dim=2) / (-2 * _SPREAD**2)).softmax(dim=2)
        logs = values[:, :, 0].log_softmax(dim=2)
        heatmap = functional.kl_div(logs, wanted, reduction="none").sum(dim=2)
        votes = (wanted * (values[:, :, 1:3] - offsets).abs().sum(dim=2)).sum(dim=2)
        logits = (logs.detach().exp() * values[:, :, 3]).sum(dim=2)
        score = functional.binary_cross_entropy_with_logits(logits, true[..., 2], reduction="none")
        # An object without any point was not labelled, which does not say that its points are hidden.
        judged = decoder.has_point[labels] * known.any(dim=1, keepdim=True)
        return {
            "heatmap": _HEATMAP_WEIGHT * (heatmap * known).sum() / known.sum().clamp(min=1),
            "vote": _VOTE_WEIGHT * (votes * known).sum() / known.sum().clamp(min=1),
            "point_score": _SCORE_WEIGHT * (score * judged).sum() / judged.sum().clamp(min=1),
        }


def keypoint_stream(items: Sequence[Item], pipeline: KeypointPipeline, settings: KeypointParameters) -> Stream:
    """Examples with "keypoints", N x K x 3: x and y in input pixels, and the true score, 0 if unlabelled."""
    chosen = settings.augmentation
    if not all(skeleton.mirrored for skeleton in pipeline.class_skeletons if skeleton.names):  # pairs are unknown
        chosen = replace(chosen, horizontal_flip=False, vertical_flip=False)
    if chosen.adaptive_rotation and pipeline.faces_every_way:
        chosen = replace(chosen, max_rotation=180)
    return object_stream(items, pipeline, replace(settings, augmentation=chosen), partial(_move_keypoints, pipeline))


def _move_keypoints(pipeline: KeypointPipeline, truth: Annotations, warp: Warp) -> tuple[Arrays, Array, Array]:
    names, frame = pipeline.keypoint_names, np.array([0, 0, *warp.size[::-1]])
    is_mirrored = np.linalg.det(warp.matrix[:, :2]) < 0
    points, whole = np.zeros((len(truth), len(names), 3), np.float32), np.zeros((len(truth), 4))
    for row, pose in enumerate(truth.keypoints or ()):
        swaps = pipeline.class_skeletons[truth.labels[row]].mirrored if is_mirrored else {}
        points[row] = pose.select([swaps.get(name, name) for name in names])
        whole[row] = _move_box(boxes_of(truth)[row], pose.points[pose.is_labelled, :2], warp)
    points[..., :2] = warp.points(points[..., :2])
    points[..., 2] *= ((points[..., :2] >= 0) & (points[..., :2] <= frame[2:])).all(axis=2)
    boxes = clip_boxes(whole, frame)
    return {"keypoints": points}, boxes, box_areas(boxes) / box_areas(whole).clip(1e-9)


def _move_box(box: Array, points: Array, warp: Warp) -> Array:
    """The box around turned corners would be far too large, so the points' own bounds keep their margins instead."""
    if not len(points):
        return bounds(warp.points(box_corners(box)))
    outward, linear = np.array([-1, -1, 1, 1]), warp.matrix[:, :2]
    margins = (box - bounds(points)) * outward
    sources = np.vstack([-linear, linear])  # the direction in the image that each new side faces
    shares = np.square(np.hstack([-sources, sources]).clip(0)) / np.linalg.norm(sources, axis=1, keepdims=True)
    return bounds(warp.points(points)) + shares @ margins * outward


class KeypointTask(OTXTask):
    build_learner = KeypointDetector
