"""Training examples with "keypoints", N x K x 3: x and y in input pixels, and the true score, 0 if unlabelled."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from otx.algorithms.augment import Warp
from otx.algorithms.detection.dataset import object_stream
from otx.algorithms.keypoints.parameters import KeypointParameters
from otx.algorithms.keypoints.pipeline import KeypointPipeline
from otx.runtime.geometry.iou import box_areas, boxes_of, clip_boxes
from otx.runtime.geometry.rectangles import bounds, box_corners
from otx.runtime.items import Annotations, Array, Arrays, Item
from otx.training.learner import Stream


def keypoint_stream(items: Sequence[Item], pipeline: KeypointPipeline, settings: KeypointParameters) -> Stream:
    """Nothing is flipped unless the pairs of every class with points are known."""
    chosen = settings.augmentation
    if not all(skeleton.mirrored for skeleton in pipeline.class_skeletons if skeleton.names):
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
