"""Generated pictures of shapes, for trying otx without any data."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from otx.runtime.items import Array
from otx.runtime.results import write_picture

SHAPES = {"disc": 32, "square": 4, "triangle": 3}  # by the number of corners


def background(height: int, width: int, random: np.random.Generator) -> Array:
    soft = cv2.resize(random.uniform(20, 100, (4, 4, 3)), (width, height), interpolation=cv2.INTER_CUBIC)
    return np.clip(soft + random.normal(0, 6, soft.shape), 0, 255).astype(np.uint8)


def outline(shape: str, centre: Array, radius: float, random: np.random.Generator) -> Array:
    angles = random.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, SHAPES[shape], endpoint=False)
    return np.round(centre + radius * np.column_stack([np.cos(angles), np.sin(angles)])).astype(np.int32)


def write_class_folders(root: Path, per_class: Mapping[str, int], side: int, seed: int = 0) -> Path:
    """`root/<subset>/<shape>/` with this many images each. The classes differ by shape alone."""
    random = np.random.default_rng(seed)
    for subset, count in per_class.items():
        for shape in SHAPES:
            for number in range(count):
                pixels = background(side, side, random)
                corners = outline(shape, random.uniform(0.4, 0.6, 2) * side, random.uniform(0.25, 0.38) * side, random)
                cv2.fillPoly(pixels, [corners], random.integers(140, 256, 3).tolist(), cv2.LINE_AA)
                write_picture(root / subset / shape / f"{number:03d}.png", pixels)
    return root
