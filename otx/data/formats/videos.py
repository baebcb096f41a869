"""Videos, as files or as folders of frames: opening them, and the layouts with a folder for each class or video."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.api.utils.image_files import UnreadableImage, verify_image
from otx.data.checks.problems import UNREADABLE_VIDEO, Findings
from otx.data.digests import file_digest
from otx.data.documents import label_name, mentions
from otx.data.files import IMAGE_FOLDERS, files_in, files_under, find_child, find_subfolder, folders_in, subset_named
from otx.data.formats import cvat
from otx.data.records import CLIP_KINDS, Contents, Format, Kind, Part, Sample
from otx.runtime.inputs import VIDEO_SUFFIXES
from otx.runtime.machine import map_ahead, usable_cpus
from otx.runtime.media.images import FileSource
from otx.runtime.media.video import Clip, FrameSequence, Video, VideoSource, sort_frames

EMPTY_FRAME = "EmptyFrame"  # OTX 1.6's label for a frame that only serves as context
_EXPORT = "annotations.xml"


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


def _find_classes(folder: Path, kind: Kind | None) -> list[Part]:
    classes = (sub for sub in folders_in(folder) if not subset_named(sub.name) and sub.name.lower() != "videos")
    if not any(files_in(sub, VIDEO_SUFFIXES) for sub in classes):
        return []
    return [Part(folder, None, partial(_read_classes, folder), TaskType.ACTION_CLASSIFICATION)]


def _read_classes(folder: Path, findings: Findings, task: TaskType | None) -> Contents:
    samples = []
    for class_folder in folders_in(folder):
        videos, name = list(files_under(class_folder, VIDEO_SUFFIXES)), label_name(class_folder.name)
        if not videos:
            findings.warn(class_folder, "empty class folder", "It holds no video.")
        for path, video in open_videos(videos, findings):
            samples.append(Sample(path, path, tags=[name], clip=Clip.spanning(video)))
    return Contents(samples)


def _find_exports(folder: Path, kind: Kind | None) -> list[Part]:
    """The action layout of OTX 1.6: a CVAT export, with its frames as images, for each video."""
    files = [file for sub in folders_in(folder) if not subset_named(sub.name) and (file := find_child(sub, _EXPORT))]
    if kind is None:  # leave a single export, and exports of still images, to the cvat format
        files = files if len(files) > 1 and mentions(files[0], r"<track\s|<mode>interpolation") else []
    elif not files and (own := find_child(folder, _EXPORT)):
        files = [own]
    has_boxes = any(mentions(file, r"<box\s") for file in files[:5])
    task = TaskType.ACTION_DETECTION if has_boxes else TaskType.ACTION_CLASSIFICATION
    return [Part(folder, None, partial(_read_exports, files), task)] if files else []


def _read_exports(files: list[Path], findings: Findings, task: TaskType | None) -> Contents:
    findings.use(*files)
    by_frames = {find_subfolder(file.parent, *IMAGE_FOLDERS) or file.parent: file for file in files}
    make_clips, samples = _cut_key_frames if task is TaskType.ACTION_DETECTION else _join_runs, list[Sample]()
    for folder, video_source in open_videos(by_frames, findings):
        positions = {frame: position for position, frame in enumerate(frame_files(folder))}
        with findings.parsing(file := by_frames[folder]):
            listed = cvat.read(file.parent, file, None, findings, task).samples
            frames = {positions[sample.image]: replace(sample, image=file.parent) for sample in listed}
            samples += make_clips(dict(sorted(frames.items())), video_source, findings)
    return Contents(samples)


def _cut_key_frames(frames: dict[int, Sample], video_source: VideoSource, findings: Findings) -> Iterator[Sample]:
    for position, sample in frames.items():
        shapes = [shape for shape in sample.shapes if shape.label != EMPTY_FRAME]
        if shapes or EMPTY_FRAME not in _list_labels(sample):
            yield replace(sample, shapes=shapes, clip=Clip(video_source, 0, video_source.length, position))


def _join_runs(frames: dict[int, Sample], video_source: VideoSource, findings: Findings) -> Iterator[Sample]:
    """Consecutive frames with the same labels are one clip. A single tag in a video labels all of it."""
    labelled = [position for position, sample in frames.items() if _list_labels(sample)]
    for labels, members in groupby(labelled if len(labelled) == 1 else frames, lambda at: _list_labels(frames[at])):
        run = list(members)
        sample = frames[run[0]]
        if not labels:
            message = f"Frames {run[0]} to {run[-1]} have no label; left out."
            findings.warn(sample.origin, "frames without a label", message)
        elif tags := [label for label in labels if label != EMPTY_FRAME]:
            span = (0, video_source.length) if len(labelled) == 1 else (run[0], run[-1] + 1)
            yield replace(sample, tags=tags, shapes=[], clip=Clip.spanning(video_source, *span))


def _list_labels(sample: Sample) -> list[str]:
    return sorted(set(sample.tags or [shape.label for shape in sample.shapes]))


CLASS_FOLDERS = Format("video_folders", frozenset({Kind.CLIP_LABELS}), _find_classes)
CVAT_FRAMES = Format("cvat_frames", frozenset(CLIP_KINDS), _find_exports)
