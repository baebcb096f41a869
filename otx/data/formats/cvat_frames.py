"""The action layout of OTX 1.6: a CVAT export, with its frames as images, for each video."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data.checks.problems import Findings
from otx.data.documents import mentions
from otx.data.files import IMAGE_FOLDERS, find_child, find_subfolder, folders_in, subset_named
from otx.data.formats import cvat
from otx.data.records import CLIP_KINDS, Contents, Format, Kind, Part, Sample
from otx.data.videos import EMPTY_FRAME, frame_files, open_videos
from otx.runtime.media.video import Clip, VideoSource

_FILE = "annotations.xml"


def find(folder: Path, kind: Kind | None) -> list[Part]:
    files = [file for sub in folders_in(folder) if not subset_named(sub.name) and (file := find_child(sub, _FILE))]
    if kind is None:  # leave a single export, and exports of still images, to the cvat format
        files = files if len(files) > 1 and mentions(files[0], r"<track\s|<mode>interpolation") else []
    elif not files and (own := find_child(folder, _FILE)):
        files = [own]
    has_boxes = any(mentions(file, r"<box\s") for file in files[:5])
    task = TaskType.ACTION_DETECTION if has_boxes else TaskType.ACTION_CLASSIFICATION
    return [Part(folder, None, partial(_read, files), task)] if files else []


def _read(files: list[Path], findings: Findings, task: TaskType | None) -> Contents:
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


FORMAT = Format("cvat_frames", frozenset(CLIP_KINDS), find)
