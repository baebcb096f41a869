"""Images with a mask each, which its folder's name or its content gives away, and a file of class names."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from otx.api.entities.task_type import TaskType
from otx.data import files, records
from otx.data.checks.mask_pairs import pair_masks, pick_masks, sample_files
from otx.data.checks.problems import Findings
from otx.data.documents import label_name, mentions, read_json, read_lines, read_table
from otx.data.files import Pair, files_in, files_under, find_child, find_subfolder, has_images, subset_named, subset_of
from otx.data.index_maps import BACKGROUND_NAME, IGNORED_NAME, class_names, pack_colours, read_mask_values, role_of
from otx.data.records import IGNORE_LABEL, SHAPE_KINDS, Contents, Format, Kind, Legend, Part, Sample, Shape
from otx.runtime.geometry.masks import encode
from otx.runtime.inputs import fold_name

_LEGEND_FILES = ["dataset_meta.json", "labelmap.txt", "label_colors.txt", "classes.txt", "class_names.txt"]
_LEGEND_FILES += ["class_dict.csv", "label_class_dict.csv"]
# The classes of Cityscapes, by label id.
_CLASSES = (
    "unlabeled,ego vehicle,rectification border,out of roi,static,dynamic,ground,road,sidewalk,parking,rail track,"
    "building,wall,fence,guard rail,bridge,tunnel,pole,polegroup,traffic light,traffic sign,vegetation,terrain,sky,"
    "person,rider,car,truck,bus,caravan,trailer,train,motorcycle,bicycle"
)
_NAMES = dict(enumerate(_CLASSES.split(",")))
_BENCHMARK_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_BENCHMARK_NAMES = dict(enumerate([*(_NAMES[index] for index in _BENCHMARK_IDS), IGNORED_NAME]))
_BY_LABEL_ID = {index: name if index in _BENCHMARK_IDS else IGNORED_NAME for index, name in _NAMES.items()}
_COUNTABLE = {index: _NAMES[index] for index in _BENCHMARK_IDS if index >= 24}  # from person on
_PER_CLASS = 1000


def _find_by_name(folder: Path, kind: Kind | None) -> list[Part]:
    images = find_subfolder(folder, *files.IMAGE_FOLDERS)
    candidates = (find_subfolder(folder, name) for name in ("masks", "mask", "ann_dir", "annotations", "labels"))
    masks = images and next((found for found in candidates if found and has_images(found)), None)
    return files.pair_parts(images, masks, partial(_read, folder), TaskType.SEGMENTATION) if images and masks else []


def _read(folder: Path, images: Path, masks: Path | None, findings: Findings, task: TaskType | None) -> Contents:
    legend = find_legend(folder, findings)
    return _pair_up(list(files_under(images)), list(files_under(masks)), folder, legend, findings)


def _find_by_content(folder: Path, kind: Kind | None) -> list[Part]:
    found = list(files_under(folder))
    opened = files.outside_test(found, folder)
    if not (masks := pick_masks(opened, folder)):
        return []
    subsets = {subset_of(file, folder): file.parent for file in reversed(found) if file not in masks}
    return [
        Part(home if subset else folder, subset, partial(_read_subset, folder, subset), TaskType.SEGMENTATION)
        for subset, home in subsets.items()
        if subset or any(subset_of(file, folder) is None for file in opened if file not in masks)
    ]


def _read_subset(folder: Path, subset: str | None, findings: Findings, task: TaskType | None) -> Contents:
    found = list(files_under(folder))
    found = found if subset == "test" else files.outside_test(found, folder)
    masks, legend = pick_masks(found, folder), find_legend(folder, findings)
    images = [file for file in found if file not in masks]
    own = [image for image in images if subset_of(image, folder) == subset]
    others = pair_masks(images, sorted(masks), folder).masks
    masks -= {mask for image, found in others.items() if subset_of(image, folder) != subset for mask in found}
    if subset in ("val", "test"):  # the training subset reports the masks that fit no image
        masks &= {mask for found in others.values() for mask in found}
    return _pair_up(own, sorted(masks), folder, legend, findings)


def _find_roboflows(folder: Path, kind: Kind | None) -> list[Part]:
    file = find_child(folder, "_classes.csv")
    is_legend = file is not None and mentions(file, "pixel value")
    return [Part(file, None, partial(_read_roboflows, file), TaskType.SEGMENTATION)] if file and is_legend else []


def _read_roboflows(file: Path, findings: Findings, task: TaskType | None) -> Contents:
    legend = Legend({int(row[0]): label_name(row[1]) for _, row in read_table(file, "pixel value")[1]})
    masks = [image for image in files_in(file.parent) if image.stem.lower().endswith("_mask")]
    images = sorted(set(files_in(file.parent)) - set(masks))
    return _pair_up(images, masks, file.parent, legend, findings)


def _pair_up(images: list[Path], masks: list[Path], root: Path, legend: Legend | None, findings: Findings) -> Contents:
    """Each image with its mask. Where images have several masks in one folder, each of them is an object."""
    pairing = pair_masks(images, masks, root)
    for mask in pairing.orphans:
        findings.error(mask, "missing image", "No image has its name. Add the image or remove this file.")
    for mask, fitting in pairing.ambiguous.items():
        choices = " and ".join(map(findings.name, fitting[:2]))
        findings.error(mask, "ambiguous mask", f"It fits {choices}. Put masks in folders named like their images'.")
    pairs = [(image, pairing.masks.get(image, [None])[0]) for image in images]
    samples = mask_samples(pairs, legend, findings)
    if any(len(own) > 1 for own in pairing.masks.values()):
        samples = (_read_objects(sample.image, pairing.masks[sample.image], findings) for sample in samples)
    return Contents(samples, legend_labels(legend))


def _read_objects(image: Path, masks: Sequence[Path], findings: Findings) -> Sample:
    sample = Sample(image, masks[0])
    findings.use(*masks)
    # a_mask.png and a_mask_1.png count objects; a_road.png and a_water.png would name classes.
    kinds = {
        (mask.parent, re.sub(r"[\W\d_]", "", mask.stem) if mask.stem.startswith(image.stem) else "") for mask in masks
    }
    with findings.parsing(masks[0]):
        values = [read_mask_values(mask) for mask in masks]
        if len(kinds) > 1 or any(each[each > 0].min(initial=each.max()) != each.max() for each in values):
            listed = " and ".join(map(findings.name, masks[:2]))
            findings.error(image, "several masks", f"It has masks such as {listed}. Keep one, or merge them.")
        else:
            sample.size = values[0].shape[0], values[0].shape[1]
            sample.shapes = [Shape(records.UNNAMED_CLASS, mask=encode(each)) for each in values if each.any()]
    return sample


def mask_samples(pairs: Sequence[Pair], legend: Legend | None, findings: Findings) -> Iterator[Sample]:
    record = findings.error if any(mask for _, mask in pairs) else findings.warn  # public test sets have no masks
    for image, mask in pairs:
        if mask:
            yield Sample(image, mask, mask=mask, legend=legend)
        else:
            record(image, "missing mask", f"It has no mask. Add {image.stem}.png to the masks, or remove the image.")


def legend_labels(legend: Legend | None) -> list[str]:
    return class_names([*legend.indices.values(), *legend.colours.values()]) if legend else []


def find_legend(folder: Path, findings: Findings) -> Legend | None:
    """From the folder or, if that is one subset's, from the dataset above it."""
    above = folder.parent if subset_named(folder.name) else None
    if file := find_child(folder, *_LEGEND_FILES) or find_child(above, *_LEGEND_FILES):
        findings.use(file)
        with findings.parsing(file):
            readers = {".json": _read_json_legend, ".csv": _read_table_legend}
            return readers.get(file.suffix.lower(), _read_text_legend)(file)
    return None


