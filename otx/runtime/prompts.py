"""Prompts as a user writes them: in the layout of predictions.json, or of COCO."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from otx.api.errors import InputError, check_version, choices_hint, nearest_hint
from otx.runtime.inputs import fold_name
from otx.runtime.items import Array, Item, Prompt
from otx.runtime.pipeline import Pipeline
from otx.runtime.records import FORMAT_VERSION

logger = logging.getLogger(__name__)

UNNAMED = "object"
_LAYOUT = '{"items": [{"image": "a.jpg", "annotations": [{"bbox": [x, y, width, height]}, {"points": [[x, y]]}]}]}'
_KEYS = ("label", "bbox", "points", "background_points")
_CARRIED_KEYS = ("score", "polygon", "segmentation")  # of another model's predictions.json
_SLACK = 1.0  # pixels by which a rounded box may leave its image

Key = tuple[str, int | None]  # an image's name, and its frame in a video


def attach_prompts(items: Iterable[Item], path: Path, labels: Sequence[str]) -> list[Item]:
    """The items that a prompts file names, with their prompts. All are checked before any is predicted."""
    entries = _read_entries(path)
    loose = {(fold_name(name), frame): (name, frame) for name, frame in entries}
    prompted, others, used = [], [], set()
    for item in items:
        key = (item.name, item.frame)
        key = key if key in entries else loose.get((fold_name(item.name), item.frame), key)
        if key not in entries:
            others.append(item.name)
            continue
        used.add(key)
        prompts = parse_prompts(entries[key], item, labels, f"In {path}") if item.width else ()
        prompted.append(replace(item, prompts=prompts))
    if missing := [key for key in entries if key not in used]:
        listed = ", ".join(name if frame is None else f"{name} frame {frame}" for name, frame in missing[:10])
        hint = nearest_hint(missing[0][0], others) if others else ""
        raise InputError(
            f"{path}: names {len(missing)} images that are not in the input: {listed}. "
            f"Names are relative to --input. {hint}".strip()
        )
    if others:
        logger.warning("%s has no entry for %d images, such as %s; they are left out.", path, len(others), others[0])
    return prompted


def parse_prompts(entries: object, item: Item, labels: Sequence[str], source: str) -> tuple[Prompt, ...]:
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, Mapping) for entry in entries):
        raise InputError(f'{source}, those of {item.name} must be a list such as [{{"points": [[x, y]]}}].')
    prompts = []
    for number, entry in enumerate(entries, 1):
        try:
            prompts.append(_parse_prompt(entry, item, labels[0] if len(labels) == 1 else UNNAMED))
        except ValueError as error:
            raise InputError(f"{source}, prompt {number} of {item.name} {error}") from error
    return tuple(prompts)


def box_prompt(label: str, box: Array) -> Prompt:
    return Prompt(label, box.reshape(2, 2), np.array([Prompt.TOP_LEFT, Prompt.BOTTOM_RIGHT]))


def _parse_prompt(entry: Mapping[str, object], item: Item, default_label: str) -> Prompt:
    for key in entry.keys() - {*_KEYS, *_CARRIED_KEYS}:
        raise ValueError(f"has the unknown key '{key}'. {choices_hint(str(key), _KEYS)}")
    sides = np.array([item.width, item.height])
    outside = f"lies outside the image of {item.width} x {item.height}. Give pixels of the upright image."
    on, off = (_parse_numbers(entry, key, 2) for key in ("points", "background_points"))
    for point in (*on, *off):
        if (point < 0).any() or (point > sides).any():
            raise ValueError(f"has the point {point.tolist()}, which {outside}")
    corners = _parse_numbers(entry, "bbox", 4).reshape(-1, 2)
    if len(corners) > 2 or (corners[1:] <= 0).any():
        raise ValueError("needs one bbox of x, y, width and height, whose sides are above 0.")
    corners = corners.cumsum(axis=0)
    if (corners < -_SLACK).any() or (corners > sides + _SLACK).any():
        raise ValueError(f"has the bbox {entry['bbox']} (x, y, width, height), which {outside}")
    if not len(corners) + len(on):
        raise ValueError("has neither a bbox nor points. Give one of them.")
    roles = [Prompt.TOP_LEFT, Prompt.BOTTOM_RIGHT][: len(corners)]
    roles += [Prompt.ON_OBJECT] * len(on) + [Prompt.OFF_OBJECT] * len(off)
    label = "" if entry.get("label") is None else str(entry["label"]).strip()
    return Prompt(label or default_label, np.concatenate([corners, on, off]), np.array(roles))


def _parse_numbers(entry: Mapping[str, object], key: str, columns: int) -> Array:
    try:
        values = np.array([] if entry.get(key) is None else entry[key], np.float64)
        if values.size and (values.shape[-1:] != (columns,) or not math.isfinite(values.sum())):
            raise ValueError(key)
        return values.reshape(-1, columns)
    except (ValueError, TypeError):
        wanted = "[x, y, width, height]" if key == "bbox" else "[[x, y], ...]"
        raise ValueError(f"has {key} {entry[key]!r}, where {wanted} is expected.") from None


def _read_entries(path: Path) -> dict[Key, list[object]]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, it takes a BOM and UTF-16
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Give a JSON file of prompts.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not JSON ({error}). Write it as {_LAYOUT}.") from error
    entries: dict[Key, list[Any]] = defaultdict(list)
    try:
        if isinstance(content, dict):
            check_version(content.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
            content = _convert_coco(content) if "images" in content else content["items"]
        for item in content:
            entries[item["image"].replace("\\", "/").removeprefix("./"), item.get("frame")] += item["annotations"]
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else "has another layout"
        raise InputError(f"{path}: {cause}. Write it as {_LAYOUT}, or as COCO.") from error
    if not entries:
        raise InputError(f"{path}: names no image. Write it as {_LAYOUT}.")
    return dict(entries)


def _convert_coco(content: Mapping[str, Any]) -> list[dict[str, object]]:
    names = {category["id"]: category["name"] for category in content.get("categories", ())}
    items = {image["id"]: {"image": image["file_name"], "annotations": []} for image in content["images"]}
    for entry in content["annotations"]:
        items[entry["image_id"]]["annotations"].append(
            {"label": names.get(entry.get("category_id")), "bbox": entry["bbox"]}
        )
    return list(items.values())


def check_prompts(pipeline: Pipeline, given: bool) -> None:
    if given and not pipeline.takes_prompts:
        raise InputError("Only a visual prompting model takes prompts. Leave them out.")
    if pipeline.needs_prompts and not given:
        raise InputError(
            "This model outlines what it is prompted with. Give --prompts FILE with boxes or points, "
            "or train with --train-type Zeroshot for a model that finds objects itself."
        )
