"""Kinds of defect that the shared sets lack, made from their good images by pasting, removing and tinting."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import DATA
from otx.api.utils.image_files import read_image
from otx.runtime.items import Array
from otx.runtime.media.images import write_picture

Random = np.random.Generator
Case = Callable[[str, bool, Random], tuple[Array, Array]]  # from a subset and a verdict, to an image and its mask

_PLACES = np.array([(x, y) for y in (80, 176) for x in (52, 128, 204)])


@cache
def good_files(name: str, subset: str) -> list[Path]:
    return sorted((DATA / name / subset / "good").iterdir())


def pick_good(name: str, subset: str, random: Random, side: int = 256) -> Array:
    files = good_files(name, subset)
    return cv2.resize(read_image(files[random.integers(len(files))]), (side, side)).astype(np.float32)


def draw_blob(random: Random, defective: bool) -> Array:
    """From 0 to 1, with a soft edge, which a network sees less than a hard one."""
    mask = np.zeros((256, 256), np.float32)
    if defective:
        centre, axes = random.integers(50, 206, 2).tolist(), random.integers(22, 45, 2).tolist()
        cv2.ellipse(mask, centre, axes, random.uniform(0, 180), 0, 360, (1,), -1)
    return cv2.GaussianBlur(mask, (0, 0), 6)


def expose(pixels: Array, subset: str, random: Random, most: int = 255) -> Array:
    """Training has one exposure, and the other subsets have others."""
    gain = 1 if subset == "train" else random.uniform(0.75, 1.2)
    return (pixels * gain).round().clip(0, most).astype(np.min_scalar_type(most))


def tint(name: str, subset: str, defective: bool, random: Random) -> tuple[Array, Array]:
    blob, gains = draw_blob(random, defective), np.ones(3)
    gains[random.integers(3)] = random.choice([0.7, 1.3])
    return expose(pick_good(name, subset, random) * gains ** blob[..., None], subset, random), blob > 0.5


def tinted_screw(subset: str, defective: bool, random: Random) -> tuple[Array, Array]:
    return tint("ball_screw", subset, defective, random)


def tinted_marble(subset: str, defective: bool, random: Random) -> tuple[Array, Array]:
    return tint("marble", subset, defective, random)


def overheated(subset: str, defective: bool, random: Random) -> tuple[Array, Array]:
    """In 16 bits: a part at 3,000 before a ground at 1,000. All of it has 30,000, or a spot half as much again."""
    texture, part = pick_good("marble", subset, random).mean(axis=2), np.zeros((256, 256), np.float32)
    x, y = random.integers(20, 44, 2)
    part[y : y + 192, x : x + 192] = 1
    hot, factor = (part * defective, 10) if random.random() < 0.5 else (draw_blob(random, defective) * part, 1.5)
    heat = (1000 + 2000 * part * texture / texture.mean()) * factor**hot + random.normal(0, 30, part.shape)
    return expose(heat, subset, random, 65535), hot > 0.5


def assemble(
    places: Array, subset: str, defective: bool, random: Random, faults: int, looks: Random
) -> tuple[Array, Array]:
    """Six parts of three shapes on marble. One is missing, surplus or out of place, or two are swapped."""
    spare, parts = places[6], {number: (number % 3, place) for number, place in enumerate(places[:6])}
    fault, one = random.integers(faults) if defective else None, int(random.integers(5))
    wanted = dict(parts)
    if fault == 0:
        del parts[one]
    elif fault == 1:
        parts[6] = (one % 3, spare)
    elif fault == 2:
        parts[one] = (one % 3, spare)
    elif fault == 3:
        parts[one], parts[one + 1] = (one % 3, places[one + 1]), ((one + 1) % 3, places[one])
    source = subset if looks is random else "train"
    pixels, mask = pick_good("marble", source, looks), np.zeros((256, 256), np.uint8)
    for shape, place in parts.values():
        outline, corners = np.zeros((256, 256), np.uint8), (3, 4, 12)[shape]
        angles = np.arange(corners) * 2 * np.pi / corners + random.normal(0, 0.15)
        cv2.fillPoly(outline, [(place + 22 * np.stack([np.cos(angles), np.sin(angles)], 1)).astype(np.int32)], (1,))
        pixels[outline > 0] = pick_good("ball_screw", source, looks)[outline > 0]
    for number in range(7):
        for each in (parts, wanted) if parts.get(number) is not wanted.get(number) else ():
            if number in each:
                cv2.circle(mask, each[number][1].astype(int).tolist(), 22, (1,), -1)
    return expose(pixels, subset, random), mask > 0


def assembly(subset: str, defective: bool, random: Random) -> tuple[Array, Array]:
    """The parts have their places, give or take a few pixels."""
    places = (
        np.vstack([_PLACES, [random.choice([90, 166]), 128]]) + random.normal(0, 2, (7, 2)) + random.normal(0, 4, 2)
    )
    return assemble(places, subset, defective, random, faults=4, looks=random)


def fixed_assembly(subset: str, defective: bool, random: Random) -> tuple[Array, Array]:
    """Good images differ so little that rounding to INT8 moves them further."""
    places = np.vstack([_PLACES, [90, 128]]) + random.normal(0, 1, (7, 2))
    pixels, mask = assemble(places, subset, defective, random, faults=4, looks=np.random.default_rng(0))
    return (pixels + random.normal(0, 1, pixels.shape)).clip(0, 255).astype(np.uint8), mask


def loose_parts(subset: str, defective: bool, random: Random) -> tuple[Array, Array]:
    """The parts lie anywhere, so only their number can be wrong."""
    cells = random.permutation(16)[:7]
    places = 38 + 60 * np.stack([cells % 4, cells // 4], 1) + random.uniform(-7, 7, (7, 2))
    return assemble(places, subset, defective, random, faults=2, looks=random)


def scratched_slab(subset: str, defective: bool, random: Random) -> tuple[Array, Array]:
    """A frame of 5 megapixels, with a scratch that is 10 pixels long and 3 wide."""
    pixels = cv2.resize(pick_good("marble", subset, random), (2448, 2048), interpolation=cv2.INTER_CUBIC)
    mask, start, angle = np.zeros((2048, 2448), np.uint8), random.integers(40, 2000, 2), random.uniform(0, np.pi)
    if defective:
        end = start + 8 * np.array([np.cos(angle), np.sin(angle)])
        cv2.line(mask, start.tolist(), end.round().astype(int).tolist(), (1,), 2)
    pixels[mask > 0] *= 0.4
    return expose(pixels, subset, random), mask > 0


def grey_tile(subset: str, defective: bool, random: Random) -> tuple[Array, Array]:
    """A ground face with dark edges and harmless specks, in any size, crop and exposure. It has five kinds of flaw."""
    height, width = random.integers(200, 380), random.integers(130, 560)
    texture = cv2.resize(pick_good("marble", subset, random).mean(axis=2), (width, height))
    lines = cv2.resize(random.normal(0, random.uniform(0.02, 0.08), (6, width)), (width, height))
    face, mask = np.zeros((height, width), np.float32), np.zeros((height, width), np.uint8)
    top, left, bottom, right = random.integers(0, 14, 4)
    face[top : height - bottom, left : width - right] = 1
    for _ in range(random.integers(6)):
        speck = random.integers(0, (width, height)).tolist()
        cv2.circle(face, speck, int(random.integers(1, 4)), (random.uniform(0.6, 1.5),), -1)
    centre, kind = random.integers(20, (width - 20, height - 20)), random.integers(5)
    if defective and kind == 0:  # a hole
        cv2.ellipse(mask, centre.tolist(), random.integers(3, 7, 2).tolist(), 0, 0, 360, (1,), -1)
    elif defective and kind == 1:  # a crack
        path = centre + np.cumsum(random.normal(0, 3, (8, 2)) + random.normal(0, 4, 2), axis=0)
        cv2.polylines(mask, [path.astype(np.int32)], False, (1,))
    elif defective and kind == 2:  # a chipped edge
        cv2.ellipse(mask, (int(centre[0]), int(top)), random.integers(6, 16, 2).tolist(), 0, 0, 180, (1,), -1)
    elif defective:  # an unground or a frayed patch
        cv2.ellipse(mask, centre.tolist(), random.integers(15, 50, 2).tolist(), 0, 0, 360, (1,), -1)
    soft = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), (0.8, 0.6, 0.8, 4, 4)[kind])
    rough = cv2.GaussianBlur(random.normal(0, 0.3, face.shape), (0, 0), 1)
    change = (-0.55, -0.55, -0.6, 0.1 - lines, rough)[kind]
    grey = texture / texture.mean() * (0.2 + 0.8 * cv2.GaussianBlur(face, (0, 0), 1)) * (1 + lines + soft * change)
    light = random.uniform(45, 170) * cv2.resize(random.uniform(0.7, 1.2, (2, 3)), (width, height), interpolation=2)
    return (grey * light + random.normal(0, 2, grey.shape)).clip(0, 255).astype(np.uint8), mask > 0


_GOOD_ONLY = {"train/good": 60, "val/good": 30, "test/good": 30, "test/flaw": 30}
_WITH_DEFECTS = {"train/good": 100, "val/good": 30, "val/flaw": 20, "test/good": 40, "test/flaw": 40}
CASES: dict[str, tuple[Case, dict[str, int], str]] = {
    "tinted ball_screw": (tinted_screw, _GOOD_ONLY, "png"),
    "tinted marble": (tinted_marble, _GOOD_ONLY, "png"),
    "overheated": (overheated, _GOOD_ONLY, "png"),
    "assembly": (assembly, _WITH_DEFECTS, "png"),
    "fixed assembly": (fixed_assembly, _GOOD_ONLY, "png"),
    "loose parts": (loose_parts, _WITH_DEFECTS, "png"),
    "grey tiles": (grey_tile, _WITH_DEFECTS | {"val/flaw": 50}, "png"),
    "scratched slab": (
        scratched_slab,
        {"train/good": 12, "val/good": 5, "val/flaw": 5, "test/good": 10, "test/flaw": 10},
        "jpg",
    ),
}


def write_case(case: Case, root: Path, counts: dict[str, int], suffix: str = "png") -> Path:
    """`counts` gives the images of each folder, such as `test/good`."""
    for seed, (folder, count) in enumerate(counts.items()):
        random, (subset, kind) = np.random.default_rng(seed), folder.split("/")
        for number in range(count):
            pixels, mask = case(subset, kind != "good", random)
            write_picture(root / folder / f"{subset}_{number}.{suffix}", pixels)
            if kind != "good":
                write_picture(root / "ground_truth" / kind / f"{subset}_{number}_mask.png", mask * np.uint8(255))
    return root
