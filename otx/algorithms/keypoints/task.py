"""The detector with a head for keypoints, and its task."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from otx.algorithms.detection.model import Detector, DetectorGraph, Step
from otx.algorithms.detection.network import Dense
from otx.algorithms.detection.segmenter import choose_crops, find_surest, pad_by_image
from otx.algorithms.keypoints.dataset import keypoint_stream
from otx.algorithms.keypoints.network import VALUES_PER_POINT, PointHead
from otx.algorithms.keypoints.parameters import KeypointParameters
from otx.algorithms.task import OTXTask
from otx.runtime.items import Item
from otx.runtime.pipeline import MAIN_GRAPH
from otx.training.learner import Blueprint, Learner, Stream, TeacherHead, with_rows_by_label

_OBJECTS_PER_IMAGE = 8  # that a step learns points from; examples list their objects in random order
_SPREAD = 0.8  # of a true heatmap, in cells
_HEATMAP_WEIGHT, _VOTE_WEIGHT, _SCORE_WEIGHT = 1.0, 1.0, 0.5


class KeypointTask(OTXTask):
    @classmethod
    def build_learner(cls, blueprint: Blueprint) -> Learner:
        return KeypointDetector(blueprint)


class KeypointGraph(DetectorGraph):
    float_layers = (*DetectorGraph.float_layers, "votes", "points")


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
        return {MAIN_GRAPH: KeypointGraph(self, with_features, self.point_head)}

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
