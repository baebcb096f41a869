"""The pictures of a report: an image's truth beside a model's answer, with the mistakes marked."""

from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np

from otx.reports.elements import ColourKey, Comparison, Side
from otx.runtime.drawing.predictions import GREY, Canvas, Mark, draw_prediction, draw_truth, label_colour
from otx.runtime.error_analysis import MISSED, Mistake
from otx.runtime.items import Array, Item, Prediction, name_of
from otx.runtime.pipeline import Pipeline

MOST_PICTURES, ANOMALY_MAP = 12, "Anomaly map"
_SIZE, _MOST_BOXES, _MOST_REMARKS, _MOST_KEYS = (556, 360), 200, 3, 40


def draw_comparison(pipeline: Pipeline, item: Item, found: Prediction, mistakes: Sequence[Mistake]) -> Comparison:
    sides = {"Truth": draw_truth_side(pipeline, item, mistakes)}
    sides["Prediction"] = draw_prediction_side(pipeline, item, found, mistakes)
    if found.anomaly_map is not None and found.anomaly_score is not None:
        sides[ANOMALY_MAP] = _draw_anomaly_side(pipeline.pixels(item), found.anomaly_map, found.anomaly_score)
    return Comparison(name_of(item), (item.width, item.height), sides, describe_mistakes(mistakes))


def draw_truth_side(pipeline: Pipeline, item: Item, mistakes: Sequence[Mistake]) -> Side:
    marks = _mark(mistakes, missed=True)
    return _encode_jpeg(draw_truth(pipeline, item, _SIZE, marks)), [mark.box for mark in marks]


def draw_prediction_side(pipeline: Pipeline, item: Item, found: Prediction, mistakes: Sequence[Mistake]) -> Side:
    marks = _mark(mistakes, missed=False)
    pixels = draw_prediction(pipeline, item, pipeline.apply_threshold(found), _SIZE, marks)
    return _encode_jpeg(pixels), [mark.box for mark in marks]


def _draw_anomaly_side(image: Array, anomaly_map: Array, score: float) -> Side:
    """On one scale for all images, whose middle is the threshold, so that a miss shows how close it came."""
    pixels = Canvas(image, fit=_SIZE).pixels
    scores = cv2.resize(anomaly_map, pixels.shape[1::-1], interpolation=cv2.INTER_AREA)
    colours = _colour_scores(scores + (score - scores.max()))
    return _encode_jpeg(cv2.addWeighted(colours, 0.7, pixels, 0.3, 0)), ()


def anomaly_key() -> ColourKey:
    colours = _colour_scores(np.linspace(0, 1, 21)[None])[0].tolist()
    return ColourKey("Anomaly score", ["0", "0.5, the threshold", "1 or more"], colours, is_scale=True)


def mask_key(labels: Sequence[str]) -> ColourKey | str:
    """Of too many classes to tell apart, each picture names its own."""
    colours = [*map(label_colour, range(len(labels))), GREY]
    return ColourKey("Masks", [*labels, "(ignored)"], colours) if len(labels) <= _MOST_KEYS else ""


def describe_mistakes(mistakes: Sequence[Mistake]) -> list[str]:
    """Like mistakes are told together."""
    groups = defaultdict(list)
    for mistake in mistakes:
        names = dict.fromkeys(filter(None, (mistake.truth, mistake.predicted)))
        groups[mistake.kind, " taken for ".join(names)].append(mistake)
    lines = []
    for (kind, told), (first, *others) in list(groups.items())[:_MOST_REMARKS]:
        score = "" if first.score is None else f"score {first.score:.2f}"
        amount = f"{1 + len(others)} times" if others else f"{first.pixels:,} pixels" if first.pixels else score
        lines.append(f"{kind[0].upper()}{kind[1:]}: {', '.join(filter(None, (told, amount)))}")
    if len(groups) > _MOST_REMARKS:
        lines.append(f"and {len(groups) - _MOST_REMARKS} more")
    return lines


def _mark(mistakes: Sequence[Mistake], missed: bool) -> list[Mark]:
    marks = [
        Mark(mistake.truth if missed else mistake.predicted, mistake.box)
        for mistake in mistakes
        if mistake.box and (mistake.kind == MISSED) == missed
    ]
    return marks[:_MOST_BOXES]


def _colour_scores(scores: Array) -> Array:
    levels = np.rint(255 * scores.clip(0, 1)).astype(np.uint8)
    return cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)


def _encode_jpeg(pixels: Array) -> bytes:
    return cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
