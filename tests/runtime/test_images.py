import io
import pickle
import struct
import subprocess
import sys
import zlib

import av
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageOps
from pycocotools import mask as coco

from otx.api.errors import InputError
from otx.api.utils.image_files import UnreadableImage, as_rgb, image_size, read_image, read_mask, verify_image
from otx.runtime.geometry import masks
from otx.runtime.inputs import InputReader, image_item
from otx.runtime.media.images import FileSource, resize_image
from otx.runtime.media.intensity import measure_window, to_uint8

PHOTO = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
bitmaps = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12))


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp", "gif", "ppm", "jp2", "avif"])
def test_every_documented_format_is_read(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.new("RGB", (40, 24), (200, 100, 0)).save(path)
    assert verify_image(path).upright_size == (24, 40)
    assert np.abs(read_image(path) - np.array([200, 100, 0])).max() < 5


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    path = tmp_path / f"фото 1.{suffix}"
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PHOTO).save(path, exif=exif)
    with path.open("rb") as file:
        expected = np.array(ImageOps.exif_transpose(Image.open(file)))
    assert np.array_equal(read_image(path), expected)
    assert image_size(path) == expected.shape[:2]
    with path.open("rb") as file:
        assert np.array_equal(as_rgb(Image.open(file)), expected)
    if suffix != "tif":
        assert read_image(path, upright=False).shape == PHOTO.shape


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("P", "png"), ("RGBA", "png"), ("LA", "png"), ("1", "bmp"),
                                              ("CMYK", "jpg"), ("CMYK", "tif"), ("P", "gif")])  # fmt: skip
def test_other_colour_modes_equal_their_rgb_rendering(tmp_path, mode, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(PHOTO).convert(mode).save(path)
    with Image.open(path) as image:
        assert np.array_equal(read_image(path), np.array(image.convert("RGB")))


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(("dtype", "suffix"), [(np.uint16, "png"), (np.uint16, "tif"), (np.float32, "tif")])
def test_deep_images_keep_every_bit(tmp_path, dtype, suffix, channels):
    stored = np.random.default_rng(0).integers(1000, 1200, (24, 40, channels)).astype(dtype)
    path = tmp_path / f"глубина.{suffix}"
    lossless = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if suffix == "tif" else []  # OpenCV 4.10 rounds floats otherwise
    cv2.imencode(f".{suffix}", stored, lossless)[1].tofile(path)
    pixels = read_image(path)
    assert pixels.dtype == dtype
    assert np.array_equal(pixels, np.broadcast_to(stored[..., 2::-1], (24, 40, 3)))
    assert image_size(path) == verify_image(path).upright_size == (24, 40)
    intensity, _ = measure_window([image_item(path)], headroom=0)
    assert intensity == pytest.approx([1000, 1199], abs=1)
    assert len(np.unique(to_uint8(pixels, intensity))) > 190


def test_intensity_ignores_hot_pixels_and_8_bit_data():
    deep = np.random.default_rng(0).integers(100, 300, (200, 200)).astype(np.uint16)
    deep[0, 0] = 65535
    assert measure_window([image_item(deep)], 0)[0][1] < 300
    assert measure_window([image_item(PHOTO)], 0) == measure_window([], 0) == (None, None)


def test_to_uint8_handles_flat_and_non_finite_pixels():
    assert to_uint8(PHOTO, [5, 6]) is PHOTO
    assert to_uint8(np.array([np.nan, -np.inf, 1, 3, np.inf], np.float32), [1, 3]).tolist() == [0, 0, 0, 255, 255]
    assert measure_window([image_item(np.full((2, 2), 7, np.uint16))], 0.25) == ([6, 8], "uint16")


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.7])
def test_truncated_files_are_unreadable(tmp_path, suffix, kept):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(PHOTO).save(path)
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * kept)])
    for read in (read_image, verify_image):
        with pytest.raises(UnreadableImage, match=r"cut\.") as caught:
            read(path)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def png_header(path, side):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBxxxx", side, side, 8)) + chunk(b"IDAT"))
    return path


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_pixel_limit_is_applied_from_the_header(tmp_path):
    pillow_limit = Image.MAX_IMAGE_PIXELS
    assert image_size(png_header(tmp_path / "large.png", 12_000)) == (12_000, 12_000)
    for side in (13_000, 100_000):
        with pytest.raises(UnreadableImage, match="150 megapixels"):
            read_image(png_header(tmp_path / "bomb.png", side))
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


