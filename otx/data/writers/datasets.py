"""A dataset with its images and subsets, in any format that can be written, by our writers or by Datumaro's."""

import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import cv2
import numpy as np

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError, choices_hint
from otx.api.utils.image_files import read_header
from otx.data.cache import uncached
from otx.data.formats.bridge import datumaro_warnings
from otx.data.index_maps import BACKGROUND_NAME, IGNORED_NAME
from otx.data.labels import defect_labels, label_names, stated_verdict
from otx.data.records import ANOMALOUS, SHAPE_KINDS, Kind
from otx.data.splitting.groups import path_of
from otx.data.writers.labelling_tools import WRITERS, Record, class_masks, image_folder, upright_box
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import box_outline
from otx.runtime.items import IGNORED, Array, Item, Rle
from otx.runtime.media.images import FileSource, encode_picture
from otx.runtime.media.video import Clip
from otx.runtime.records import truth_entries

Subsets = Mapping[str | None, Sequence[Item]]  # by "train", "val" and "test", or all under None

_EVERY_KIND = (*SHAPE_KINDS, Kind.LABELS)
# What each format holds, with the name of Datumaro's exporter for it, or None where the writer is ours.
TARGETS: dict[str, Mapping[Kind, str | None]] = {
    "coco": dict.fromkeys(_EVERY_KIND),
    "yolo": dict.fromkeys(_EVERY_KIND),
    "cvat": dict.fromkeys(_EVERY_KIND),
    "voc": {
        Kind.BOXES: "voc_detection",
        Kind.INSTANCES: "voc_instance_segmentation",
        Kind.PIXELS: "voc_segmentation",
        Kind.LABELS: "voc_classification",
    },
    "imagenet": {Kind.LABELS: None},
    "mvtec": {Kind.ANOMALY: None},
    "common_semantic_segmentation": {Kind.PIXELS: None},
    **{name: dict.fromkeys({*_EVERY_KIND} - {Kind.KEYPOINTS}, name) for name in ("datumaro", "datumaro_binary")},
    "label_me": dict.fromkeys((Kind.BOXES, Kind.INSTANCES, Kind.KEYPOINTS)),
    "dota": {Kind.ROTATED: "dota"},
    "kitti": {Kind.BOXES: "kitti_detection", Kind.PIXELS: "kitti_segmentation"},
    "camvid": {Kind.PIXELS: "camvid"},
    "cityscapes": {Kind.PIXELS: "cityscapes"},
    "open_images": dict.fromkeys((Kind.BOXES, Kind.LABELS), "open_images"),
    "wider_face": {Kind.BOXES: "wider_face"},
    "imagenet_txt": {Kind.LABELS: "imagenet_txt"},
}
_OWN_FORMATS = ("datumaro", "datumaro_binary")
_WITH_LEGEND = ("voc", "camvid", "cityscapes", "kitti_segmentation")
_CROWD_FLAGS = dict.fromkeys(_OWN_FORMATS, "is_crowd") | {"voc_detection": "difficult", "dota": "difficulty"}
_COMMON_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")


def target_named(name: str) -> str:
    if (key := name.lower()) not in TARGETS:
        raise InputError(f"There is no writer for the format '{name}'. {choices_hint(key, TARGETS)}")
    return key


def holds_crowds(name: str, kind: Kind) -> bool:
    return name in ("coco", "label_me") or TARGETS[name][kind] in _CROWD_FLAGS


