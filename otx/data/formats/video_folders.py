"""A folder of video files for each class."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.api.utils.image_files import UnreadableImage
from otx.data.documents import label_name
from otx.data.files import files_in, files_under, folders_in, subset_named
from otx.data.footage import opened
from otx.data.problems import Findings
from otx.data.records import Contents, Format, Kind, Part, Sample
from otx.runtime.clips import Clip
from otx.runtime.inputs import VIDEO_SUFFIXES


def find(folder: Path, kind: Kind | None) -> list[Part]:
    classes = (sub for sub in folders_in(folder) if not subset_named(sub.name) and sub.name.lower() != "videos")
    has_classes = any(files_in(sub, VIDEO_SUFFIXES) for sub in classes)
    return [Part(folder, None, partial(_read, folder), TaskType.ACTION_CLASSIFICATION)] * has_classes


def _read(folder: Path, findings: Findings, task: TaskType | None) -> Contents:
    return Contents(_samples(folder, findings))


def _samples(folder: Path, findings: Findings) -> Iterator[Sample]:
    for video in files_in(folder, VIDEO_SUFFIXES):
        findings.warn(video, "video without a label", "It is in no class folder; left out.")
    for class_folder in folders_in(folder):
        videos = list(files_under(class_folder, VIDEO_SUFFIXES))
        if not videos:
            findings.warn(class_folder, "empty class folder", "It holds no video.")
        for image in files_under(class_folder):
            findings.warn(image, "image among videos", "It is left out.")
        for video, footage in zip(videos, opened(videos, findings), strict=True):
            clip = footage if isinstance(footage, UnreadableImage) else Clip.spanning(footage)
            yield Sample(video, video, tags=[label_name(class_folder.name)], clip=clip)


FORMAT = Format("video_folders", frozenset({Kind.CLIP_LABELS}), find)
