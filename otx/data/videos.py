"""Opening and checking a dataset's videos, as files or as folders of frames."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from otx.api.utils.image_files import UnreadableImage, verify_image
from otx.data.checks.problems import Findings
from otx.data.digests import file_digest
from otx.data.files import files_in
from otx.runtime.machine import map_ahead, usable_cpus
from otx.runtime.media.images import FileSource
from otx.runtime.media.video import FrameSequence, Video, VideoSource, sort_frames

EMPTY_FRAME = "EmptyFrame"  # OTX 1.6's label for a frame that only serves as context


def frame_files(folder: Path) -> list[Path]:
    return sort_frames(files_in(folder))


def open_videos(paths: Iterable[Path], findings: Findings) -> Iterator[VideoSource | UnreadableImage]:
    """For each video file or folder of frames, its footage or the reason why there is none."""
    listed = list(paths)
    for path, video_source in zip(listed, map_ahead(_open, listed, usable_cpus()), strict=True):
        findings.use(path, *files_in(path))
        if isinstance(video_source, Video) and video_source.damage:
            findings.warn(video_source.path, "damaged video", video_source.damage)
        yield video_source


def _open(path: Path) -> VideoSource | UnreadableImage:
    try:
        return _open_sequence(path) if path.is_dir() else Video.open(path)
    except UnreadableImage as failure:
        cause = failure.cause if failure.path == path else f"{Path(failure.path).name}: {failure.cause}"
        return UnreadableImage(path, cause)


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