def write_dataset(subsets: Subsets, schema: LabelSchemaEntity, kind: Kind, name: str, folder: Path) -> None:
    """Write items into an empty folder, in the format `name`, which must hold this kind by `TARGETS`."""
    if not holds_crowds(name, kind):
        subsets = {key: [replace(it, truth=it.truth.without_crowds()) for it in own] for key, own in subsets.items()}
    if exporter := TARGETS[name][kind]:
        _export_with_datumaro(subsets, schema, kind, exporter, folder)
        return
    if kind is Kind.LABELS and name in ("imagenet", "yolo"):  # Ultralytics classifies from class folders
        files = _lay_out_class_folders(subsets, label_names(schema))
    elif name in WRITERS:
        files = _for_labelling_tool(subsets, label_names(schema), kind, name)
    elif name == "mvtec":
        files = _lay_out_mvtec(subsets, schema)
    else:
        files = _lay_out_mask_folders(subsets, label_names(schema))
    for path, content in files:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def _name_items(subsets: Subsets, labels: Sequence[str] = ()) -> Iterator[tuple[str | None, Item, str]]:
    """Each item with its subset, and a stem that no other in the subset has."""
    for subset, items in subsets.items():
        yield from ((subset, item, stem) for item, stem in zip(items, _make_unique_stems(items, labels), strict=True))


def _encode_image(item: Item, folder: str, stem: str) -> tuple[Path, bytes]:
    suffix, content = image_file(item)
    return Path(folder, stem + suffix), content


def _read_map(item: Item) -> Array:
    return item.index_map() if item.index_map else np.zeros((item.height, item.width), np.int16)


def _for_labelling_tool(subsets: Subsets, labels: Sequence[str], kind: Kind, name: str) -> Iterator[tuple[Path, bytes]]:
    records: dict[str | None, list[Record]] = {subset: [] for subset in subsets}
    names = [BACKGROUND_NAME, *labels]
    for subset, item, stem in _name_items(subsets, labels):
        path, content = _encode_image(item, image_folder(name, subset), stem)
        yield path, content
        entries = class_masks(_read_map(item), names) if kind is Kind.PIXELS else truth_entries(item, labels)
        records[subset].append({"image": path.name, "width": item.width, "height": item.height, "annotations": entries})
    for file, content in WRITERS[name](records, labels).items():
        is_stuff = name == "coco" and kind is Kind.PIXELS  # tells readers that a mask is a class, not an object
        yield Path(file.replace("/instances_", "/stuff_") if is_stuff else file), content


def _lay_out_class_folders(subsets: Subsets, labels: Sequence[str]) -> Iterator[tuple[Path, bytes]]:
    _check_file_names(labels)
    by_folder: dict[str | None, list[Item]] = {}
    for subset, item in ((subset, item) for subset, items in subsets.items() for item in items):
        if len(item.truth) != 1:
            message = f"{item.name} has {len(item.truth)} labels, but class folders hold one for each image."
            raise InputError(f"{message} Choose coco, cvat or datumaro.")
        by_folder.setdefault(f"{subset or '.'}/{labels[item.truth.labels[0]]}", []).append(item)
    return (_encode_image(item, str(folder), stem) for folder, item, stem in _name_items(by_folder))


def _lay_out_mvtec(subsets: Subsets, schema: LabelSchemaEntity) -> Iterator[tuple[Path, bytes]]:
    defects, names = set(defect_labels(schema)), label_names(schema)
    if not any(item.index_map for items in subsets.values() for item in items):
        # Without that folder, good/ and defect/ are two ordinary classes.
        yield Path("ground_truth/README.txt"), b"The defects of this anomaly set have no masks.\n"
    folders = {path_of(item).parent.name for items in subsets.values() for item in items}
    for subset, item, stem in _name_items(subsets, list(filter(stated_verdict, folders))):
        is_defective = bool(defects & set(item.truth.labels.tolist()))
        if not is_defective and all(stated_verdict(names[label]) == ANOMALOUS for label in item.truth.labels):
            raise InputError(f"{item.name}: is neither good nor defective. Set `is_anomalous` right on its label.")
        # MVTec has the masks of all subsets in one folder, so each subset's defects need a name of their own.
        defect = {"train": "defect_1", "val": "defect_2"}.get(subset or "", "defect")
        yield _encode_image(item, f"{subset or '.'}/{defect if is_defective else 'good'}", stem)
        if is_defective and item.index_map:
            mask = (item.index_map() > 0) * np.uint8(255)
            yield Path("ground_truth", defect, f"{stem}_mask.png"), encode_picture(mask, ".png")


