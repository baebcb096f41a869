"""The part of an image in which defects count, as text that settings and model files can hold."""

import re

import cv2
import numpy as np

from otx.api.errors import InputError
from otx.api.utils.image_files import read_image
from otx.runtime.geometry import masks
from otx.runtime.items import Array

_PREFIX = "runs:"
_SIDE = 256  # a mask is stretched over the image, so it needs no shape of its own


def parse_region(text: str) -> str:
    """Read a mask file into the lengths of its runs, so that a model does not depend on the file.

    `text` may also be an earlier result, or empty for the whole image.
    """
    if not text:
        return ""
    if text.startswith(_PREFIX):
        if not re.fullmatch(rf"{_PREFIX}\d{{1,5}}(,\d{{1,5}})+", text) or sum(_runs(text)) != _SIDE**2:
            raise ValueError("the stored mask is damaged. Name its image file again")
        return text
    try:
        brightness = read_image(text).max(axis=2).astype(np.float32)
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from error
    # Half of the brightest value serves masks of 0 and 1, of 0 and 255, and the noise of JPEG.
    inside = cv2.resize(brightness, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA) > brightness.max() / 2
    if not inside.any():
        raise ValueError(f"{text} selects nothing. Paint it white where defects count")
    return _PREFIX + ",".join(map(str, masks.runs(masks.encode(inside))))


def region_mask(region: str, height: int, width: int) -> Array:
    """1 for each pixel that a region from `parse_region` touches, and 0 elsewhere."""
    inside = masks.decode(masks.from_runs(_runs(region), _SIDE, _SIDE)).astype(np.float32)
    return (cv2.resize(inside, (width, height), interpolation=cv2.INTER_AREA) > 0).astype(np.float32)


def _runs(region: str) -> list[int]:
    return [int(length) for length in region.removeprefix(_PREFIX).split(",")]
