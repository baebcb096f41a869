"""Anomaly sets, as MVTec AD and its relatives lay them out: a folder of good images, folders of defects, and masks."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data import files
from otx.data.checks import mask_pairs
from otx.data.checks.mask_pairs import Pairing, is_named_as_mask, measure_texture, pair_masks, pick_masks
from otx.data.checks.problems import Findings
from otx.data.files import files_in, files_under, find_subfolder, folders_in, has_images, subset_named
from otx.data.formats.class_folders import is_unlabelled
from otx.data.labels import is_good_name, judge, stated_verdict, unclear_verdict
from otx.data.records import ANOMALOUS, NORMAL, Contents, Format, Kind, Part, Sample

_MASKS = re.compile(r"(.*[ _-])?(masks?|gt|ground[ _-]?truth)|annotations|labels", re.IGNORECASE)
_DEEPEST = 2  # VisA has Data/Images/Normal


def find(folder: Path, kind: Kind | None) -> list[Part]:
    if any(subset_named(sub.name) and has_images(sub) for sub in folders_in(folder)) or not has_images(folder):
        return []
    in_dataset = bool(subset_named(folder.name)) or folder.name == "default"
    dataset = folder.parent if in_dataset else folder
    homes = _find_homes(folder, _DEEPEST)
    home = homes[0] if len(homes) == 1 else folder
    if kind is Kind.ANOMALY:
        is_bare = in_dataset or bool(files_in(folder)) or any(stated_verdict(sub.name) for sub in folders_in(folder))
        recognised = (is_bare and not homes) or homes == [folder] or (home != folder and _has_defect_masks(dataset))
    else:  # folders named good and bad may be two ordinary classes
        training = next((sub for sub in folders_in(dataset) if subset_named(sub.name) == "train"), folder)
        only_good = [_is_good(sub) for sub in folders_in(training) if has_images(sub)] == [True]
        if homes:
            recognised = len(homes) == 1 and (only_good or _has_defect_masks(dataset))
        else:
            masks = find_subfolder(dataset, "ground_truth")  # which may have a folder for each kind of defect
            recognised = any(only_good or find_subfolder(masks, sub.name) for sub in folders_in(folder))
    if not recognised:
        return []
    subsets: Sequence[str | None] = files.inner_subsets(list(filter(_is_good, folders_in(home)))) if homes else []
    read = partial(_read, folder, home, dataset)
    return [Part(folder, name, partial(read, name), TaskType.ANOMALY_CLASSIFICATION) for name in subsets or [None]]


def _is_good(folder: Path) -> bool:
    return is_good_name(folder.name)


def _find_homes(folder: Path, depth: int) -> list[Path]:
    """The folders that hold a folder of good images."""
    inner = [sub for sub in folders_in(folder) if not is_named_as_mask(sub.name) and not subset_named(sub.name)]
    if any(map(_is_good, inner)):
        return [folder]
    return [home for sub in inner for home in _find_homes(sub, depth - 1)] if depth else []


def _has_defect_masks(dataset: Path) -> bool:
    """Whether there are masks, and none of them marks anything in a good image."""
    truth = find_subfolder(dataset, "ground_truth")
    subsets = (sub for sub in folders_in(dataset) if subset_named(sub.name) or sub.name == "default")
    if truth and (not has_images(truth) or any(map(has_images, subsets))):
        return True
    found = files.outside_test(files_under(dataset), dataset)
    masks = pick_masks(found, dataset)
    good, defective = _sort_by_verdict([file for file in found if file not in masks], dataset)
    of_defects = pair_masks(defective, sorted(masks), dataset, good)
    of_good = [own[0] for own in pair_masks(good, of_defects.orphans, dataset, defective).masks.values()]
    textures = filter(None, map(measure_texture, mask_pairs.sample_files(of_good)))
    return bool(of_defects.masks or of_defects.ambiguous) and all(each.is_blank for each in textures)


def _sort_by_verdict(images: Sequence[Path], dataset: Path) -> tuple[list[Path], list[Path]]:
    folders = {image.parent for image in images}
    good = {folder for folder in folders if any(map(is_good_name, folder.relative_to(dataset).parts))}
    return [image for image in images if image.parent in good], [image for image in images if image.parent not in good]


def _read(
    folder: Path, home: Path, dataset: Path, subset: str | None, findings: Findings, task: TaskType | None
) -> Contents:
    found = list(files_under(folder))
    if all(image.parent.parent == home and _is_good(image.parent) for image in found):
        masks = pick_masks(found, dataset)  # blank ones can lie among the good images
    else:
        masks = _find_masks(folder, dataset)
    findings.use(*masks)
    pairing, images = _pair_defect_masks(masks, folder, dataset), [file for file in found if file not in masks]
    images = [image for image in images if not subset or files.inner_subset_of(image, folder) == subset]
    samples = list(_judge_samples(images, pairing, folder, home, dataset, findings))
    defects = [sample.image for sample in samples if sample.tags == [ANOMALOUS]]
    needs_masks = bool(task and task.is_local)
    if defects and needs_masks and not masks:
        findings.warn(folder, "no masks", "There are no masks of the defects, so only whole images are scored.")
    for image in defects:
        if masks and image not in pairing.masks:
            record = findings.error if needs_masks else findings.warn
            cause = f"Its mask {image.parent.name}/{image.stem}_mask.png is missing, or fits another image too."
            record(image, "missing mask", f"{cause} Put it among the masks under that name, or remove the image.")
    for mask in pairing.orphans if folder == dataset or subset_named(folder.name) == "test" else ():
        if (texture := measure_texture(mask)) and not texture.is_blank:
            findings.warn(mask, "mask without an image", "It fits no image of a defect; left out.")
    return Contents(samples)


def _judge_samples(
    images: Sequence[Path], pairing: Pairing, folder: Path, home: Path, dataset: Path, findings: Findings
) -> Iterator[Sample]:
    """The good images, and then the defects. Those that it leaves out are reported by `accounting`."""
    by_names: dict[tuple[str, ...], list[Path]] = {}
    for parent, group in groupby(images, lambda image: image.parent):
        by_names.setdefault(parent.relative_to(home).parts if home in parent.parents else (), []).extend(group)
    loose = by_names.pop((), [])
    has_good = any(_is_good(sub) for top in (home, *folders_in(dataset)) for sub in folders_in(top))
    unmasked = [names for names, own in by_names.items() if pairing.masks.keys().isdisjoint(own)]
    for names in sorted(by_names, key=lambda names: judge(names, has_good) != NORMAL):
        own, verdict = by_names[names], judge(names, has_good or names not in unmasked)
        if is_unlabelled(home / names[0]):
            continue
        if verdict == ANOMALOUS:
            findings.skip(own[0].parent, *["kind of defect"] * len(own) * (not stated_verdict(names[0])))
            yield from (_make_defect(image, pairing) for image in own)
        elif verdict:
            yield from (Sample(image, image, tags=[NORMAL]) for image in own)
        elif not has_good and unmasked == [names] and len(by_names) > 1:
            findings.warn(own[0].parent, "folder taken as good", "No folder is named good, and only this has no masks.")
            yield from (Sample(image, image, tags=[NORMAL], is_presumed_good=True) for image in own)
        else:
            findings.use(*own)
            findings.error(own[0].parent, "unclear verdict", f"By its name, {unclear_verdict('folder')}")
    if not any(map(_is_good, folders_in(home))):
        yield from _judge_loose_images(loose, pairing, folder, findings)


def _find_masks(folder: Path, dataset: Path) -> set[Path]:
    """Those of the folder, and of the folders beside it that are no subsets."""
    beside = [sub for sub in folders_in(dataset) if folder != dataset and not subset_named(sub.name) and sub != folder]
    found = [file for top in (folder, *beside) for file in files_under(top)]
    masks = pick_masks(found, dataset)
    # A damaged or misnamed mask must be reported as one, and not become an image of a defect.
    for top in (*folders_in(folder), *beside):
        if _MASKS.fullmatch(top.name) and not mask_pairs.are_photos(own := list(files_under(top))):
            masks.update(own)
    return masks


def _pair_defect_masks(masks: set[Path], folder: Path, dataset: Path) -> Pairing:
    """Masks beside the subsets are matched among the defects of all, since two can have an image of one name."""
    if not masks:
        return Pairing()
    subsets = [sub for sub in folders_in(dataset) if subset_named(sub.name) and sub != folder]
    is_shared = not all(mask.is_relative_to(folder) for mask in masks)
    found = (file for top in [folder, *subsets * is_shared] for file in files_under(top))
    good, defective = _sort_by_verdict([file for file in found if file not in masks], dataset)
    return pair_masks(defective, sorted(masks), dataset, good)


def _judge_loose_images(images: Sequence[Path], pairing: Pairing, folder: Path, findings: Findings) -> Iterator[Sample]:
    """Images in no folder of a verdict: their masks tell, or the name of the folder that was given."""
    verdict = stated_verdict(folder.name) or (NORMAL if _is_good(folder.parent) else None)
    is_held_out = subset_named(folder.name) in ("val", "test") and folder != findings.root
    for image in images:
        if image in pairing.masks:
            is_blank = all(each and each.is_blank for each in map(measure_texture, pairing.masks[image]))
            yield Sample(image, image, tags=[NORMAL]) if is_blank else _make_defect(image, pairing)
        elif is_held_out:
            findings.warn(image, "image without a label", "It is in neither a good nor a defect folder; left out.")
        else:
            yield Sample(image, image, tags=[verdict or NORMAL], is_presumed_good=not verdict)


def _make_defect(image: Path, pairing: Pairing) -> Sample:
    if masks := pairing.masks.get(image):
        return Sample(image, masks[0], tags=[ANOMALOUS], mask=masks[0], further_masks=masks[1:])
    return Sample(image, image, tags=[ANOMALOUS])


FORMAT = Format("mvtec", frozenset({Kind.ANOMALY}), find, companions=rf"(^|/)({_MASKS.pattern})/.*\.png$")
