"""Image files to RGB arrays. Everything in the product decodes through here."""

import errno
import io
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import IO, Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from otx.api.errors import InputError, MissingLibrary, require

Array = NDArray[Any]
PathLike = str | os.PathLike[str]

MAX_PIXELS = 150_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_ORIENTATION_TAG = 0x0112
_STRIP_PIXELS = 1 << 18  # few enough to stay in the processor's cache
_HUGE_PIXELS = 1 << 25
_TOO_LARGE = f"the limit is {MAX_PIXELS // 10**6} megapixels, so cut it into parts or scale it down"
_MOST_INKS = 8  # the colours that make up nine tenths of a drawing

_one_huge = threading.Lock()  # huge images take hundreds of megabytes each, so threads verify one at a time


class UnreadableImage(InputError):
    """A file that cannot be decoded as an image."""

    def __init__(self, path: PathLike, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"Cannot read the image {self.path}: {self.cause}.{self._advice_if_absent()}"

    def _advice_if_absent(self) -> str:
        if self.cause.casefold() != os.strerror(errno.ENOENT).casefold():
            return ""
        return (
            " If it was moved or its disk was unmounted, put it back and try again."
            " If this stopped `otx train`, --resume-from goes on with that run."
        )


class Header(NamedTuple):
    """What a file says about its pixels, as they are stored."""

    height: int
    width: int
    orientation: int = 1  # EXIF: 2 to 8 flip or rotate, 5 to 8 swap the sides
    unused_bands: int = 0  # beyond colour and alpha
    pages: int = 1  # of a TIFF, without its thumbnails
    used_pages: int = 1  # grey pages are bands, and the first three of them the channels

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation >= 5 else (self.height, self.width)


def read_image(path: PathLike | bytes, upright: bool = True, reduction: int = 1) -> Array:
    """H x W x 3 RGB: uint8, or uint16 or float32 for a deep image. `upright` applies the EXIF orientation.

    `reduction` (2, 4 or 8) gives the image as `averaged` does. A JPEG's decoder does that itself, and far faster.
    """
    with _open(path) as (file, image, header):
        if image is None or _is_deep_colour(image):
            pixels = _decode_deep(file)
        elif header.used_pages > 1:
            pixels = averaged(_stack_pages(image, header.used_pages), reduction)
        elif image.format in ("JPEG", "MPO"):
            pixels = _decode_jpeg(file, image, reduction)
        else:
            pixels = averaged(_decode_rgb(image), reduction)
    return turn_upright(pixels, header.orientation) if upright else pixels


def averaged(pixels: Array, side: int) -> Array:
    """The mean of each whole block of `side` x `side` pixels. A deep image, or one too small, stays as it is."""
    rows, columns = (length - length % side for length in pixels.shape[:2])
    if side == 1 or pixels.dtype != np.uint8 or not rows * columns:
        return pixels
    return cv2.resize(pixels[:rows, :columns], (columns // side, rows // side), interpolation=cv2.INTER_AREA)


def read_mask(path: PathLike) -> tuple[Array, Array | None]:
    """The stored values of a mask, H x W or H x W x 3, and the N x 3 palette if it has one."""
    with _open(path) as (file, image, _):
        if image is None:
            return _decode_deep(file), None
        if image.mode == "P":
            return np.array(image), np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
        if image.mode in _DEEP_MODES:
            return np.array(image), None
        values = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
        if "A" in image.getbands() and values.getcolors(1) and not image.getchannel("A").getcolors(1):
            values = image.getchannel("A")  # painted in one colour on a transparent layer
        return np.array(values), None


def image_size(path: PathLike | bytes) -> tuple[int, int]:
    """The upright height and width, from the header alone."""
    return read_header(path).upright_size


def read_header(path: PathLike | bytes) -> Header:
    with _open(path) as (*_, header):
        return header


def has_8_bits(path: PathLike) -> bool:
    with _open(path) as (_, image, _):
        return image is not None and image.mode not in _DEEP_MODES and not _is_deep_colour(image)


def verify_image(path: PathLike) -> Header:
    """Decode the whole file as cheaply as its format allows, to prove that `read_image` will work."""
    with (
        _open(path) as (file, image, header),
        _one_huge if header.height * header.width > _HUGE_PIXELS else nullcontext(),
    ):
        if image is None:
            _decode_deep(file)
        elif header.used_pages > 1:
            _stack_pages(image, header.used_pages)
        else:
            image.draft("L", (1, 1))
            image.load()
            image.close()
        return header


def as_rgb(image: Array | Image.Image) -> Array:
    """An array or PIL image as `read_image` would give its file."""
    if isinstance(image, Image.Image):
        try:
            orientation = _read_orientation(image)
            return turn_upright(_decode_rgb(image), orientation)
        except (OSError, ValueError) as error:
            raise UnreadableImage(getattr(image, "filename", "") or "object", str(error)) from error
    expected = "Expected a PIL image, or a numeric array of shape H x W, or H x W x C with 1 to 4 channels in RGB order"
    if not isinstance(image, np.ndarray):
        raise InputError(f"{expected}, but got {type(image).__name__}.")
    pixels = image[..., None] if image.ndim == 2 else image
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size or pixels.dtype.kind not in "buif":
        raise InputError(f"{expected}, but got {image.dtype} of shape {image.shape}.")
    pixels = _to_supported_type(pixels)
    pixels = _drop_alpha(pixels) if pixels.shape[2] in (2, 4) else pixels
    return np.ascontiguousarray(pixels) if pixels.shape[2] == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def for_display(pixels: Array) -> Array:
    """Deep pixels stretched over their own range, from 0 to 255. A model needs `otx.runtime.media.intensity`."""
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = np.nan_to_num((pixels.astype(np.float32) - low) * (255 / (high - low) if high > low else 0.0))
    return np.rint(scaled.clip(0, 255)).astype(np.uint8)


def turn_upright(pixels: Array, orientation: int) -> Array:
    if orientation >= 5:  # numpy takes five times as long over a photo
        pixels = cv2.transpose(pixels)
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return np.ascontiguousarray(pixels) if flip is None else cv2.flip(pixels, flip)


@contextmanager
def _open(path: PathLike | bytes) -> Iterator[tuple[IO[bytes], Image.Image | None, Header]]:
    """The undecoded image, or None for a TIFF that only OpenCV can decode. Any failure inside is UnreadableImage."""
    name = "that was given as bytes" if isinstance(path, bytes) else path
    try:
        # Making a Path costs as much as reading a header.
        with io.BytesIO(path) if isinstance(path, bytes) else open(path, "rb") as file:  # noqa: PTH123
            image, header = _identify(file, name)
            if header.height * header.width > MAX_PIXELS:
                raise ValueError(f"it is {header.width} x {header.height} and {_TOO_LARGE}")
            yield file, image, header
    except (MemoryError, MissingLibrary):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(name, f"it is too large: {_TOO_LARGE}") from error
    except Exception as error:  # decoders raise nearly every type of exception on damaged files
        raise UnreadableImage(name, getattr(error, "strerror", None) or str(error) or "it is damaged") from error


def _identify(file: IO[bytes], name: PathLike) -> tuple[Image.Image | None, Header]:
    prefix = file.read(16)
    if not prefix:
        raise ValueError("the file is empty")
    if prefix[:4] in TiffImagePlugin.PREFIXES:
        return _identify_tiff(file, prefix)
    with suppress(UnidentifiedImageError):
        image: Image.Image = Image.open(file, formats=_FORMATS)
        return image, Header(image.height, image.width, _read_orientation(image))
    if prefix[4:8] != b"ftyp" or prefix[8:12] not in _HEIC_BRANDS:
        raise ValueError(f"it is damaged, or not in one of the formats {', '.join(_FORMATS)}, HEIC")
    require("pillow_heif", f"The HEIC image {name}")
    from pillow_heif import HeifImageFile  # used directly, since registering it would change Pillow for the host

    file.seek(0)
    image = HeifImageFile(file)
    return image, Header(image.height, image.width)  # its decoder turns it upright


def _identify_tiff(file: IO[bytes], prefix: bytes) -> tuple[Image.Image | None, Header]:
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix if prefix[2] == 43 else prefix[:8])
    file.seek(tags.next)
    tags.load(file)
    if TiffImagePlugin.IMAGEWIDTH not in tags or TiffImagePlugin.IMAGELENGTH not in tags:
        raise ValueError("its TIFF header is damaged")
    stored = Header(tags[TiffImagePlugin.IMAGELENGTH], tags[TiffImagePlugin.IMAGEWIDTH], tags.get(_ORIENTATION_TAG, 1))
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    alpha = sum(kind in (1, 2) for kind in tags.get(TiffImagePlugin.EXTRASAMPLES, ()))
    is_cmyk = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 5
    # Both decoders turn a TIFF upright themselves.
    header = Header(*stored.upright_size, unused_bands=max(0, bands - alpha - (4 if is_cmyk else 3)))
    file.seek(0)
    try:
        image = TiffImagePlugin.TiffImageFile(file)
    except SyntaxError:
        if bands > 4:
            raise ValueError(f"it has {bands} bands; save the three that matter as an RGB file") from None
        return None, header
    pages = _count_pages(image)
    return image, header._replace(pages=pages, used_pages=min(pages, 3) if bands == 1 and image.mode != "P" else 1)


def _count_pages(image: TiffImagePlugin.TiffImageFile) -> int:
    """The pages from the first on that are like it. Others are thumbnails or the levels of a pyramid."""
    first, count = (image.size, image.mode), 1
    if image.is_animated:
        with suppress(EOFError, SyntaxError):
            image.seek(count)
            while (image.size, image.mode) == first:
                count += 1
                image.seek(count)
        image.seek(0)
    return count


def _stack_pages(image: Image.Image, count: int) -> Array:
    """Pages as channels. With two, the third channel repeats the second."""
    bands = []
    for page in range(count):
        image.seek(page)
        bands.append(_decode_rgb(image)[..., 0])
    return np.stack([*bands, bands[-1]][:3], axis=2)


def _read_orientation(image: Image.Image) -> int:
    if image.format == "TIFF" or "exif" not in image.info:
        return 1
    try:
        value = image.getexif().get(_ORIENTATION_TAG, 1)
    except (SyntaxError, ValueError, OSError, struct.error):  # viewers ignore damaged EXIF too
        return 1
    return int(value) if value in range(1, 9) else 1


def _is_deep_colour(image: Any) -> bool:
    """Whether the file has 16 bits in each of several channels, which Pillow would cut to 8."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (8,))) > 8
    arguments = image.tile[0][3] if image.tile else None
    if image.format == "PPM":
        return isinstance(arguments, tuple) and arguments[-1] > 255
    return image.format == "PNG" and ";16" in str(arguments)


def _decode_deep(file: IO[bytes]) -> Array:
    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("it is damaged, or its pixel layout is not supported")
    return as_rgb(pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.ndim == 3 and pixels.shape[2] >= 3 else pixels)


def _decode_jpeg(file: IO[bytes], image: Image.Image, reduction: int) -> Array:
    width, height = (length // reduction for length in image.size)
    if reduction > 1 and min(width, height) > 1:
        image.draft(None, (width, height))
        return _decode_rgb(image)[:height, :width]
    if image.mode != "RGB":
        return _decode_rgb(image)
    # Straight into numpy's memory. Loading into Pillow's own and copying it out takes twice as long.
    padded = np.empty((image.height, image.width, 4), np.uint8)
    canvas = Image.frombuffer("RGBX", image.size, padded, "raw", "RGBX", 0, 1)
    canvas.readonly = False
    file.seek(0)
    try:
        canvas.frombytes(file.read(), "jpeg", "RGB", "")
    except ValueError:
        raise ValueError("it is damaged or truncated") from None
    return cv2.cvtColor(padded, cv2.COLOR_RGBA2RGB)


def _decode_rgb(image: Image.Image) -> Array:
    image.load()
    if image.mode in _DEEP_MODES:
        return as_rgb(np.array(image))
    # In strips, since each copy of a whole photo costs thousands of page faults.
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB"
    pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        pixels[top : top + rows] = np.atleast_3d(np.asarray(strip if strip.mode == mode else strip.convert(mode)))
    return as_rgb(pixels)


def _drop_alpha(pixels: Array) -> Array:
    """The colours alone. A drawing whose ink is like the colour of its transparent canvas is put on paper first."""
    colours = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB) if pixels.shape[2] == 4 else pixels[..., :1]
    alpha = pixels[..., -1]
    clear, solid = float(alpha.min()), float(alpha.max())
    if not clear < solid:
        return colours
    white = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1 if solid <= 1 else 255
    drawn = np.flatnonzero(alpha > (clear + solid) / 2)
    listed = colours.reshape(alpha.size, -1)
    inks, counts = np.unique(listed[drawn[:: 1 + len(drawn) // 4096]].astype(float), axis=0, return_counts=True)
    canvas, shares = listed[alpha.argmin()], counts / counts.sum()
    is_lost = np.abs(inks - canvas).max(axis=1) < white / 4
    if np.sort(shares)[-_MOST_INKS:].sum() < 0.9 or shares[is_lost].sum() < 0.1:
        return colours
    paper, opacity = white * (canvas.mean() < white / 2), alpha[..., None] / np.float32(white)
    blended = colours * opacity + np.float32(paper) * (1 - opacity)
    return blended if pixels.dtype.kind == "f" else np.rint(blended).astype(pixels.dtype)


def _to_supported_type(pixels: Array) -> Array:
    kind, size = pixels.dtype.kind, pixels.dtype.itemsize
    if kind == "b":
        return np.where(pixels, np.uint8(255), np.uint8(0))
    if kind == "u" and size <= 2:
        return pixels.astype(f"u{size}", copy=False)
    if kind == "i" and size == 8 and pixels.min() >= 0 and pixels.max() <= 255:  # numpy's default for a list of bytes
        return pixels.astype(np.uint8)
    return pixels.astype(np.float32, copy=False)
