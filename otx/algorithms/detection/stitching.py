"""Objects found in overlapping tiles, merged into those of the whole image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from otx.algorithms.detection.metrics import scores_of
from otx.runtime.geometry import masks
from otx.runtime.geometry.iou import box_areas, boxes_of, clip_boxes, find_touching_pairs
from otx.runtime.geometry.rectangles import bounds, corners_of, enclosing_rectangle, part_within
from otx.runtime.items import Annotations, Array

_EDGE_MARGIN = 0.01  # of a tile's side: a box that ends this near to the edge was cut by it
_SAME_OBJECT = 0.5
_OUTWARD = np.array([-1, -1, 1, 1])


def stitch_tiles(tiles: Sequence[Annotations], windows: Array) -> Annotations:
    """Takes each tile's objects in pixels of the image, and gives all objects by falling score.

    Two objects of neighbouring tiles are one if their boxes agree within the strip that both tiles see. A tile that
    saw all of an object speaks for it; one that no tile saw whole is the union of its pieces.
    """
    if len(tiles) == 1:
        return tiles[0]
    objects, seams = Annotations.concatenate(tiles), _Seams(tiles, windows)
    scores = scores_of(objects)
    links = [link for own, other in seams.neighbours for link in seams.links(own, other)]
    merged = [objects[:0]]
    for group in _groups(np.flatnonzero(seams.useful), links, seams.home, scores):
        witnesses = group[~seams.cut[group].any(axis=1) & (scores[group] >= scores[group].max() / 2)]
        pieces = witnesses[[scores[witnesses].argmax()]] if len(witnesses) else group
        merged.append(_joined(objects[pieces], windows[seams.home[pieces]]))
    found = Annotations.concatenate(merged)
    return found[np.argsort(-scores_of(found), kind="stable")]


class _Seams:
    """Which objects the tiles' edges cut, and which continue in a neighbour. Rows run through all tiles in turn."""

    def __init__(self, tiles: Sequence[Annotations], windows: Array) -> None:
        counts, boxes = [len(tile) for tile in tiles], np.concatenate([boxes_of(tile) for tile in tiles])
        self.home = np.repeat(np.arange(len(tiles)), counts)
        self.rows = np.split(np.arange(len(boxes)), np.cumsum(counts)[:-1])
        margin = max(1.0, _EDGE_MARGIN * float((windows[0, 2:] - windows[0, :2]).max()))
        inner_edges = windows != bounds(windows.reshape(-1, 2))
        self.cut = inner_edges[self.home] & ((windows[self.home] - boxes) * _OUTWARD < margin)
        # Cut sides reach a little into the next tile, so that pieces meet even where tiles do not overlap.
        self.reach = windows + margin * _OUTWARD
        self.labels = np.concatenate([tile.labels for tile in tiles])
        self.boxes = np.where(self.cut, self.reach[self.home], boxes)

        grid = Annotations(np.zeros(len(windows), np.int64), boxes=self.reach)
        pairs = np.column_stack(find_touching_pairs(grid, grid))
        self.neighbours = pairs[pairs[:, 0] < pairs[:, 1]]
        # A piece that lies well inside another tile adds nothing: that tile sees all of it, and what was cut off.
        self.useful = np.ones(len(boxes), bool)
        for own, other in pairs[pairs[:, 0] != pairs[:, 1]]:
            rows = self.rows[own]
            inside = (((windows[other] - boxes[rows]) * _OUTWARD > 2 * margin) | ~inner_edges[other]).all(axis=1)
            self.useful[rows] &= ~(inside & self.cut[rows].any(axis=1))

    def links(self, own: int, other: int) -> Iterator[tuple[int, int]]:
        strip = clip_boxes(self.reach[own], self.reach[other])
        rows = [self.rows[tile][self.useful[self.rows[tile]]] for tile in (own, other)]
        seen = [Annotations(self.labels[part], boxes=clip_boxes(self.boxes[part], strip)) for part in rows]
        left, right = (part[pairs] for part, pairs in zip(rows, find_touching_pairs(*seen), strict=True))
        first, second = clip_boxes(self.boxes[left], strip), clip_boxes(self.boxes[right], strip)
        shared, areas = box_areas(clip_boxes(first, second)), np.stack([box_areas(first), box_areas(second)])
        # Two pieces that run into each other may each widen away from the seam, so the narrower one is the measure.
        onward = (self.reach[other] - self.reach[own]) * _OUTWARD
        facing = (self.cut[left] & (onward > 0)).any(axis=1) & (self.cut[right] & (onward < 0)).any(axis=1)
        agree = shared > _SAME_OBJECT * np.where(facing, areas.min(axis=0), areas.sum(axis=0) - shared)
        return zip(left[agree].tolist(), right[agree].tolist(), strict=True)


def _groups(rows: Array, links: list[tuple[int, int]], home: Array, scores: Array) -> list[Array]:
    """Follow the links, surest first, but never join two objects that one tile told apart."""
    group_of = {row: [row] for row in rows.tolist()}
    for own, other in sorted(links, key=lambda link: -scores[link[0]] * scores[link[1]]):
        if set(home[group_of[own]]).isdisjoint(home[group_of[other]]):
            members = group_of[own] + group_of[other]
            group_of.update(dict.fromkeys(members, members))
    return [np.array(group) for row, group in group_of.items() if row == group[0]]


def _joined(pieces: Annotations, windows: Array) -> Annotations:
    if len(pieces) == 1:
        return pieces
    union = replace(pieces[scores_of(pieces).argsort()[-1:]], boxes=bounds(boxes_of(pieces).reshape(1, -1, 2)))
    if pieces.corners is not None:
        seen = [part_within(*pair) for pair in zip(pieces.corners, windows, strict=True)]
        points = np.vstack([part if len(part) else whole for part, whole in zip(seen, pieces.corners, strict=True)])
        return replace(union, corners=corners_of(enclosing_rectangle(points))[None].astype(np.float32))
    return union if pieces.masks is None else replace(union, masks=[masks.union(pieces.masks)])
