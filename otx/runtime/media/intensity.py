"""From 16-bit and float pixels to the 8 bits that a network sees, in the same way in training and in prediction."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from otx.api.utils.image_files import has_8_bits
from otx.runtime.items import Array, Item
from otx.runtime.machine import map_ahead, usable_cpus
from otx.runtime.media.images import file_of

logger = logging.getLogger(__name__)

_SAMPLED_IMAGES = 32
_SAMPLED_PIXELS = 1 << 16
_PERCENTILES = (0.01, 99.99)  # past hot pixels, but short of small bright objects
_KNEE = 32  # grey levels at each end, which hold what lies far outside the training range
_KNEE_REACH = 1000  # in windows
_FULL_16_BITS, _FULL_12_BITS = 65535, 4095
_REMEDY = "Convert it, or state the values that mean black and white with `params --model.intensity_range LOW,HIGH`."


def parse_intensity_range(text: str) -> list[float] | None:
    """From text such as `2900,3400`. The empty text states none."""
    if not text.strip():
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise ValueError(f"'{text}' is not LOW,HIGH, such as 0,4095") from None
    if not (math.isfinite(high - low) and low < high):
        raise ValueError(f"the first number of '{text}' must be below the second")
    return [low, high]


def check_intensity_range(text: str) -> str:
    parse_intensity_range(text)
    return text.strip()


def measure_window(items: Sequence[Item], headroom: float) -> tuple[list[float] | None, str | None]:
    """The values that become 0 and 255, and the type of the pixels; neither for data that is mostly 8-bit.

    The window is the range of all the images, widened at each end by `headroom` times that range.
    """
    sample = np.linspace(0, len(items) - 1, min(len(items), _SAMPLED_IMAGES), dtype=int)
    types = [_read_pixel_type(items[position]) for position in sample]
    if 2 * types.count("uint8") >= len(types):
        return None, None
    pixel_type = max(("uint16", "float32"), key=types.count)
    ranges = np.array([own for own in map_ahead(_measure_range, items, usable_cpus()) if own] or [(0.0, 1.0)])
    low, high = float(ranges[:, 0].min()), float(ranges[:, 1].max())
    margin = (high - low) * headroom if high > low else 1.0
    window = [low - margin, high + margin]
    logger.info("The %s images range from %g to %g. The model's window is %g to %g.", pixel_type, low, high, *window)
    return window, pixel_type


def to_uint8(pixels: Array, window: Sequence[float] | None = None, pixel_type: str | None = None) -> Array:
    """Map pixels as a model with this window does. Raises ValueError where their scale is ambiguous.

    A model without a window learned 8-bit images. One without a `pixel_type` was given its window, and clips at it.
    """
    if window is None:
        return _convert_by_type(pixels)
    low, high = map(float, window)
    if pixels.dtype == np.uint8:
        if pixel_type is None:
            return pixels
        pixels = _widen_bytes(pixels, low, high, pixel_type)
    elif pixel_type == "uint16" and pixels.dtype.kind == "f" and _is_fractional(pixels):
        pixels = pixels * np.float32(_FULL_16_BITS)
    elif pixel_type == "float32" and pixels.dtype == np.uint16 and _is_unit_window(low, high):
        pixels = pixels / np.float32(_FULL_16_BITS)

    def mapped(values: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            levels = np.nan_to_num((values - low) * (255 / (high - low)), copy=False)
        return _round_to_bytes(_compress_ends(levels) if pixel_type else levels)

    return mapped(np.arange(1 << 16, dtype=np.float32))[pixels] if pixels.dtype == np.uint16 else mapped(pixels)


def spans_its_type(window: Sequence[float], pixel_type: str | None) -> bool:
    """Whether such images use most of their type's range, and so convert to 8 bits and back by type."""
    low, high = window
    return high - low > _FULL_16_BITS / 2 if pixel_type == "uint16" else _is_unit_window(low, high)


def _read_pixel_type(item: Item) -> str:
    file = file_of(item.source)
    return "uint8" if file and has_8_bits(file.path) else item.source.read().dtype.name


def _measure_range(item: Item) -> tuple[float, float] | None:
    pixels = item.source.read()
    step = math.ceil(math.sqrt(pixels.size / 3 / _SAMPLED_PIXELS))
    sample = pixels[..., ::step, ::step, :]
    sample = sample[np.isfinite(sample)]
    if pixels.dtype == np.uint8 or not sample.size:
        return None
    low, high = np.percentile(sample, _PERCENTILES)
    return float(low), float(high)


def _compress_ends(levels: Array) -> Array:
    """The ends are compressed by a logarithm and not clipped, so that a hotter pixel stays a brighter one."""
    straight = levels.clip(_KNEE, 255 - _KNEE)
    beyond = (levels - straight).clip(-255 * _KNEE_REACH, 255 * _KNEE_REACH)
    softness = _KNEE / 8
    farthest = math.log1p(255 * _KNEE_REACH / softness)
    return straight + np.sign(beyond) * _KNEE * np.log1p(np.abs(beyond) / softness) / farthest


def _convert_by_type(pixels: Array) -> Array:
    """For a model of 8-bit images: 16 bits span 0 to 65535, and floats 0 to 1, unless they hold whole bytes."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == np.uint16:
        if pixels.max() > _FULL_12_BITS or not (pixels % 257).any():
            return _round_to_bytes(pixels / np.float32(257))
    elif _is_fractional(pixels):
        return _round_to_bytes(pixels * np.float32(255))
    elif pixels.min() >= 0 and pixels.max() <= 255 and (pixels == pixels.round()).all():
        return pixels.astype(np.uint8)
    raise ValueError(
        f"its {pixels.dtype} values run from {np.nanmin(pixels):g} to {np.nanmax(pixels):g}, which does not show what "
        f"white is, and the model is for 8-bit images. {_REMEDY}"
    )


def _widen_bytes(pixels: Array, low: float, high: float, pixel_type: str) -> Array:
    """Bytes in the model's own type."""
    if spans_its_type([low, high], pixel_type):
        return pixels * np.uint16(257) if pixel_type == "uint16" else pixels / np.float32(255)
    raise ValueError(
        f"it has 8 bits, but the model is for {pixel_type} images with values from {low:g} to {high:g}. "
        "Give it the original image."
    )


def _is_unit_window(low: float, high: float) -> bool:
    return 0.25 < (low + high) / 2 < 0.75 and 0.5 < high - low < 4


def _is_fractional(pixels: Array) -> bool:
    return bool(pixels.min() >= 0 and pixels.max() <= 1)


def _round_to_bytes(levels: Array) -> Array:
    return np.rint(levels.clip(0, 255)).astype(np.uint8)