def _read_json_legend(file: Path) -> Legend:
    meta = read_json(file)
    listed = meta.get("label_map") or dict(enumerate(meta["labels"]))
    if not all(str(key).strip().isdigit() for key in listed):
        listed = {index: name for name, index in listed.items()}
    names = dict(sorted((int(index), label_name(name)) for index, name in listed.items()))
    colours = [_parse_colour(colour) for colour in meta.get("segmentation_colors") or ()]
    indices = list(names) if len(colours) == len(names) else range(len(colours))  # or else they go by mask value
    return _make_legend(names, {colour: names[at] for at, colour in zip(indices, colours, strict=True) if at in names})


def _read_table_legend(file: Path) -> Legend:
    """The columns name, r, g and b, as Kaggle's copies of CamVid and DeepGlobe have them."""
    rows = [row for _, row in read_table(file, "name")[1]]
    colours = {_parse_colour(row[-3:]): label_name(row[-4]) for row in rows}
    return _make_legend(dict(enumerate(colours.values())), colours)


def _read_text_legend(file: Path) -> Legend:
    """A class on each line, as `name`, `name:r,g,b::` (VOC) or `r g b name` (CamVid, Cityscapes)."""
    names: dict[int, str] = {}
    colours = {}
    for _, line in read_lines(file):
        rgb = r"(?P<rgb>\d+[\s,]+\d+[\s,]+\d+)"
        match = re.match(rf"{rgb}\s+(?P<name>.+)", line) or re.match(rf"(?P<name>[^:]+):\s*{rgb}?", line)
        name = names[len(names)] = label_name(match["name"] if match else line)
        if match and match["rgb"]:
            colours[_parse_colour(re.findall(r"\d+", match["rgb"]))] = name
    return _make_legend(names, colours)


