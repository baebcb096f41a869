"""COCO's object keypoint similarity (OKS), and each point's error in pixels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from otx.algorithms.detection.error_analysis import ObjectReviewer
from otx.algorithms.detection.metrics import IOU_LEVELS, UNMATCHED, DetectionEvaluator, drop_suppressed, matches
from otx.api.entities.shapes.keypoints import DEFAULT_SIGMA
from otx.api.errors import InputError, choices_hint
from otx.runtime.error_analysis import Findings, Mistake
from otx.runtime.geometry.iou import box_areas, box_iou, boxes_of
from otx.runtime.items import Annotations, Array, Item, Pose, Prediction

NAMES = "keypoint_names"
COCO_POSE_LIMIT = 20
_POINTS = "points"  # the key of a condensed prediction's tallies: rows x names x (x, y, error in pixels, similarity)
_MISPLACED = "misplaced point"
_MARK_RADIUS = 0.015  # of the image's longer side


def keypoint_oks(first: Annotations, second: Annotations) -> Array:
    """The OKS of each predicted object with the same row of the truth."""
    predicted, rows_of, values = first.keypoints or [], defaultdict(list), np.zeros(len(first))
    for row, pose in enumerate(second.keypoints or ()):
        rows_of[pose, second.labels[row]].append(row)
    for (true, _), rows in rows_of.items():
        box = boxes_of(second)[rows[0]]
        if not true.skeleton.names:  # an ignored region, which takes the points of whatever lies in it
            true = replace(true, skeleton=predicted[rows[0]].skeleton, points=predicted[rows[0]].points * 0)
        points = np.array([predicted[row].select(true.skeleton.names)[:, :2] for row in rows])
        counted = true.is_labelled if true.is_labelled.any() else slice(None)
        values[rows] = _compare_points(points, true, box)[1][:, counted].mean(axis=1)
    return values


def _compare_points(points: Array, true: Pose, box: Array) -> tuple[Array, Array]:
    """The distance and the similarity of each point. Without true points, COCO measures from the tripled box."""
    sides = box[2:] - box[:2]
    wanted = true.points[:, :2] if true.is_labelled.any() else points.clip(box[:2] - sides, box[2:] + sides)
    distances = np.linalg.norm(points - wanted, axis=-1)
    sigmas = np.array([true.skeleton.sigmas.get(name, DEFAULT_SIGMA) for name in true.skeleton.names])
    return distances, np.exp(-np.square(distances / sigmas) / 8 / (true.area or box_areas(box)))


class KeypointEvaluator(DetectionEvaluator):
    def condense(self, item: Item, found: Prediction) -> Prediction:
        """COCO counts a label's best 20 in an image. Where there are more to find, all count."""
        truth, ranked, names = self.pipeline.truth_of(item), found.annotations, self.pipeline.legend()[NAMES]
        for name in {name for pose in truth.keypoints or () for name in pose.labelled_names} - {*names}:
            raise InputError(f"{item.name}: the model has no keypoint '{name}'. {choices_hint(name, names)}")
        counted = np.array([bool(pose.skeleton.names) for pose in ranked.keypoints or ()], bool)
        for label in np.unique(ranked.labels):
            if (truth.labels == label).sum() <= COCO_POSE_LIMIT:
                counted[np.flatnonzero(ranked.labels == label)[COCO_POSE_LIMIT:]] = False
        ranked = ranked[counted & ~np.isin(ranked.labels, item.ignored_labels)]
        condensed = super().condense(item, Prediction(ranked))
        return replace(condensed, tallies=condensed.tallies | {_POINTS: self._measure_points(ranked, truth, condensed)})

    def find_pairs(self, ranked: Annotations, truth: Annotations) -> tuple[Array, ...]:
        return np.nonzero(ranked.labels[:, None] == truth.labels)  # points may agree where boxes do not meet

    def _measure_points(self, ranked: Annotations, truth: Annotations, condensed: Prediction) -> Array:
        """An object whose points are too far off to match is known by its box."""
        targets, names = condensed.tallies["matches"], self.pipeline.legend()[NAMES]
        by_box = matches(ranked, truth, box_iou)[:, 0]
        targets = np.where((targets == UNMATCHED) & ~np.isin(by_box, targets), by_box, targets)
        measured = np.full((len(ranked), len(names), 4), np.nan, np.float32)
        for row in np.flatnonzero(np.append(~truth.is_crowd, False)[targets]):
            assert ranked.keypoints and truth.keypoints
            true = truth.keypoints[targets[row]]
            points = ranked.keypoints[row].select(true.skeleton.names)[:, :2]
            values = np.column_stack([points, *_compare_points(points, true, boxes_of(truth)[targets[row]])])
            measured[row, list(map(names.index, true.labelled_names))] = values[true.is_labelled]
        return measured


class KeypointReviewer(ObjectReviewer):
    def findings(self, truth: Sequence[Item], found: Sequence[Prediction]) -> Findings:
        findings, points = super().findings(truth, found), np.concatenate([self._reported(one) for one in found])
        rows: list[tuple[str, int, float, float, int, float]] = []
        for name, values in zip(self.pipeline.legend()[NAMES], points.swapaxes(0, 1), strict=True):
            errors, similarities = values[~np.isnan(values[:, 0]), 2:].astype(float).T
            if len(errors):
                misplaced = int((similarities < IOU_LEVELS[0]).sum())
                rows.append((name, len(errors), errors.mean(), np.median(errors), misplaced, similarities.mean()))
        rows.sort(key=lambda row: row[-1])
        header = ["Point, the worst first", "Labelled", "Mean error, pixels", "Median error", "Misplaced", "OKS"]
        worst = ", ".join(f"'{name}' ({mean:.1f} pixels off)" for name, _, mean, _, bad, _ in rows[:3] if bad)
        return replace(
            findings,
            rule=findings.rule.replace("overlaps", "matches").replace("IoU", "OKS"),
            tables={"Keypoints": [header, *rows]},
            advice=[f"Check the labels of the worst points: {worst}."] * bool(worst) + list(findings.advice),
        )

    def mistakes(self, item: Item, found: Prediction) -> list[Mistake]:
        mistakes, points = super().mistakes(item, found), self._reported(found)
        names, radius = self.pipeline.legend()[NAMES], _MARK_RADIUS * max(item.width, item.height)
        for row, column in np.argwhere(points[..., 3] < IOU_LEVELS[0]).tolist():
            x, y, error, similarity = points[row, column].tolist()
            mark = [x - radius, y - radius, x + radius, y + radius]
            mistakes.append(Mistake(_MISPLACED, 1 - similarity, names[column], box=mark, pixels=round(error)))
        return mistakes

    def _reported(self, found: Prediction) -> Array:
        found = drop_suppressed(self.pipeline, found)
        return found.tallies[_POINTS][self.passes(found)]