def _lay_out_mask_folders(subsets: Subsets, labels: Sequence[str]) -> Iterator[tuple[Path, bytes]]:
    depth = np.uint8 if len(labels) < 255 else np.uint16
    names = dict(enumerate([BACKGROUND_NAME, *labels])) | {np.iinfo(depth).max: "ignored"}
    for subset in subsets:
        yield Path(subset or ".", "dataset_meta.json"), json.dumps({"label_map": names}, indent=1).encode()
    for subset, item, stem in _name_items(subsets):
        yield _encode_image(item, f"{subset or '.'}/images", stem)
        values = _read_map(item).astype(depth)  # which turns IGNORED, -1, into the highest value
        yield Path(subset or ".", "masks", f"{stem}.png"), encode_picture(values, ".png")


def _export_with_datumaro(subsets: Subsets, schema: LabelSchemaEntity, kind: Kind, exporter: str, folder: Path) -> None:
    """Its warnings are dropped: reading the result back shows more."""
    listed = [(subset, item) for subset, items in subsets.items() for item in items]
    names, keeps_spaces = label_names(schema), exporter in _OWN_FORMATS  # lists of images are split at spaces or commas
    stems = [stem for items in subsets.values() for stem in _make_unique_stems(items, names, keeps_spaces)]
    if len(set(map(str.casefold, stems))) < len(stems):  # some formats have one folder for all subsets
        stems = [f"{subset}_{stem}" for (subset, _), stem in zip(listed, stems, strict=True)]
    if exporter == "voc_classification":
        _check_file_names(names)
    with datumaro_warnings(), tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        import datumaro as dm

        entries = []
        for (subset, item), stem in zip(listed, stems, strict=True):
            suffix, content = image_file(item, keeps_exif=False)
            (file := Path(scratch, stem + suffix)).write_bytes(content)
            media = dm.Image.from_file(str(file), size=(item.height, item.width))
            annotations = list(_build_annotations(dm, item, kind, exporter, len(names)))
            entries.append(dm.DatasetItem(stem, subset=subset or "default", media=media, annotations=annotations))
        options = {"label_map": "source"} if exporter.startswith(_WITH_LEGEND) else {}
        try:
            dataset = dm.Dataset.from_iterable(entries, categories=_build_categories(dm, schema, kind, exporter))
            dataset.export(str(folder), exporter, save_media=True, **options)
        except (dm.errors.DatumaroError, ValueError, LookupError, AssertionError) as error:
            raise InputError(f"Datumaro cannot write this data as {exporter}. Choose coco or datumaro.") from error


def _has_background(kind: Kind, exporter: str) -> bool:
    """Whether the labels start with the background, as those of masks in image files do."""
    return kind.has_background or exporter == "voc_instance_segmentation"


def _build_categories(dm: ModuleType, schema: LabelSchemaEntity, kind: Kind, exporter: str) -> dict[object, object]:
    labels = dm.LabelCategories()
    if _has_background(kind, exporter):
        for name in (BACKGROUND_NAME, *label_names(schema), IGNORED_NAME):
            labels.add(name)
        return {dm.AnnotationType.label: labels, dm.AnnotationType.mask: dm.MaskCategories.generate(len(labels))}
    for label in schema.get_labels(include_empty=False):
        parent = schema.get_parent(label)
        labels.add(label.name, parent.name if parent else "")
    for group in schema.get_groups() if len(schema.get_groups()) > 1 else ():
        members = [label.name for label in group.labels]
        labels.add_label_group(group.name, members, dm.components.annotation.GroupType.EXCLUSIVE)
    return {dm.AnnotationType.label: labels}