def test_a_program_of_otx_does_not_show_pillows_warning_of_size(tmp_path):
    code = "import sys, PIL.Image, otx.runtime.machine as own; own.tune_process(); PIL.Image.open(sys.argv[1])"
    line = [sys.executable, "-c", code, png_header(tmp_path / "large.png", 12_000)]
    assert subprocess.run(line, capture_output=True, check=True).stderr == b""


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"keep_rgb": True}])
def test_a_jpeg_has_exactly_pillows_pixels(tmp_path, options):
    Image.fromarray(PHOTO[:23, :37]).save(tmp_path / "a.jpg", **options)
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes() + b"a motion photo's video")
    with Image.open(tmp_path / "a.jpg") as image:
        assert np.array_equal(read_image(tmp_path / "a.jpg"), np.array(image))


def drawing(ink, canvas):
    """A ring with soft edges."""
    alpha = cv2.circle(np.zeros((24, 40), np.uint8), (20, 12), 8, 255, 2, cv2.LINE_AA)
    return np.dstack([np.where(alpha[..., None], ink, canvas).astype(np.uint8), alpha])


@pytest.mark.parametrize(
    ("ink", "canvas", "paper"), [((0, 0, 0), 0, "white"), ((30, 30, 40), 0, "white"), ((255, 255, 255), 255, "black")]
)
def test_a_drawing_in_the_alpha_channel_is_seen_as_on_paper(tmp_path, ink, canvas, paper):
    image = Image.fromarray(rgba := drawing(ink, canvas))
    expected = np.array(Image.alpha_composite(Image.new("RGBA", image.size, paper), image))[..., :3].astype(int)
    for name in ("a.png", "a.tif", "a.webp"):
        image.save(tmp_path / name, lossless=True, exact=True)
    cv2.imwrite(str(tmp_path / "deep.png"), rgba[..., [2, 1, 0, 3]].astype(np.uint16) * 257)
    for given_as in (*tmp_path.iterdir(), (tmp_path / "a.png").read_bytes(), image, rgba, rgba / np.float32(255)):
        assert np.abs(to_uint8(image_item(given_as).source.read()) - expected).max() <= 1
    for coarser in (image.convert("LA"), np.array(image.convert("LA")), image.quantize()):
        assert np.abs(as_rgb(coarser) - expected).mean() < 2


def test_black_strokes_beside_coloured_ones_are_kept():
    both = np.hstack([drawing((0, 0, 0), 0), drawing((255, 0, 0), 0), drawing((0, 0, 255), 0)])
    assert as_rgb(both)[[0, 12, 12], [0, 12, 52]].tolist() == [[255, 255, 255], [0, 0, 0], [255, 0, 0]]


@quick
@given(st.integers(0, 1000), st.sampled_from([20, 256]), st.sampled_from([None, 0, 255]))
def test_a_photo_keeps_its_colours_whatever_its_alpha(seed, brightest, canvas):
    random = np.random.default_rng(seed)
    photo, alpha = random.integers(0, brightest, (24, 40, 3), np.uint8), random.choice(np.uint8([0, 99, 255]), (24, 40))
    if canvas is not None:  # cut out
        photo[alpha == 0] = canvas
    assert np.array_equal(as_rgb(np.dstack([photo, alpha])), photo)


def test_a_mask_that_is_painted_on_a_transparent_layer_is_its_alpha(tmp_path):
    Image.fromarray(layer := drawing((0, 0, 0), 0)).save(tmp_path / "a.png")
    assert np.array_equal(read_mask(tmp_path / "a.png")[0], layer[..., 3])


@pytest.mark.parametrize("brand", [b"heic", b"mif1"])
def test_heic_is_read_by_its_extra_and_stops_the_work_without_it(tmp_path, monkeypatch, brand):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.new("RGB", (64, 48), (200, 100, 0))).save(content := io.BytesIO())
    (path := tmp_path / "from a phone.jpg").write_bytes(content.getvalue()[:8] + brand + content.getvalue()[12:])
    assert verify_image(path).upright_size == (48, 64)
    assert np.abs(read_image(path) - np.array([200, 100, 0])).max() < 5
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r'phone\.jpg.*pip install "pillow-heif') as raised:
        list(InputReader().items(tmp_path))
    assert not isinstance(raised.value, UnreadableImage)
    with pytest.raises(UnreadableImage, match="formats"):
        read_image(b"\0\0\0\x18ftypisom" + bytes(20))


def test_large_images_are_converted_in_strips(tmp_path):
    grey = np.tile(np.arange(2100, dtype=np.uint16).astype(np.uint8)[:, None], (1, 2100))
    Image.fromarray(grey).save(tmp_path / "a.bmp")
    assert np.array_equal(read_image(tmp_path / "a.bmp")[..., 1], grey)


