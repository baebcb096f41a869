"""Opening and checking a dataset's videos, as files or as folders of frames."""

import hashlib
from collections.abc import Collection, Iterator
from pathlib import Path

from otx.api.utils.image_files import UnreadableImage, verify_image
from otx.data.checks.problems import UNREADABLE_VIDEO, Findings
from otx.data.digests import file_digest
from otx.data.files import files_in
from otx.runtime.machine import map_ahead, usable_cpus
from otx.runtime.media.images import FileSource
from otx.runtime.media.video import FrameSequence, Video, VideoSource, sort_frames

EMPTY_FRAME = "EmptyFrame"  # OTX 1.6's label for a frame that only serves as context


def frame_files(folder: Path) -> list[Path]:
    return sort_frames(files_in(folder))


def open_videos(paths: Collection[Path], findings: Findings) -> Iterator[tuple[Path, VideoSource]]:
    """Each video file or folder of frames with its footage. One that cannot be read is reported and left out."""
    for path, opened in zip(paths, map_ahead(_open, paths, usable_cpus()), strict=True):
        findings.use(path, *files_in(path))
        if isinstance(opened, str):
            findings.warn(path, UNREADABLE_VIDEO, f"It cannot be read ({opened}); left out.")
            continue
        if isinstance(opened, Video) and opened.damage:
            findings.warn(path, "damaged video", opened.damage)
        yield path, opened


def _open(path: Path) -> VideoSource | str:
    """The footage, or the reason why there is none."""
    try:
        return _open_sequence(path) if path.is_dir() else Video.open(path)
    except UnreadableImage as failure:
        return failure.cause if failure.path == path else f"{Path(failure.path).name}: {failure.cause}"


def _open_sequence(folder: Path) -> FrameSequence:
    files = frame_files(folder)
    if not files:
        raise UnreadableImage(folder, "it holds no frames")
    sizes = [verify_image(file).upright_size for file in files]
    for file, size in zip(files, sizes, strict=True):
        if size != sizes[0]:
            raise UnreadableImage(file, f"it is {size[1]} x {size[0]}, unlike the first frame")
    digest = hashlib.sha256(b"".join(map(file_digest, files))).digest()
    return FrameSequence.of([FileSource(file) for file in files], *sizes[0], digest)
