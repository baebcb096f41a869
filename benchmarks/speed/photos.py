"""Small photos enlarged to a camera's size, with the fine detail and the noise that enlarging alone would lack."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import DATA

SIZES = {".jpg": (4000, 3000), ".png": (2592, 1944)}  # a phone's 12 megapixels, and an industrial camera's 5
_DETAIL = 0.5  # of the contrast that the small photos have at their own finest scales
_NOISE = 4.0  # grey levels
_QUALITY = 90


class Enlarger:
    """Writes photos in the format of a suffix. Their detail comes from other photos, so it tells no label."""

    def __init__(self, suffix: str) -> None:
        self.suffix, self.size, self._random = suffix, SIZES[suffix], np.random.default_rng(0)
        leaves = [np.asarray(cv2.imread(str(file), 0)) for file in sorted(DATA.glob("beans/train/*/*.jpg"))]
        rows = self._random.permutation(leaves)[: 15 * 19].reshape(15, 19, 256, 256)
        sheet = np.block([list(row) for row in rows]).astype(np.float32)
        detail = _DETAIL * (sheet - cv2.GaussianBlur(sheet, (0, 0), 4))
        self._grain = (detail[..., None] + self._random.normal(0, _NOISE, (*sheet.shape, 3))).round().astype(np.int8)

    def write(self, source: Path, target: Path) -> None:
        (width, height), (top, left) = self.size, self._random.integers(0, 800, 2)
        pixels = cv2.resize(np.asarray(cv2.imread(str(source))), self.size, interpolation=cv2.INTER_CUBIC)
        pixels = cv2.add(pixels, self._grain[top : top + height, left : left + width], dtype=cv2.CV_8U)
        target.parent.mkdir(parents=True, exist_ok=True)
        options: Sequence[int] = [cv2.IMWRITE_JPEG_QUALITY, _QUALITY] if self.suffix == ".jpg" else []
        cv2.imwrite(str(target.with_suffix(self.suffix)), pixels, options)

    def write_classes(self, source: Path, target: Path, most: int) -> None:
        """The first images of each class folder of each subset."""
        for folder in sorted(source.glob("*/*/")):
            for file in sorted(folder.glob("*.jpg"))[:most]:
                self.write(file, target / file.relative_to(source))