def test_arrays_and_pil_images_equal_the_file(tmp_path):
    Image.fromarray(PHOTO).save(tmp_path / "a.png")
    for given_as in (tmp_path / "a.png", PHOTO, PHOTO.astype(np.int64), Image.fromarray(PHOTO).convert("RGBA")):
        item = image_item(given_as)
        assert (item.height, item.width, item.source.read().dtype) == (24, 40, np.uint8)
        assert np.array_equal(item.source.read(), PHOTO)
    assert len({FileSource(tmp_path), FileSource(tmp_path)}) == 1
    assert resize_image(PHOTO, (7, 300)).shape == (7, 300, 3)


@pytest.mark.parametrize("bad", [PHOTO.transpose(2, 0, 1), PHOTO[None], PHOTO[:0], np.array([["a"]]), [1], None])
def test_unusable_arrays_say_what_is_expected(bad):
    with pytest.raises(InputError, match="H x W"):
        image_item(bad)


def test_a_folder_gives_sorted_items_and_survives_bad_files(tmp_path):
    for name in ("b.PNG", "a/é.png", ".ipynb_checkpoints/c.png", "__MACOSX/d.png", "._b.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(PHOTO).save(tmp_path / name, "png")
    (tmp_path / "a/broken.jpg").write_text("not an image")
    (tmp_path / "a/circle").symlink_to(tmp_path)
    items = list(InputReader().items(tmp_path))
    assert [(item.name, item.width) for item in items] == [("a/broken.jpg", 0), ("a/é.png", 40), ("b.PNG", 40)]
    with pytest.raises(UnreadableImage):
        items[0].source.read()
    assert [item.name for item in InputReader().items(tmp_path / "a/é.png")] == ["é.png"]


def test_missing_and_empty_inputs_are_errors(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        InputReader().items(tmp_path / "absent")
    with pytest.raises(InputError, match="no images"):
        InputReader().items(tmp_path)
    (tmp_path / "a.mp4").write_text("not a video")
    with pytest.raises(InputError, match=r"a\.mp4"):
        list(InputReader().items(tmp_path / "a.mp4"))


def test_a_video_gives_its_frames_in_rgb(tmp_path):
    with av.open(tmp_path / "clip é.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=5, width=48, height=32)
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48, 3), (250, 0, 0), np.uint8))))
        container.mux(stream.encode())
    items = list(InputReader().items(tmp_path / "clip é.mp4"))
    assert [(item.frame, item.height, item.width) for item in items] == [(0, 32, 48), (1, 32, 48), (2, 32, 48)]
    assert items[0].source.read()[5, 5].argmax() == 0


@quick
@given(bitmaps, st.tuples(*[st.integers(-4, 14)] * 2), st.tuples(*[st.integers(0, 16)] * 2))
def test_a_decoded_window_equals_the_crop(bitmap, corner, size):
    mask = masks.encode(bitmap)
    assert np.array_equal(masks.decode(mask), bitmap)
    assert masks.area(mask) == bitmap.sum()
    (x, y), (width, height) = corner, size
    expected = np.pad(bitmap, (4, 40))[y + 4 : y + 4 + height, x + 4 : x + 4 + width]
    assert np.array_equal(masks.decode_window(mask, x, y, x + width, y + height), expected)


@quick
@given(bitmaps, st.integers(-14, 14), st.integers(-14, 14))
def test_an_encoded_window_equals_the_pasted_mask(bitmap, left, top):
    canvas = np.zeros((60, 60), bool)
    canvas[top + 20 : top + 20 + bitmap.shape[0], left + 20 : left + 20 + bitmap.shape[1]] = bitmap
    assert masks.encode_window(bitmap, left, top, 8, 10) == masks.encode(canvas[20:28, 20:30])


def test_polygons_boxes_and_outlines_agree():
    parts = [[100, 200, 400, 200, 400, 900, 100, 900], [(500, 10), (510, 10), (510, 20), (500, 20)]]
    mask = masks.from_polygons(parts, 1000, 2000)
    assert masks.box(mask).tolist() == [100, 10, 510, 900]
    assert masks.decode(mask).sum() == coco.area(mask) == 300 * 700 + 100
    assert [outline.min(axis=0).tolist() for outline in masks.outlines(mask)] == [[100, 200], [500, 10]]
    assert masks.outlines(masks.from_polygons([[1, 1, 2, 2]], 5, 5)) == []
