"""Cityscapes: leftImg8bit beside gtFine, each divided by subset and city."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from otx.api.entities.task_type import TaskType
from otx.data.checks.mask_pairs import sample_files
from otx.data.checks.problems import Findings
from otx.data.files import files_under, find_subfolder, pair_parts, subset_named
from otx.data.formats.mask_folders import find_legend, legend_labels, mask_samples
from otx.data.index_maps import IGNORED_NAME, read_mask_values
from otx.data.records import IGNORE_LABEL, SHAPE_KINDS, Contents, Format, Kind, Legend, Part, Sample, Shape
from otx.runtime.geometry import masks
from otx.runtime.inputs import fold_name

_CLASSES = (
    "unlabeled,ego vehicle,rectification border,out of roi,static,dynamic,ground,road,sidewalk,parking,rail track,"
    "building,wall,fence,guard rail,bridge,tunnel,pole,polegroup,traffic light,traffic sign,vegetation,terrain,sky,"
    "person,rider,car,truck,bus,caravan,trailer,train,motorcycle,bicycle"
)
_NAMES = dict(enumerate(_CLASSES.split(",")))
_BENCHMARK_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_BENCHMARK_NAMES = dict(enumerate([*(_NAMES[index] for index in _BENCHMARK_IDS), IGNORED_NAME]))
_BY_LABEL_ID = {index: name if index in _BENCHMARK_IDS else IGNORED_NAME for index, name in _NAMES.items()}
_FIRST_COUNTABLE = 24
_PER_CLASS = 1000


def find(folder: Path, kind: Kind | None) -> list[Part]:
    images = find_subfolder(find_subfolder(folder, "imgsFine") or folder, "leftImg8bit")
    truth = find_subfolder(folder, "gtFine", "gtCoarse")
    return pair_parts(images, truth, partial(_read, folder), TaskType.SEGMENTATION) if images and truth else []


def _read(folder: Path, images: Path, truth: Path | None, findings: Findings, task: TaskType | None) -> Contents:
    by_content: dict[str, dict[str, Path]] = {}
    for file in files_under(truth):
        stem, _, content = fold_name(file.stem).rpartition("_")
        by_content.setdefault(content, {})[stem.rpartition("_")[0]] = file
    semantic = task in (None, TaskType.SEGMENTATION)
    content = next((name for name in ("labeltrainids", "labelids") if semantic and name in by_content), "instanceids")
    declared = find_legend(folder, findings)
    names = declared.indices if declared else _BENCHMARK_NAMES if content == "labeltrainids" else _BY_LABEL_ID
    legend, files = Legend(names, instances_per_class=_PER_CLASS), by_content.get(content, {})
    stems = {image: fold_name(image.stem).removesuffix("_leftimg8bit") for image in files_under(images)}
    pairs = [(image, files.pop(stem, None)) for image, stem in stems.items()]
    for file in files.values():
        findings.error(file, "missing image", "Its image is not in leftImg8bit. Add the image or remove this file.")
    if not declared and subset_named(images.name) == "test" and _are_placeholders(pairs, names):
        pairs = [(image, None) for image, _ in pairs]
    samples = mask_samples(pairs, legend, findings)
    if semantic:
        return Contents(samples, legend_labels(legend))
    countable = {} if declared else {index: _NAMES[index] for index in _BENCHMARK_IDS if index >= _FIRST_COUNTABLE}
    return Contents(_read_instances(samples, legend, countable, findings), list(countable.values()))


def _are_placeholders(pairs: list[tuple[Path, Path | None]], names: Mapping[int, str]) -> bool:
    """The masks of the public test set mark only the recording car and the image's border."""
    files = sample_files([mask for _, mask in pairs if mask])
    values = {value for file in files for value in np.unique(read_mask_values(file)).tolist()}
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
                    shapes.append(Shape(name, mask=masks.encode(values == value), crowd=crowd))
            yield Sample(sample.image, sample.origin, (values.shape[0], values.shape[1]), shapes=shapes)


FORMAT = Format("cityscapes", SHAPE_KINDS, find, companions=r"_gt(fine|coarse)_[a-z]+\.(png|json)$")