def _build_annotations(dm: ModuleType, item: Item, kind: Kind, exporter: str, classes: int) -> Iterator[object]:
    truth = item.truth
    if kind is Kind.PIXELS or (_has_background(kind, exporter) and not len(truth)):  # or it would have no mask file
        for index in np.unique(index_map := _read_map(item)).tolist():
            yield _build_mask(dm, masks.encode(index_map == index), label=classes + 1 if index == IGNORED else index)
        return
    for row, label in enumerate(truth.labels.tolist()):
        if truth.boxes is None:
            yield dm.Label(label)
            continue
        facts: Record = {"label": label + _has_background(kind, exporter), "id": row + 1}
        if truth.is_crowd[row]:
            facts["attributes"] = {_CROWD_FLAGS[exporter]: 1 if exporter == "dota" else True}
        x1, y1, x2, y2 = truth.boxes[row].tolist()
        if kind is Kind.ROTATED:
            corners = box_outline((x1, y1, x2, y2)) if truth.corners is None else truth.corners[row]
            yield _build_rotated_box(dm, corners, exporter, facts)
        if kind is Kind.INSTANCES and truth.masks:
            yield _build_mask(dm, truth.masks[row], **facts)
        if kind is Kind.BOXES or exporter == "voc_instance_segmentation":
            yield dm.Bbox(x1, y1, x2 - x1, y2 - y1, **facts)


def _build_mask(dm: ModuleType, mask: Rle, **facts: object) -> object:
    return dm.RleMask({"size": mask["size"], "counts": mask["counts"].encode()}, **facts)


def _build_rotated_box(dm: ModuleType, corners: Array, exporter: str, facts: Record) -> object:
    x, y, width, height, degrees = upright_box(corners)
    if exporter == "dota":
        return dm.components.annotation.RotatedBbox(x + width / 2, y + height / 2, width, height, degrees, **facts)
    attributes = facts.get("attributes", {}) | {"rotation": degrees}  # as CVAT does
    return dm.Bbox(x, y, width, height, **facts | {"attributes": attributes})


def image_file(item: Item, keeps_exif: bool = True) -> tuple[str, bytes]:
    """A suffix and a content: the file itself if other tools will see the pixels that were labelled, or else those."""
    source = uncached(item.source)
    if isinstance(source, FileSource):
        path, is_shown_so = Path(source.path), source.upright and keeps_exif
        if path.suffix.lower() in _COMMON_SUFFIXES and (is_shown_so or read_header(path).orientation == 1):
            return path.suffix, path.read_bytes()
    pixels = source.frames([source.key])[0] if isinstance(source, Clip) else source.read()
    if pixels.dtype == np.float32:  # OpenCV's own compression of floats is lossy
        return ".tif", cv2.imencode(".tif", pixels[..., ::-1], [cv2.IMWRITE_TIFF_COMPRESSION, 1])[1].tobytes()
    return ".png", encode_picture(pixels, ".png")


def _make_unique_stems(items: Sequence[Item], labels: Collection[str], keeps_spaces: bool = True) -> Iterator[str]:
    """A stem for each item, since most formats have one folder and know an image by its stem alone.

    Folders keep a video's frames and a patient's images together, so their names go in front, unless they are only
    the classes of images whose names tell them apart.
    """
    paths, taken = list(map(path_of, items)), set[str]()
    shared = len(os.path.commonprefix([path.parent.parts for path in paths]))  # noqa: RUF071
    series = {(path.parent, re.sub(r"\d+(?=\D*$)", "", path.stem)) for path in paths}
    are_classes = all(name in labels for folder, _ in series for name in folder.parts[shared:])
    is_bare = are_classes and len(series) == len({name for _, name in series})
    unfit = re.compile(r'[\x00-\x1f<>:"/\\|?*]' if keeps_spaces else r'[\x00-\x20<>:"/\\|?*,]')
    for position, path in enumerate(paths):
        own = path.stem if is_bare else "_".join([*path.parent.parts[shared:], path.stem])
        stem = own = unfit.sub("_", own).strip().lstrip(".#") or "image"
        while stem.casefold() in taken:
            stem, position = f"{own}_{position}", position + 1
        taken.add(stem.casefold())
        yield stem


def _check_file_names(labels: Iterable[str]) -> None:
    """For the formats that name a file or a folder after each class."""
    for name in labels:
        if name.startswith(".") or set(name) & set("/\\\0") or Path(name).name != name or len(name.encode()) > 200:
            raise InputError(f"The class '{name}' cannot be a file's name. Choose coco, cvat or datumaro.")