def _parse_colour(parts: Iterable[str]) -> int:
    return int(pack_colours([int(part) for part in parts]))


def _make_legend(names: dict[int, str], colours: dict[int, str]) -> Legend:
    if len(class_names(names.values())) == 1 and BACKGROUND_NAME not in map(role_of, names.values()):
        # A lone class cannot be learned against ignored pixels, so void is its background.
        names, colours = (
            {key: BACKGROUND_NAME if name.lower() == "void" else name for key, name in table.items()}
            for table in (names, colours)
        )
    # A single class at index 0 is the object, and the background is left unnamed.
    return Legend({1: names[0]} if list(names) == [0] else names, colours)


def _find_cityscapes(folder: Path, kind: Kind | None) -> list[Part]:
    """leftImg8bit beside gtFine, each divided by subset and city."""
    images = find_subfolder(find_subfolder(folder, "imgsFine") or folder, "leftImg8bit")
    truth = find_subfolder(folder, "gtFine", "gtCoarse")
    return (
        files.pair_parts(images, truth, partial(_read_cityscapes, folder), TaskType.SEGMENTATION)
        if images and truth
        else []
    )


def _read_cityscapes(
    folder: Path, images: Path, truth: Path | None, findings: Findings, task: TaskType | None
) -> Contents:
    by_content: dict[str, dict[str, Path]] = {}
    for file in files_under(truth):
        stem, _, content = fold_name(file.stem).rpartition("_")
        by_content.setdefault(content, {})[stem.rpartition("_")[0]] = file
    semantic = task in (None, TaskType.SEGMENTATION)
    content = next((name for name in ("labeltrainids", "labelids") if semantic and name in by_content), "instanceids")
    declared = find_legend(folder, findings)
    names = declared.indices if declared else _BENCHMARK_NAMES if content == "labeltrainids" else _BY_LABEL_ID
    legend, unpaired = Legend(names, instances_per_class=_PER_CLASS), by_content.get(content, {})
    stems = {image: fold_name(image.stem).removesuffix("_leftimg8bit") for image in files_under(images)}
    pairs = [(image, unpaired.pop(stem, None)) for image, stem in stems.items()]
    for file in unpaired.values():
        findings.error(file, "missing image", "Its image is not in leftImg8bit. Add the image or remove this file.")
    if not declared and subset_named(images.name) == "test" and _are_placeholders(pairs, names):
        pairs = [(image, None) for image, _ in pairs]
    samples = mask_samples(pairs, legend, findings)
    if semantic:
        return Contents(samples, legend_labels(legend))
    countable = {} if declared else _COUNTABLE
    return Contents(_read_instances(samples, legend, countable, findings), list(countable.values()))


def _are_placeholders(pairs: Sequence[Pair], names: Mapping[int, str]) -> bool:
    """The masks of the public test set mark only the recording car and the image's border."""
    sampled = sample_files([mask for _, mask in pairs if mask])
    values = {value for file in sampled for value in np.unique(read_mask_values(file)).tolist()}
    return all(value == 255 or names.get(value) == IGNORED_NAME for value in values)


def _read_instances(
    samples: Iterator[Sample], legend: Legend, countable: dict[int, str], findings: Findings
) -> Iterator[Sample]:
    for sample in samples:
        with findings.parsing(sample.origin):
            values, shapes = read_mask_values(sample.origin), []
            for value in np.unique(values).tolist():
                crowd = value < _PER_CLASS  # a group without instance ids, or stuff such as road
                if not crowd or value in countable:
                    name = legend.indices[value if crowd else value // _PER_CLASS]
                    name = IGNORE_LABEL if name == IGNORED_NAME else name
                    shapes.append(Shape(name, mask=encode(values == value), crowd=crowd))
            yield Sample(sample.image, sample.origin, (values.shape[0], values.shape[1]), shapes=shapes)


BY_NAME = Format("common_semantic_segmentation", frozenset({Kind.PIXELS, Kind.INSTANCES}), _find_by_name)
ROBOFLOW = Format("roboflow_masks", frozenset({Kind.PIXELS}), _find_roboflows)
BY_CONTENT = Format(BY_NAME.name, BY_NAME.kinds, _find_by_content, is_loose=True)
CITYSCAPES = Format("cityscapes", SHAPE_KINDS, _find_cityscapes, companions=r"_gt(fine|coarse)_[a-z]+\.(png|json)$")
