"""A folder of images for each class."""

from functools import partial
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data.documents import label_name
from otx.data.files import IMAGE_FOLDERS, files_in, folders_in, has_images, subfolder, subset_named
from otx.data.problems import Findings
from otx.data.records import Contents, Format, Kind, Part, Sample
from otx.runtime.inputs import IMAGE_SUFFIXES, VIDEO_SUFFIXES, walk_files

_UNSUPPORTED_MEDIA = VIDEO_SUFFIXES | {".heic", ".heif", ".dng", ".cr2", ".nef", ".arw", ".dcm", ".jxl", ".exr", ".svg"}


def find(folder: Path, kind: Kind | None) -> list[Part]:
    classes = (sub for sub in folders_in(folder) if not subset_named(sub.name))
    if subfolder(folder, *IMAGE_FOLDERS[:2]) or not any(map(has_images, classes)):
        return []
    return [Part(folder, None, partial(_read, folder), TaskType.CLASSIFICATION)]


def _read(folder: Path, findings: Findings, task: TaskType | None) -> Contents:
    for image in files_in(folder):
        findings.warn(image, "image without a label", "It is in no class folder; left out.")
    samples = []
    for class_folder in folders_in(folder):
        name, images = label_name(class_folder.name), class_images(class_folder, findings)
        if not images:
            findings.warn(class_folder, "empty class folder", "It holds no image.")
        samples += [Sample(image, image, tags=[name]) for image in images]
    return Contents(samples)


def class_images(folder: Path, findings: Findings) -> list[Path]:
    images = []
    for file in walk_files(folder):
        if file.suffix.lower() in IMAGE_SUFFIXES:
            images.append(file)
        elif file.suffix.lower() in _UNSUPPORTED_MEDIA:
            findings.warn(file, "unsupported file type", "It is left out. Convert it to JPEG or PNG.")
    return images


FORMAT = Format("imagenet", frozenset({Kind.LABELS}), find)
