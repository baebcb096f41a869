"""Objects found in overlapping tiles, merged into those of the whole image."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import chain
from typing import Any

import numpy as np

from otx.runtime import masks
from otx.runtime.items import Annotations, Array
from otx.runtime.objects.overlap import box_overlap, boxes_of, clipped, touching
from otx.runtime.objects.rectangles import bounds, corners_of, enclosing_rectangle

_EDGE_MARGIN = 0.01  # of a tile's side: a box that ends this near to the edge was cut by it
_SAME_OBJECT = 0.5
_OUTWARD = np.array([-1, -1, 1, 1])


def stitched(tiles: Sequence[Annotations], windows: Array) -> Annotations:
    """Takes each tile's objects in pixels of the image, and gives all objects by falling score.

    Two objects of neighbouring tiles are one if their boxes agree within the strip that both tiles see. A tile that
    saw all of an object speaks for it; one that no tile saw whole is the union of its pieces.
    """
    if len(tiles) == 1:
        return tiles[0]
    margin = max(1.0, _EDGE_MARGIN * float((windows[0, 2:] - windows[0, :2]).max()))
    inner_edges = windows != bounds(windows.reshape(-1, 2))
    objects = concatenated(tiles)
    assert objects.scores is not None
    home = np.repeat(np.arange(len(tiles)), [len(tile) for tile in tiles])
    cut = inner_edges[home] & ((windows[home] - boxes_of(objects)) * _OUTWARD < margin)
    # Cut sides reach a little into the next tile, so that pieces meet even where tiles do not overlap.
    reach = windows + margin * _OUTWARD
    reaching = Annotations(objects.labels, boxes=np.where(cut, reach[home], boxes_of(objects)))

    rows_of = np.split(np.arange(len(objects)), np.cumsum([len(tile) for tile in tiles])[:-1])
    useful = np.ones(len(objects), bool)
    neighbours = list(_neighbours(reach))
    for own, other in chain(neighbours, (pair[::-1] for pair in neighbours)):
        rows = rows_of[own]
        # A piece that lies well inside another tile adds nothing: that tile sees all of it, and what was cut off.
        room = (windows[other] - boxes_of(objects)[rows]) * _OUTWARD
        useful[rows] &= ~(cut[rows].any(axis=1) & ((room > 2 * margin) | ~inner_edges[other]).all(axis=1))
    links = [
        link
        for own, other in neighbours
        for link in _links(reaching, *(rows_of[t][useful[rows_of[t]]] for t in (own, other)), reach[[own, other]])
    ]

    whole, merged = ~cut.any(axis=1), []
    for group in _groups(np.flatnonzero(useful), links, home, objects.scores):
        best = group[objects.scores[group].argmax()]
        witnesses = group[whole[group] & (objects.scores[group] >= objects.scores[best] / 2)]
        if len(witnesses):
            merged.append(objects[witnesses[[objects.scores[witnesses].argmax()]]])
        else:
            merged.append(_joined(objects[group]))
    found = concatenated([objects[:0], *merged])
    assert found.scores is not None
    return found[np.argsort(-found.scores, kind="stable")]


def concatenated(parts: Sequence[Annotations]) -> Annotations:
    columns: dict[str, Any] = {}
    for name in (column.name for column in fields(Annotations)):
        values = [getattr(part, name) for part in parts]
        if values[0] is not None:
            columns[name] = list(chain(*values)) if name == "masks" else np.concatenate(values)
    return Annotations(**columns)


def _neighbours(windows: Array) -> Iterator[tuple[int, int]]:
    tiles = Annotations(np.zeros(len(windows), np.int64), boxes=windows)
    return ((own, other) for own, other in zip(*touching(tiles, tiles), strict=True) if own < other)


def _links(objects: Annotations, own: Array, other: Array, windows: Array) -> Iterator[tuple[int, int]]:
    strip = clipped(windows[0], windows[1])
    first, second = (replace(objects[rows], boxes=clipped(boxes_of(objects)[rows], strip)) for rows in (own, other))
    left, right = touching(first, second)
    agree = box_overlap(first[left], second[right]) > _SAME_OBJECT
    return zip(own[left[agree]].tolist(), other[right[agree]].tolist(), strict=True)


def _groups(rows: Array, links: list[tuple[int, int]], home: Array, scores: Array) -> list[Array]:
    """Follow the links, surest first, but never join two objects that one tile told apart."""
    group_of = {row: [row] for row in rows.tolist()}
    for own, other in sorted(links, key=lambda link: -scores[link[0]] * scores[link[1]]):
        if set(home[group_of[own]]).isdisjoint(home[group_of[other]]):
            members = group_of[own] + group_of[other]
            group_of.update(dict.fromkeys(members, members))
    return [np.array(group) for row, group in group_of.items() if row == group[0]]


def _joined(pieces: Annotations) -> Annotations:
    assert pieces.scores is not None
    best = pieces[pieces.scores.argmax(keepdims=True)]
    if len(pieces) == 1:
        return best
    union = replace(best, boxes=bounds(boxes_of(pieces).reshape(1, -1, 2)))
    if pieces.corners is not None:
        corners = corners_of(enclosing_rectangle(pieces.corners.reshape(-1, 2)))
        return replace(union, corners=corners[None].astype(np.float32))
    return union if pieces.masks is None else replace(union, masks=[masks.union(pieces.masks)])
