"""A folder of images for each class."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data import files
from otx.data.checks.mask_pairs import pick_masks
from otx.data.checks.problems import Findings
from otx.data.documents import label_name
from otx.data.files import files_under, find_subfolder, folders_in, has_images, subset_in, subset_named
from otx.data.records import Contents, Format, Kind, Part, Sample

_NO_CLASS = re.compile(rf"extra|data|predict(ions?)?|inference|{files.OTHER_SUBSETS.pattern}", re.IGNORECASE)


def find(folder: Path, kind: Kind | None) -> list[Part]:
    classes = [sub for sub in _list_class_folders(folder) if has_images(sub)]
    if not classes or find_subfolder(folder, *files.IMAGE_FOLDERS[:2]):
        return []
    may_be_divided = len(classes) > 1 and not subset_named(folder.name)
    subsets: Sequence[str | None] = files.inner_subsets(classes) if may_be_divided else []
    task = TaskType.CLASSIFICATION
    return [Part(folder, name, partial(_read, folder, name), task) for name in subsets or [None]]


def _list_class_folders(folder: Path) -> list[Path]:
    """Subset folders are no classes. A lone `train` among other classes, such as bus and car, is the vehicle."""
    inner = [sub for sub in folders_in(folder) if not is_unlabelled(sub)]
    # cars_train and cars_test differ only by the subset that they mention.
    mentioning = [sub for sub in inner if subset_in(sub.name)]
    rests = {sub: re.sub("train(ing)?|val(id(ation)?)?|test(ing)?", "", sub.name.lower()) for sub in mentioning}
    subsets = [sub for sub in inner if _is_subset(sub.name) or list(rests.values()).count(rests.get(sub, "/")) > 1]
    others = [sub for sub in inner if sub not in subsets]
    is_vehicle = [sub.name.lower() for sub in subsets] == ["train"] and not folders_in(subsets[0])
    if is_vehicle and any(has_images(sub) and not _NO_CLASS.fullmatch(sub.name) for sub in others):
        return inner
    return others


def is_unlabelled(folder: Path) -> bool:
    """Roboflow, among others, puts the images that have no class yet into such a folder."""
    return folder.name.lower() in ("unlabeled", "unlabelled")


def _is_subset(name: str) -> bool:
    """train_masks and test_private are subsets' folders too; "test tube" and "train station" are not."""
    words = r"masks?|labels?|gt|annot(ations?)?|private|mixed|frames|photos|pictures|unlabell?ed|jpe?g|png|hq|[abxy]"
    return subset_named(re.sub(rf"(?<![a-z])({words})(?![a-z])", "", name.lower())) is not None


def _read(folder: Path, subset: str | None, findings: Findings, task: TaskType | None) -> Contents:
    classes = {sub: list(files_under(sub)) for sub in _list_class_folders(folder)}
    if subset:
        classes = {top: [f for f in own if files.inner_subset_of(f, top) == subset] for top, own in classes.items()}
    masks = pick_masks([image for images in classes.values() for image in images], folder)
    for mask in sorted(masks):
        findings.warn(mask, "mask among class folders", "It is the mask of another image; left out.")
    samples = []
    for class_folder, images in classes.items():
        if not images:
            findings.warn(class_folder, "empty class folder", "It holds no image.")
        name = label_name(class_folder.name)
        samples += [Sample(image, image, tags=[name]) for image in images if image not in masks]
    return Contents(samples)


FORMAT = Format("imagenet", frozenset({Kind.LABELS}), find, is_loose=True)
