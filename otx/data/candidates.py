"""The images and video frames that are worth labelling, out of folders without labels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import cv2
import numpy as np

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.api.utils.image_files import UnreadableImage, image_size
from otx.data.checks.near_duplicates import (
    FLAT,
    NEAR_DUPLICATE,
    describe_layout,
    find_twins,
    look_the_same,
    read_thumbnail,
)
from otx.data.checks.problems import Findings, Problem
from otx.data.files import files_under
from otx.data.labelled import LabelledData
from otx.runtime.inputs import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_video, open_input_video
from otx.runtime.items import Array, Item, name_of
from otx.runtime.machine import chunks
from otx.runtime.media.images import ArraySource, FileSource
from otx.runtime.media.video import Video

UNLABELED, MEDIA_SUFFIXES = "unlabeled", IMAGE_SUFFIXES | VIDEO_SUFFIXES
_BATCH = 8
_MOST_FRAMES = 1000  # of one video, spread evenly over it
_FAINT, _BLURRED, _NOISY = 1 / 8, 1 / 5, 5  # times the contrast or the sharpness of the median image


@dataclass(frozen=True)
class _Frame:
    video: Video
    number: int

    def read(self) -> Array:
        return next(self.video.frames([self.number]))


def find_candidates(
    roots: Sequence[Path], on_images: Callable[[dict[Item, Array]], None] | None = None, output: Path | None = None
) -> LabelledData:
    """The subset UNLABELED, with a problem for all that is left out. `on_images` gets batches of thumbnails."""
    data = LabelledData(TaskType.NULL, "images", LabelSchemaEntity(), {})
    items, layouts, measures = list[Item](), list[Array](), list[tuple[float, float]]()
    read = chain.from_iterable(_read_root(root, data, len(roots) > 1, output) for root in roots)
    for batch in map(dict, chunks(read, _BATCH)):
        items += batch
        layouts += map(describe_layout, batch.values())
        measures += map(_measure_quality, batch.values())
        if on_images:
            on_images(batch)
    if not items:
        raise InputError(f"{', '.join(map(str, roots))}: holds no image or video that can be read.")

    contrast, sharpness = (measures / np.median(measures, axis=0).clip(1e-6)).T
    is_blank = (contrast < _FAINT) | (np.array(measures)[:, 0] < FLAT)
    causes = np.select([is_blank, sharpness < _BLURRED, sharpness > _NOISY], ["blank", "blurred", "noisy"], "")
    left_out = {at: ("unusable image", f"It is {causes[at]}.") for at in np.flatnonzero(causes).tolist()}
    for later, earlier in find_twins(items, layouts).items():
        left_out.setdefault(later, (NEAR_DUPLICATE, f"It repeats {name_of(items[earlier])}."))
    data.problems += [Problem("warning", name_of(items[at]), text, kind) for at, (kind, text) in left_out.items()]
    data.subsets[UNLABELED] = [item for at, item in enumerate(items) if at not in left_out]
    return data


def _measure_quality(thumbnail: Array) -> tuple[float, float]:
    """Its contrast and its sharpness."""
    grey = cv2.pyrDown(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY).astype(np.float32))
    return (contrast := float(grey.std())), float(cv2.Laplacian(grey, cv2.CV_32F).std()) / max(contrast, FLAT)


def _read_root(root: Path, data: LabelledData, has_others: bool, output: Path | None) -> Iterator[tuple[Item, Array]]:
    home = root if root.is_dir() else root.parent
    findings = Findings(home, data.problems, f"{root.name}/" * (has_others and root.is_dir()))
    written = [home / "outputs", *([output.absolute()] if output and home in output.absolute().parents else [])]
    for file in files_under(root, MEDIA_SUFFIXES) if root.is_dir() else [root]:
        if any(map(file.is_relative_to, written)):
            continue
        try:
            if is_video(file):
                yield from _read_frames(open_input_video(file), findings)
            else:
                item = Item(FileSource(file), findings.name(file), *image_size(file)[::-1])
                yield item, read_thumbnail(item)
        except UnreadableImage as error:
            findings.warn(file, "unreadable image", f"It cannot be read ({error.cause}).")


def _read_frames(video: Video, findings: Findings) -> Iterator[tuple[Item, Array]]:
    """While the scene stands still, its first frame stands for the others."""
    numbers, last, still = range(0, video.length, -(-video.length // _MOST_FRAMES)), None, 0
    for number, pixels in zip(numbers, video.frames(numbers), strict=True):
        item = Item(ArraySource(pixels), findings.name(video.path), video.width, video.height, frame=number)
        thumbnail = read_thumbnail(item)
        if last is not None and look_the_same(last, thumbnail):
            still += 1
            continue
        yield replace(item, source=_Frame(video, number)), (last := thumbnail)
    if still:
        findings.warn(video.path, NEAR_DUPLICATE, f"{still} of its frames repeat the one before.")
