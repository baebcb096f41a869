"""Any task's prediction, or an item's truth, drawn on its image."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from otx.runtime.drawing.fonts import render_text
from otx.runtime.items import IGNORED, Array, Item, Prediction, Prompt
from otx.runtime.kinds import OBJECT_KINDS, Colour, Entry, Pen
from otx.runtime.novelty import UNFAMILIAR_ABOVE
from otx.runtime.pipeline import Pipeline
from otx.runtime.records import truth_entries

WHITE, BLACK, GREY = (255, 255, 255), (0, 0, 0), (128, 128, 128)
_ALERT = (200, 0, 0)
_MOST_CAPTIONS = 30  # more would hide the objects, so a legend names their colours instead
_MOST_CAPTIONS_WITH_MARKS = 10
_LONGEST_NAME = 48


class Mark(NamedTuple):
    """An object that must stay in view: it is drawn over the others, and has a caption however many there are."""

    label: str
    box: Sequence[float]  # x1, y1, x2, y2

    def is_of(self, entry: Entry) -> bool:
        x1, y1, x2, y2 = self.box
        if entry["label"] != self.label or "bbox" not in entry:
            return False
        return all(abs(one - other) < 1 for one, other in zip(entry["bbox"], (x1, y1, x2 - x1, y2 - y1), strict=True))


def draw_prediction(
    pipeline: Pipeline, item: Item, found: Prediction, fit: Sequence[int] | None = None, marks: Sequence[Mark] = ()
) -> Array:
    """RGB pixels of a thresholded prediction. `fit` is a (width, height) to scale into; text keeps a legible size."""
    canvas = Canvas(pipeline.pixels(item), pipeline.labels, fit, marks)
    canvas.prediction(pipeline, item, found)
    return canvas.finished()


def draw_truth(pipeline: Pipeline, item: Item, fit: Sequence[int] | None = None, marks: Sequence[Mark] = ()) -> Array:
    """The same for the item's own labels, in the same colours. Ignored pixels are grey."""
    canvas = Canvas(pipeline.pixels(item), pipeline.labels, fit, marks)
    canvas.regions(item.index_map() if item.index_map else None)
    canvas.annotations(truth_entries(item, pipeline.labels))
    return canvas.finished()


def label_colour(position: int) -> Colour:
    """Hues a golden angle apart, so that any number of labels differ from their neighbours."""
    hue, saturation = (0.36 + position * 0.618034) % 1, (0.9, 0.6, 1.0)[position // 5 % 3]
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, 1 - 0.25 * (position // 10 % 2))
    return round(255 * red), round(255 * green), round(255 * blue)


class Canvas:
    """A scaled copy of an image, drawn on in the coordinates of the original."""

    def __init__(
        self, pixels: Array, labels: Sequence[str] = (), fit: Sequence[int] | None = None, marks: Sequence[Mark] = ()
    ) -> None:
        sides = np.array(pixels.shape[1::-1])
        size = sides if fit is None else np.rint(sides * np.min(np.divide(fit, sides))).clip(1).astype(int)
        interpolation = cv2.INTER_AREA if size[0] < sides[0] else cv2.INTER_LINEAR
        self.pixels = cv2.resize(pixels, size.tolist(), interpolation=interpolation)
        self._size, self._zoom = size, size / sides
        self._labels, self._marks = list(labels), marks[:_MOST_CAPTIONS]
        self._text_size = int(max(11, size.max() / 50))
        self._stroke = max(1, round(size.max() / 400))
        self._legend: dict[str, Colour] = {}
        self._captions: list[tuple[str, Colour, Array]] = []

    def prediction(self, pipeline: Pipeline, item: Item, found: Prediction) -> None:
        if found.novelty is not None and found.novelty > UNFAMILIAR_ABOVE:
            self._legend[f"Unfamiliar image\t{found.novelty:.2f}"] = _ALERT
        self.regions(found.index_map)
        self.annotations(pipeline.record(item, found)["annotations"])
        self.prompts(item.prompts or ())

    def regions(self, index_map: Array | None) -> None:
        if index_map is None:
            return
        indices = cv2.resize(index_map.astype(np.int32), self._size.tolist(), interpolation=cv2.INTER_NEAREST)
        for index in (np.flatnonzero(np.bincount(indices.ravel() - IGNORED)) + IGNORED).tolist():
            if index:
                colour = GREY if index == IGNORED else label_colour(index - 1)
                self._legend["(ignored)" if index == IGNORED else _shorten(self._labels[index - 1])] = colour
                Pen(self.pixels, self._zoom, colour, self._stroke).fill(indices == index)

    def annotations(self, entries: Sequence[Entry]) -> None:
        """Entries of predictions.json, the best first. They need no score."""
        most = _MOST_CAPTIONS_WITH_MARKS if self._marks else _MOST_CAPTIONS
        crowded = sum("bbox" in entry for entry in entries) > most
        marked = {row: None for mark in self._marks for row, entry in enumerate(entries) if mark.is_of(entry)}
        for row in [*(row for row in range(len(entries)) if row not in marked), *reversed(marked)]:
            entry = entries[row]
            if entry["label"] not in self._labels:  # a prompt may bring its own
                self._labels.append(entry["label"])
            name, colour = _shorten(entry["label"]), label_colour(self._labels.index(entry["label"]))
            text = f"{name}\t{entry['score']:.2f}" if "score" in entry else name
            if "bbox" not in entry:
                self._legend.pop(name, None)
                self._legend[text] = colour
                continue
            *_, kind = (kind for kind in OBJECT_KINDS if kind.key in entry)
            pen = Pen(self.pixels, self._zoom, colour, self._stroke)
            kind.draw(pen, entry)
            corners = pen.locate(kind.outline(entry))
            caption = text, colour, corners[corners[:, 1].argmin()]
            if row in marked:
                self._captions.insert(0, caption)
            elif crowded:
                self._legend[name] = colour
            else:
                self._captions.append(caption)

    def prompts(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            points = np.rint(prompt.points * self._zoom).astype(int)
            if len(box := points[prompt.roles >= Prompt.TOP_LEFT]):
                cv2.rectangle(self.pixels, box[0].tolist(), box[1].tolist(), WHITE, 1)
            for role, inner, outer in ((Prompt.ON_OBJECT, WHITE, BLACK), (Prompt.OFF_OBJECT, BLACK, WHITE)):
                for point in points[prompt.roles == role].tolist():
                    cv2.circle(self.pixels, point, 2 * self._stroke + 2, outer, -1, cv2.LINE_AA)
                    cv2.circle(self.pixels, point, 2 * self._stroke + 1, inner, -1, cv2.LINE_AA)

    def footer(self, text: str) -> None:
        self._captions.insert(0, (text, BLACK, self._size * (0, 2)))

    def finished(self) -> Array:
        """Text goes on last, so that no shape crosses it. Tags keep clear of marks and of earlier tags."""
        line = len(render_text(" ", self._text_size))
        rows = list(self._legend.items())
        if len(rows) > (room := max(2, self._size[1] // line)):
            rows[room - 1 :] = [(f"+{len(rows) - room + 1}", BLACK)]
        wanted = [(text, colour, 0, row * line) for row, (text, colour) in enumerate(rows)]
        wanted += [(text, colour, x, y - line) for text, colour, (x, y) in self._captions]
        tags, taken = [self._tag(text, colour) for text, colour, _, _ in wanted], list[_Window]()
        marked = [_Window(*np.rint(np.tile(self._zoom, 2) * mark.box).astype(int).tolist()) for mark in self._marks]
        for tag, (_, _, x, y) in zip(tags, wanted, strict=True):
            places = [self._window(tag, x, y + step * line) for step in (0, -1, 1, 2)]
            taken.append(min(places, key=lambda at: (any(map(at.meets, taken)), any(map(at.meets, marked)))))
        for tag, (x1, y1, x2, y2) in zip(tags[::-1], taken[::-1], strict=True):
            self.pixels[y1:y2, x1:x2] = tag
        return self.pixels

    def _tag(self, text: str, colour: Colour) -> Array:
        """A name and its score, with a tab between them, are lettered apart, so that each is found in the cache."""
        opacity = np.hstack([np.pad(render_text(part, self._text_size), ((0, 0), (2, 2))) for part in text.split("\t")])
        opacity = opacity[: self._size[1], : self._size[0], None] / 255
        ink = BLACK if np.dot(colour, (0.3, 0.59, 0.11)) > 130 else WHITE
        return np.rint(opacity * ink + (1 - opacity) * colour)

    def _window(self, tag: Array, x: int, y: int) -> "_Window":
        """The nearest place at which the tag lies within the picture."""
        (height, width), (right, bottom) = tag.shape[:2], self._size.tolist()
        x, y = max(0, min(int(x), right - width)), max(0, min(int(y), bottom - height))
        return _Window(x, y, x + width, y + height)


class _Window(NamedTuple):
    x1: int
    y1: int
    x2: int
    y2: int

    def meets(self, other: "_Window") -> bool:
        return self.x1 < other.x2 and other.x1 < self.x2 and self.y1 < other.y2 and other.y1 < self.y2


def _shorten(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
